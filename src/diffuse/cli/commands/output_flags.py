"""What `sample` and `edit` check before they write to `--out`."""

import argparse
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
from etils import epath

from diffuse.cli import overwriting, sample_files
from diffuse.errors import UserError
from diffuse.utils import files

if TYPE_CHECKING:
    from diffuse.models.model import Model


def path(args: argparse.Namespace, images: str | None = None) -> epath.Path:
    inputs = images, args.mask, args.source, args.vectors, args.prompts, args.noise
    overwriting.check("--out", args.out, inputs, models=(args.model, args.guide))
    out = files.absolute(args.out)
    sample_files.check(out)
    if args.show_classes and out.suffix.lower() != ".png":
        raise UserError("--show_classes labels a grid. Give --out=FILE.png, or leave it out.")
    return out


def contents(
    args: argparse.Namespace, model: "Model", prompts: Iterable[str], stems: Sequence[str]
) -> sample_files.Contents:
    from diffuse.models.validation import is_latent

    if args.show_classes and not model.class_names:
        raise UserError("This model has no classes. Leave out --show_classes.")
    return sample_files.Contents(
        scale=model.description.scale,
        is_latent=is_latent(model.description),
        class_names=model.class_names,
        show_classes=args.show_classes,
        prompts=list(prompts),
        stems=stems,
    )


def check_finite(x: npt.ArrayLike, what: str) -> None:
    if not np.isfinite(x).all():
        raise UserError(
            f"The {what} hold NaN or infinity, so nothing was written. Try less guidance, "
            "more steps or an earlier checkpoint, and check any --noise."
        )
