"""Moved to `diffuse.config.run_config`."""

from diffuse.config.run_config import stored_config

__all__ = ["stored_config"]
