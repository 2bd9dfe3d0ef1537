"""Moved."""

from diffuse.convert.diffusers_pipelines import import_pipeline  # noqa: F401
