"""`diffuse import` of a diffusers pipeline."""

import argparse
import re

from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

_CHECKPOINT = re.compile(r".*\.(pt|pth|bin|ckpt|pkl|npz|safetensors)")
_MANY_STEPS = 100


def is_meant(args: argparse.Namespace) -> bool:
    """Takes a folder for a pipeline, and what may be a hub name, unless a --format is given."""
    path = files.absolute(args.file)
    if args.format is not None:
        return path.is_dir() and (path / "model_index.json").exists()
    return path.is_dir() or not (path.exists() or _CHECKPOINT.fullmatch(args.file))


def run(args: argparse.Namespace) -> None:
    flags = {name for name, value in vars(args).items() if value is not None}
    if flags := flags - {"file", "out", "scaling_factor"}:
        raise UserError(
            f"A diffusers pipeline states its own settings, so leave out --{min(flags)}."
        )

    # JAX loads here, so that --help is quick.
    from diffuse.convert.diffusers_import import import_pipeline
    from diffuse.models import export

    model = import_pipeline(args.file, args.scaling_factor)
    export.write(model, args.out, {}, imported=True)
    description, steps = model.description, model.description.sampler.steps
    say(
        f"Wrote {args.out}: a {type(description.network).__name__} for "
        f"{'×'.join(map(str, description.image_shape))} images, with "
        f"{len(description.class_names) or 'no'} classes. It samples as its pipeline does, in "
        f"{steps} steps." + " --solver=ddim --steps=20 is quicker." * (steps > _MANY_STEPS)
    )
