"""Finds the task of a stored model, which knows how to export it."""

import pkgutil

from etils import epath

from diffuse.models import loading, serialising
from diffuse.models.description import read_record
from diffuse.models.export import modules_of
from diffuse.runs import modules

# Stored models use these names: add to them, and never rename or remove one.
_TASKS = {
    "generation": "diffuse.tasks:Generation",
    "reconstruction": "diffuse.tasks:Reconstruction",
    "autoencoding": "diffuse.tasks:Autoencoding",
    "representation": "diffuse.tasks:DetCon",
    "object_discovery": "diffuse.tasks:ObjectDiscovery",
}


def export(
    source: epath.PathLike,
    out: epath.PathLike,
    *,
    step: int | None = None,
    ema: str | None = None,
    allow_imports: bool = False,
) -> None:
    """Exports the network of any task. The arguments are those of `diffuse.load`."""
    folder = loading.locate(source)
    name = str(read_record(folder, step=step).get("task"))
    if name in _TASKS:
        task = pkgutil.resolve_name(_TASKS[name])
    else:
        with modules.imported(modules_of(folder, step) if allow_imports else {}):
            task = serialising.find(name, allow_imports)
    task.export(folder, out, step, ema, allow_imports)
