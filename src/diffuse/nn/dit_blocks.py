"""Moved to `nn.transformer`."""

from diffuse.nn.transformer import FinalLayer as FinalLayer
