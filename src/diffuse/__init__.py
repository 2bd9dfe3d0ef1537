"""A declarative trainer for diffusion and flow models."""

import importlib
from typing import TYPE_CHECKING

from diffuse.errors import DiffuseWarning, UserError
from diffuse.utils import lazy

if TYPE_CHECKING:
    from diffuse import conditions, data, diffusion, kinds, nn, operators, optim  # noqa: F401
    from diffuse.config.config_files import load_config
    from diffuse.convert.importing import import_model
    from diffuse.models.loading import load
    from diffuse.models.model import Model
    from diffuse.scores.compare import score
    from diffuse.training.building import train
    from diffuse.utils.runtime import configure

    __version__: str

__all__ = [
    "DiffuseWarning",
    "Model",
    "UserError",
    "configure",
    "import_model",
    "load",
    "load_config",
    "score",
    "train",
]

# Imported on first use, so that `diffuse --help` does not wait for JAX.
_HOMES = {
    "Model": "models.model",
    "configure": "utils.runtime",
    "import_model": "convert.importing",
    "load": "models.loading",
    "load_config": "config.config_files",
    "score": "scores.compare",
    "train": "training.building",
}
_MODULES = ("conditions", "data", "diffusion", "kinds", "nn", "operators", "optim")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    return lazy.attributes(__name__, _HOMES)(name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
