"""Moved to `diffuse.runs.checkpoints`."""

from diffuse.runs.checkpoints import (
    CHECKPOINTS,
    CHECKSUMS,
    SNAPSHOTS,
    checkpoint_folder,
    checkpoint_steps,
    saved_step,
    snapshot_path,
)

__all__ = [
    "CHECKPOINTS",
    "CHECKSUMS",
    "SNAPSHOTS",
    "checkpoint_folder",
    "checkpoint_steps",
    "saved_step",
    "snapshot_path",
]
