"""What a model is conditioned on besides the timestep and a class."""

from diffuse.conditions.history import Calendar, History, StaticFields
from diffuse.conditions.images import ClassMap, KnownPixels, LowResolution, PairedImage
from diffuse.conditions.protocol import Condition, Survey
from diffuse.conditions.text import Text
from diffuse.conditions.vector import Vector

__all__ = [
    "Calendar",
    "ClassMap",
    "Condition",
    "History",
    "KnownPixels",
    "LowResolution",
    "PairedImage",
    "StaticFields",
    "Survey",
    "Text",
    "Vector",
]
