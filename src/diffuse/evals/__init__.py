"""Scores samples against real images, for the evaluators and for `diffuse score`."""
