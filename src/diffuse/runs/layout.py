"""Where a run folder keeps its checkpoints and snapshots."""

import re

from etils import epath


def checkpoint_folder(run: epath.Path, step: int) -> epath.Path:
    return run / "checkpoints" / f"ckpt_{step}"


def checkpoint_steps(run: epath.Path) -> list[int]:
    """Lists the finished checkpoints, oldest first."""
    folder = run / "checkpoints"
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"ckpt_\d+", name))


def snapshot_path(run: epath.Path, step: int, length: float) -> epath.Path:
    return run / "snapshots" / f"{step:09d}_{length!r}.safetensors"


def saved_step(run: epath.Path) -> int:
    """Returns the step of the newest checkpoint, or 0."""
    return max(checkpoint_steps(run), default=0)
