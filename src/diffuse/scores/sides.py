"""Opens the two sides of a comparison alike: of one kind and size, and as bytes or as floats."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from etils import epath

from diffuse import kinds
from diffuse.data import Dataset, MissingSplitError, decoding, open_dataset, storage
from diffuse.data.dataset import FloatDataError, stratified
from diffuse.data.readers import tables, text_files
from diffuse.data.readers.npy import SolverOutput, StoredArray, open_solver_output
from diffuse.data.stated_kind import of_nifti, stated_kind
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.scores.extraction import Side, float_scale, holds_floats
from diffuse.scores.reference import Reference, open_reference, open_side, options_like
from diffuse.scores.statistics import DAMAGE
from diffuse.utils import files

_Opened = TypeVar("_Opened")
_LOOKED_AT, _LARGEST_LIKELY_RATIO = 32, 10
# A mark lies in this much of a file's end. In a .npy, each channel's statistics follow it.
_TAIL_BYTES = 2**20
_NUMBERED_COLUMNS = re.compile(rb"(sample,step,)?x0(,x\d+)*(,label)?")


def kind_of(real_spec: str, fake_spec: str | None, named: kinds.Kind | str | None) -> kinds.Kind:
    """Returns what is named, or else what a side's file says, or else images."""
    stored = [_peek(spec) for spec in (fake_spec, real_spec) if spec]
    found = [
        side.kind for side in sorted(stored, key=lambda side: not side.is_sampled) if side.kind
    ]
    if named is None:
        return next(iter(found), kinds.Image())
    kind = kinds.named(named)
    # A file's own has the names of the channels.
    return next((own for own in found if type(own) is type(kind) and kind is not named), kind)


def open_sides(
    real_spec: str,
    fake_spec: str | None,
    split: str,
    *,
    kind: kinds.Kind,
    floats: bool = False,
    needs_bytes: bool | None = None,
    **options: Any,
) -> tuple[Reference, Side | None]:
    """Without `floats`, the real side decides: it is float data if it cannot be 8-bit images.

    Args:
        needs_bytes: Whether the scores read only 8-bit images, if the user has said.
        options: Those of `open_dataset`.
    """
    of_real, of_fake = _peek(real_spec), _peek(fake_spec or real_spec)
    options["kind"] = kind
    if isinstance(kind, kinds.Tokens) and fake_spec:
        return _open_tokens(real_spec, fake_spec, split, of_fake.is_sampled, options)
    # Each goes to the sides that may read it, and if neither does, REAL refuses it.
    names = {key: options.pop(key) for key in ("columns", "variables") if options.get(key)}
    for_fake = {key: x for key, x in names.items() if key in of_fake.reads}
    for_real = {key: x for key, x in names.items() if key in of_real.reads or key not in for_fake}

    def open_fake(floats: bool) -> Side | None:
        if fake_spec is None:
            return None
        reading = options | for_fake | {"floats": floats, "label_column": None, "white": None}
        try:
            return open_side(fake_spec, "train", **reading)
        except MissingSplitError:  # Edits of test images keep those images' names.
            return open_side(fake_spec, "all", **reading)

    def open_real(floats: bool) -> Reference:
        reading = options | for_real | {"floats": floats}
        # The real images are read as a model that made these samples would have seen them.
        if isinstance(fake, Dataset):
            reading |= options_like(fake.info)
            if not of_fake.is_sampled:  # Another tool's files do not say how to scale volumes.
                reading["normalise"] = reading.get("normalise") or None
            if not of_fake.has_names:
                reading["kind"] = type(kind)()
        elif fake and not options.get("image_size") and isinstance(reading["kind"], kinds.Image):
            reading["image_size"] = fake.image_size
        return open_reference(real_spec, split, **reading)

    would_lose_bits = of_real.is_fine and of_fake.is_fine and not needs_bytes
    keeps_floats = floats or (would_lose_bits and (of_fake.is_sampled or needs_bytes is False))
    fake = _as_bytes_or_floats(open_fake, keeps_floats)
    real = _as_bytes_or_floats(open_real, keeps_floats or (would_lose_bits and holds_floats(fake)))
    if would_lose_bits and not holds_floats(real.images):
        raise UserError(
            f"{real_spec} holds floats in the range of pictures, with more than 8 bits. Add "
            "--floats to keep them, or --features=inception to round them to pictures."
        )
    if not isinstance(fake, Dataset):
        return real, fake
    shape = fake.info.image_shape
    if isinstance(real.images, Dataset) and real.images.info.image_shape[:-1] != shape[:-1]:
        raise UserError(
            f"{real_spec} has examples of {real.images.info.image_shape}, and {fake_spec} of "
            f"{shape}. Use the same size for both."
        )
    if fake.info.floats and not holds_floats(real.images):
        fix = (
            "If both are in the same units, add --floats. Else save the samples as uint8"
            if isinstance(real.images, Dataset)
            else "Give the real data itself, or statistics that were saved with --floats"
        )
        raise UserError(
            f"The range of {fake_spec} is not that of pictures, and {real_spec} is not read as "
            f"floats. {fix}."
        )
    if holds_floats(real.images):
        could_be_bytes = not fake.info.floats
        fake = open_fake(True) if could_be_bytes else fake
        assert isinstance(fake, Dataset)
        _check_units(float_scale(real.images), fake, could_be_bytes, is_forced=floats)
    return real, fake


