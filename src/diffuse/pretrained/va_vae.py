"""Moved."""

from diffuse.pretrained.vae.va_vae import VAVAE  # noqa: F401
