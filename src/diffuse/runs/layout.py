"""Where a run folder keeps its checkpoints and snapshots."""

import re

from etils import epath

from diffuse.utils import files

CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
CHECKSUMS = "checksums.json"


def checkpoint_folder(run: epath.Path, step: int) -> epath.Path:
    return run / CHECKPOINTS / f"ckpt_{step}"


def checkpoint_steps(run: epath.Path) -> list[int]:
    """Lists the finished checkpoints, oldest first."""
    names = files.names_in(run / CHECKPOINTS)
    steps = sorted(int(name[5:]) for name in names if re.fullmatch(r"ckpt_\d+", name))
    if files.is_remote(run):
        # An object store cannot rename a folder, so there the last file written marks the end.
        return [step for step in steps if (checkpoint_folder(run, step) / CHECKSUMS).exists()]
    return steps


def snapshot_path(run: epath.Path, step: int, length: float) -> epath.Path:
    return run / SNAPSHOTS / f"{step:09d}_{length!r}.safetensors"


def saved_step(run: epath.Path) -> int:
    """Returns the step of the newest checkpoint, or 0."""
    return max(checkpoint_steps(run), default=0)
