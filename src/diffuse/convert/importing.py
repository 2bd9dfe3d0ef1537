"""Moved."""

from diffuse.convert.papers import import_checkpoint  # noqa: F401
