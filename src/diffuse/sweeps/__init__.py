"""Sweeps: the points of a grid, the processes that run them, and their results."""
