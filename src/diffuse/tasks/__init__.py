"""The models that Kauldron trains. Each maps a batch to a loss. None imports Kauldron."""

from diffuse.models.cards import Card
from diffuse.models.stored import StoredModel
from diffuse.tasks.adaptation import Adaptation
from diffuse.tasks.detcon import DetCon, View
from diffuse.tasks.distillation import Distillation
from diffuse.tasks.generation import Generation
from diffuse.tasks.protocol import Frozen, Task
from diffuse.tasks.reconstruction import Reconstruction
from diffuse.tasks.slots import ObjectDiscovery

__all__ = [
    "Adaptation",
    "Card",
    "DetCon",
    "Distillation",
    "Frozen",
    "Generation",
    "ObjectDiscovery",
    "Reconstruction",
    "StoredModel",
    "Task",
    "View",
]
