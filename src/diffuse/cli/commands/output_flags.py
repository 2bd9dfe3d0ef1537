"""What `sample` and `edit` check before they write to `--out`."""

import argparse
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
from etils import epath

from diffuse import files
from diffuse.cli import sample_files
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.models.model import Model


def path(args: argparse.Namespace) -> epath.Path:
    out = files.absolute(args.out)
    sample_files.check(out)
    if args.show_classes and out.suffix.lower() != ".png":
        raise UserError("--show_classes labels a grid. Give --out=FILE.png, or leave it out.")
    return out


def shown_classes(args: argparse.Namespace, model: "Model") -> tuple[str, ...]:
    if args.show_classes and not model.class_names:
        raise UserError("This model has no classes. Leave out --show_classes.")
    return model.class_names if args.show_classes else ()


def check_finite(x: npt.ArrayLike, what: str) -> None:
    if not np.isfinite(x).all():
        raise UserError(
            f"The {what} hold NaN or infinity, so nothing was written. Try less guidance, "
            "more steps or an earlier checkpoint, and check any --noise."
        )
