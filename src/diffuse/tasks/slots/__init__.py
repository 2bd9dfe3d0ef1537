"""Slot Attention, and its invariant forms."""

from diffuse.tasks.slots.task import ObjectDiscovery

__all__ = ["ObjectDiscovery"]
