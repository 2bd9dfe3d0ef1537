"""Moved to `projects.slots.discovery`."""

from diffuse.projects.slots.discovery import ObjectDiscovery as ObjectDiscovery
