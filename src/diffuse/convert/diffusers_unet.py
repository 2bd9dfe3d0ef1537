"""Moved."""

from diffuse.convert.diffusers_networks import read_unet

read = read_unet
