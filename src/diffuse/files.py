"""Paths, the cache folder, and writes that are either whole or absent."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from diffuse.errors import UserError


def absolute(path: epath.PathLike) -> epath.Path:
    """Expands `~` and anchors relative paths. Addresses such as `gs://…` pass unchanged."""
    text = os.fspath(path)
    return epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))


def shortened(path: epath.PathLike) -> str:
    """Returns a path for display: relative if it lies below the current folder."""
    return os.fspath(path).removeprefix(os.path.join(os.getcwd(), ""))


def cache_dir(name: str) -> epath.Path:
    """Returns the named subfolder of the user's cache, without creating it."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.environ.get("DIFFUSE_CACHE") or f"{home}/diffuse") / name


@contextlib.contextmanager
def replacing(path: epath.PathLike) -> Iterator[epath.Path]:
    """Yields a temporary file or folder name that becomes `path` if the block succeeds."""
    target = absolute(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        yield partial
        partial.replace(target)
    finally:
        if partial.is_dir():
            partial.rmtree()
        else:
            partial.unlink(missing_ok=True)


def write_text(path: epath.PathLike, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: epath.PathLike, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: epath.PathLike) -> Any:
    try:
        return json.loads(absolute(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or restore it.") from error


def check_format_version(record: Any, newest: int, what: object) -> None:
    """Refuses a stored record that has no version, or one from a later release."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{what} has no format_version, so diffuse did not write it.")
    if version > newest:
        raise UserError(
            f"{what} has format version {version}, and this release reads up to {newest}. "
            "Upgrade diffuse."
        )
