"""`diffuse export`: writes a model as a folder, for diffuse or for another library."""

from typing import Any

from etils import epath

from diffuse.convert.pipeline_export import write_for_diffusers
from diffuse.errors import UserError, suggest
from diffuse.models import export as folders
from diffuse.models import loading
from diffuse.models.model import Model
from diffuse.runs import modules
from diffuse.tasks import exporting as tasks
from diffuse.utils import files
from diffuse.utils.progress import say

FORMATS = ("diffuse", "diffusers")
_OF_LOADING = ("step", "ema", "allow_imports")


def export(
    model: Model | epath.PathLike, out: epath.PathLike, format: str = "diffuse", **flags: Any
) -> None:
    """Writes a model and its card to a new folder.

    Args:
        model: A model, or anything that `diffuse.load` opens.
        format: The library that will load it: "diffuse" or "diffusers".
        flags: `step`, `ema` and `allow_imports` choose a model that is given by its place.
    """
    if format not in FORMATS:
        raise UserError(f"There is no format {format!r}. {suggest(format, FORMATS)}")
    for name in sorted(flags.keys() - _OF_LOADING):
        raise UserError(f"An export has no argument {name!r}. {suggest(name, _OF_LOADING)}")
    chosen = {name: value for name, value in flags.items() if value is not None}
    if chosen and isinstance(model, Model):
        raise UserError(f"This model is loaded already. Give `{min(chosen)}` to `diffuse.load`.")
    files.check_unused(out)

    if format == "diffusers":
        write_for_diffusers(
            model if isinstance(model, Model) else loading.load(model, **chosen), out
        )
        say(f"Wrote {out}. Its README.md has the three lines that load it.")
        return
    if isinstance(model, Model):
        names = modules.named_in(model.description.to_json())
        folders.write(model, out, modules.needed(names))
    else:
        tasks.export(model, out, **chosen)
    say(f"Wrote {out}.")
