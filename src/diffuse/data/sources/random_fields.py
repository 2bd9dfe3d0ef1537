"""Moved to `diffuse.data.generated.random_fields`."""

from diffuse.data.generated.random_fields import spectrum as spectrum
