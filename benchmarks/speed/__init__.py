"""How fast training, sampling and reading are."""
