"""The models that Kauldron trains. Each maps a batch to a loss."""

from diffuse.tasks.detcon import DetCon
from diffuse.tasks.discovery import ObjectDiscovery
from diffuse.tasks.generation import Generation
from diffuse.tasks.reconstruction import Reconstruction
from diffuse.tasks.views import View

__all__ = ["DetCon", "Generation", "ObjectDiscovery", "Reconstruction", "View"]
