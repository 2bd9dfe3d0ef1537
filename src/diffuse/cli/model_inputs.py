"""Turns a command's flags into a model's labels and inputs, and IMAGES into its examples."""

import argparse
import dataclasses
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from diffuse import kinds
from diffuse.cli import data_flags, input_files
from diffuse.cli.input_files import Rows
from diffuse.cli.sample_files import NULL_CLASS
from diffuse.conditions import Condition, KnownPixels, Vector
from diffuse.data import decoding, open_dataset, storage, volumes
from diffuse.data.query import options_for
from diffuse.errors import UserError
from diffuse.models import validation
from diffuse.models.description import Description
from diffuse.models.sample_request import SampleRequest, label_numbers, make_request, routed
from diffuse.utils import files
from diffuse.utils.progress import say


class Examples(NamedTuple):
    """`cut_prompts` is set for the data's captions, which are cut as in training."""

    images: Rows
    labels: list[str] | list[int] | None
    inputs: dict[str, Any]
    cut_prompts: bool


def request(args: argparse.Namespace, model: Description) -> tuple[SampleRequest, list[str]]:
    """Also returns the files of the sources, or of the masks, that the samples are named after."""
    found = _inputs(args, model)
    if "source" in found and "mask" in found:
        found["mask"] = input_files.paired(found["source"], found["mask"], args.pair_by)
    values = _with_column_names(args, {name: rows.values for name, rows in found.items()})
    names = max((rows.names for rows in found.values()), key=len, default=())
    return make_request(model, _labels(args, model), values, cut_prompts=args.cut_prompts), list(
        names
    )


def examples(args: argparse.Namespace, model: Description, upscale: int = 1) -> Examples:
    """Reads the first `args.num` of IMAGES, or all. Flags override what the data says of them."""
    if args.num is not None and args.num < 1:
        raise UserError(f"--num must be at least 1, not {args.num}.")
    if args.ignore_labels and args.labels is not None:
        raise UserError("--labels and --ignore_labels contradict each other. Keep one.")
    flagged = _inputs(args, model, partial=True)
    images, labels, stored = _plain_examples(args, model, upscale), None, dict[str, np.ndarray]()
    if images is None:
        images, labels, stored = _data_set(args, model, flagged, upscale)
    paired = {k: input_files.paired(images, v, args.pair_by).values for k, v in flagged.items()}
    inputs = _with_column_names(args, stored | paired)
    cut_prompts = args.cut_prompts or "prompt" in stored
    return Examples(images, labels or _labels(args, model), inputs, cut_prompts)


def masks(text: str, model: Description, size: tuple[int, ...], redraw: str | None) -> Rows:
    """Reads the part to redraw."""
    if _are_scans(text, model) and not redraw:
        found = input_files.scans(text, size, are_masks=True)
        return dataclasses.replace(found, values=found.values > 0)
    is_sequence = model.kind.axes in (("time",), ("time", "channels"))
    if is_sequence and not input_files.is_array(text):
        return Rows(_positions(text, model.image_shape[0]))
    if not input_files.is_array(text):
        kinds.require_images(model.kind, f"A mask such as {text}", "Give a .npy of booleans")
        return input_files.masks(text, size, redraw)
    if redraw:
        raise UserError(f"--redraw is for image files. Save {text} with True where to redraw.")
    return Rows(input_files.array(text))


def _positions(text: str, length: int) -> np.ndarray:
    """Marks places such as `0,4:8,10:`, which count from 0 and leave out each range's end."""
    marked = np.zeros(length, bool)
    for part in text.split(","):
        found = re.fullmatch(r"\s*(?:(\d+)|(\d*):(\d*))\s*", part)
        first = int(found[1] or found[2] or 0) if found else length
        stop = int(found[3] or length) if found and not found[1] else first + 1
        if not first < stop <= length:
            raise UserError(
                f"--mask={text} must be positions below {length:,}, such as 0,4:8, or a .npy of "
                "booleans."
            )
        marked[first:stop] = True
    return marked


def _are_scans(text: str, model: Description) -> bool:
    return isinstance(model.kind, kinds.Volume) and not input_files.is_array(text)


def _labels(args: argparse.Namespace, model: Description) -> list[str] | None:
    if args.labels is None:
        return None
    if args.labels in model.class_names:  # A name may itself hold a comma.
        return [args.labels]
    return [label.strip() for label in args.labels.split(",") if label.strip()]


