"""The IMAGES of `edit` and `likelihood`, with the labels and conditions that come with them."""

import argparse
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from diffuse import files
from diffuse.cli.commands import condition_flags
from diffuse.errors import UserError
from diffuse.progress import say

if TYPE_CHECKING:
    from diffuse.conditions import Condition
    from diffuse.models.model import Model


class Given(NamedTuple):
    """`files` names each image, if IMAGES is a picture or a plain folder of them."""

    images: np.ndarray
    labels: list[str] | list[int] | None
    inputs: dict[str, np.ndarray]
    files: list[str] | None = None


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", metavar="IMAGES", help="an image, NHWC in a .npy, or anything aux.data takes")
    add("--split", default="train", help="the part of a data set to read: train or val")
    add("--source_column", help="a table's column of paired images (default: conditioning_image)")
    add("--vector_columns", default=(), help="a table's numeric columns, as in mass,spin")
    add("--ignore_labels", action="store_true", help="use the null class, not the data's labels")
    add("--batch_size", type=int, help="images at once (default: 32 for each device)")


def read(args: argparse.Namespace, model: "Model", upscale: int = 1) -> Given:
    """Reads the first `args.num` images, or all. Flags override what the data says of them."""
    from diffuse.cli import input_files
    from diffuse.models.given import checked_images, image_shape

    if args.num is not None and args.num < 1:
        raise UserError(f"--num must be at least 1, not {args.num}.")
    if args.ignore_labels and args.labels is not None:
        raise UserError("--labels and --ignore_labels contradict each other. Keep one.")
    shape, floats = image_shape(model.description, upscale), model.description.is_float
    labels = condition_flags.labels(args, model)
    inputs = condition_flags.inputs(args, model, partial=True)
    names = _picture_names(args.images)
    is_array = args.images.lower().endswith(".npy")
    if (names or is_array) and args.split != "train":
        raise UserError(f"{args.images} has no splits. Leave out --split.")
    if names or is_array:
        images = input_files.images(args.images, shape, floats=floats, may_resize=upscale == 1)
        if floats or images.dtype == np.uint8:  # The reader of data sets knows other ranges.
            images = checked_images(model.description, images, upscale)[: args.num]
            return Given(images, labels, inputs, names and names[: args.num])
    return _read_data(
        args, model, Given(np.empty(0), labels, inputs), upscale == 1 and not is_array
    )


def warn_of_order(args: argparse.Namespace, given: Given) -> None:
    if given.files or args.images.lower().endswith((".npy", ".npz")):
        return
    for text in (args.mask, args.source):
        if text and files.absolute(text).is_dir():
            say(
                f"warning: {text} is read with 2.png before 10.png, and a data set with 10.png "
                "first. To pair them, pad the numbers with zeros, or use plain folders."
            )


def _picture_names(text: str) -> list[str] | None:
    """Returns the files of a picture, or of a folder that holds nothing else."""
    from diffuse.cli import input_files
    from diffuse.data import decoding, storage, tree

    path = files.absolute(text)
    names = list(storage.walk(path)) if path.is_dir() else [path.name]
    if names and all("/" not in n and tree.suffix(n) in decoding.IMAGE_SUFFIXES for n in names):
        return [found.name for found in input_files.paths(text)]
    return None


def _read_data(args: argparse.Namespace, model: "Model", flagged: Given, may_resize: bool) -> Given:
    from diffuse.data import open_dataset

    description = model.description
    lacking = [c for c in description.conditions if not flagged.inputs.keys() & set(c.inputs)]
    extra_fields = {field for c in lacking for field in c.fields} - {"image", "label"}
    data = open_dataset(
        args.images,
        image_size=description.image_shape[:2] if may_resize else None,
        channels=None if description.is_float else description.channels,
        split=args.split,
        floats=description.is_float,
        extra_fields=tuple(sorted(extra_fields)),
        source_column=args.source_column,
        vector_columns=args.vector_columns,
    )
    if "mask" in extra_fields and data.info.mask_ids_vary:
        raise UserError(
            f"The masks of {args.images} are numbered one file at a time, so they cannot be class "
            "maps. Save them as grey PNG files with each class as one value."
        )
    stored = [c for c in lacking if set(c.fields) <= set(data.info.fields) - {"image"}]
    fields = dict.fromkeys(["image", "label", *(field for c in stored for field in c.fields)])
    batch = data.read(range(min(args.num or len(data), len(data))), fields=list(fields))
    labels = flagged.labels
    if labels is None and model.class_names and data.info.class_names and not args.ignore_labels:
        labels = _by_name(batch["label"], data.info.class_names, model)
    return Given(batch["image"], labels, _inputs(stored, batch) | flagged.inputs)


def _inputs(conditions: list["Condition"], batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    randoms = [np.random.default_rng(row) for row in range(len(batch["image"]))]
    return {name: x for c in conditions for name, x in c.from_data(batch, randoms).items()}


def _by_name(labels: np.ndarray, names: tuple[str, ...], model: "Model") -> list[int] | None:
    """Returns the model's number for each of the data's labels, if it knows them all."""
    from diffuse.models.labels import label_numbers

    present, places = np.unique(labels, return_inverse=True)
    try:
        numbers = label_numbers([names[label] for label in present], model.class_names)
    except UserError as error:
        say(f"warning: The data's labels are not used. {error}")
        return None
    say("note: Each image has the data's own label. --labels or --ignore_labels changes that.")
    return numbers[places].tolist()
