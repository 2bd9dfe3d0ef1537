"""Finds the reader for a name or path, opens the data with it, and prints a summary."""

import collections
import contextlib
import dataclasses
import fnmatch
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath

from diffuse import animations, kinds
from diffuse.data import (
    captions,
    classes,
    decoding,
    in_memory,
    messages,
    prepared_tokens,
    segmenting,
    shards,
    splits,
    storage,
    windows,
)
from diffuse.data.dataset import Dataset, Examples
from diffuse.data.query import Query
from diffuse.data.readers import (
    arrays,
    file_tree,
    image_folder,
    metadata,
    npy,
    tables,
    tars,
    text_files,
    tfrecords,
    variable_files,
    variables,
    videos,
)
from diffuse.data.sources import (
    bouncing_shapes,
    captioned_shapes,
    kuramoto_sivashinsky,
    lorenz,
    phantoms,
    random_fields,
    scenes,
    sums,
    synthetic,
    toy_points,
)
from diffuse.data.storage import suffix
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

_SHARD_SUFFIXES = (*tars.SUFFIXES, ".parquet")
_PATTERN_SUFFIXES = (
    *_SHARD_SUFFIXES,
    *tables.SUFFIXES,
    *variable_files.NETCDF,
    *variable_files.HDF5,
)
_MAX_PREVIEWS = 20
_SOURCES = (
    "a folder, a zip, tar or Parquet files, a .npz or .npy, a CSV, NetCDF, Zarr or HDF5 file, "
    "tfds:NAME, or fashion_mnist"
)


def open_dataset(
    spec: epath.PathLike | in_memory.Data,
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
    length: int | None = None,
    stride: int | None = None,
    columns: Sequence[str] = (),
    variables: Sequence[str] = (),
    normalise: bool | None = None,
) -> Dataset:
    """Opens a data set, checks that all of it can be read, and prints a summary.

    Args:
        spec: A path, a pattern of shards, `fashion_mnist`, `scenes`, `random_fields`,
            `captioned_shapes`, `tfds:NAME` or `synthetic:HxWxC:CLASSES`. Or an array, a mapping
            of arrays, or an object with `__len__` and `__getitem__`, which is read in place.
        kind: What an example is. Any but images, video and tokens is read as float32.
        image_size: A side, or (height, width), for ADM's centre crop. By default their stored
            size, if they all have the same. Volumes are cropped or padded to it, by default to
            the largest along each axis.
        channels: By default 1 for grey files, 3 if any is in colour, and an array's stored count.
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
        all_images: Reads images as examples even if they are named like masks.
        turn_masks: Whether masks and paired images with no EXIF orientation take their image's.
        length: The steps of a series, frames of a clip or tokens of a text, cut from longer ones.
        stride: The steps from one window's start to the next. By default, they do not overlap.
        columns: A table's columns that become channels. By default, all that hold numbers.
        variables: Those of a NetCDF, Zarr or HDF5 file that become channels.
        normalise: Scales each volume to mean 0 and std 1. By default only NIfTI files are, if
            their ranges differ widely.
    """
    options = dict(locals())
    if not isinstance(options.pop("spec"), str | os.PathLike):
        with in_memory.lent(spec) as name:  # type: ignore[arg-type]
            return open_dataset(name, **options)
    query = Query(spec, **options).checked()  # type: ignore[arg-type]
    query = text_files.with_tokenizer(query)
    if not query.name:
        raise UserError(f"No data is named. Give {_SOURCES}.")
    if caption_template is not None:
        captions.check_template(caption_template)
    if masks is not None:
        segmenting.check_recipe(masks)
    if pattern := next((p for p in _BY_NAME if re.fullmatch(p, query.name)), None):
        dataset = _BY_NAME[pattern](query)
    else:
        dataset = _open_path(files.absolute(query.name), query)
    _check_columns_were_read(dataset, query)
    if stride:
        dataset = windows.sliding(dataset, stride)
    if masks is not None:
        dataset = segmenting.with_masks(dataset, masks)
    if query.floats and not dataset.info.floats:
        dataset = _as_floats(dataset)
    if "text" in query.extra_fields:
        dataset = captions.completed(dataset, caption_template)
    say(_summary(dataset, query))
    return dataset


