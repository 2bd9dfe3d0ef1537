"""Data sets in `.npz` and `.npy` files."""

import contextlib
import dataclasses
import hashlib
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict

import numpy as np
from etils import epath

from diffuse.data import account, captions, classes, floats, masks, ranges, splits, storage, survey
from diffuse.data.dataset import (
    Captions,
    Dataset,
    DatasetInfo,
    PixelSource,
    Query,
    basic_spec,
    digest,
)
from diffuse.data.sources import array_captions, array_files, array_pixels, folders
from diffuse.data.sources.array_files import StoredArray
from diffuse.data.sources.solver_output import SolverOutput, open_solver_output
from diffuse.errors import UserError
from diffuse.utils import files

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "arr_1")
_NO_DATA_KEYS = ("nodata", "no_data", "fill_value", "_fillvalue", "missing_value")
_INDEX_KEYS = ("", "idx", "ids", "index", "indices", "mask", "rows")
_SPLIT_KEYS = ("split", "splits", "set", "subset", "partition")
_READ_IN_PLACE = ("images", "masks", "sources")


def open_arrays(path: epath.Path, query: Query) -> Dataset:
    try:
        if path.suffix.lower() == ".npy":
            samples = open_solver_output(path)
            images = _Array(samples or StoredArray(path), path, "")
            stated = {"layout": np.array("NHWC")} if samples else {}
            return _dataset({"images": images}, stated, None, query)
        with folders.open_zip(path) as archive:
            keys, is_split = _choose_keys(archive, query)
            texts = keys.pop("texts", None)
            large = {
                role: _Array(StoredArray(path, archive, key), path, key)
                for role, key in keys.items()
                if role in _READ_IN_PLACE or role.startswith("field:")
            }
            small = {role: _load(archive, key) for role, key in keys.items() if role not in large}
            count = next(iter(large["images"].stored.shape), 0)
            found = array_captions.read(path, archive, texts, count, query.name) if texts else None
            return _dataset(large, small, found, query, is_split=is_split)
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {query.name}: {error}. Save plain arrays again with NumPy."
        ) from error


def _load(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    storage.check_entry_size(archive.getinfo(f"{key}.npy").file_size)
    with archive.open(f"{key}.npy") as file:
        values = np.lib.format.read_array(file, allow_pickle=False)
    if values.dtype.kind != "S":
        return values
    texts = {data: files.decode_text(data, f"`{key}`") for data in set(values.ravel().tolist())}
    return np.array([texts[data] for data in values.ravel().tolist()], str).reshape(values.shape)


def _choose_keys(archive: zipfile.ZipFile, query: Query) -> tuple[dict[str, str], bool]:
    """Returns the keys of the images and their partners by role, and if each split has its own."""
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    groups: dict[str, dict[str, str]] = {}
    for key in keys:  # Such as `images`, Keras's `x_test` or MedMNIST's `val_images`.
        words = key.lower().split("_")
        split = next((word for word in words if word in splits.SPLIT_NAMES), "train")
        groups.setdefault(split, {})["_".join(word for word in words if word != split)] = key

    def find(split: str, names: tuple[str, ...]) -> str | None:
        group = groups[splits.find(groups, split, query.name)] if groups else {}
        return next((group[name] for name in names if name in group), None)

    if len(keys) == 1:
        return {"images": keys[0]}, False
    if find("train", _IMAGE_KEYS) is None:
        raise UserError(
            f"{query.name} has no array named 'images', only {keys}. Save it with "
            "np.savez(path, images=…, labels=…)."
        )
    lists = {n: own for n, own in groups.items() if own.keys().isdisjoint(_IMAGE_KEYS)}
    groups = {name: own for name, own in groups.items() if name not in lists}
    indices = [key for own in lists.values() for name, key in own.items() if name in _INDEX_KEYS]
    if indices and len(groups) == 1 and query.split != splits.ALL:
        raise UserError(
            f"{query.name} has `{indices[0]}`, which may list held-out images. Save a `split` "
            f"array with train, val or test for each image. {splits.READ_ALL}."
        )
    split = query.split if len(groups) > 1 else "train"  # Or `split` divides the rows later.
    label_keys: tuple[str, ...] = _LABEL_KEYS if query.reads_label_columns else ()
    label_keys = tuple(key for key in label_keys if key not in query.custom_fields)
    label_keys = (query.label_name.lower(),) if query.label_name else label_keys
    roles = {
        "images": find(split, _IMAGE_KEYS),
        "labels": find(split, label_keys),
        "training_labels": find("train", label_keys) if split != "train" else None,
        "class_names": find("train", ("class_names", "classes")),
        "names": find(split, ("names",)),
        "layout": find("train", ("layout",)),
        "no_data": find("train", _NO_DATA_KEYS),
        "mask_ids_vary": find("train", ("mask_ids_vary",)),
        "masks": find(split, ("masks",)),
        "texts": find(split, tuple(map(str.lower, captions.keys(query)))),
    }
    if query.label_name and query.label_name.lower() not in _LABEL_KEYS:
        del roles["class_names"]
    query.account.found_label_column = bool(query.label_name and roles["labels"])
    if len(groups) == 1:
        flags = tuple(key.lower() for key in keys if key.lower().startswith("is_"))
        by_name = {key.lower(): key for key in keys}
        for name in filter(by_name.get, (*_SPLIT_KEYS, *filter(splits.named_in, flags))):
            roles[f"split:{name}"] = by_name[name]
    for field in query.custom_fields:
        name = field.lower()
        roles[f"field:{field}"] = find(split, (name, f"{name}s", f"{name}es", f"{name[:-1]}ies"))
    for field in "source", "vector":
        if field in query.extra_fields:
            roles[f"{field}s"] = find(split, (f"{field}s",))
    chosen = splits.choose(groups, dataclasses.replace(query, split=split))
    own = [key for group in (groups[chosen], *lists.values()) for key in group.values()]
    account.warn_of_unread("array", [key for key in own if key not in roles.values()], query.name)
    return {role: key for role, key in roles.items() if key}, len(groups) > 1


class _Survey(TypedDict):
    content: str
    low: float
    high: float


class _Array(NamedTuple):
    stored: StoredArray | SolverOutput
    path: epath.Path
    key: str

    def survey(self) -> _Survey:
        key = "array", storage.stamp([self.path]), self.key
        return storage.remembered(key, lambda: _survey(self.stored))


class _Pixels(NamedTuple):
    """An array of images, as it is read. `size` is the stored height and width."""

    read: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]
    size: tuple[int, ...]
    decodes: bool
    content: str
    values: str


