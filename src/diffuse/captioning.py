"""Moved to `diffuse.pictures`."""

from diffuse.pictures import with_captions

__all__ = ["with_captions"]