def _flagged(args: argparse.Namespace) -> dict[str, tuple[str, Any]]:
    """Returns the flag that gives each input, and its text."""
    found: dict[str, tuple[str, Any]] = {}
    for name, flag, text in [
        ("source", "--source", args.source),
        ("mask", "--mask", args.mask),
        ("vectors", "--vector", args.vector),
        ("vectors", "--vectors", args.vectors),
        ("prompt", "--prompt", args.prompt),
        ("prompt", "--prompts", args.prompts),
        ("negative_prompt", "--negative_prompt", args.negative_prompt),
        *((name, f"--input {name}", text) for name, text in args.input),
    ]:
        if text is not None and name in found:
            raise UserError(f"{found[name][0]} and {flag} both give `{name}`. Keep one.")
        if text is not None:
            found[name] = flag, text
    return found


def _inputs(args: argparse.Namespace, model: Description, partial: bool = False) -> dict[str, Rows]:
    found, redraw = {}, args.redraw
    for name, (condition, (flag, text)) in routed(model, _flagged(args), partial=partial).items():
        if name in ("prompt", "negative_prompt"):
            texts = input_files.prompts(text) if flag == "--prompts" else text
            found[name] = Rows(np.array(texts, object))
            continue
        shape = condition.input_shape(name)
        if name == "mask" and isinstance(condition, KnownPixels):
            found[name], redraw = masks(text, model, shape, redraw), None
        elif flag == "--vectors" or (flag != "--vector" and input_files.is_array(text)):
            found[name] = input_files.array_rows(text)
        elif name not in ("source", "mask"):
            found[name] = Rows(_numbers(flag, text, shape))
        elif _are_scans(text, model):
            normalise = options_for(model.kind, model.image_shape)["normalise"]
            found[name] = input_files.scans(
                text, shape, are_masks=name == "mask", normalise=normalise
            )
        else:
            kinds.require_images(model.kind, f"A {name} such as {text}", "Give a .npy")
            # A photo is cropped as in training. A smaller copy of it must be just that.
            options = {"floats": model.is_float, "may_resize": shape[:2] == model.image_size}
            found[name] = (
                input_files.class_maps(text, shape)
                if name == "mask"
                else input_files.images(text, shape, white=args.white, **options)
            )
    if redraw:
        raise UserError("--redraw goes with a --mask that marks what to redraw. Leave it out.")
    return found


def _numbers(flag: str, text: str, shape: tuple[int, ...]) -> np.ndarray:
    """`--vector` is one row. `--input` may list the numbers of several examples."""
    try:
        values = np.array([float(part) for part in text.split(",")])
    except ValueError:
        file = "" if flag == "--vector" else ", or a .npy file"
        raise UserError(f"{flag} takes numbers with commas between{file}, not {text!r}.") from None
    if flag == "--vector":
        return values[None]
    if len(values) % np.prod(shape, dtype=int):
        raise UserError(
            f"{flag} has {len(values)} numbers, and each example takes {np.prod(shape)}. Give "
            "that many for each."
        )
    return values.reshape(-1, *shape)


def _with_column_names(args: argparse.Namespace, given: dict[str, np.ndarray]) -> dict[str, Any]:
    """Names the vectors' numbers, so that the model finds its columns among them."""
    if not (columns := args.vector_columns):
        return given
    vectors = given.get("vectors", np.empty(0))
    if vectors.ndim == len(columns) == 1:
        vectors = vectors[:, None]
    if not vectors.size or not vectors.shape[-1:] == (len(columns),) == (len(set(columns)),):
        raise UserError("--vector_columns must name each number of the vectors once.")
    return given | {"vectors": dict(zip(columns, vectors.T, strict=True))}


