"""The models that Kauldron trains. Each maps a batch to a loss. None imports Kauldron."""

from diffuse.models.cards import Card
from diffuse.models.loading import StoredModel
from diffuse.tasks.adaptation import Adaptation
from diffuse.tasks.autoencoding import Autoencoding
from diffuse.tasks.distillation import Distillation
from diffuse.tasks.forecasting import Forecasting
from diffuse.tasks.generation import Generation
from diffuse.tasks.picture_losses import PictureLosses
from diffuse.tasks.protocol import Frozen, Task
from diffuse.tasks.reconstruction import Reconstruction
from diffuse.utils import lazy

_OF_PROJECTS = {
    "DetCon": "projects.detcon.task",
    "ObjectDiscovery": "projects.slots.discovery",
    "View": "projects.detcon.views",
}
__getattr__ = lazy.attributes(__name__, _OF_PROJECTS)

__all__ = [
    "Adaptation",
    "Autoencoding",
    "Card",
    "DetCon",
    "Distillation",
    "Forecasting",
    "Frozen",
    "Generation",
    "ObjectDiscovery",
    "PictureLosses",
    "Reconstruction",
    "StoredModel",
    "Task",
    "View",
]
