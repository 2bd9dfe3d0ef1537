"""What a model may be told besides the time and a class: images, maps, vectors and text."""

from diffuse.conditions.class_map import ClassMap
from diffuse.conditions.inpainting import KnownPixels
from diffuse.conditions.low_resolution import LowResolution
from diffuse.conditions.paired import PairedImage
from diffuse.conditions.protocol import Condition, Survey
from diffuse.conditions.text import Text
from diffuse.conditions.vector import Vector

__all__ = [
    "ClassMap",
    "Condition",
    "KnownPixels",
    "LowResolution",
    "PairedImage",
    "Survey",
    "Text",
    "Vector",
]
