"""Moved."""

from diffuse.pretrained.vae import VQAutoencoder  # noqa: F401