def stored_extra_fields(spec: str) -> tuple[str, ...]:
    """Returns the standard fields that the data may store, but none that are made on request."""
    is_generated = spec.partition(":")[0] in ("scenes", "synthetic")
    return () if is_generated else ("source", "vector", "text")


def _as_floats(dataset: Dataset) -> Dataset:
    """For data that only ever had 8 bits. Its units are 0 to 255."""

    def read(rows: np.ndarray, fields: Sequence[str]) -> Examples:
        batch = dataset.reader.read(rows, fields)
        return batch | {f: batch[f].astype(np.float32) for f in batch.keys() & {"image", "source"}}

    return dataset.with_reader(dataclasses.replace(dataset.reader, read=read), "floats")


def _check_columns_were_read(dataset: Dataset, query: Query) -> None:
    columns = query.source_column, query.vector_columns, query.caption_column
    for field, named in zip(("source", "vector", "text"), columns, strict=True):
        if named and field not in dataset.info.fields:
            raise UserError(
                f"{query.name} has no table to take {named!r} from. Columns belong to Parquet "
                "files, or to a table such as metadata.csv whose rows name the images."
            )
    for setting, where in ("columns", "CSV and Parquet"), ("variables", "NetCDF, Zarr and HDF5"):
        if getattr(query, setting) and setting not in query.report.used:
            raise UserError(
                f"{setting} is for {where} files, and {query.name} is not read as one. "
                "Leave it unset."
            )
    if query.label_column == "none":
        is_missed = bool(dataset.info.class_names)
    else:  # A held-out split may well have no labels.
        is_missed = query.split in ("train", splits.ALL) and not query.report.found_label_column
    if query.label_column and is_missed:
        raise UserError(
            f"label_column is {query.label_column!r}, which {query.name} does not offer. Check "
            "the name, or leave it unset."
        )


def _summary(dataset: Dataset, query: Query) -> str:
    info, names, found = dataset.info, dataset.info.class_names, query.report
    noun = "image" if query.is_image else "example"
    shape = "×".join(map(str, info.image_shape))
    skipped = f", {info.skipped:,} skipped" if info.skipped else ""
    labels = f"{len(names):,} class{'es' * (len(names) != 1)} ({messages.preview(names)})"
    others = f" (not {messages.preview(found.other_splits)})" if found.other_splits else ""
    channels, steps = info.kind.channel_names, dataset.recording
    gaps = len(np.setdiff1d(steps.gaps, steps.sequences)) if steps else 0
    details = [
        f"split {found.split}{others}" if found.split else "no splits",
        f"fields {', '.join(field for field in info.fields if names or field != 'label')}",
        *([f"channels {messages.preview(channels, 10)}"] if channels else []),
        *([f"values {found.values}"] if "image" in info.fields else []),
        *["some missing"] * info.has_missing,
        *([messages.counted(gaps, "gap") + " in time"] if gaps else []),
        *([captions.summary(dataset.captions)] if dataset.captions else []),
        *(f"{what} not read" for what in found.unread),
    ]
    return (
        f"Data      {in_memory.shown(info.name)}: {messages.counted(len(dataset), noun)} "
        f"of {shape}{skipped}, {labels if names else 'no labels'}\n          {'; '.join(details)}"
    )


def _open_embedded(query: Query) -> Dataset:
    query.require_images()
    return npy.open_file(epath.Path(__file__).parent / "embedded/fashion_mnist_10k.npz", query)


def _open_path(path: epath.Path, query: Query) -> Dataset:
    if not path.exists():
        if re.search(r"[*?{]", os.fspath(path)):
            return _open_pattern(os.fspath(path), query)
        raise UserError(f"There is no data at {path}. Give {_SOURCES}.")
    name = path.name.lower() + "/" * path.is_dir()
    for endings, open_path in _BY_ENDING.items():
        if name.endswith(endings):
            return open_path(path, query)
    raise UserError(f"{path} is not a data set. Give the folder that holds it, or {_SOURCES}.")


