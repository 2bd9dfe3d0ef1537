"""Tells from a name or path what kind of data it is, and opens it."""

import contextlib
import fnmatch
import itertools
import math
import os
import posixpath
import re
from collections.abc import Sequence

import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.data import (
    account,
    captions,
    classes,
    decoding,
    layout,
    prepared_tokens,
    segmenting,
    shards,
    splits,
    storage,
    table_files,
)
from diffuse.data import floats as float_data
from diffuse.data.dataset import ENCODED_FIELDS, OWN_MASKS, STANDARD_FIELDS, Dataset, Query
from diffuse.data.encoded import open_image_files
from diffuse.data.sources import (
    arrays,
    captioned_shapes,
    folders,
    multi_object,
    random_fields,
    scenes,
    synthetic,
    tars,
    tfds,
)
from diffuse.data.survey import ImageFiles
from diffuse.data.tree import suffix
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

_EMBEDDED = {"fashion_mnist": "fashion_mnist_10k.npz"}
_SHARD_SUFFIXES = (*tars.SUFFIXES, ".parquet")
_MOST_PREVIEWS = 20
_KINDS = "a folder, a zip, tar or Parquet files, a .npz or .npy, tfds:NAME, or fashion_mnist"


def open_dataset(
    spec: str,
    *,
    kind: kinds.Kind | str = kinds.Image(),
    image_size: int | tuple[int, ...] | None = None,
    channels: int | None = None,
    split: str = "train",
    on_error: str = "stop",
    masks: str | None = None,
    floats: bool = False,
    extra_fields: Sequence[str] = (),
    source_column: str | None = None,
    vector_columns: Sequence[str] = (),
    caption_column: str | None = None,
    caption_template: str | None = None,
    label_column: str | None = None,
    white: float | None = None,
    all_images: bool = False,
    turn_masks: bool | None = None,
) -> Dataset:
    """Opens a data set, checks that all of it can be read, and says what was understood.

    Args:
        spec: A path, a pattern of shards, `fashion_mnist`, `scenes`, `random_fields`,
            `captioned_shapes`, `tfds:NAME` or `synthetic:HxWxC:CLASSES`.
        kind: What an example is. Any but an image is read as it is stored, as float32.
        image_size: A side, or (height, width), for ADM's centre crop. By default the images' own
            size, if they all have the same.
        channels: By default 1 for grey files, 3 if any is in colour, and an array's own count.
        split: `val` opens the held-out part, or raises `MissingSplitError`. `all` opens every part.
        on_error: `stop` at an unreadable image, or `skip` it.
        masks: Where the `mask` field comes from: `data`, `grid:N`, `felzenszwalb[:SCALE:MIN_SIZE]`,
            or `auto`, which is the data's own if it has any and else `felzenszwalb`.
        floats: Gives `image` and `source` as float32 in the data's own units, and not as uint8.
        extra_fields: Opens `source` (a paired image), `vector` and `text` (a tuple of captions), if
            the data has them. With `mask`, the data's masks are read as class maps. Any other
            name opens the array or the numeric column of that name.
        source_column: A table's column of paired images, if it is not `conditioning_image`.
        vector_columns: A table's numeric columns, which make `vector` in this order.
        caption_column: The column of captions, if it is not `text` or `caption`.
        caption_template: The caption of each image that has none, with `{}` for its class name.
        label_column: The column, JSON key or array that gives the classes, if it is not named as
            a label. `folders` takes the first level of folders, and `none` gives no classes.
        white: The stored value that becomes white, such as 4095 for 12 bits in 16-bit files.
        all_images: Reads pictures as examples even if they are named like masks.
        turn_masks: Whether masks and paired images with no EXIF orientation take their image's.
    """
    spec = os.fspath(spec)
    if not spec:
        raise UserError(f"No data is named. Give {_KINDS}.")
    if on_error not in ("stop", "skip"):
        raise UserError(f"on_error is {on_error!r}. It must be 'stop' or 'skip'.")
    if channels is not None and not _is_count(channels):
        raise UserError(f"channels is {channels!r}. It must be a positive whole number.")
    if white is not None and not (isinstance(white, int | float) and 0 < white < math.inf):
        raise UserError(f"white is {white!r}. It must be a positive number.")
    if not isinstance(all_images, bool) or not isinstance(turn_masks, bool | None):
        raise UserError("all_images and turn_masks must be True or False.")
    extra_fields = [extra_fields] if isinstance(extra_fields, str) else extra_fields
    for field in extra_fields:
        if not isinstance(field, str) or not field or field in ENCODED_FIELDS:
            raise UserError(
                f"A field cannot be called {field!r}. Choose a name other than "
                f"{', '.join(ENCODED_FIELDS)}, which prepared latents and features have."
            )
        if field.endswith("s") and field[:-1] in STANDARD_FIELDS:
            raise UserError(f"extra_fields has {field!r}. List {field[:-1]}, in the singular.")
    kind = kinds.named(kind)
    if not isinstance(kind, kinds.Image):
        floats, turn_masks = True, False
        made_masks = None if masks == OWN_MASKS else masks
        for setting, given in ("image_size", image_size), ("masks", made_masks), ("white", white):
            if given is not None:
                raise UserError(
                    f"{setting} is {given!r}, which is for images. Examples of "
                    f"({', '.join(kind.axes)}) are read as they are stored, so set it to None."
                )
    if isinstance(vector_columns, str):
        vector_columns = [column.strip() for column in vector_columns.split(",")]
    query = Query(
        spec,
        _size(image_size),
        channels,
        str(split),
        on_error == "skip",
        floats=floats,
        extra_fields=tuple(extra_fields),
        source_column=source_column,
        vector_columns=tuple(vector_columns),
        caption_column=caption_column,
        label_column=None if label_column is None else str(label_column),
        white=white,
        all_images=all_images,
        turn_masks=turn_masks,
        wants_masks=masks in ("auto", OWN_MASKS) or "mask" in extra_fields,
        kind=kind,
    )
    for setting, value, field, fix in (
        ("source_column", source_column, "source", "train with --cfg=paired"),
        ("vector_columns", vector_columns, "vector", "train with --cfg=fields"),
        ("caption_column", caption_column, "text", "train with --cfg=text"),
        ("caption_template", caption_template, "text", "train with --cfg=text"),
    ):
        if value and field not in extra_fields:
            raise UserError(
                f"{setting} is set, and nothing reads the field {field!r}. Leave it unset, {fix}, "
                "or add that field to extra_fields."
            )
    if caption_template is not None:
        captions.check_template(caption_template)
    if masks is not None:
        segmenting.check_recipe(masks)
    opened = _open(spec, query)
    _check_columns_were_read(opened, query)
    dataset = opened.with_captions(None)
    if masks is not None:
        dataset = segmenting.with_masks(dataset, masks)
    if floats and not dataset.info.floats:
        dataset = float_data.from_bytes(dataset)
    if "text" in extra_fields:
        dataset = captions.completed(dataset, opened.captions, caption_template)
    say(_summary(dataset, query.account))
    return dataset