def _dataset(
    large: dict[str, _Array],
    small: dict[str, np.ndarray],
    texts: Captions | None,
    query: Query,
    *,
    is_split: bool = False,
) -> Dataset:
    name, stored = query.name, large["images"].stored
    if stored.dtype.kind not in "buif":
        raise UserError(f"{name} holds values of type {stored.dtype}. Save real numbers.")
    stated = str(small["layout"]).upper() if "layout" in small else None
    if query.is_image:
        layout = array_pixels.find_layout(stored.shape, stated, query)
    elif not any(stored.shape[:1]):
        raise UserError(f"{name} has the shape {stored.shape}. Its first axis must count examples.")
    else:
        layout = ""
    count = stored.shape[0]
    for rows in stored.blocks() if "no_data" in small else ():
        with _refusing(name):
            ranges.check_no_data(stored.take(rows), small["no_data"])
    rows, labels, class_names, skipped = _rows_and_classes(small, count, query, is_split=is_split)
    types = {large[role].stored.dtype for role in large.keys() & {"images", "sources"}}

    def scaling(array: _Array) -> Query:
        """Beside deeper values, the stated white is not meant for bytes."""
        is_spared = array.stored.dtype == np.uint8 and len(types) > 1 and array.survey()["high"] > 1
        return dataclasses.replace(query, white=None) if is_spared else query

    images = _pixels(large["images"], layout, scaling(large["images"]))
    query.account.values = images.values
    source = PixelSource(images.read, labels, images.decodes)
    fingerprint = digest(images.content, stored.shape, layout, labels, class_names, images.shape)
    path = os.fspath(large["images"].path)
    info = DatasetInfo(
        name, basic_spec(images.shape), class_names, fingerprint, query.kind, skipped, path=path
    )
    if "masks" in large:
        ids, content = large["masks"].stored, _check_masks(large["masks"], count, images, name)

        def read_masks(indices: np.ndarray) -> np.ndarray:
            if not query.is_image:
                return ids.take(indices).astype(np.uint16)
            return masks.centre_crop(ids.take(indices), *images.shape[:2]).astype(np.uint16)

        source = dataclasses.replace(source, masks=read_masks)
        info = dataclasses.replace(
            info.masked(),
            fingerprint=digest(fingerprint, content),
            mask_ids_vary=bool(np.any(small.get("mask_ids_vary", False))),
        )
    if "sources" in large:
        paired_shape = large["sources"].stored.shape
        if not layout and paired_shape[: len(images.shape)] != (count, *images.size):
            raise UserError(
                f"The sources of {name} have the shape {paired_shape}. Save one for each example, "
                f"with its shape {images.shape} and any number of channels."
            )
        own_layout = layout and _source_layout(large["sources"].stored, layout, count, images, name)
        own_query = dataclasses.replace(
            scaling(large["sources"]), name=f"`sources` in {name}", channels=None
        )
        paired = _pixels(large["sources"], own_layout, own_query)
        decodes = images.decodes or paired.decodes
        source = dataclasses.replace(source, sources=paired.read, decodes=decodes)
        info = info.with_field(
            "source", paired.shape, np.uint8, (paired.content, own_layout, paired.shape)
        )
    if "vectors" in small:
        vectors = _vectors(small["vectors"], count, name)
        source = dataclasses.replace(source, vectors=vectors)
        info = info.with_field("vector", vectors.shape[1:], np.float32, vectors)
    for role, array in large.items():
        if (field := role.removeprefix("field:")) != role:
            info, read = _custom_field(info, field, array, count)
            source = dataclasses.replace(source, custom={**source.custom, field: read})
    is_named = "names" in small and small["names"].shape == (count,)
    names = small["names"].astype(str).tolist() if is_named else None
    dataset = Dataset(source, info.as_floats() if query.floats else info, None, texts, names)
    return dataset if len(rows) == count else dataset.subset(rows)


