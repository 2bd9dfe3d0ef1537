"""Images as float32 in the data's own units, which nothing rounds to 8 bits."""

import dataclasses
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from diffuse.data import decoding, ranges
from diffuse.data.dataset import Dataset, Examples, Query


def are_finite(values: np.ndarray | Sequence[float]) -> np.ndarray:
    """Marks the values that are still finite as float32."""
    return np.abs(np.asarray(values, np.float64)) <= np.finfo(np.float32).max


def decode(data: bytes, query: Query | None = None) -> tuple[np.ndarray, decoding.Facts]:
    """Returns a file as float32 with channels last, and what it holds."""
    if query is None or query.is_image:
        values, facts = decoding.own_values(data)
    else:
        values = np.load(io.BytesIO(data), allow_pickle=False)
        if values.dtype.kind not in "buif":
            raise ValueError(f"its values are {values.dtype}")
        values = values.reshape(query.example_shape(values.shape))
        low, high = float(values.min()), float(values.max())
        facts = decoding.Facts(values.shape[:-1], values.shape[-1], low, high, 1)
    if not are_finite([facts.low, facts.high]).all():
        raise ValueError("it holds NaN or infinite values")
    ranges.check_no_fill_value(facts.low, facts.high)
    return values.astype(np.float32), facts


def centre_crop(values: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crops an HWC array as pictures are cropped, a channel at a time."""
    values = values.astype(np.float32)
    if values.shape[:2] == (height, width):
        return values
    planes = (Image.fromarray(plane) for plane in np.moveaxis(values, 2, 0))
    return np.dstack([np.asarray(decoding.centre_crop(p, height, width)) for p in planes])


def from_bytes(dataset: Dataset) -> Dataset:
    """For data that only ever had 8 bits. Its units are 0 to 255."""
    source = _Widened(dataset, dataset._source.decodes)
    return Dataset(source, dataset.info.as_floats(), names=dataset.names)


@dataclasses.dataclass(frozen=True, eq=False)
class _Widened:
    dataset: Dataset
    decodes: bool

    def __len__(self) -> int:
        return len(self.dataset)

    def read(self, indices: np.ndarray, flipped: np.ndarray, fields: Sequence[str]) -> Examples:
        batch = self.dataset.read(indices, fields=fields, flipped=flipped)
        return batch | {f: batch[f].astype(np.float32) for f in batch.keys() & {"image", "source"}}
