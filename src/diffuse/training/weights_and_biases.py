"""Moved to `diffuse.training.writer`."""

from diffuse.training.writer import WandbWriter

__all__ = ["WandbWriter"]
