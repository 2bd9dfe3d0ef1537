"""Output folders that hold all of a command's files, or none."""

import contextlib
from collections.abc import Iterator

from etils import epath

from diffuse.errors import UserError
from diffuse.utils import atomic, files

# Within the hidden folder that fills an existing one: the new files, and a list of their names.
_NEW, _NAMES = "new", "names.json"


def check_unused(path: epath.PathLike) -> None:
    """Refuses a path that holds anything but what a killed command left, which it removes."""
    folder = files.absolute(path)
    if not folder.exists():
        return
    if folder.is_dir():
        atomic.remove_abandoned(folder, ".", _take_back)
        # Of two live commands, the first to finish gets the folder.
        if all(name.endswith(atomic.SUFFIX) for name in files.names_in(folder)):
            return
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
            check_unused(path)
        return
    # A folder that exists may be a mount point or the shell's own, which cannot be replaced.
    with atomic.claimed(folder, ".") as partial:
        (partial / _NEW).mkdir(parents=True)
        yield partial / _NEW
        check_unused(path)
        names = files.names_in(partial / _NEW)
        files.write_json(partial / _NAMES, names)
        try:
            for name in names:
                (partial / _NEW / name).rename(folder / name)
        finally:
            _take_back(partial)


def _take_back(partial: epath.Path) -> None:
    """Undoes a move that stopped half way."""
    waiting = set(files.names_in(partial / _NEW))
    if waiting and (partial / _NAMES).exists():
        for name in set(files.read_json(partial / _NAMES)) - waiting:
            atomic.remove(partial.parent / name)
        (partial / _NAMES).unlink()
