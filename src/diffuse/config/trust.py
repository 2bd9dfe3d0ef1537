"""Moved to `diffuse.config.stored`."""

from diffuse.config.stored import foreign_code

__all__ = ["foreign_code"]
