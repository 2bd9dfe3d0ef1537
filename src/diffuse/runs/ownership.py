"""Moved to `diffuse.runs.locking`."""

from diffuse.runs.locking import held, is_held

__all__ = ["held", "is_held"]
