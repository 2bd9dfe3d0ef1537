"""Moved."""

from diffuse.pretrained.features.siglip import DEFAULT, Siglip, Tokens  # noqa: F401
