"""Moved to `diffuse.data.latents`."""

from diffuse.data.latents import as_prepared as as_prepared
from diffuse.data.latents import check_codec as check_codec
from diffuse.data.latents import probe as probe
from diffuse.data.latents import record as record
