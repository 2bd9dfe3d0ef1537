"""Data that a Python program holds: read in place, or saved so that its run resumes without it."""

import contextlib
import hashlib
import math
import re
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
from etils import epath
from PIL import Image

from diffuse.data import caching, captions, decoding, ranges, transforms
from diffuse.data.dataset import KEEP_FLOATS, Dataset, FloatDataError
from diffuse.data.query import Query
from diffuse.data.readers import array_keys, arrays, lazy, npy, variable_files, variables
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import Progress

PREFIX = "python:"
_KEYS = {"image": "images", "img": "images", "label": "labels", "mask": "masks"}
_KEYS |= {"source": "sources", "conditioning_image": "sources", "vector": "vectors"}
_FORMS = "an array of images, a mapping of arrays, or an object with __len__ and __getitem__"


class Items(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Data = npt.ArrayLike | Mapping[str, npt.ArrayLike] | Items
Size = int | tuple[int, ...] | None
_LENT: dict[str, Any] = {}
_SAVED_NAME = re.compile(r"(.*/)?data/[0-9a-f]{16}\.npz")


def shown(name: str) -> str:
    """A user has never seen the name of the copy that `saved` makes in a folder `data`."""
    return "from Python" if _SAVED_NAME.fullmatch(name) else name


@contextlib.contextmanager
def lent(data: Data) -> Iterator[str]:
    """Yields a name by which a config or `open_dataset` reads the data in place."""
    name = f"{PREFIX}{type(data).__name__}"
    while name in _LENT:
        name += "+"
    _LENT[name] = data
    try:
        yield name
    finally:
        del _LENT[name]


def open_lent(query: Query) -> Dataset:
    if (data := _LENT.get(query.name)) is None:
        raise UserError(
            f"The data {query.name} was read in place from a Python program. Call diffuse.train "
            "with it again, or save it to a file and give that as aux.data."
        )
    nowhere = epath.Path(query.name)
    if _has_variables(data):
        return variables.to_dataset(
            [variable_files.of_xarray(data, query.name, "")], nowhere, query
        )
    given = _by_key(data, query.image_size, query.floats, None)
    entries = {str(key): _in_place(values, key, query.floats) for key, values in given.items()}
    return arrays.to_dataset(entries, nowhere, query, stamp="")


def is_saved(data: Any) -> bool:
    """Whether a run keeps a copy. Of an `xarray.Dataset`, that would lose the names and times."""
    if _has_variables(data):
        return False
    if isinstance(data, Mapping):
        return sum(getattr(values, "nbytes", 0) for values in data.values()) <= caching.MAX_BYTES
    if hasattr(data, "__array__"):
        return getattr(data, "nbytes", 0) <= caching.MAX_BYTES
    _check_has_items(data)
    # Pillow images have no `nbytes`, and are small after their crop.
    sizes = (getattr(value, "nbytes", 0) for value in _fields(data[0]).values())
    return len(data) * sum(sizes) <= caching.MAX_BYTES


def _has_variables(data: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return bool(
        xarray and isinstance(data, xarray.Dataset) and not array_keys.names_images(list(data))
    )


def _by_key(data: Any, size: Size, keeps_floats: bool, scratch: str | None) -> Mapping[str, Any]:
    if isinstance(data, Mapping):
        return data
    return (
        {"images": data}
        if hasattr(data, "__array__")
        else _stacked(data, size, keeps_floats, scratch)
    )


def _in_place(values: Any, key: object, keeps_floats: bool) -> lazy.Array:
    if isinstance(values, lazy.Lazy):
        return values
    if _is_text(key):
        return np.concatenate([*_captions(values, key).rows])
    if len(shape := getattr(values, "shape", ())) < 2 or not math.prod(shape):
        return _numbers(values, key, keeps_floats)

    def read(first: int, stop: int) -> np.ndarray:
        return _numbers(values[first:stop], key, keeps_floats, whole=values)

    return lazy.Lazy(shape, read(0, 1).dtype, read)


@contextlib.contextmanager
def saved(
    data: Data, folder: epath.Path, size: Size, *, keeps_floats: bool = False
) -> Iterator[epath.Path]:
    """Yields a file that is named by its content. If it is new, an error in the block removes it.

    Args:
        size: What Pillow images are cropped to, since their sizes may differ.
        keeps_floats: Whether 16-bit and float Pillow images keep their values, and masked values
            become NaN.
    """
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/data.npz", "w+b") as file:
        given = _by_key(data, size, keeps_floats, scratch)
        entries = {str(key): _entry(values, key, keeps_floats) for key, values in given.items()}
        npy.write_npz(file, dict(sorted(entries.items())))
        file.seek(0)
        path = folder / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.npz"
        if is_new := not path.exists():
            with files.writing(str(path)), files.replacing(path) as partial:
                epath.Path(file.name).copy(partial)
    try:
        yield path
    except GeneratorExit:  # The caller has taken the file for good.
        raise
    except BaseException:
        if is_new:
            path.unlink(missing_ok=True)
        raise


def _check_has_items(items: Any) -> None:
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__") and len(items)):
        raise UserError(f"The data is an empty or unknown {type(items).__name__}. Give {_FORMS}.")


def _stacked(items: Any, size: Size, keeps_floats: bool, scratch: str | None) -> dict[str, Any]:
    """Reads every item. Arrays go to `scratch`, or with none are read again when they are used."""
    _check_has_items(items)
    count, stacks, colour, grey = len(items), dict[str, Any](), set[str](), set[str]()
    lock = threading.Lock()  # An object of the user's may not expect threads.

    def item(index: int) -> dict[str, Any]:
        with lock:
            fields = _fields(items[index])
        for key, value in fields.items():
            if key in ("images", "sources") and isinstance(value, Image.Image):
                value, mode = _cropped(value, size, keeps_floats)
                (grey if mode == "L" else colour).add(key)
            if not _is_text(key):  # The number of captions may differ from item to item.
                fields[key] = _array(value, key, keeps_floats)
        return fields

    def again(key: str) -> lazy.Lazy:
        (shape, dtype), kept = first[key], slice(1 if key in grey - colour else None)
        return lazy.Lazy(
            (count, *shape[:-1], len(range(shape[-1])[kept])),
            dtype,
            lambda start, stop: np.stack([item(n)[key][..., kept] for n in range(start, stop)]),
        )

    with Progress("Reading the data", count) as progress:
        for index in range(count):
            fields = item(index)
            found = {
                k: (v.shape, v.ndim and v.dtype.name) for k, v in fields.items() if not _is_text(k)
            }
            if index == 0:
                first = found
            if found != first:
                raise UserError(
                    f"Item {index} of the data holds {found}, and the first {first}. Give all "
                    "the same shape and type, or give Pillow images."
                )
            for key, value in fields.items():
                if not scratch and key in ("images", "sources", "masks") and value.ndim:
                    continue
                if key not in stacks and key in found and value.ndim and scratch:
                    path = f"{scratch}/{len(stacks)}"
                    stacks[key] = np.memmap(path, value.dtype, "w+", shape=(count, *value.shape))
                elif key not in stacks:
                    stacks[key] = [None] * count
                stacks[key][index] = value
            progress.update(index + 1)
    names = getattr(items, "class_names", getattr(items, "classes", ()))
    if np.ndim(names) == 1 and len(names):
        stacks["class_names"] = np.array(names, str)
    if not scratch:
        return stacks | {key: again(key) for key in first.keys() - stacks.keys()}
    return stacks | {key: stacks[key][..., :1] for key in grey - colour}


def _fields(item: Any) -> dict[str, Any]:
    """Returns one item under the keys of a `.npz`."""
    if isinstance(item, tuple | list) and len(item) in (1, 2) and not np.isscalar(item[0]):
        item = dict(zip(("image", "label"), item, strict=False))
    fields = item if isinstance(item, Mapping) else {"image": item}
    named = {_KEYS.get(key, key): value for key, value in fields.items()}
    images = {key: value for key, value in named.items() if isinstance(value, Image.Image)}
    if len({images[key].size for key in images.keys() & {"images", "sources"}}) > 1:
        sizes = " and ".join(f"{image.height}x{image.width}" for image in images.values())
        raise UserError(f"An image of the data and its source are {sizes}. Give both one size.")
    orientations = {key: decoding.exif_orientation(image) for key, image in images.items()}
    if orientations.get("images", 1) != 1 and (
        "masks" in named or ("sources" in named and orientations.get("sources", 1) == 1)
    ):
        raise UserError(
            f"An image of the data has the EXIF orientation {orientations['images']}, and its "
            "partner may lie either way. Give both upright, as PIL.ImageOps.exif_transpose does."
        )
    return named


def _cropped(image: Image.Image, size: Size, keeps_floats: bool) -> tuple[np.ndarray, str]:
    """Returns floats or RGB bytes, and the mode that the image had."""
    height, width = np.broadcast_to(size or image.size[::-1], 2).tolist()
    if keeps_floats and image.mode.startswith(("I", "F")):
        return transforms.crop_floats(np.atleast_3d(np.array(image)), height, width), image.mode
    high = np.asarray(image).max() if image.mode.startswith("I") else 0
    if high and ranges.is_dark(high, 65535):
        raise FloatDataError(
            "An image of the data uses little of its 16 bits, and would be nearly black. Give "
            f"arrays in place of Pillow images, and set train_ds.white. {KEEP_FLOATS}."
        )
    image = decoding.plain(image)
    return transforms.to_array(image, (height, width, 3)), image.mode


def _is_text(key: object) -> bool:
    """Such as `texts`, or `val_texts`."""
    return str(key).lower().rpartition("_")[2] in captions.KEYS


def _entry(values: Any, key: object, keeps_floats: bool) -> np.ndarray | npy.Blocks:
    return _captions(values, key) if _is_text(key) else _numbers(values, key, keeps_floats)


def _numbers(values: Any, key: object, keeps_floats: bool, whole: Any = None) -> np.ndarray:
    if (array := _array(values, key, keeps_floats, whole)).dtype == object:
        raise UserError(f"The data's {key!r} is not an array of numbers or text of one shape.")
    return array


def _captions(rows: Iterable[object], key: object) -> npy.Blocks:
    try:
        if isinstance(rows, str):
            raise ValueError("it is one text")
        return npy.text_blocks(captions.collect(map(captions.of_value, rows)))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read the data's {key!r}: {error}. Give a caption, or a list of them, for "
            "each image."
        ) from error


def _array(values: Any, key: object, keeps_floats: bool, whole: Any = None) -> np.ndarray:
    """`whole` is the array that the values are a part of."""
    takes_nan = keeps_floats and str(key).rpartition("_")[2] in ("images", "sources")
    if (
        takes_nan
        and isinstance(values, np.ma.MaskedArray)
        and (whole is not None or _is_masked(values))
    ):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise UserError(f"The rows of the data's {key!r} differ in shape. Give all one.") from error
    if _is_masked(array) or _is_masked(values):
        raise UserError(
            f"The data's {key!r} is a masked array with missing values, which would be read as "
            "data. Fill them in, as with its filled(VALUE), or leave out those examples."
        )
    array, attributes = (
        np.asarray(array),
        getattr(values if whole is None else whole, "attrs", {}),
    )  # Of xarray, h5py or Zarr.
    for name in ("_FillValue", "missing_value", "nodata"):
        try:
            if attributes.get(name) is not None:
                ranges.check_no_data(array, attributes[name])
        except ValueError as error:
            raise UserError(f"Cannot read the data's {key!r}: {error}.") from error
    is_text = array.dtype == object and all(isinstance(value, str) for value in array.flat)
    return array.astype(str) if is_text else array


def _is_masked(values: object) -> bool:
    """NumPy drops the masks of the arrays in a list."""
    if isinstance(values, list | tuple):
        return any(map(_is_masked, values))
    return isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)
