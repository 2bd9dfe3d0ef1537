"""Optimisers, schedules and weight averages."""

from diffuse.optim.averages import EMA, Average, PowerEMA
from diffuse.optim.optimizers import inverse_root, muon, trapezoid

__all__ = ["EMA", "Average", "PowerEMA", "inverse_root", "muon", "trapezoid"]
