"""Optimisers, schedules and weight averages."""

from diffuse.optim.averages import EMA, Average, HalfLifeEMA, PowerEMA
from diffuse.optim.optimizers import inverse_root, lars, muon, trapezoid

__all__ = ["EMA", "Average", "HalfLifeEMA", "PowerEMA", "inverse_root", "lars", "muon", "trapezoid"]
