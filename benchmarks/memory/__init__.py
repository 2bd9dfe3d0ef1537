"""How memory grows with the amount of work."""
