"""Moved to `diffuse.training.evaluators.held_out`."""

from diffuse.training.evaluators.held_out import Reconstructions

__all__ = ["Reconstructions"]
