"""A declarative trainer for image diffusion and flow models."""

import importlib
from typing import TYPE_CHECKING, Any

from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.config.loading import load_config
    from diffuse.models.loading import load
    from diffuse.models.model import Model

__all__ = ["Model", "UserError", "load", "load_config"]

# Imported on first use, so that `diffuse --help` does not wait for JAX.
_HOMES = {"Model": "models.model", "load": "models.loading", "load_config": "config.loading"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'diffuse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"diffuse.{_HOMES[name]}"), name)