def _check_columns_were_read(dataset: Dataset, query: Query) -> None:
    columns = query.source_column, query.vector_columns, query.caption_column
    for field, named in zip(("source", "vector", "text"), columns, strict=True):
        if named and field not in dataset.info.fields:
            raise UserError(
                f"{query.name} has no table to take {named!r} from. Columns belong to Parquet "
                "files, or to a table such as metadata.csv whose rows name the images."
            )
    if query.label_column == "none":
        is_missed = bool(dataset.info.class_names)
    else:  # A held-out split may well have no labels.
        is_missed = query.split in ("train", splits.ALL) and not query.account.found_label_column
    if query.label_column and is_missed:
        raise UserError(
            f"label_column is {query.label_column!r}, which {query.name} does not offer. Check "
            "the name, or leave it unset."
        )


def _summary(dataset: Dataset, found: account.Account) -> str:
    info, names = dataset.info, dataset.info.class_names
    noun = "image" if isinstance(info.kind, kinds.Image) else "example"
    shape = "×".join(map(str, info.image_shape))
    skipped = f", {info.skipped:,} skipped" if info.skipped else ""
    labels = f"{len(names):,} class{'es' * (len(names) != 1)} ({account.some(names)})"
    others = f" (not {account.some(found.other_splits)})" if found.other_splits else ""
    details = [
        f"split {found.split}{others}" if found.split else "no splits",
        f"fields {', '.join(field for field in info.fields if names or field != 'label')}",
        *([f"values {found.values}"] if "image" in info.fields else []),
        *([captions.summary(dataset.captions)] if dataset.captions else []),
        *(f"{what} not read" for what in found.unread),
    ]
    return (
        f"Data      {info.name}: {account.counted(len(dataset), noun)} of {shape}{skipped}, "
        f"{labels if names else 'no labels'}\n          {'; '.join(details)}"
    )


