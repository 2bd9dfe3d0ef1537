"""Moved to `diffuse.training.checkpointer`."""

from diffuse.training.checkpointer import check_fit
from diffuse.training.checkpointer import read_state as read

__all__ = ["check_fit", "read"]
