"""The flags that give a model its conditions."""

import argparse
from typing import TYPE_CHECKING

import numpy as np

from diffuse.cli.commands import prompt_flags
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.models.conditioning import Asked
    from diffuse.models.model import Model


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("conditions (each is repeated in turn)")
    add = group.add_argument
    add("--labels", help="class numbers or names such as 0,3 (default: all)")
    add("--source", metavar="PATH", help="an image, a folder of them, or NHWC in a .npy")
    add("--mask", metavar="PATH", help="the same, of class maps or of masks that mark what to draw")
    add("--vector", metavar="0.5,2", help="one vector, in the data's own units")
    add("--vectors", metavar="FILE.npy", help="a vector in each row")
    prompt_flags.add_to(group)


def asked(args: argparse.Namespace, model: "Model") -> "Asked":
    from diffuse.models.conditioning import ask

    return ask(model.description, labels(args, model), inputs(args, model))


def count(args: argparse.Namespace, found: "Asked") -> int | None:
    """Returns the number of samples that a file or a folder sets, if one is given."""
    return found.count if args.source or args.mask or args.vectors or args.prompts else None


def labels(args: argparse.Namespace, model: "Model") -> list[str] | None:
    if args.labels is None:
        return None
    if args.labels in model.class_names:  # A name may itself hold a comma.
        return [args.labels]
    return [label.strip() for label in args.labels.split(",") if label.strip()]


def inputs(
    args: argparse.Namespace, model: "Model", *, partial: bool = False
) -> dict[str, np.ndarray]:
    """Reads the files that the flags name, as `Model.sample` takes them."""
    from diffuse.cli import input_files
    from diffuse.models.conditioning import routed

    if args.vector is not None and args.vectors is not None:
        raise UserError("--vector and --vectors both give the vectors. Keep one.")
    texts = {"source": args.source, "mask": args.mask, "vectors": args.vectors or args.vector}
    texts |= {"prompt": prompt_flags.prompts(args), "negative_prompt": args.negative_prompt}
    found = {}
    for name, (condition, text) in routed(model.description, texts, partial=partial).items():
        shape = condition.input_shape(name)
        if not shape:
            found[name] = np.array(text, object)
        elif name == "vectors":
            found[name] = input_files.array(text) if args.vectors else _numbers(text)[None]
        elif name == "mask":
            found[name] = input_files.masks(text, shape, are_classes=condition.inputs == (name,))
        else:
            # A photo is cropped as in training. A smaller copy of it must be just that.
            may_resize = shape[:2] == model.description.image_shape[:2]
            floats = model.description.is_float
            found[name] = input_files.images(text, shape, floats=floats, may_resize=may_resize)
    return found


def _numbers(text: str) -> np.ndarray:
    try:
        return np.array([float(part) for part in text.split(",")])
    except ValueError:
        raise UserError(f"--vector takes numbers with commas between, not {text!r}.") from None
