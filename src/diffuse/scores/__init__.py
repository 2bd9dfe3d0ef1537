"""Scores of samples against real examples, and the maths behind them."""