def _custom_field(
    info: DatasetInfo, field: str, array: _Array, count: int
) -> tuple[DatasetInfo, Callable[[np.ndarray], np.ndarray]]:
    stored, name = array.stored, f"`{array.key}` in {info.name}"
    if stored.shape[:1] != (count,) or 0 in stored.shape or stored.dtype.kind not in "buif":
        raise UserError(
            f"{name} is {stored.dtype} of shape {stored.shape}. Save numbers, with a row for each "
            f"of the {count} examples."
        )
    facts, dtype = array.survey(), stored.dtype.newbyteorder("=")
    for rows in () if floats.are_finite([facts["low"], facts["high"]]).all() else stored.blocks():
        _check_finite(stored.take(rows), name, first=rows[0])
    content = facts["content"], stored.shape, stored.dtype.str
    info = info.with_field(field, stored.shape[1:], dtype, content)
    return info, lambda rows: stored.take(rows).astype(dtype, copy=False)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(f"Cannot read {name}: {error}.") from error


def _pixels(array: _Array, layout: str, query: Query) -> _Pixels:
    stored, name = array.stored, query.name
    if query.is_image:
        native = array_pixels.to_nhwc(stored.take(np.arange(1)), layout).shape[1:]
    else:
        with _refusing(f"{name}, whose first axis counts the examples"):
            native = query.example_shape(stored.shape[1:])
    shape = query.shape(native)
    array_pixels.check_channels(native[-1], shape[-1], name, floats=query.floats)
    facts = array.survey()
    low, high, content = facts["low"], facts["high"], facts["content"]
    if not floats.are_finite([low, high]).all():
        for rows in stored.blocks():
            _check_finite(stored.take(rows), name, first=rows[0])
    with _refusing(name):
        ranges.check_no_fill_value(low, high)
    if query.floats:
        ranges.check_float32_resolves(name, low, high)
        values = account.float_range(low, high)
    else:
        black, white = array_pixels.find_range(stored.dtype, low, high, query)
        values = account.value_range(low, high, black, white)
        if (black, white) != array_pixels.usual_range(stored.dtype, low, high):
            content = digest(content, float(white))

    def read(indices: np.ndarray) -> np.ndarray:
        images = array_pixels.to_nhwc(stored.take(indices), layout)
        if query.floats and shape == native:
            return np.ascontiguousarray(images, np.float32).reshape(-1, *shape)
        if not query.floats:
            return array_pixels.reshape(array_pixels.to_uint8(images, black, white), shape)
        cropped = [floats.centre_crop(image, *shape[:2]) for image in images]
        return np.array(cropped, np.float32).reshape(-1, *shape)

    decodes = shape != native
    found = _Pixels(read, shape, native[:-1], decodes, content, values)
    size = stored.shape[0] * math.prod(shape) * (4 if query.floats else 1)
    if decodes and size <= array_files.IN_MEMORY_BYTES:
        # Resizing a small data set once is cheaper than doing so in every epoch.
        resized = np.concatenate([read(rows) for rows in stored.blocks()])
        return found._replace(read=resized.__getitem__, decodes=False)
    return found


