"""Data sets in `.npz` and `.npy` files."""

import dataclasses
import hashlib
import math
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import numpy as np
from etils import epath

from diffuse.data import account, captions, classes, floats, masks, splits, storage
from diffuse.data.dataset import EXTRA_FIELDS, Dataset, DatasetInfo, PixelSource, Query, digest
from diffuse.data.sources import array_captions, array_files, array_pixels, folders
from diffuse.data.sources.array_files import StoredArray
from diffuse.errors import UserError

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "arr_1")
_READ_IN_PLACE = ("images", "masks", "sources")


def open_arrays(path: epath.Path, query: Query) -> Dataset:
    try:
        if path.suffix.lower() == ".npy":
            splits.require_train(query)
            return _dataset({"images": _Array(StoredArray(path), path, "")}, {}, query)
        with folders.open_zip(path) as archive:
            keys = _choose_keys(archive, query)
            texts = keys.pop("texts", None)
            large = {
                role: _Array(StoredArray(path, archive, key), path, key)
                for role, key in keys.items()
                if role in _READ_IN_PLACE
            }
            small = {role: _load(archive, key) for role, key in keys.items() if role not in large}
            dataset = _dataset(large, small, query)
            if texts is None:
                return dataset
            return dataset.with_captions(
                array_captions.read(path, archive, texts, len(dataset), query.name)
            )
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
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values


def _choose_keys(archive: zipfile.ZipFile, query: Query) -> dict[str, str]:
    """Returns, by role, the keys of the images and of what goes with them."""
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    groups: dict[str, dict[str, str]] = {}
    for key in keys:  # Such as `images`, Keras's `x_test` or MedMNIST's `val_images`.
        words = key.lower().split("_")
        split = next((word for word in words if word in splits.SPLIT_NAMES), "train")
        groups.setdefault(split, {})["_".join(word for word in words if word != split)] = key

    def find(split: str, names: tuple[str, ...]) -> str | None:
        group = groups[splits.find(groups, split, query.name)] if groups else {}
        return next((group[name] for name in names if name in group), None)

    images = find(query.split, _IMAGE_KEYS) or (keys[0] if len(keys) == 1 else None)
    if images is None:
        raise UserError(
            f"{query.name} has no array named 'images', only {keys}. Save it with "
            "np.savez(path, images=…, labels=…)."
        )
    roles = {
        "images": images,
        "labels": find(query.split, _LABEL_KEYS),
        "training_labels": find("train", _LABEL_KEYS) if query.split != "train" else None,
        "class_names": find("train", ("class_names", "classes")),
        "layout": find("train", ("layout",)),
        "mask_ids_vary": find("train", ("mask_ids_vary",)),
        "masks": find(query.split, ("masks",)),
        "texts": find(query.split, tuple(map(str.lower, captions.keys(query)))),
    }
    for field in EXTRA_FIELDS:
        if field in query.extra_fields:
            roles[f"{field}s"] = find(query.split, (f"{field}s",))
    own = groups[splits.choose(groups, query)].values()
    account.warn_of_unread("array", [key for key in own if key not in roles.values()], query.name)
    return {role: key for role, key in roles.items() if key}


class _Survey(TypedDict):
    content: str
    low: float
    high: float


class _Array(NamedTuple):
    stored: StoredArray
    path: epath.Path
    key: str

    def survey(self) -> _Survey:
        key = "array", storage.stamp([self.path]), self.key
        return storage.remembered(key, lambda: _survey(self.stored))


class _Pixels(NamedTuple):
    """An array of images, as it is read. `size` is the stored height and width."""

    read: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, int, int]
    size: tuple[int, int]
    decodes: bool
    content: str
    values: str