def _open_folder(folder: epath.Path, query: Query) -> Dataset:
    if any((folder / name).exists() for name in variable_files.ZARR_MARKS):
        return _open_variables(folder, query)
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
        return tfrecords.open_tfds(folder / classes.natural_order(built)[-1], query)
    if query.is_tokens and (texts := text_files.among(paths)):
        return text_files.open_files(folder, texts, query)
    rows = [p for p in paths if p.lower().endswith(tables.SUFFIXES) and not metadata.is_standard(p)]
    if rows and len(query.kind.axes) < 3 and not any(suffix(path) == "npy" for path in paths):
        return tables.open_files(folder, rows, query)
    stores = {match[0] for p in paths if (match := re.match(r".*?\.zarr(?=/)", p))}
    stores |= {p for p in paths if p.lower().endswith(variable_files.NETCDF + variable_files.HDF5)}
    endings = collections.Counter(map(suffix, paths))
    # A few plots often lie beside them.
    others = sum(
        endings[e]
        for e in (*decoding.IMAGE_SUFFIXES, *videos.SUFFIXES, "npy", "nii", "tar", "parquet")
    )
    if stores and (
        query.variables or not others or (others < len(stores) and not query.all_images)
    ):
        return variables.open_files(folder, sorted(stores), query)
    if not query.is_image and endings.keys() & {"nii", *videos.SUFFIXES}:
        return image_folder.open_tree(file_tree.of_folder(folder, paths), query)
    shard_files = [
        p for p in paths if p.lower().endswith(_SHARD_SUFFIXES) and not metadata.is_standard(p)
    ]
    image_count = sum(suffix(path) in decoding.IMAGE_SUFFIXES for path in paths)
    if image_folder.are_arrays(paths, image_count) and not shard_files:
        return image_folder.open_tree(file_tree.of_folder(folder, paths), query)
    if shard_files and _are_previews(image_count, [folder / name for name in shard_files], query):
        messages.warn_unread_files(set(paths) - set(shard_files), query.name)
        splits.check_shards(_shards_to_read(shard_files), query)
        return _open_shard_files(folder, shard_files, query)
    whole_sets = (".zip", ".npz", ".npy", *tfrecords.SUFFIXES)
    nearby = prepared + [path for path in paths if path.lower().endswith(whole_sets)]
    if nearby and not image_count:
        raise UserError(f"{query.name} holds no images. Did you mean {folder / min(nearby)}?")
    if image_count == 1 and not query.all_images and (whole := [p for p in nearby if p in paths]):
        raise UserError(
            f"{query.name} holds one image. Did you mean {folder / min(whole)}? To read the image, "
            f"set {messages.option('all_images')}."
        )
    if not image_count and any(path.endswith(".array_record") for path in paths):
        raise UserError(
            f"{query.name} has shards but no {shards.MANIFEST}. Finish `diffuse prepare`, or "
            "copy the whole folder again."
        )
    return image_folder.open_tree(file_tree.of_folder(folder, paths), query)


def _open_variables(path: epath.Path, query: Query) -> Dataset:
    return variables.open_files(path.parent, [path.name], query)


def _open_one_file(path: epath.Path, query: Query) -> Dataset:
    if query.is_image and suffix(path.name) == "gif":
        raise UserError(
            f"{path} is not a data set. Give the folder that holds it, or use --cfg=video."
        )
    is_animation = query.is_video and path.suffix.lower() in animations.SUFFIXES
    is_grid = is_animation and storage.has_near_an_end(path, kinds.SAMPLE_MARK)
    if is_grid and (clips := videos.clips_of_grid(path, query.name)) is not None:
        return arrays.to_dataset({"images": clips}, path, query)
    return image_folder.open_tree(file_tree.of_folder(path.parent, [path.name]), query)


def _are_previews(image_count: int, shard_files: list[epath.Path], query: Query) -> bool:
    """Shards may come with a few previews, and images with the archive that they came from."""
    if image_count <= len(shard_files):
        return True
    if image_count > _MAX_PREVIEWS or query.all_images:
        return False
    from diffuse.data.readers import parquet  # PyArrow is slow to import.

    counts = (
        (parquet if suffix(p.name) == "parquet" else tars).image_count(p) for p in shard_files
    )
    with contextlib.suppress(UserError):  # A damaged archive says nothing of the images beside it.
        return any(total > 2 * image_count for total in itertools.accumulate(counts))
    return False


