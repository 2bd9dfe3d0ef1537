"""Output folders that hold all of a command's files, or none."""

import contextlib
import uuid
from collections.abc import Iterator

from etils import epath

from diffuse import files
from diffuse.errors import UserError

_PARTIAL = ".partial"


def check_unused(path: epath.PathLike) -> None:
    """Refuses a path that holds anything, since old files would be lost or mixed with new ones."""
    folder = files.absolute(path)
    if folder.exists() and not (
        folder.is_dir() and all(child.name.endswith(_PARTIAL) for child in folder.iterdir())
    ):
        raise UserError(f"{path} already exists and is not an empty folder. Choose another path.")


@contextlib.contextmanager
def filling(path: epath.PathLike) -> Iterator[epath.Path]:
    """Yields an empty folder whose content appears at `path` if the block succeeds."""
    check_unused(path)
    folder = files.absolute(path)
    if not folder.exists():
        with files.replacing(folder) as partial:
            partial.mkdir()
            yield partial
        return
    # A folder that exists may be a mount point or the shell's own, which cannot be replaced.
    partial = folder / f".{uuid.uuid4().hex[:8]}{_PARTIAL}"
    partial.mkdir()
    try:
        yield partial
        for child in partial.iterdir():
            child.rename(folder / child.name)
    finally:
        partial.rmtree()
