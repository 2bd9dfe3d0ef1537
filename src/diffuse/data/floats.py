"""Moved to `diffuse.data.decoding`."""

from diffuse.data.decoding import decode_floats as decode  # noqa: F401
