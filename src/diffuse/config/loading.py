"""Moved to `diffuse.config.config_files`."""

from diffuse.config.config_files import load_config

__all__ = ["load_config"]
