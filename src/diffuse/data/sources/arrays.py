"""Data sets in `.npz` and `.npy` files."""

import dataclasses
import hashlib
import math
import zipfile
import zlib
from typing import TypedDict

import numpy as np
from etils import epath

from diffuse.data import account, classes, masks, splits, storage, threads
from diffuse.data.dataset import Dataset, DatasetInfo, PixelSource, Query, digest
from diffuse.data.sources import array_files, array_pixels, folders
from diffuse.data.sources.array_files import StoredArray
from diffuse.errors import UserError

_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "arr_1")


def open_arrays(path: epath.Path, query: Query) -> Dataset:
    try:
        if path.suffix.lower() == ".npy":
            splits.require_train(query)
            return _dataset(path, "", StoredArray(path), {}, query)
        with folders.open_zip(path) as archive:
            key, extra_keys = _choose_keys(archive, query)
            images = StoredArray(path, archive, key)
            mask_key = extra_keys.pop("masks", None)
            ids = StoredArray(path, archive, mask_key) if mask_key else None
            extras = {role: _load(archive, name) for role, name in extra_keys.items()}
        return _dataset(path, key, images, extras, query, ids)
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


def _choose_keys(archive: zipfile.ZipFile, query: Query) -> tuple[str, dict[str, str]]:
    """Returns the key of the images, and the keys of what describes them."""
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
    extras = {
        "labels": find(query.split, _LABEL_KEYS),
        "training_labels": find("train", _LABEL_KEYS) if query.split != "train" else None,
        "class_names": find("train", ("class_names", "classes")),
        "layout": find("train", ("layout",)),
        "masks": find(query.split, ("masks",)),
    }
    own = groups[splits.choose(groups, query)].values()
    unread = [key for key in own if key != images and key not in extras.values()]
    account.warn_of_unread("array", unread, query.name)
    return images, {role: key for role, key in extras.items() if key}


def _dataset(
    path: epath.Path,
    key: str,
    stored: StoredArray,
    extras: dict[str, np.ndarray],
    query: Query,
    ids: StoredArray | None = None,
) -> Dataset:
    name = query.name
    if stored.dtype.kind not in "buif":
        raise UserError(f"{name} holds values of type {stored.dtype}. Save the images as uint8.")
    stated = str(extras["layout"]).upper() if "layout" in extras else None
    layout = array_pixels.find_layout(stored.shape, stated, query.channels, name)
    height, width, channels = array_pixels.to_nhwc(stored.take(np.arange(1)), layout).shape[1:]
    shape = query.shape((height, width, channels))
    array_pixels.check_channels(channels, shape[2], name)
    count = stored.shape[0]
    labels, class_names = _classes(extras, count, name)
    survey = storage.remembered(("array", storage.stamp([path]), key), lambda: _survey(stored))
    black, white = array_pixels.find_range(stored.dtype, survey["low"], survey["high"], name)
    query.account.values = account.value_range(survey["low"], survey["high"], black, white)
    if account.is_dark(survey["high"], black, white):
        account.warn_of_darkness(name, survey["high"], white)

    def read_images(indices: np.ndarray) -> np.ndarray:
        images = array_pixels.to_uint8(stored.take(indices), black, white)
        return array_pixels.reshape(array_pixels.to_nhwc(images, layout), shape)

    source = PixelSource(read_images, labels, decodes=shape != (height, width, channels))
    if source.decodes and count * math.prod(shape) <= array_files.IN_MEMORY_BYTES:
        # Resizing a small data set once is cheaper than doing so in every epoch.
        images = np.concatenate([read_images(rows) for rows in _blocks(stored)])
        source = PixelSource(images.__getitem__, labels, decodes=False)
    fingerprint = digest(survey["content"], stored.shape, layout, labels, class_names, shape)
    if ids is None:
        return Dataset(source, DatasetInfo(name, shape, class_names, fingerprint))
    if ids.shape != (count, height, width) or ids.dtype.kind not in "bui":
        raise UserError(
            f"The masks of {name} are {ids.dtype} of shape {ids.shape}. Save whole numbers of "
            f"shape {count, height, width}: an id for each pixel."
        )
    found = storage.remembered(("masks", storage.stamp([path]), key), lambda: _survey(ids))
    masks.as_ids(np.array([found["low"], found["high"]], np.int64))

    def read_masks(indices: np.ndarray) -> np.ndarray:
        return masks.centre_crop(ids.take(indices), *shape[:2]).astype(np.uint16)

    info = DatasetInfo(name, shape, class_names, digest(fingerprint, found["content"]))
    return Dataset(dataclasses.replace(source, masks=read_masks), info.masked())


def _blocks(stored: StoredArray) -> list[np.ndarray]:
    size = max(1, 2**22 // stored.row_bytes)
    return [np.arange(rows.start, rows.stop) for rows in threads.chunks(0, stored.shape[0], size)]


class _Survey(TypedDict):
    content: str
    low: float
    high: float


def _survey(stored: StoredArray) -> _Survey:
    content, extremes = hashlib.sha256(), []
    for rows in _blocks(stored):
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
