"""Paths, the cache folder, and writes that are either whole or absent."""

import contextlib
import errno
import functools
import glob
import json
import os
import re
from collections.abc import Iterator
from typing import Any, Self

import chardet
from etils import epath
from etils.epath import gpath

from diffuse.errors import RunFailure, UserError, first_line
from diffuse.utils import atomic


class _LocalPath(gpath.PosixGPath):
    """epath's `glob` takes the folder's own name for a pattern too, as in `Projects [2026]`.

    Orbax globs with the path that it is given, and would write checkpoints with no index.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in glob.glob(pattern, root_dir=self))


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: epath.PathLike) -> epath.Path:
    """Expands `~` and anchors relative paths. Addresses such as `gs://…` pass unchanged."""
    if is_remote(path):
        import fsspec.config

        # Otherwise epath reaches object stores through TensorFlow, which takes seconds to load and
        # whose errors are not OSErrors.
        os.environ.setdefault("EPATH_USE_TF", "0")
        # A cached listing would hide what other processes write.
        fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
        return epath.Path(path)
    return _LocalPath(os.path.abspath(os.path.expanduser(path)))


def shortened(path: epath.PathLike) -> str:
    """Returns a path for display: relative if it lies below the current folder."""
    return os.fspath(path).removeprefix(os.path.join(os.getcwd(), ""))


def cache_dir(name: str) -> epath.Path:
    """Returns the named subfolder of the user's cache, without creating it."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.environ.get("DIFFUSE_CACHE") or f"{home}/diffuse") / name


@contextlib.contextmanager
def replacing(path: epath.PathLike) -> Iterator[epath.Path]:
    """Yields a temporary file or folder name that becomes `path` if the block succeeds.

    It first removes what killed processes left of their attempts at `path`.
    """
    target = absolute(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    atomic.remove_abandoned(target.parent, f".{target.name}.")
    with atomic.claimed(target.parent, f".{target.name}.") as partial:
        yield partial
        partial.replace(target)


def decode_text(data: bytes, name: object) -> str:
    """Returns the text of a user's file, in whichever encoding it was saved."""
    try:
        return data.decode(chardet.detect(data, max_bytes=len(data) + 1)["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise UserError(f"{name} is not text in a known encoding. Save it as UTF-8.") from None


def write_text(path: epath.PathLike, text: str) -> None:
    if is_remote(path):  # An object appears only when it is whole.
        absolute(path).write_bytes(text.encode())
        return
    with replacing(path) as partial:
        partial.write_bytes(text.encode())
        flush(partial)


def flush(path: epath.PathLike) -> None:
    """Makes a local file, or a folder's list of names, outlast a power cut."""
    if is_remote(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot.
            raise
    finally:
        os.close(descriptor)


def names_in(folder: epath.Path) -> list[str]:
    """Lists a folder, which need not exist."""
    try:
        return sorted(filter(None, (path.name for path in folder.iterdir() if path != folder)))
    except FileNotFoundError:
        return []


def files_below(folder: epath.Path) -> list[str]:
    """Returns the relative path of each file, at any depth."""
    found = []
    for name in names_in(folder):
        is_folder = (folder / name).is_dir()
        found += [f"{name}/{n}" for n in files_below(folder / name)] if is_folder else [name]
    return found


@functools.cache
def check_bucket(path: epath.PathLike) -> None:
    """Raises `UserError` if an object store cannot be reached. Its client has many error types."""
    if not is_remote(path):
        return
    if found := re.search(r"[*?[]", os.fspath(path)):
        raise UserError(
            f"An object store's client takes the {found[0]} in {path} for a pattern, which may "
            "match other folders. Choose a name without *, ? or [."
        )
    place = "/".join(os.fspath(path).split("/")[:3])
    try:
        next(absolute(place).iterdir(), None)
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError)
        cause = "there is no such bucket" if is_missing else first_line(error) or repr(error)
        raise UserError(
            f"Cannot reach {place}: {cause}. Check the name, the network and your credentials."
        ) from error


@contextlib.contextmanager
def writing(
    what: str, errors: type[Exception] | tuple[type[Exception], ...] = OSError
) -> Iterator[None]:
    """Reports a failed write to a run folder in one message. Each library has its own `errors`."""
    try:
        yield
    except (UserError, RunFailure):
        raise
    except errors as error:
        # TensorStore buries the system's reason in a page of paths and source lines.
        number = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
        text = os.strerror(int(number[1])) if number else first_line(error) or repr(error)
        raise RunFailure(
            f"Cannot write {what}: {text}. Earlier checkpoints are whole. "
            "Free some space or repair the storage, and run the same command again."
        ) from error


def write_json(path: epath.PathLike, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: epath.PathLike) -> Any:
    try:
        return json.loads(absolute(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair or restore it.") from error


def read_record(path: epath.Path, newest: int) -> Any:
    """Returns a JSON file whose `format_version` is at most `newest`, or None if it is absent."""
    if not path.exists():
        return None
    record = read_json(path)
    check_format_version(record, newest, path)
    return record


def last_lines(log: epath.Path, count: int) -> list[str]:
    """Returns the last lines that are not blank. The file need not exist."""
    if not log.exists():
        return []
    with log.open("rb") as file:
        file.seek(max(0, log.stat().length - 2**15))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-count:]


def check_format_version(record: object, newest: int, what: object) -> None:
    """Refuses a stored record that has no version, or one from a later release."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{what} has no format_version, so diffuse did not write it.")
    if version > newest:
        raise UserError(
            f"{what} has format version {version}, and this release reads up to {newest}. "
            "Upgrade diffuse."
        )


# Within the hidden folder that fills an existing one: the new files, and a list of their names.
_NEW, _NAMES = "new", "names.json"


def check_unused(path: epath.PathLike) -> None:
    """Refuses a path that holds anything but what a killed command left, which it removes."""
    folder = absolute(path)
    if not folder.exists():
        return
    if folder.is_dir():
        atomic.remove_abandoned(folder, ".", _take_back)
        # Of two live commands, the first to finish gets the folder.
        if all(name.endswith(atomic.SUFFIX) for name in names_in(folder)):
            return
    raise UserError(f"{path} already exists and is not an empty folder. Choose another path.")


@contextlib.contextmanager
def filling(path: epath.PathLike) -> Iterator[epath.Path]:
    """Yields an empty folder whose content appears at `path` if the block succeeds."""
    check_unused(path)
    folder = absolute(path)
    if not folder.exists():
        with replacing(folder) as partial:
            partial.mkdir()
            yield partial
            check_unused(path)
        return
    # A folder that exists may be a mount point or the shell's own, which cannot be replaced.
    with atomic.claimed(folder, ".") as partial:
        (partial / _NEW).mkdir(parents=True)
        yield partial / _NEW
        check_unused(path)
        names = names_in(partial / _NEW)
        write_json(partial / _NAMES, names)
        try:
            for name in names:
                (partial / _NEW / name).rename(folder / name)
        finally:
            _take_back(partial)


def _take_back(partial: epath.Path) -> None:
    """Undoes a move that stopped half way."""
    waiting = set(names_in(partial / _NEW))
    if waiting and (partial / _NAMES).exists():
        for name in set(read_json(partial / _NAMES)) - waiting:
            atomic.remove(partial.parent / name)
        (partial / _NAMES).unlink()