def _open_pattern(pattern: str, query: Query) -> Dataset:
    """Takes `*`, `?` and WebDataset's `{000..127}`."""
    folder = epath.Path(posixpath.dirname(re.split(r"[*?{]", pattern)[0]))
    present = list(storage.walk(folder)) if folder.is_dir() else []
    present = [path for path in present if path.lower().endswith(_PATTERN_SUFFIXES)]
    names, known = set(), set(present)
    for part in _expand_ranges(pattern.removeprefix(os.fspath(folder)).lstrip("/")):
        matches = [part] if part in known else fnmatch.filter(present, part)
        if not matches:
            raise UserError(
                f"No tar, table, NetCDF or HDF5 file matches {folder / part}. Check the pattern."
            )
        names.update(matches)
    if all(name.lower().endswith(variable_files.NETCDF + variable_files.HDF5) for name in names):
        return variables.open_files(folder, sorted(names), query)
    if all(name.lower().endswith((".csv", ".tsv")) for name in names):
        return tables.open_files(folder, sorted(names), query)
    shard_files = [name for name in names if name.lower().endswith(_SHARD_SUFFIXES)]
    if not shard_files:
        raise UserError(f"{pattern} matches files of several formats. End it in one, as in *.nc.")
    return _open_shard_files(folder, shard_files, query)


def _expand_ranges(pattern: str) -> list[str]:
    pieces = re.split(r"\{([0-9]+\.\.[0-9]+)\}", pattern)
    choices = [[piece] for piece in pieces]
    for index in range(1, len(pieces), 2):
        first, last = pieces[index].split("..")
        low, high = sorted((int(first), int(last)))
        choices[index] = [str(number).zfill(len(first)) for number in range(low, high + 1)]
    return ["".join(parts) for parts in itertools.product(*choices)]


def _shards_to_read(names: list[str]) -> list[str]:
    """Where there are both, the tables hold the tars' captions, as img2dataset writes them."""
    return sorted([name for name in names if name.lower().endswith(tars.SUFFIXES)] or names)


def _open_shard_files(folder: epath.Path, names: list[str], query: Query) -> Dataset:
    chosen = _shards_to_read(names)
    if suffix(chosen[0]) == "parquet" and len(query.kind.axes) < 3:
        return tables.open_files(folder, chosen, query)
    messages.warn_unread_files(set(names) - set(chosen), query.name)
    if suffix(chosen[0]) != "parquet":
        return tars.open_tars(folder, chosen, query)
    from diffuse.data.readers import parquet  # PyArrow is slow to import.

    return parquet.open_files(folder, chosen, query)


_BY_NAME: dict[str, Callable[[Query], Dataset]] = {
    "fashion_mnist": _open_embedded,
    "tfds:.*": lambda query: tfrecords.open_tfds(query.name.removeprefix("tfds:"), query),
    "scenes(:.*)?": scenes.open_scenes,
    "random_fields(:.*)?": random_fields.open_random_fields,
    "captioned_shapes(:.*)?": captioned_shapes.open_captioned_shapes,
    "(two_moons|eight_gaussians)(:.*)?": toy_points.open_toy_points,
    "lorenz(:.*)?": lorenz.open_lorenz,
    "kuramoto_sivashinsky(:.*)?": kuramoto_sivashinsky.open_kuramoto_sivashinsky,
    "phantoms(:.*)?": phantoms.open_phantoms,
    "bouncing_shapes(:.*)?": bouncing_shapes.open_bouncing_shapes,
    "sums(:.*)?": sums.open_sums,
    "synthetic:.*": synthetic.open_synthetic,
    f"{in_memory.PREFIX}.*": in_memory.open_lent,
}
# The first that fits is used. A folder's name ends in a slash.
_BY_ENDING: dict[tuple[str, ...], Callable[[epath.Path, Query], Dataset]] = {
    (".npy", ".npz"): npy.open_file,
    (".zip",): lambda path, query: image_folder.open_tree(file_tree.of_zip(path), query),
    (".csv", ".tsv"): lambda path, query: tables.open_files(path.parent, [path.name], query),
    text_files.SUFFIXES: lambda path, query: text_files.open_files(path.parent, [path.name], query),
    (".nii", ".nii.gz", *(f".{ending}" for ending in videos.SUFFIXES)): _open_one_file,
    (*variable_files.NETCDF, *variable_files.HDF5, ".zarr/"): _open_variables,
    tfrecords.SUFFIXES: tfrecords.open_multi_object,
    _SHARD_SUFFIXES: lambda path, query: _open_shard_files(path.parent, [path.name], query),
    ("/",): _open_folder,
}
