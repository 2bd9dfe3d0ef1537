"""Reads PyTorch and safetensors weight files into NumPy, without PyTorch.

A `.pt` file is a pickle, which may name any function to call. Here no name is ever imported:
the few that describe tensors have stand-ins, and every other object is kept as plain data.
"""

import io
import mmap
import os
import pickle
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple

import jax
import numpy as np
import numpy.typing as npt
import safetensors.numpy
from etils import epath

from diffuse.errors import UserError
from diffuse.utils import files

# The start of a file from before PyTorch 1.6 is this number, pickled.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES: dict[str, npt.DTypeLike] = {
    "DoubleStorage": "f8", "FloatStorage": "f4", "HalfStorage": "f2",
    "BFloat16Storage": jax.dtypes.bfloat16, "LongStorage": "i8", "IntStorage": "i4",
    "ShortStorage": "i2", "CharStorage": "i1", "ByteStorage": "u1", "BoolStorage": "?",
    "ComplexFloatStorage": "c8", "ComplexDoubleStorage": "c16",
}  # fmt: skip


def read(path: epath.PathLike) -> dict[str, Any]:
    """Returns the dictionary saved in a `.pt`, `.pth`, `.bin` or `.safetensors` file.

    Tensors become read-only arrays of their stored dtype. A saved object, such as an
    `argparse.Namespace`, becomes a dictionary of its attributes. PyTorch files are mapped,
    so the parts that go unused, such as an optimiser's state, take no memory.
    """
    file = files.absolute(path)
    if not file.exists() or file.is_dir():
        raise UserError(f"There is no weight file at {path}. Check the path.")
    if not files.is_remote(file):
        return _read_local(os.fspath(file), path)
    with tempfile.NamedTemporaryFile() as copy, file.open("rb") as remote:
        shutil.copyfileobj(remote, copy)
        copy.flush()
        return _read_local(copy.name, path)


def _read_local(file: str, path: object) -> dict[str, Any]:
    with open(file, "rb") as stream:
        reader = _reader_for(stream.read(32), path)
        stream.seek(0)
        whole = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            content = reader(stream, memoryview(whole))
        except OSError:
            raise
        except Exception as error:  # A damaged pickle can fail in any way.
            raise UserError(
                f"{path} is damaged or incomplete ({error}). Download or save it again."
            ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no named tensors. Save a state dict in it.")
    return content


def _reader_for(start: bytes, path: object) -> Callable[[IO[bytes], memoryview], object]:
    if start.startswith(b"PK\x03\x04"):
        return _read_zip
    if start.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in start:
        return _read_legacy
    if start[8:9] == b"{":
        return lambda stream, _: safetensors.numpy.load_file(stream.name)
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    raise UserError(f"{path} is neither a PyTorch nor a safetensors file. Check the download.")


def _read_zip(stream: IO[bytes], whole: memoryview) -> object:
    archive = zipfile.ZipFile(stream)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries:
        raise ValueError("it is a zip archive that torch.save did not write")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise ValueError("it was saved on a big-endian machine")

    def storage(key: str) -> memoryview:
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            return memoryview(archive.read(entry))
        name_length, extra_length = struct.unpack_from("<HH", whole, entry.header_offset + 26)
        start = entry.header_offset + 30 + name_length + extra_length
        return whole[start : start + entry.file_size]

    return _plain(_Unpickler(io.BytesIO(archive.read(entries["data.pkl"]))).load(), storage, {})


def _read_legacy(stream: IO[bytes], whole: memoryview) -> object:
    _magic, _protocol, system = (_Unpickler(stream).load() for _ in range(3))
    if not system["little_endian"]:
        raise ValueError("it was saved on a big-endian machine")
    unpickler = _Unpickler(stream)
    content, keys = unpickler.load(), _Unpickler(stream).load()
    storages, start = {}, stream.tell()
    for key in keys:
        (count,) = struct.unpack_from("<q", whole, start)
        end = start + 8 + count * unpickler.dtypes[key].itemsize
        if not start < end <= len(whole):
            raise ValueError("it ends in the middle of a tensor")
        storages[key], start = whole[start + 8 : end], end
    return _plain(content, storages.__getitem__, {})


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Inert:
    """Stands in for any class or function that a file names, and records what it was given."""

    arguments: tuple[object, ...]
    content: dict[str, object]

    def __new__(cls, *arguments: object, **keywords: object) -> "_Inert":
        self = super().__new__(cls)
        self.arguments, self.content = arguments, keywords
        return self

    def __call__(self, *arguments: object) -> "_Inert":
        return _Inert(*arguments)

    def __setstate__(self, state: object) -> None:
        # A state dict has both items and a `_metadata` attribute. The items are what matters.
        if isinstance(state, dict) and not self.content:
            self.content = state

    def __setitem__(self, key: str, value: object) -> None:
        self.content[key] = value

    def extend(self, values: Iterable[object]) -> None:
        self.arguments += tuple(values)

    def append(self, value: object) -> None:
        self.extend([value])


class _StateDict(dict):
    """An ordered dictionary that accepts, and drops, the attributes that PyTorch sets on one."""

    def __setstate__(self, state: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="latin1")
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        # Each stand-in is made afresh, because a pickle can set attributes on what it is given.
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *rest: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: _StateDict(*items)
        return type(name, (_Inert,), {})

    def persistent_load(self, reference: tuple[Any, ...]) -> object:
        if reference[0] == "module":  # The legacy format saves a class with its source code.
            return reference[1]
        storage_class, key = reference[1:3]
        if storage_class.__name__ not in _STORAGE_DTYPES or any(reference[5:]):
            raise ValueError(f"it holds a kind of {storage_class.__name__} that is not supported")
        self.dtypes[key] = np.dtype(_STORAGE_DTYPES[storage_class.__name__])
        return _Storage(key, self.dtypes[key])


def _plain(value: Any, storage: Callable[[str], memoryview], seen: dict[int, object]) -> object:
    """Replaces the stand-ins by arrays, dictionaries and lists. Shared parts are visited once."""
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = None  # What an object that contains itself gets.
    result = value
    if isinstance(value, _Tensor):
        key, dtype = value.storage
        strides = [stride * dtype.itemsize for stride in value.strides]
        # NumPy checks that the view stays inside the buffer.
        data = np.frombuffer(storage(key), np.uint8)
        result = np.ndarray(value.shape, dtype, data, value.offset * dtype.itemsize, strides)
    elif isinstance(value, _Inert):
        result = _plain(value.content or value.arguments or value.content, storage, seen)
    elif isinstance(value, dict):
        result = {key: _plain(item, storage, seen) for key, item in value.items()}
    elif isinstance(value, list | tuple | set | frozenset):
        result = [_plain(item, storage, seen) for item in value]
    elif callable(value):
        result = value.__name__
    seen[id(value)] = result
    return result
