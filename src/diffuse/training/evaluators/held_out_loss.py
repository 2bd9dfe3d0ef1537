"""Moved to `diffuse.training.evaluators.held_out`."""

from diffuse.training.evaluators.held_out import HeldOutLoss

__all__ = ["HeldOutLoss"]