def _plain_examples(args: argparse.Namespace, model: Description, upscale: int) -> Rows | None:
    """Reads an array, an image, or a folder of nothing but images. The rest are data sets."""
    path, is_array = files.absolute(args.images), input_files.is_array(args.images)
    names = list(storage.walk(path)) if path.is_dir() else [path.name]
    are_images = all("/" not in n and storage.suffix(n) in decoding.IMAGE_SUFFIXES for n in names)
    needs_reader = path.is_dir() and (args.split != "train" or args.all_images)
    if isinstance(model.kind, kinds.Video):
        are_images = False  # A GIF is a clip.
    if not (are_images or is_array) or needs_reader:
        return None
    if args.split != "train":
        raise UserError(f"{args.images} has no splits. Leave out --split.")
    if is_array:
        rows = input_files.array_rows(args.images)
        if _needs_fitting(rows.values.shape, model):
            return None
        if getattr(model.kind, "normalised", False) and not storage.has_near_an_end(
            path, kinds.SAMPLE_MARK
        ):
            values = validation.checked_images(model, rows.values)[: args.num]
            rows = Rows(np.stack([volumes.fitted(v, v.shape[:3], normalise=True) for v in values]))
    else:
        kinds.require_images(model.kind, f"Reading {args.images}", "Give data of that kind")
        shape, floats = validation.image_shape(model, upscale), model.is_float
        rows = input_files.images(
            args.images, shape, floats=floats, may_resize=upscale == 1, white=args.white
        )
    if not model.is_float and rows.values.dtype != np.uint8:
        return None  # The reader of data sets knows other ranges.
    values = validation.checked_images(model, rows.values, upscale)[: args.num]
    return dataclasses.replace(rows, values=values)


def _needs_fitting(stored: tuple[int, ...], model: Description) -> bool:
    """Whether an array holds longer recordings, or several volumes or clips of another size."""
    shape, options = model.image_shape, options_for(model.kind, model.image_shape)
    forms = {shape, shape[:-1]} if shape[-1] == 1 else {shape}
    if model.is_image or forms & {stored, stored[1:]}:
        return False
    if options["length"]:
        return len(stored) >= len(shape) - 1 and max(stored[:2]) >= options["length"]
    return bool(options["image_size"]) and len(stored) > len(shape)


def _data_set(
    args: argparse.Namespace, model: Description, flagged: Collection[str], upscale: int
) -> tuple[Rows, list[int] | None, dict[str, np.ndarray]]:
    """Returns the examples, and the labels and inputs that no flag overrides."""
    lacking: list[Condition] = [c for c in model.conditions if not set(flagged) & set(c.inputs)]
    extra_fields = {field for c in lacking for field in c.fields} - {"image", "label"}
    columns = next((c.columns for c in lacking if isinstance(c, Vector)), ())
    options = options_for(model.kind, model.image_shape) | data_flags.given(args)
    if model.is_image and (upscale != 1 or input_files.is_array(args.images)):
        options["image_size"] = None
    data = open_dataset(
        args.images,
        kind=model.kind,
        channels=None if model.is_float and not options["length"] else model.channels,
        split=args.split,
        floats=model.is_float,
        extra_fields=tuple(sorted(extra_fields)),
        source_column=args.source_column,
        vector_columns=(args.vector_columns or columns) if "vector" in extra_fields else (),
        caption_column=args.caption_column,
        label_column=args.label_column,
        white=args.white,
        all_images=args.all_images,
        turn_masks=args.turn_masks and args.turn_masks == "True",
        **options,
    )
    if "mask" in extra_fields and data.info.mask_ids_vary:
        raise UserError(
            f"The masks of {args.images} are numbered one file at a time, so they cannot be class "
            "maps. Save them as grey PNG files with each class as one value."
        )
    stored = [c for c in lacking if set(c.fields) <= set(data.info.fields) - {"image"}]
    fields = dict.fromkeys(["image", "label", *(field for c in stored for field in c.fields)])
    rows = range(min(args.num or len(data), len(data)))
    batch, randoms = data.read(rows, fields=list(fields)), list(map(np.random.default_rng, rows))
    inputs = {name: x for c in stored for name, x in c.from_data(batch, randoms).items()}
    labels, has_classes = None, model.class_names and data.info.class_names
    if has_classes and args.labels is None and not args.ignore_labels:
        labels = _by_name(batch["label"], data.info.class_names, model)
    return Rows(batch["image"], data.names or (), args.images), labels, inputs


def _by_name(labels: np.ndarray, names: tuple[str, ...], model: Description) -> list[int] | None:
    """Returns the model's number for each of the data's labels."""
    present, places = np.unique(labels, return_inverse=True)
    if (used := [names[label] for label in present]) == [NULL_CLASS]:
        return None
    try:
        numbers = label_numbers(used, model.class_names)
    except UserError as error:
        raise UserError(
            f"The data's labels do not fit the model. {error}\nAdd --ignore_labels for the null "
            "class, or give --labels."
        ) from None
    say("note: Each example keeps the data's label. --labels or --ignore_labels changes that.")
    return numbers[places].tolist()
