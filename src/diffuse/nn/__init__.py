"""Networks, in Flax linen."""

from diffuse.nn.dit import DiT
from diffuse.nn.unet import UNet
from diffuse.nn.vit_decoder import ViTDecoder

__all__ = ["DiT", "UNet", "ViTDecoder"]
