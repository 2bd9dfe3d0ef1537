"""The IMAGES of `edit` and `likelihood`, with the labels and conditions that come with them."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diffuse.cli import pairing, sample_files
from diffuse.cli.commands import condition_flags
from diffuse.cli.pairing import Rows
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

if TYPE_CHECKING:
    from diffuse.conditions import Condition
    from diffuse.models.model import Model


class Given(NamedTuple):
    """`cut_prompts` is set for the data's own captions, which are cut as in training."""

    images: Rows
    labels: list[str] | list[int] | None
    inputs: dict[str, Any]
    cut_prompts: bool


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", metavar="IMAGES", help="an image, NHWC in a .npy, or anything aux.data takes")
    add("--split", default="train", help="the part of a data set to read: train, val, test or all")
    add("--source_column", help="a table's column of paired images (default: conditioning_image)")
    add("--caption_column", help="a table's column of captions (default: text or caption)")
    add("--label_column", help="the column that gives classes, or folders, or none")
    add("--all_images", action="store_true", help="read files named like masks as images too")
    add(
        "--turn_masks",
        choices=["True", "False"],
        help="whether a data set's masks need its EXIF turn",
    )
    add("--ignore_labels", action="store_true", help="use the null class, not the data's labels")
    add("--batch_size", type=int, help="images at once (default: 32 for each device)")


def read(args: argparse.Namespace, model: "Model", upscale: int = 1) -> Given:
    """Reads the first `args.num` images, or all. Flags override what the data says of them."""
    if args.num is not None and args.num < 1:
        raise UserError(f"--num must be at least 1, not {args.num}.")
    if args.ignore_labels and args.labels is not None:
        raise UserError("--labels and --ignore_labels contradict each other. Keep one.")
    flagged = condition_flags.inputs(args, model, partial=True)
    own: dict[str, np.ndarray] = {}
    images, labels = _read_pictures(args, model, upscale), None
    if images is None:
        images, labels, own = _read_data(args, model, flagged, upscale)
    inputs = own | {
        name: pairing.paired(images, rows, args.pair_by).values for name, rows in flagged.items()
    }
    return Given(
        images,
        labels or condition_flags.labels(args, model),
        condition_flags.with_column_names(args, inputs),
        args.cut_prompts or "prompt" in own,
    )


def _read_pictures(args: argparse.Namespace, model: "Model", upscale: int) -> Rows | None:
    """Reads an array, a picture, or a folder that holds nothing else. The rest are data sets."""
    from diffuse.cli import input_files
    from diffuse.data import decoding, storage, tree
    from diffuse.models.validation import checked_images, image_shape

    path, description = files.absolute(args.images), model.description
    names = list(storage.walk(path)) if path.is_dir() else [path.name]
    are_pictures = all("/" not in n and tree.suffix(n) in decoding.IMAGE_SUFFIXES for n in names)
    if not (are_pictures or input_files.is_array(args.images)):
        return None
    if path.is_dir() and (args.split != "train" or args.all_images):
        return None
    if args.split != "train":
        raise UserError(f"{args.images} has no splits. Leave out --split.")
    shape, floats = image_shape(description, upscale), description.is_float
    rows = input_files.images(
        args.images, shape, floats=floats, may_resize=upscale == 1, white=args.white
    )
    if not floats and rows.values.dtype != np.uint8:
        return None  # The reader of data sets knows other ranges.
    values = checked_images(description, rows.values, upscale)[: args.num]
    return dataclasses.replace(rows, values=values)


def _read_data(
    args: argparse.Namespace, model: "Model", flagged: Collection[str], upscale: int
) -> tuple[Rows, list[int] | None, dict[str, np.ndarray]]:
    """Returns the images, and the labels and inputs that no flag overrides."""
    from diffuse.cli import input_files
    from diffuse.conditions import Vector
    from diffuse.data import open_dataset

    description = model.description
    lacking = [c for c in description.conditions if not set(flagged) & set(c.inputs)]
    extra_fields = {field for c in lacking for field in c.fields} - {"image", "label"}
    columns = next((c.columns for c in lacking if isinstance(c, Vector)), ())
    may_resize = upscale == 1 and not input_files.is_array(args.images)
    data = open_dataset(
        args.images,
        image_size=description.image_shape[:2] if may_resize else None,
        channels=None if description.is_float else description.channels,
        split=args.split,
        floats=description.is_float,
        extra_fields=tuple(sorted(extra_fields)),
        source_column=args.source_column,
        vector_columns=(args.vector_columns or columns) if "vector" in extra_fields else (),
        caption_column=args.caption_column,
        label_column=args.label_column,
        white=args.white,
        all_images=args.all_images,
        turn_masks=args.turn_masks and args.turn_masks == "True",
    )
    if "mask" in extra_fields and data.info.mask_ids_vary:
        raise UserError(
            f"The masks of {args.images} are numbered one file at a time, so they cannot be class "
            "maps. Save them as grey PNG files with each class as one value."
        )
    stored = [c for c in lacking if set(c.fields) <= set(data.info.fields) - {"image"}]
    fields = dict.fromkeys(["image", "label", *(field for c in stored for field in c.fields)])
    batch = data.read(range(min(args.num or len(data), len(data))), fields=list(fields))
    labels, has_classes = None, model.class_names and data.info.class_names
    if has_classes and args.labels is None and not args.ignore_labels:
        labels = _by_name(batch["label"], data.info.class_names, model)
    return Rows(batch["image"], data.names or (), args.images), labels, _inputs(stored, batch)


def _inputs(conditions: list["Condition"], batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    randoms = [np.random.default_rng(row) for row in range(len(batch["image"]))]
    return {name: x for c in conditions for name, x in c.from_data(batch, randoms).items()}


def _by_name(labels: np.ndarray, names: tuple[str, ...], model: "Model") -> list[int] | None:
    """Returns the model's number for each of the data's labels."""
    from diffuse.models.labels import label_numbers

    present, places = np.unique(labels, return_inverse=True)
    if (own := [names[label] for label in present]) == [sample_files.NULL_CLASS]:
        return None
    try:
        numbers = label_numbers(own, model.class_names)
    except UserError as error:
        raise UserError(
            f"The data's labels do not fit the model. {error}\nAdd --ignore_labels for the null "
            "class, or give --labels."
        ) from None
    say("note: Each image has the data's own label. --labels or --ignore_labels changes that.")
    return numbers[places].tolist()
