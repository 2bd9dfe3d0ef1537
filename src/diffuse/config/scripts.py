"""Moved to `diffuse.config.loading`."""

from diffuse.config.loading import shipped_names

__all__ = ["shipped_names"]
