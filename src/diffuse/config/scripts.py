"""Moved to `diffuse.config.config_files`."""

from diffuse.config.config_files import shipped_names

__all__ = ["shipped_names"]
