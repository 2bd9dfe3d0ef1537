"""Networks, in Flax linen."""

from diffuse.nn.attention import ContextAttention
from diffuse.nn.autoencoder import Autoencoder
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.convnet import ConvNet
from diffuse.nn.dit import DiT
from diffuse.nn.mlp import MLP
from diffuse.nn.protocol import DiffusionNetwork, Traits
from diffuse.nn.unet import UNet, UNetDesign
from diffuse.nn.vit_decoder import ViTDecoder
from diffuse.utils import lazy

_OF_PROJECTS = {
    "BroadcastDecoder": "projects.slots.autoencoder",
    "ConvEncoder": "projects.slots.autoencoder",
    "ResNet": "projects.detcon.resnet",
    "SlotAttention": "projects.slots.slot_attention",
    "SlotAutoencoder": "projects.slots.autoencoder",
}
__getattr__ = lazy.attributes(__name__, _OF_PROJECTS)

__all__ = [
    "MLP",
    "Autoencoder",
    "BroadcastDecoder",
    "Conditioning",
    "ContextAttention",
    "ConvEncoder",
    "ConvNet",
    "DiT",
    "DiffusionNetwork",
    "ResNet",
    "SlotAttention",
    "SlotAutoencoder",
    "Traits",
    "UNet",
    "UNetDesign",
    "ViTDecoder",
]
