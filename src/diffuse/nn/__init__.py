"""Networks, in Flax linen."""

from diffuse.nn.conditioning import Conditioning
from diffuse.nn.dit import DiT
from diffuse.nn.protocol import DiffusionNetwork, Traits
from diffuse.nn.resnet import ResNet
from diffuse.nn.slot_attention import SlotAttention
from diffuse.nn.slot_autoencoder import BroadcastDecoder, ConvEncoder, SlotAutoencoder
from diffuse.nn.text import ContextAttention
from diffuse.nn.unet import UNet
from diffuse.nn.vit_decoder import ViTDecoder

__all__ = [
    "BroadcastDecoder",
    "Conditioning",
    "ContextAttention",
    "ConvEncoder",
    "DiT",
    "DiffusionNetwork",
    "ResNet",
    "SlotAttention",
    "SlotAutoencoder",
    "Traits",
    "UNet",
    "ViTDecoder",
]
