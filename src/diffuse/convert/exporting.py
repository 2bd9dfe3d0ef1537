"""`diffuse export`: writes a model as a folder, for diffuse or for another library."""

import inspect
from typing import Any

from etils import epath

from diffuse.convert.pipeline_export import write_for_diffusers
from diffuse.errors import UserError, require_extra, suggest
from diffuse.models import export as folders
from diffuse.models import loading
from diffuse.models.model import Model
from diffuse.runs import modules
from diffuse.tasks import exporting as tasks
from diffuse.utils import files
from diffuse.utils.progress import say

FORMATS = ("diffuse", "diffusers", "onnx")
_OF_LOADING = ("step", "ema", "allow_imports")
_OF_SAMPLING = ("guide", *list(inspect.signature(Model.sampler).parameters)[1:])


def export(
    model: Model | epath.PathLike, out: epath.PathLike, format: str = "diffuse", **flags: Any
) -> None:
    """Writes a model and its card to a new folder.

    Args:
        model: A model, or anything that `diffuse.load` opens.
        format: What will load it: "diffuse", "diffusers" or "onnx".
        flags: `step`, `ema` and `allow_imports` choose a model that is given by its place. For
            ONNX, `guide` and the arguments of `Model.sampler`, such as `steps`, fix the sampler.
    """
    if format not in FORMATS:
        raise UserError(f"There is no format {format!r}. {suggest(format, FORMATS)}")
    known = *_OF_LOADING, *_OF_SAMPLING
    for name in sorted(flags.keys() - known):
        raise UserError(f"An export has no argument {name!r}. {suggest(name, known)}")
    chosen, settings = (
        {name: flags[name] for name in names if flags.get(name) is not None}
        for names in (_OF_LOADING, _OF_SAMPLING)
    )
    if chosen and isinstance(model, Model):
        raise UserError(f"This model is loaded already. Give `{min(chosen)}` to `diffuse.load`.")
    if settings and format != "onnx":
        raise UserError(
            f"--{min(settings)} is for --format=onnx, which fixes its sampler. Leave it out, and "
            "give it when you sample."
        )
    if format == "onnx":
        require_extra("onnx", ("onnx", "onnxruntime"), "export to ONNX")
    files.check_unused(out)

    if not isinstance(model, Model):
        if format == "diffuse":  # Any task's network has this format.
            tasks.export(model, out, **chosen)
            say(f"Wrote {out}.")
            return
        model = loading.load(model, **chosen)
    if format == "onnx":
        _export_onnx(model, out, **settings)
    elif format == "diffusers":
        write_for_diffusers(model, out)
        say(f"Wrote {out}. Its README.md has the three lines that load it.")
    else:
        folders.write(model, out, modules.needed(modules.named_in(model.description.to_json())))
        say(f"Wrote {out}.")


def _export_onnx(
    model: Model, out: epath.PathLike, guide: Model | epath.PathLike | None = None, **settings: Any
) -> None:
    if model.description.kind.vocabulary_size:
        raise UserError("An ONNX export has no solver for tokens. Use --format=diffuse.")
    from diffuse.convert.onnx_export import sampler  # It needs the extra.

    weaker = guide if guide is None or isinstance(guide, Model) else loading.load(guide)
    difference = sampler.write(model, out, model.sampler(**settings), weaker)
    unit = "in the data's units" if model.description.is_float else "of 255"
    say(
        f"Wrote {out}. Its samples are the model's to within {difference:.2g} {unit}, and its "
        "README.md has the lines that run it."
    )