def _check_finite(examples: np.ndarray, name: str, first: int = 0) -> None:
    if len(bad := np.argwhere(~floats.are_finite(examples))):
        raise UserError(
            f"Example {first + bad[0, 0]} of {name} (counting from 0) holds NaN or infinite "
            "values. Fill them in, or remove such examples."
        )


def _check_masks(array: _Array, count: int, images: _Pixels, name: str) -> str:
    """Returns a hash of the masks."""
    ids = array.stored
    if ids.shape != (count, *images.size) or ids.dtype.kind not in "bui":
        raise UserError(
            f"The masks of {name} are {ids.dtype} of shape {ids.shape}. Save whole numbers of "
            f"shape {count, *images.size}: an id for each pixel."
        )
    found = array.survey()
    masks.as_ids(np.array([found["low"], found["high"]], np.int64))
    return found["content"]


def _source_layout(
    stored: StoredArray | SolverOutput, image_layout: str, count: int, images: _Pixels, name: str
) -> str:
    """The images' count and size tell it. Where they leave it open, it is the images' own."""
    for layout in (image_layout, "NHWC", "NCHW", "NHW"):
        sizes = dict(zip(layout, stored.shape, strict=False))
        fits = tuple(map(sizes.get, "NHW")) == (count, *images.size) and 0 not in stored.shape
        if fits and len(layout) == len(stored.shape) and stored.dtype.kind in "buif":
            return layout
    raise UserError(
        f"The sources of {name} are {stored.dtype} of shape {stored.shape}. Save one for each "
        f"image, at its size: numbers of shape ({count}, {images.size[0]}, {images.size[1]}, "
        "channels)."
    )


def _vectors(values: np.ndarray, count: int, name: str) -> np.ndarray:
    fits = values.ndim in (1, 2) and len(values) == count and values.size
    if not fits or values.dtype.kind not in "buif":
        raise UserError(
            f"The vectors of {name} are {values.dtype} of shape {values.shape}. Save numbers of "
            f"shape ({count}, D): a row for each image."
        )
    _check_finite(values, f"`vectors` in {name}")
    return values.astype(np.float32).reshape(count, -1)


def _survey(stored: StoredArray | SolverOutput) -> _Survey:
    content, extremes = hashlib.sha256(), []
    for rows in stored.blocks():
        block = np.ascontiguousarray(stored.take(rows))
        content.update(block.data)
        extremes += [float(block.min()), float(block.max())]
    return {"content": content.hexdigest(), "low": np.min(extremes), "high": np.max(extremes)}


def _rows_and_classes(
    small: dict[str, np.ndarray], count: int, query: Query, *, is_split: bool
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...], int]:
    """Returns the rows to read, a label for every stored row, the classes, and a count skipped."""
    groups: dict[str, Any] = {"train": np.arange(count)}
    lost: list[int] = []
    for role, values in small.items():
        if role.startswith("split:") and values.shape == (count,):
            head, cells = role.removeprefix("split:").removesuffix("s"), values.tolist()
            if meanings := splits.of_column(head, cells):
                marks = {row: meanings[cell] for row, cell in enumerate(cells)}
                groups, lost = splits.divided({"train": list(marks)}, marks, query)
    chosen = "train" if is_split else splits.choose(groups, query)
    rows = np.asarray(groups[chosen])
    none = np.full(count, -1, np.int8)
    labels = _one_label_each(small.get("labels", none))
    if len(labels) != count:
        raise UserError(
            f"{query.name} has {count} images but {len(labels)} labels. Give one for each."
        )
    names = [str(text) for text in np.ravel(small.get("class_names", ()))]
    if "class_names" in small and not names and not any(labels):
        labels = none  # As `diffuse prepare` writes unlabelled data.
    training = _one_label_each(small.get("training_labels", np.zeros(0)))
    found = classes.number_classes(
        labels[rows],
        query,
        lambda n: f"Example {rows[n]} of {query.name}",
        names=names,
        training_labels=training if chosen == "train" else labels[splits.training(groups)],
    )
    left_out = found.left_out + [splits.lacks_split(f"Example {n} of {query.name}") for n in lost]
    survey.skip_or_refuse(left_out, query)
    kept, numbers = rows[found.rows], np.zeros(count, np.int32)
    numbers[kept] = found.numbers
    return kept, numbers, found.class_names, len(left_out)


def _one_label_each(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    is_one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
    return labels.argmax(1) if is_one_hot else np.atleast_1d(labels)
