"""Moved to `diffuse.runs.checkpoints`."""

from diffuse.runs.checkpoints import keep

__all__ = ["keep"]
