"""A SHA-256 for each file of a checkpoint. Orbax alone restores a flipped bit in silence."""

import concurrent.futures
import functools
import hashlib
import json
from typing import Any

from etils import epath

from diffuse.runs.layout import CHECKSUMS
from diffuse.utils import files

CONTENTS = "contents/metadata"
"""The file of a checkpoint that holds its format version."""
_CHUNK_BYTES = 16 * 2**20
_THREADS = 8


def write(checkpoint: epath.Path) -> None:
    names = files.files_below(checkpoint)
    for name in names:
        files.flush(checkpoint / name)
    files.write_json(checkpoint / CHECKSUMS, _digests(checkpoint, names))


def damage(checkpoint: epath.Path, only: str | None = None) -> str | None:
    """Says what is wrong with a checkpoint, or with one file of it.

    Storage that does not answer is not damage, and raises its own error.
    """
    try:
        stored = _parsed(checkpoint / CHECKSUMS)
    except FileNotFoundError:
        return f"{CHECKSUMS} is missing"
    if CONTENTS not in stored or not all(name.isprintable() for name in stored):
        return f"{CHECKSUMS} cannot be read"
    for name, digest in _digests(checkpoint, [only] if only else list(stored)).items():
        if digest != stored[name]:
            return f"{name} does not match its checksum" if digest else f"{name} is missing"
    return None


def identity(checkpoint: epath.Path) -> bytes:
    """Returns a value that changes when a checkpoint of the same step is written again."""
    try:
        return hashlib.sha256((checkpoint / CHECKSUMS).read_bytes()).digest()
    except FileNotFoundError:
        return b""


def _digests(checkpoint: epath.Path, names: list[str]) -> dict[str, str | None]:
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(_digest, (checkpoint / n for n in names)), strict=True))


def _digest(path: epath.Path) -> str | None:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            for chunk in iter(functools.partial(file.read, _CHUNK_BYTES), b""):
                digest.update(chunk)  # type: ignore[arg-type]
    except FileNotFoundError:
        return None
    return digest.hexdigest()


def _parsed(path: epath.Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
