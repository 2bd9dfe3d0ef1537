"""Keeps a command from writing over what it reads."""

import os
import re
from collections.abc import Iterable

from etils import epath

from diffuse.errors import UserError
from diffuse.runs import checkpoints
from diffuse.utils import files

# Users keep their samples in a run's folder. The run's grids are named by their step.
_USERS_FILES = re.compile(r"(?!\d{9}\.).*\.(png|npz|npy|csv|gif|mp4)", re.IGNORECASE)


def check(
    flag: str, out: str, inputs: Iterable[str | None], models: Iterable[str | None] = ()
) -> None:
    """Refuses an output that is an input or a file in one, by any spelling or link."""
    target = _resolved(out)
    is_file = target.exists() and not target.is_dir()
    for text in filter(None, inputs):
        if _same(target, _resolved(text)) or (is_file and _holds(_resolved(text), target)):
            raise UserError(
                f"{flag}={out} would overwrite the input {text}, or a file in it. Choose another "
                "path."
            )
    for text in filter(None, models):
        folder = _resolved(text)
        is_models = is_file and not _USERS_FILES.fullmatch(target.name) and _holds(folder, target)
        if is_models or folder / checkpoints.CHECKPOINTS in (target, *target.parents):
            raise UserError(
                f"{flag}={out} would overwrite files of the model {text}. Choose another path."
            )


def _resolved(path: epath.PathLike) -> epath.Path:
    path = files.absolute(path)
    return path if files.is_remote(path) else files.absolute(os.path.realpath(path))


def _same(first: epath.Path, second: epath.Path) -> bool:
    """Hard links, and file systems that ignore case, give one file several real paths."""
    are_local = os.path.exists(first) and os.path.exists(second)
    return os.path.samefile(first, second) if are_local else first == second


def _holds(folder: epath.Path, file: epath.Path) -> bool:
    from diffuse.data import storage  # It is slow to load, and a new file needs no search.

    if folder in file.parents:
        return True
    # The folder may hold links to files elsewhere.
    is_local = os.path.isdir(folder)
    return is_local and any(_same(folder / name, file) for name in storage.walk(folder))
