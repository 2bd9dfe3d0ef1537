"""Saves data that a Python program holds as a `.npz`, which then opens as any other does."""

import contextlib
import hashlib
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Protocol

import numpy as np
import numpy.typing as npt
from etils import epath
from PIL import Image

from diffuse.data import caption_store, captions, decoding, floats, ranges
from diffuse.data.dataset import KEEP_FLOATS, Captions, FloatDataError
from diffuse.data.sources import array_captions
from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import Progress

_KEYS = {"image": "images", "img": "images", "label": "labels", "mask": "masks"}
_KEYS |= {"source": "sources", "conditioning_image": "sources", "vector": "vectors"}
_KINDS = "an array of images, a mapping of arrays, or an object with __len__ and __getitem__"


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
        size: What Pillow images are cropped to, since they may each have their own.
        keeps_floats: Whether 16-bit and float Pillow images keep their values.
    """
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/data.npz", "w+b") as file:
        _write(file, _arrays(data, size, keeps_floats, scratch))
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


def _write(file: IO[bytes], arrays: Mapping[str, np.ndarray | Captions]) -> None:
    """Unlike `np.savez`, it gives the same bytes whatever the order of the keys."""
    for key, values in arrays.items():
        if isinstance(values, np.ndarray) and values.dtype == object:
            raise UserError(f"The data's {key!r} is not an array of numbers or text of one shape.")
    with zipfile.ZipFile(file, "w") as archive:
        for key, values in sorted(arrays.items()):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                if isinstance(values, Captions):
                    array_captions.write(values, entry)
                else:
                    np.lib.format.write_array(entry, values)


def _arrays(
    data: Any, size: Size, keeps_floats: bool, scratch: str
) -> Mapping[str, np.ndarray | Captions]:
    if isinstance(data, Mapping):
        return {
            str(key): _captions(values, key) if _is_text(key) else _array(values, key)
            for key, values in data.items()
        }
    if hasattr(data, "__array__"):
        return {"images": _array(data, "images")}
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data)):
        raise UserError(f"The data is an empty or unknown {type(data).__name__}. Give {_KINDS}.")
    arrays: dict[str, Any] = {}
    modes: dict[str, set[str]] = {}
    texts: dict[str, list[object]] = {}
    with Progress("Reading the data", len(data)) as progress:
        for index in range(len(data)):
            item = data[index]
            if isinstance(item, Mapping):  # Their number may differ from item to item.
                for key in filter(_is_text, item):
                    if key not in texts:
                        texts[key] = [None] * len(data)
                    texts[key][index] = item[key]
                item = {key: value for key, value in item.items() if key not in texts}
            fields = _fields(item, size, keeps_floats, modes)
            if index == 0:  # On disk, since an object that loads as it goes may not fit in memory.
                arrays = {
                    key: np.memmap(f"{scratch}/{n}", v.dtype, "w+", shape=(len(data), *v.shape))
                    if v.ndim
                    else [None] * len(data)
                    for n, (key, v) in enumerate(fields.items())
                }
                first = {key: (v.shape, v.ndim and v.dtype.name) for key, v in fields.items()}
            if (
                found := {k: (v.shape, v.ndim and v.dtype.name) for k, v in fields.items()}
            ) != first:
                raise UserError(
                    f"Item {index} of the data holds {found}, and the first {first}. Give all "
                    "the same shape and type, or give Pillow images."
                )
            for key, value in fields.items():
                arrays[key][index] = value
            progress.update(index + 1)
    names = getattr(data, "class_names", getattr(data, "classes", ()))
    named = {"class_names": np.array(names, str)} if np.ndim(names) == 1 and len(names) else {}
    arrays |= {key: arrays[key][..., :1] for key in modes if modes[key] == {"L"}}
    stored: dict[str, Any] = {key: _captions(rows, key) for key, rows in texts.items()}
    return stored | {key: np.asarray(values) for key, values in arrays.items()} | named


def _is_text(key: object) -> bool:
    """Such as `texts`, or `val_texts`."""
    return str(key).lower().rpartition("_")[2] in captions.KEYS


def _captions(rows: Iterable[object], key: object) -> Captions:
    try:
        if isinstance(rows, str):
            raise ValueError("it is one text")
        return caption_store.collect(map(captions.of_value, rows))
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


def _fields(
    item: Any, size: Size, keeps_floats: bool, modes: dict[str, set[str]]
) -> dict[str, np.ndarray]:
    """8-bit Pillow images all become RGB, and `modes` collects what they were."""
    if isinstance(item, tuple | list) and len(item) in (1, 2) and not np.isscalar(item[0]):
        item = dict(zip(("image", "label"), item, strict=False))
    fields = item if isinstance(item, Mapping) else {"image": item}
    named = {_KEYS.get(key, key): value for key, value in fields.items()}
    pictures = {key: value for key, value in named.items() if isinstance(value, Image.Image)}
    if len({pictures[key].size for key in pictures.keys() & {"images", "sources"}}) > 1:
        sizes = " and ".join(f"{p.height}x{p.width}" for p in pictures.values())
        raise UserError(f"An image of the data and its source are {sizes}. Give both one size.")
    turns = {key: decoding.exif_orientation(picture) for key, picture in pictures.items()}
    if turns.get("images", 1) != 1 and (
        "masks" in named or ("sources" in named and turns.get("sources", 1) == 1)
    ):
        raise UserError(
            f"An image of the data has the EXIF orientation {turns['images']}, and its partner may "
            "lie either way. Give both upright, as PIL.ImageOps.exif_transpose makes them."
        )
    for key in pictures.keys() & {"images", "sources"}:
        height, width = np.broadcast_to(size or pictures[key].size[::-1], 2).tolist()
        if keeps_floats and pictures[key].mode.startswith(("I", "F")):
            named[key] = floats.centre_crop(np.atleast_3d(np.array(pictures[key])), height, width)
        elif (
            pictures[key].mode.startswith("I")
            and np.asarray(pictures[key]).any()
            and ranges.is_dark(np.asarray(pictures[key]).max(), 65535)
        ):
            raise FloatDataError(
                "An image of the data uses little of its 16 bits, and would be nearly black. Give "
                f"arrays in place of Pillow images, and set train_ds.white. {KEEP_FLOATS}."
            )
        else:
            picture = decoding.plain(pictures[key])
            modes.setdefault(key, set()).add(picture.mode)
            named[key] = decoding.to_array(picture, (height, width, 3))
    return {key: _array(value, key) for key, value in named.items()}
