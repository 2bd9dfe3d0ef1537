"""Moved to `projects.slots.attention`."""

from diffuse.projects.slots.attention import Frames as Frames
from diffuse.projects.slots.attention import coordinates as coordinates
