"""Moved to `nn.dit`."""

from diffuse.nn.dit import SIZES as SIZES
