"""Scores as plain functions of feature arrays, in NumPy and float64."""
