"""Saves data that a Python program holds as a `.npz`, so that its run resumes without it."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
from etils import epath
from PIL import Image

from diffuse.data import captions, decoding, ranges, transforms
from diffuse.data.dataset import KEEP_FLOATS, FloatDataError
from diffuse.data.readers import npy
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import Progress

_KEYS = {"image": "images", "img": "images", "label": "labels", "mask": "masks"}
_KEYS |= {"source": "sources", "conditioning_image": "sources", "vector": "vectors"}
_FORMS = "an array of images, a mapping of arrays, or an object with __len__ and __getitem__"


class Items(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Data = npt.ArrayLike | Mapping[str, npt.ArrayLike] | Items
Size = int | tuple[int, int] | None


@contextlib.contextmanager
def saved(
    data: Data, folder: epath.Path, size: Size, *, keeps_floats: bool = False
) -> Iterator[epath.Path]:
    """Yields a file that is named by its content. If it is new, an error in the block removes it.

    Args:
        size: What Pillow images are cropped to, since their sizes may differ.
        keeps_floats: Whether 16-bit and float Pillow images keep their values.
    """
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/data.npz", "w+b") as file:
        if isinstance(data, Mapping):
            given: Mapping[str, Any] = data
        elif hasattr(data, "__array__"):
            given = {"images": data}
        else:
            given = _stacked(data, size, keeps_floats, scratch)
        arrays = {str(key): _entry(values, key) for key, values in given.items()}
        npy.write_npz(file, dict(sorted(arrays.items())))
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


def _stacked(items: Any, size: Size, keeps_floats: bool, scratch: str) -> dict[str, Any]:
    """Reads every item. Arrays go to disk, since items that load lazily may not fit in memory."""
    if not (hasattr(items, "__len__") and hasattr(items, "__getitem__") and len(items)):
        raise UserError(f"The data is an empty or unknown {type(items).__name__}. Give {_FORMS}.")
    count, stacks, colour, grey = len(items), dict[str, Any](), set[str](), set[str]()
    with Progress("Reading the data", count) as progress:
        for index in range(count):
            fields, found = _fields(items[index]), {}
            for key, value in fields.items():
                if key in ("images", "sources") and isinstance(value, Image.Image):
                    value, mode = _cropped(value, size, keeps_floats)
                    (grey if mode == "L" else colour).add(key)
                if not _is_text(key):  # The number of captions may differ from item to item.
                    fields[key] = value = _array(value, key)
                    found[key] = value.shape, value.ndim and value.dtype.name
            if index == 0:
                first = found
            if found != first:
                raise UserError(
                    f"Item {index} of the data holds {found}, and the first {first}. Give all "
                    "the same shape and type, or give Pillow images."
                )
            for key, value in fields.items():
                if key not in stacks and key in found and value.ndim:
                    path = f"{scratch}/{len(stacks)}"
                    stacks[key] = np.memmap(path, value.dtype, "w+", shape=(count, *value.shape))
                elif key not in stacks:
                    stacks[key] = [None] * count
                stacks[key][index] = value
            progress.update(index + 1)
    names = getattr(items, "class_names", getattr(items, "classes", ()))
    if np.ndim(names) == 1 and len(names):
        stacks["class_names"] = np.array(names, str)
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


def _entry(values: Any, key: object) -> np.ndarray | npy.Blocks:
    if _is_text(key):
        return _captions(values, key)
    if (array := _array(values, key)).dtype == object:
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


def _array(values: Any, key: object) -> np.ndarray:
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise UserError(f"The rows of the data's {key!r} differ in shape. Give all one.") from error
    if _is_masked(array) or _is_masked(values):
        raise UserError(
            f"The data's {key!r} is a masked array with missing values, which would be read as "
            "data. Fill them in, as with its filled(VALUE), or leave out those examples."
        )
    array, attributes = np.asarray(array), getattr(values, "attrs", {})  # Of xarray, h5py or Zarr.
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
