"""A declarative trainer for image diffusion and flow models."""

import importlib
from typing import TYPE_CHECKING

from diffuse import moved
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.config.loading import load_config
    from diffuse.models.loading import load
    from diffuse.models.model import Model
    from diffuse.training.from_python import train

__all__ = ["Model", "UserError", "load", "load_config", "train"]

moved.install()

# Imported on first use, so that `diffuse --help` does not wait for JAX.
_HOMES = {
    "Model": "models.model",
    "load": "models.loading",
    "load_config": "config.loading",
    "train": "training.from_python",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'diffuse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"diffuse.{_HOMES[name]}"), name)
