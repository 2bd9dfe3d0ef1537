"""Moved to `diffuse.config.run_config`."""

from diffuse.config.run_config import foreign_code

__all__ = ["foreign_code"]