def stored_extra_fields(spec: str) -> tuple[str, ...]:
    """Returns those to ask for to get all that the data has, and none that is made on request."""
    is_generated = spec.partition(":")[0] in (scenes.NAME, "synthetic")
    return () if is_generated else ("source", "vector", "text")


def _open(spec: str, query: Query) -> Dataset:
    if spec.partition(":")[0] in (
        *_EMBEDDED,
        scenes.NAME,
        random_fields.NAME,
        captioned_shapes.NAME,
        "tfds",
    ):
        query.require_images()
    if spec in _EMBEDDED:
        return arrays.open_arrays(epath.Path(__file__).parent / "embedded" / _EMBEDDED[spec], query)
    if spec.partition(":")[0] == scenes.NAME:
        return scenes.open_scenes(spec, query)
    if spec.partition(":")[0] == random_fields.NAME:
        return random_fields.open_random_fields(spec, query)
    if spec.partition(":")[0] == captioned_shapes.NAME:
        return captioned_shapes.open_captioned_shapes(spec, query)
    if spec.startswith("synthetic:"):
        return synthetic.open_synthetic(spec, query)
    if spec.startswith("tfds:"):
        return open_image_files(tfds.tfds_images(spec.removeprefix("tfds:"), query), query)
    found = _open_path(files.absolute(spec), query)
    return found if isinstance(found, Dataset) else open_image_files(found, query)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) > 0


def _size(image_size: int | tuple[int, ...] | None) -> tuple[int, int] | None:
    if image_size is None:
        return None
    sides = image_size if isinstance(image_size, tuple | list) else (image_size, image_size)
    if len(sides) != 2 or not all(map(_is_count, sides)):
        raise UserError(
            f"The image size is {image_size!r}. It must be a positive whole number, or a pair "
            "(height, width)."
        )
    if sides[0] * sides[1] > decoding.MAX_PIXELS:
        raise UserError(f"The image size {image_size} is past {decoding.MAX_PIXELS:,} pixels.")
    return int(sides[0]), int(sides[1])


def _open_path(path: epath.Path, query: Query) -> Dataset | ImageFiles:
    name = path.name.lower()
    if path.is_dir():
        return _open_folder(path, query)
    if not path.exists():
        if re.search(r"[*?{]", os.fspath(path)):
            return _open_pattern(os.fspath(path), query)
        raise UserError(f"There is no data at {path}. Give {_KINDS}.")
    if name.endswith((".npz", ".npy")):
        return arrays.open_arrays(path, query)
    if name.endswith(multi_object.SUFFIXES):
        return multi_object.open_multi_object(path, query)
    if name.endswith(".zip"):
        return layout.find_images(folders.zip_tree(path), query)
    if name.endswith(_SHARD_SUFFIXES):
        return _open_shard_files(path.parent, [path.name], query)
    raise UserError(f"{path} is not a data set. Give the folder that holds it, or {_KINDS}.")


