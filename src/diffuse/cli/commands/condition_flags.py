"""The flags that give a model its conditions."""

import argparse
from typing import TYPE_CHECKING, Any

import numpy as np

from diffuse.cli import pairing
from diffuse.cli.commands import prompt_flags
from diffuse.cli.pairing import Rows
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.models.model import Model
    from diffuse.models.sample_request import SampleRequest


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("conditions (each is repeated in turn)")
    add = group.add_argument
    add("--labels", help="class numbers or names such as 0,3 (default: all)")
    add("--source", metavar="PATH", help="an image, a folder of them, or NHWC in a .npy")
    add("--mask", metavar="PATH", help="the same, of class maps or of masks, white where to draw")
    add(
        "--redraw",
        choices=["white", "black", "transparent", "opaque"],
        help="the part of a mask to draw (default: white, or a hole erased from a photo)",
    )
    add(
        "--pair_by",
        choices=["name", "order"],
        default="name",
        help="how folders of images, masks and sources are paired (default: name)",
    )
    add("--white", type=_positive, help="the pictures' value for white, such as 4095 for 12 bits")
    add("--vector", metavar="0.5,2", help="one vector, in the data's own units")
    add("--vectors", metavar="FILE.npy", help="a vector in each row")
    add(
        "--vector_columns",
        type=_names,
        default=(),
        metavar="A,B",
        help="the names of the vectors' numbers, in your order (default: the model's)",
    )
    prompt_flags.add_to(group)


def asked(args: argparse.Namespace, model: "Model") -> tuple["SampleRequest", Rows | None]:
    """Also returns the source, or the masks, that the samples are named after."""
    from diffuse.models.sample_request import ask

    found = inputs(args, model)
    if "source" in found and "mask" in found:
        found["mask"] = pairing.paired(found["source"], found["mask"], args.pair_by)
    values = with_column_names(args, {name: rows.values for name, rows in found.items()})
    request = ask(model.description, labels(args, model), values, cut_prompts=args.cut_prompts)
    pictures = [found[name] for name in ("source", "mask") if name in found]
    return request, max(pictures, key=lambda rows: len(rows.names), default=None)


def count(args: argparse.Namespace, found: "SampleRequest") -> int | None:
    """Returns the number of samples that a file or a folder sets, if one is given."""
    return found.count if args.source or args.mask or args.vectors or args.prompts else None


def labels(args: argparse.Namespace, model: "Model") -> list[str] | None:
    if args.labels is None:
        return None
    if args.labels in model.class_names:  # A name may itself hold a comma.
        return [args.labels]
    return [label.strip() for label in args.labels.split(",") if label.strip()]


def inputs(args: argparse.Namespace, model: "Model", *, partial: bool = False) -> dict[str, Rows]:
    """Reads the files that the flags name."""
    from diffuse.cli import input_files
    from diffuse.conditions import KnownPixels
    from diffuse.models.sample_request import routed

    if args.vector is not None and args.vectors is not None:
        raise UserError("--vector and --vectors both give the vectors. Keep one.")
    texts = {"source": args.source, "mask": args.mask, "vectors": args.vectors or args.vector}
    texts |= {"prompt": prompt_flags.prompts(args), "negative_prompt": args.negative_prompt}
    found, redraw = {}, args.redraw
    for name, (condition, text) in routed(model.description, texts, partial=partial).items():
        shape = condition.input_shape(name)
        if not shape:
            found[name] = Rows(np.array(text, object))
        elif name == "vectors":
            found[name] = Rows(input_files.array(text) if args.vectors else _numbers(text)[None])
        elif name == "mask" and isinstance(condition, KnownPixels):
            found[name], redraw = input_files.masks(text, shape, redraw), None
        elif name == "mask":
            found[name] = input_files.class_maps(text, shape)
        else:
            # A photo is cropped as in training. A smaller copy of it must be just that.
            may_resize = shape[:2] == model.description.image_shape[:2]
            found[name] = input_files.images(
                text,
                shape,
                floats=model.description.is_float,
                may_resize=may_resize,
                white=args.white,
            )
    if redraw:
        raise UserError("--redraw goes with a --mask that marks what to draw. Leave it out.")
    return found


def with_column_names(args: argparse.Namespace, given: dict[str, np.ndarray]) -> dict[str, Any]:
    """Names the vectors' numbers, so that the model finds its own among them."""
    if not (columns := args.vector_columns):
        return given
    vectors = given.get("vectors", np.empty(0))
    if vectors.ndim == len(columns) == 1:
        vectors = vectors[:, None]
    if (
        not vectors.size
        or vectors.shape[-1:] != (len(columns),)
        or len(set(columns)) < len(columns)
    ):
        raise UserError("--vector_columns must name each number of the vectors once.")
    return given | {"vectors": dict(zip(columns, vectors.T, strict=True))}


def _positive(text: str) -> float:
    if not 0 < float(text) < np.inf:
        raise argparse.ArgumentTypeError(f"give a positive number, not {text!r}")
    return float(text)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _numbers(text: str) -> np.ndarray:
    try:
        return np.array([float(part) for part in text.split(",")])
    except ValueError:
        raise UserError(f"--vector takes numbers with commas between, not {text!r}.") from None
