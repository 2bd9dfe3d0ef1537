"""Reads NIfTI files, and gives volumes of differing size and range one size and one scale."""

import dataclasses
import gzip
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diffuse import kinds
from diffuse.data import decoding, messages, storage
from diffuse.data.query import Query
from diffuse.utils.progress import say, warn

_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
# MRI has no units, and two scanners' values may be this many times apart. Those of CT never are.
_WILD_RATIO = 10


class Scan(NamedTuple):
    """A NIfTI file. `is_sample` marks one that `diffuse sample` wrote."""

    values: np.ndarray
    spacing: tuple[float, ...]
    is_sample: bool

    def ids(self) -> np.ndarray:
        """Reads it as a mask, which many tools save as floats."""
        whole = np.rint(self.values)
        if self.values.shape[-1] > 1 or not np.allclose(self.values, whole, rtol=0, atol=1e-3):
            raise ValueError("a mask must hold one whole number for each voxel")
        return decoding.as_ids(whole[..., 0].astype(np.int64))


def read_nifti(data: bytes) -> Scan:
    """Returns scaled values whose axes run to the right, to the front and upwards (RAS+)."""
    import nibabel

    if data.startswith(b"\x1f\x8b"):
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(8 * storage.MAX_ENTRY_BYTES)
    if data[344:347] != b"n+1" and data[4:7] != b"n+2":
        raise ValueError("it is not a NIfTI file, or is cut short. Copy it again")
    image = (nibabel.Nifti2Image if data[4:7] == b"n+2" else nibabel.Nifti1Image).from_bytes(data)
    if (stored := image.get_data_dtype()).kind not in "buif" or image.ndim < 3:
        raise ValueError(f"it is {stored} of shape {image.shape}. Save a volume of real numbers")
    if len(data) < image.dataobj.offset + stored.itemsize * np.prod(image.shape):  # type: ignore[attr-defined]
        raise ValueError("it is cut short. Copy it again")
    # With no stated orientation, nibabel would assume Analyze's, and mirror it.
    if image.header["sform_code"] or image.header["qform_code"]:
        image = nibabel.as_closest_canonical(image)
    values = np.asarray(image.dataobj)
    unit = _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1.0)
    spacing = tuple(float(f"{side * unit:.6g}") for side in image.header.get_zooms()[:3])
    is_sample = kinds.SAMPLE_MARK in image.header["descrip"].tobytes()
    return Scan(values.reshape(*values.shape[:3], -1), spacing, is_sample)


class Measures(NamedTuple):
    """Of one file. Only NIfTI files have a `spacing`, and only scans have a `std` to compare."""

    size: Sequence[int]
    spacing: Sequence[float] = ()
    std: float = 0.0


def for_files(found: Sequence[Measures], query: Query) -> Query:
    """Settles the size, the spacing and whether to normalise. By default no voxel is lost."""
    assert isinstance(query.kind, kinds.Volume)
    size = query.image_size or tuple(np.max([each.size for each in found], axis=0).tolist())
    if cropped := sum((np.array(each.size) > size).any() for each in found):
        say(f"note: {cropped:,} of the volumes are cropped to {'×'.join(map(str, size))}.")
    if spacings := [each.spacing for each in found if each.spacing]:
        low, usual, high = np.quantile(spacings, [0, 0.5, 1], axis=0, method="lower")
        query = query.fitted(spacing=tuple(usual.tolist()))
        if (high > 1.1 * low).any():
            warn(
                f"The voxels of {query.name} range from {low.tolist()} to {high.tolist()} mm, and "
                "are not resampled. For one scale, resample the files first."
            )
    stds, normalise = [each.std for each in found if each.std], query.normalise
    if spacings and not stds:
        normalise = None  # Samples are in their model's units already.
    elif normalise is None and stds:
        normalise = query.kind.normalised  # type: ignore[attr-defined]
        if not normalise and max(stds) > _WILD_RATIO * min(stds):
            normalise = True
            say(
                f"note: The volumes' stds range from {min(stds):,.4g} to {max(stds):,.4g}, so each "
                "is scaled to mean 0 and std 1. To keep their units, set "
                f"{messages.option('normalise', False)}."
            )
    query = dataclasses.replace(query, image_size=size, normalise=normalise)
    return query.fitted(normalised=normalise)


def fitted(values: np.ndarray, size: Sequence[int], *, normalise: bool | None) -> np.ndarray:
    """Takes (D, H, W, C) floats. Padding is NaN, so it is never learned."""
    values = np.asarray(values, np.float32)
    if normalise:
        known = np.ma.masked_invalid(values.reshape(-1, values.shape[-1]).astype(np.float64))
        mean, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
        values = ((values - mean) / np.where(std > 0, std, 1)).astype(np.float32)
    return centred(values, size, np.nan)


def centred(values: np.ndarray, size: Sequence[int], fill: float) -> np.ndarray:
    """Crops or pads each of the first axes about its middle."""
    if values.shape[: len(size)] == tuple(size):
        return values
    result = np.full((*size, *values.shape[len(size) :]), fill, values.dtype)

    def middle(shape: Sequence[int]) -> tuple[slice, ...]:
        kept = map(min, size, values.shape)
        return tuple(slice((n - k) // 2, (n + k) // 2) for n, k in zip(shape, kept, strict=False))

    result[middle(size)] = values[middle(values.shape)]
    return result