def _dataset(large: dict[str, _Array], small: dict[str, np.ndarray], query: Query) -> Dataset:
    name, stored = query.name, large["images"].stored
    if stored.dtype.kind not in "buif":
        raise UserError(f"{name} holds values of type {stored.dtype}. Save real numbers.")
    stated = str(small["layout"]).upper() if "layout" in small else None
    layout = array_pixels.find_layout(stored.shape, stated, query)
    count = stored.shape[0]
    labels, class_names = _classes(small, count, name)
    images = _pixels(large["images"], layout, query)
    query.account.values = images.values
    source = PixelSource(images.read, labels, images.decodes)
    fingerprint = digest(images.content, stored.shape, layout, labels, class_names, images.shape)
    info = DatasetInfo(name, images.shape, class_names, fingerprint)
    if "masks" in large:
        ids, content = large["masks"].stored, _check_masks(large["masks"], count, images, name)

        def read_masks(indices: np.ndarray) -> np.ndarray:
            return masks.centre_crop(ids.take(indices), *images.shape[:2]).astype(np.uint16)

        source = dataclasses.replace(source, masks=read_masks)
        info = dataclasses.replace(
            info.masked(),
            fingerprint=digest(fingerprint, content),
            mask_ids_vary=bool(np.any(small.get("mask_ids_vary", False))),
        )
    if "sources" in large:
        own_layout = _source_layout(large["sources"].stored, layout, count, images, name)
        own_query = dataclasses.replace(query, name=f"`sources` in {name}", channels=None)
        paired = _pixels(large["sources"], own_layout, own_query)
        decodes = images.decodes or paired.decodes
        source = dataclasses.replace(source, sources=paired.read, decodes=decodes)
        info = info.with_field("source", (paired.content, own_layout, paired.shape))
    if "vectors" in small:
        vectors = _vectors(small["vectors"], count, name)
        source = dataclasses.replace(source, vectors=vectors)
        info = info.with_field("vector", vectors)
    return Dataset(source, info.as_floats() if query.floats else info)


def _pixels(array: _Array, layout: str, query: Query) -> _Pixels:
    stored, name = array.stored, query.name
    height, width, channels = array_pixels.to_nhwc(stored.take(np.arange(1)), layout).shape[1:]
    shape = query.shape((height, width, channels))
    array_pixels.check_channels(channels, shape[2], name, floats=query.floats)
    survey = array.survey()
    low, high = survey["low"], survey["high"]
    if not floats.are_finite([low, high]).all():
        for rows in stored.blocks():
            _check_finite(stored.take(rows), name, first=rows[0])
    if query.floats:
        values = account.float_range(low, high)
    else:
        black, white = array_pixels.find_range(stored.dtype, low, high, name)
        values = account.value_range(low, high, black, white)
        if account.is_dark(high, black, white):
            account.warn_of_darkness(name, high, white)

    def read(indices: np.ndarray) -> np.ndarray:
        images = array_pixels.to_nhwc(stored.take(indices), layout)
        if not query.floats:
            return array_pixels.reshape(array_pixels.to_uint8(images, black, white), shape)
        cropped = [floats.centre_crop(image, *shape[:2]) for image in images]
        return np.array(cropped, np.float32).reshape(-1, *shape)

    decodes = shape != (height, width, channels)
    found = _Pixels(read, shape, (height, width), decodes, survey["content"], values)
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
    stored: StoredArray, image_layout: str, count: int, images: _Pixels, name: str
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


def _survey(stored: StoredArray) -> _Survey:
    content, extremes = hashlib.sha256(), []
    for rows in stored.blocks():
        block = np.ascontiguousarray(stored.take(rows))
        content.update(block.data)
        extremes += [float(block.min()), float(block.max())]
    return {"content": content.hexdigest(), "low": np.min(extremes), "high": np.max(extremes)}


def _classes(extras: dict[str, np.ndarray], count: int, name: str) -> classes.Classes:
    if "labels" not in extras:
        return classes.unlabelled(count)
    labels = _one_label_each(extras["labels"])
    if len(labels) != count:
        raise UserError(f"{name} has {count} images but {len(labels)} labels. Give one for each.")
    names = [str(text) for text in np.ravel(extras.get("class_names", ()))]
    if "class_names" in extras and not names and not any(labels):
        return classes.unlabelled(count)  # As `diffuse prepare` writes unlabelled data.
    training_labels = _one_label_each(extras.get("training_labels", np.zeros(0)))
    return classes.number_classes(labels, name, names=names, training_labels=training_labels)


def _one_label_each(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    is_one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
    return labels.argmax(1) if is_one_hot else np.atleast_1d(labels)
