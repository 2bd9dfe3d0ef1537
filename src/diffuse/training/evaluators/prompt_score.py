"""Moved to `diffuse.training.evaluators.sample_scores`."""

from diffuse.training.evaluators.sample_scores import PromptScore

__all__ = ["PromptScore"]
