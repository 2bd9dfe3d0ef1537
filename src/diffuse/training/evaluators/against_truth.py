"""Moved to `diffuse.training.evaluators.sample_scores`."""

from diffuse.training.evaluators.sample_scores import Fidelity, Spectra

__all__ = ["Fidelity", "Spectra"]
