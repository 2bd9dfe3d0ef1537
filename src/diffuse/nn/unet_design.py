"""Moved to `nn.unet`."""

from diffuse.nn.unet import UNetDesign as UNetDesign

UNetDesign.__module__ = __name__  # `models/serialising.py` finds its stored name by this path.