def _open_tokens(
    real_spec: str, fake_spec: str, split: str, is_sampled: bool, options: dict[str, Any]
) -> tuple[Reference, Side]:
    """The vocabulary and the length are those that the samples state, or else the real side's."""
    if is_sampled:
        fake = open_dataset(fake_spec, **options)
        return open_reference(real_spec, split, **options | options_like(fake.info)), fake
    length = options.get("length") or text_files.sample_length(fake_spec)
    real = open_reference(real_spec, split, **options | {"length": length})
    if isinstance(real.images, Dataset):
        options = options | options_like(real.images.info)
    options = options | {"label_column": None}
    return real, open_dataset(fake_spec, **options)


def _as_bytes_or_floats(opened: Callable[[bool], _Opened], floats: bool) -> _Opened:
    try:
        return opened(floats)
    except FloatDataError:
        if floats:
            raise
    return opened(True)


class _Stored(NamedTuple):
    """What a look at a side shows.

    Attributes:
        is_fine: Whether it has floats between the levels of a byte.
        is_sampled: Whether it has diffuse's mark.
        kind: What that mark or the file's format says.
        reads: Which of the flags that name channels it may take.
        has_names: False for a table whose columns `diffuse sample` only numbered.
    """

    is_fine: bool = False
    is_sampled: bool = False
    kind: kinds.Kind | None = None
    reads: tuple[str, ...] = ()
    has_names: bool = True


def _peek(spec: str) -> _Stored:
    """Looks at the start or a few rows of a file, or at a folder's first example."""
    with contextlib.suppress(OSError, LookupError, *DAMAGE):  # Opening it will say what is wrong.
        path = files.absolute(spec)
        if is_folder := path.is_dir():
            suffixes = (*decoding.IMAGE_SUFFIXES, "npy", "nii")
            path /= next(
                (name for name in storage.walk(path) if storage.suffix(name) in suffixes), ""
            )
        suffix, size = storage.suffix(path.name), storage.size_and_time(path)[0]
        if suffix in ("tif", "tiff") and is_folder:
            data = path.read_bytes()
            return _Stored(_is_fine(decoding.own_values(data)[0]), kinds.SAMPLE_MARK in data)
        if suffix == "nii":
            return _Stored(is_sampled=bool(of_nifti(path)), kind=stated_kind(spec))
        if isinstance(
            kind := stated_kind(spec), kinds.Video | kinds.Tokens
        ) and not suffix.startswith("np"):
            return _Stored(kind=kind)
        if f".{suffix}" in tables.SUFFIXES and suffix != "parquet":  # That may hold images.
            header = storage.read_range(path, 0, min(size, _TAIL_BYTES)).splitlines()[0]
            if _NUMBERED_COLUMNS.fullmatch(header):
                return _Stored(kind=kind, has_names=False)
            return _Stored(kind=kind, reads=("columns",))
        if suffix in ("npy", "npz"):
            tail = storage.read_range(path, max(size - _TAIL_BYTES, 0), min(size, _TAIL_BYTES))
            if (kind := kinds.from_mark(tail)) or is_folder:
                return _Stored(is_sampled=bool(kind), kind=kind)
            stored = _largest_array(path)
            some = stored.take(stratified(min(_LOOKED_AT, stored.shape[0]), stored.shape[0]))
            is_sampled = tail.endswith(kinds.SAMPLE_MARK) or isinstance(stored, SolverOutput)
            return _Stored(_is_fine(some), is_sampled)
    return _Stored(reads=("columns", "variables"))


def _largest_array(path: epath.Path) -> StoredArray | SolverOutput:
    if path.suffix.lower() == ".npy":
        return open_solver_output(path) or StoredArray(path)
    with storage.open_zip(path) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size)
        return StoredArray(path, archive, largest.filename.removesuffix(".npy"))


def _is_fine(some: np.ndarray) -> bool:
    if some.dtype.kind != "f" or some.ndim < 3 or np.isinf(some).any():
        return False
    # Bytes scaled to [0, 1] or [-1, 1] are whole again at 255 times that.
    levels, rounding = 255 * some.astype(np.float64), 255 * np.finfo(some.dtype).eps + 1e-4
    return bool((np.abs(levels - np.rint(levels)) > rounding).any())


def _check_units(scale: Scale, fake: Dataset, could_be_bytes: bool, is_forced: bool) -> None:
    rows = stratified(min(_LOOKED_AT, len(fake)), len(fake))
    some, name = fake.read(rows, fields=["image"])["image"], fake.info.name
    if some.shape[-1] != len(scale.mean):
        raise UserError(
            f"{name} has {some.shape[-1]} channels, and the real data has {len(scale.mean)}. "
            "Give samples of the same kind."
        )
    if could_be_bytes and (some == np.rint(some)).all():
        raise UserError(
            f"{name} holds whole numbers, as pictures do, and the real side is float data. If "
            "both are in the same units, add --floats."
        )
    found = Scale.of(scale.standardised(some))
    # A channel that is constant in the real data may vary as little as it likes.
    narrowness = np.where(np.equal(scale.std, [abs(m) or 1 for m in scale.mean]), 1, found.std)
    ratio = np.array([np.abs(found.mean), found.std, np.reciprocal(narrowness)]).max(axis=0)
    if ratio.max() > _LARGEST_LIKELY_RATIO and not is_forced:
        raise UserError(
            f"Channel {ratio.argmax()} of {name} is {ratio.max():.3g} times off the real data in "
            "mean or std. If both are in the same units, add --floats."
        )
