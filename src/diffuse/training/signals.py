"""Moved to `diffuse.utils.signals`."""

from diffuse.utils.signals import Abandoned, Interrupted, Signals

__all__ = ["Abandoned", "Interrupted", "Signals"]
