"""What a run folder holds besides weights. Reading it needs neither JAX nor Kauldron."""
