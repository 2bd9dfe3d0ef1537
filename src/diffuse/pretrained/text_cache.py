"""Moved."""

from diffuse.pretrained.text.text_cache import Store, encoded, warn_of_misfit  # noqa: F401
