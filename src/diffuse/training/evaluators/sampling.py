"""Moved to `samples` and `sample_scores`."""

from diffuse.training.evaluators.sample_scores import Memorisation, Scores
from diffuse.training.evaluators.samples import Samples

__all__ = ["Memorisation", "Samples", "Scores"]
