"""The models that Kauldron trains. Each maps a batch to a loss."""

from diffuse.tasks.generation import Generation
from diffuse.tasks.reconstruction import Reconstruction

__all__ = ["Generation", "Reconstruction"]
