"""Moved to `diffuse.scores.frechet`."""

from diffuse.scores.frechet import Moments, MomentStream

__all__ = ["MomentStream", "Moments"]
