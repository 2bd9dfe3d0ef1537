"""A declarative trainer for diffusion and flow models."""

from typing import TYPE_CHECKING

from diffuse.errors import DiffuseWarning, UserError
from diffuse.utils import lazy

if TYPE_CHECKING:
    from diffuse.config.config_files import load_config
    from diffuse.models.loading import load
    from diffuse.models.model import Model
    from diffuse.training.building import train
    from diffuse.utils.runtime import configure

__all__ = ["DiffuseWarning", "Model", "UserError", "configure", "load", "load_config", "train"]

# Imported on first use, so that `diffuse --help` does not wait for JAX.
_HOMES = {
    "Model": "models.model",
    "configure": "utils.runtime",
    "load": "models.loading",
    "load_config": "config.config_files",
    "train": "training.building",
}
__getattr__ = lazy.attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
