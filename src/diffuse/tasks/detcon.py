"""The public names of `projects.detcon`."""

from diffuse.utils import lazy

_HOMES = {"DetCon": "task", "View": "views", "detcon_loss": "loss"}
__getattr__ = lazy.attributes(__name__, {k: f"projects.detcon.{v}" for k, v in _HOMES.items()})

__all__ = list(_HOMES)
