"""Opens the two sides of a comparison alike: at one size, and both as bytes or both as floats."""

import contextlib
import zipfile
import zlib
from collections.abc import Callable
from typing import TypeVar, Unpack

import numpy as np
from etils import epath

from diffuse import pixels
from diffuse.data import Dataset, MissingSplitError, decoding, storage, tree
from diffuse.data.dataset import FloatDataError, stratified
from diffuse.data.sources import folders
from diffuse.data.sources.array_files import StoredArray
from diffuse.data.sources.solver_output import SolverOutput, open_solver_output
from diffuse.errors import UserError
from diffuse.pictures import Scale
from diffuse.scores.comparability import float_scale, holds_floats
from diffuse.scores.reference import Reading, Reference, open_reference, open_side
from diffuse.scores.statistics import Statistics
from diffuse.utils import files

_Opened = TypeVar("_Opened")
_LOOKED_AT, _LARGEST_LIKELY_RATIO = 32, 10


def open_sides(
    real_spec: str,
    fake_spec: str | None,
    split: str,
    *,
    needs_pictures: bool | None = None,
    **options: Unpack[Reading],
) -> tuple[Reference, Dataset | Statistics | None]:
    """Without `floats`, the real side decides: it is float data if it cannot be pictures.

    Args:
        needs_pictures: Whether the scores read only 8-bit images, if the user has said.
    """
    is_forced = options.pop("floats", False)

    def open_fake(floats: bool) -> Dataset | Statistics | None:
        if fake_spec is None:
            return None
        reading: Reading = {**options, "floats": floats, "label_column": None, "white": None}
        try:
            return open_side(fake_spec, **reading)
        except MissingSplitError:  # Edits of test images keep those images' names.
            return open_side(fake_spec, "all", **reading)

    def open_real(floats: bool) -> Reference:
        reading: Reading = {**options, "floats": floats}
        # The real images are read as a model that made these samples would have seen them.
        if isinstance(fake, Dataset):
            height, width, channels = fake.info.image_shape
            reading |= {"image_size": (height, width), "channels": channels}
        elif fake is not None and options.get("image_size") is None:
            reading["image_size"] = fake.image_size
        return open_reference(real_spec, split=split, **reading)

    real_is_fine, (fake_is_fine, is_ours) = _peek(real_spec)[0], _peek(fake_spec or real_spec)
    would_lose_bits = real_is_fine and fake_is_fine and not needs_pictures
    floats = is_forced or (would_lose_bits and (is_ours or needs_pictures is False))
    fake = _as_bytes_or_floats(open_fake, floats)
    real = _as_bytes_or_floats(open_real, floats or (would_lose_bits and holds_floats(fake)))
    if would_lose_bits and not holds_floats(real.images):
        raise UserError(
            f"{real_spec} holds floats in the range of pictures, with more than 8 bits. Add "
            "--floats to keep them, or --features=inception to round them to pictures."
        )
    if not isinstance(fake, Dataset):
        return real, fake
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
        could_be_pictures = not fake.info.floats
        fake = open_fake(True) if could_be_pictures else fake
        assert isinstance(fake, Dataset)
        _check_units(float_scale(real.images), fake, could_be_pictures, is_forced)
    return real, fake


def _as_bytes_or_floats(opened: Callable[[bool], _Opened], floats: bool) -> _Opened:
    try:
        return opened(floats)
    except FloatDataError:
        if floats:
            raise
    return opened(True)


def _peek(spec: str) -> tuple[bool, bool]:
    """Whether it holds floats between the levels of a byte, and whether diffuse sampled them."""
    try:
        some, is_ours = _stored_values(files.absolute(spec))
    except (
        OSError,
        ValueError,
        LookupError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ):
        return False, False  # Opening it will say what is wrong.
    if some.dtype.kind != "f" or some.ndim < 3 or not np.isfinite(some).all():
        return False, False
    # Bytes scaled to [0, 1] or [-1, 1] are whole again at 255 times that.
    levels, rounding = 255 * some.astype(np.float64), 255 * np.finfo(some.dtype).eps + 1e-4
    return bool((np.abs(levels - np.rint(levels)) > rounding).any()), is_ours


def _stored_values(path: epath.Path) -> tuple[np.ndarray, bool]:
    """Returns a few rows of an array file, or a folder's first image if that is a TIFF file."""
    if path.is_dir():
        first = next(
            (n for n in storage.walk(path) if tree.suffix(n) in decoding.IMAGE_SUFFIXES), ""
        )
        if tree.suffix(first) in ("tif", "tiff"):
            data = (path / first).read_bytes()
            return decoding.own_values(data)[0], pixels.SAMPLE_MARK in data
    if (suffix := path.suffix.lower()) not in (".npy", ".npz"):
        return np.empty(0), False
    with folders.open_zip(path) if suffix == ".npz" else contextlib.nullcontext() as archive:
        largest = archive and max(archive.infolist(), key=lambda entry: entry.file_size)
        key = largest.filename.removesuffix(".npy") if largest else ""
        stored = open_solver_output(path) or StoredArray(path, archive, key)
        is_ours = (
            archive.comment == pixels.SAMPLE_MARK if archive else isinstance(stored, SolverOutput)
        )
    count = stored.shape[0]
    return stored.take(stratified(min(_LOOKED_AT, count), count)), is_ours


def _check_units(scale: Scale, fake: Dataset, could_be_pictures: bool, is_forced: bool) -> None:
    rows = stratified(min(_LOOKED_AT, len(fake)), len(fake))
    some, name = fake.read(rows, fields=["image"])["image"], fake.info.name
    if some.shape[-1] != len(scale.mean):
        raise UserError(
            f"{name} has {some.shape[-1]} channels, and the real data has {len(scale.mean)}. "
            "Give samples of the same kind."
        )
    if could_be_pictures and (some == np.rint(some)).all():
        raise UserError(
            f"{name} holds whole numbers, as pictures do, and the real side is float data. If "
            "both are in the same units, add --floats."
        )
    own = Scale.of(scale.standardised(some))
    # A channel that is constant in the real data may vary as little as it likes.
    narrowness = np.where(np.equal(scale.std, [abs(m) or 1 for m in scale.mean]), 1, own.std)
    ratio = np.array([np.abs(own.mean), own.std, np.reciprocal(narrowness)]).max(axis=0)
    if ratio.max() > _LARGEST_LIKELY_RATIO and not is_forced:
        raise UserError(
            f"Channel {ratio.argmax()} of {name} is {ratio.max():.3g} times off the real data in "
            "mean or std. If both are in the same units, add --floats."
        )
