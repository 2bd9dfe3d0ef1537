"""Networks, in Flax linen."""

from diffuse.nn.dit import DiT
from diffuse.nn.unet import UNet

__all__ = ["DiT", "UNet"]
