"""Frozen networks in JAX, and readers for other projects' weight files."""