def _open_folder(folder: epath.Path, query: Query) -> Dataset | ImageFiles:
    paths = list(storage.walk(folder))

    def folders_with(name: str) -> list[str]:
        return [posixpath.dirname(path) for path in paths if posixpath.basename(path) == name]

    prepared = folders_with(shards.MANIFEST)
    by_split = {name: name for name in prepared if name.lower() in splits.SPLIT_NAMES}
    if "" in prepared:
        by_split["train"] = ""
    if by_split:
        chosen = by_split[splits.choose(by_split, query)]
        dataset = shards.open_shards(folder / chosen, query)
        # A model is fitted to the training split, and evaluated on the others' captions too.
        return prepared_tokens.attached(dataset, (folder / name for name in by_split.values()))
    if built := set(folders_with("dataset_info.json")) & set(folders_with("features.json")):
        if len({posixpath.dirname(version) for version in built}) > 1:
            raise UserError(f"{query.name} holds several TFDS data sets. Point at one of them.")
        return tfds.tfds_images(folder / classes.natural_order(built)[-1], query)
    shard_files = [
        p for p in paths if p.lower().endswith(_SHARD_SUFFIXES) and not table_files.is_standard(p)
    ]
    image_count = sum(suffix(path) in decoding.IMAGE_SUFFIXES for path in paths)
    if layout.are_arrays(paths, image_count) and not shard_files:
        return layout.find_images(folders.folder_tree(folder, paths), query)
    if shard_files and _are_previews(image_count, [folder / name for name in shard_files], query):
        account.warn_of_unread_files(set(paths) - set(shard_files), query.name)
        splits.check_shards(_shards_to_read(shard_files), query)
        return _open_shard_files(folder, shard_files, query)
    whole_sets = (".zip", ".npz", ".npy", *multi_object.SUFFIXES)
    nearby = prepared + [path for path in paths if path.lower().endswith(whole_sets)]
    if nearby and not image_count:
        raise UserError(f"{query.name} holds no images. Did you mean {folder / min(nearby)}?")
    if image_count == 1 and not query.all_images and (whole := [p for p in nearby if p in paths]):
        raise UserError(
            f"{query.name} holds one image. Did you mean {folder / min(whole)}? To read the image, "
            f"set {account.option('all_images')}."
        )
    if not image_count and any(path.endswith(".array_record") for path in paths):
        raise UserError(
            f"{query.name} has shards but no {shards.MANIFEST}. Finish `diffuse prepare`, or "
            "copy the whole folder again."
        )
    return layout.find_images(folders.folder_tree(folder, paths), query)


def _are_previews(image_count: int, shard_files: list[epath.Path], query: Query) -> bool:
    """Shards may come with a few pictures, and images with the archive that they came from."""
    if image_count <= len(shard_files):
        return True
    if image_count > _MOST_PREVIEWS or query.all_images:
        return False
    from diffuse.data.sources import parquet  # PyArrow is slow to import.

    counts = (
        (parquet if suffix(p.name) == "parquet" else tars).image_count(p) for p in shard_files
    )
    with contextlib.suppress(UserError):  # A damaged archive says nothing of the images beside it.
        return any(total > 2 * image_count for total in itertools.accumulate(counts))
    return False


def _open_pattern(pattern: str, query: Query) -> ImageFiles:
    """Takes `*`, `?` and WebDataset's `{000..127}`."""
    folder = epath.Path(posixpath.dirname(re.split(r"[*?{]", pattern)[0]))
    present = list(storage.walk(folder)) if folder.is_dir() else []
    present = [path for path in present if path.lower().endswith(_SHARD_SUFFIXES)]
    names, known = set(), set(present)
    for part in _expand_ranges(pattern.removeprefix(os.fspath(folder)).lstrip("/")):
        matches = [part] if part in known else fnmatch.filter(present, part)
        if not matches:
            raise UserError(f"No tar or Parquet file matches {folder / part}. Check the pattern.")
        names.update(matches)
    return _open_shard_files(folder, list(names), query)


def _expand_ranges(pattern: str) -> list[str]:
    pieces = re.split(r"\{([0-9]+\.\.[0-9]+)\}", pattern)
    choices = [[piece] for piece in pieces]
    for place in range(1, len(pieces), 2):
        first, last = pieces[place].split("..")
        low, high = sorted((int(first), int(last)))
        choices[place] = [str(number).zfill(len(first)) for number in range(low, high + 1)]
    return ["".join(parts) for parts in itertools.product(*choices)]


def _shards_to_read(names: list[str]) -> list[str]:
    """Where there are both, the tables hold the tars' captions, as img2dataset writes them."""
    return sorted([name for name in names if name.lower().endswith(tars.SUFFIXES)] or names)


def _open_shard_files(folder: epath.Path, names: list[str], query: Query) -> ImageFiles:
    chosen = _shards_to_read(names)
    account.warn_of_unread_files(set(names) - set(chosen), query.name)
    if suffix(chosen[0]) != "parquet":
        return tars.tar_images(folder, chosen, query)
    from diffuse.data.sources import parquet  # PyArrow is slow to import.

    return parquet.parquet_images(folder, chosen, query)
