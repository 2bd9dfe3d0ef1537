"""What a run or a sweep's folder holds. Reading it needs neither JAX nor Kauldron."""
