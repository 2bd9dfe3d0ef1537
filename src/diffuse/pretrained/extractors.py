"""Moved."""

from diffuse.pretrained.features.extractors import (  # noqa: F401
    Extractor,
    Inception,
    PixelFeatures,
    Provenance,
    frechet_name,
    open_extractor,
)
