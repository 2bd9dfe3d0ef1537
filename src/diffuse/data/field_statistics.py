"""The shapes and statistics of a data set's fields, which conditions and codecs are fitted to."""

from collections.abc import Iterator, Sequence

import numpy as np

from diffuse.data import storage, threads
from diffuse.data.dataset import Dataset
from diffuse.pictures import std_of_constant

_BYTES_AT_ONCE, _CAPTION_BYTES = 2**22, 2**10


class FieldSurvey:
    """A `conditions.protocol.Survey` of a data set."""

    def __init__(self, dataset: Dataset, vector_columns: Sequence[str] = ()) -> None:
        self._dataset, self.name = dataset, dataset.info.name
        self.vector_columns = tuple(vector_columns)
        self.mask_ids_vary = dataset.info.mask_ids_vary
        self.token_stores = dataset.captions.token_stores if dataset.captions else ()

    def example(self, field: str) -> np.ndarray | None:
        has_it = field in self._dataset.info.fields
        return self._dataset.read([0], fields=[field])[field][0] if has_it else None

    def batches(self, field: str) -> Iterator[np.ndarray]:
        row_bytes = _CAPTION_BYTES if field == "text" else np.asarray(self.example(field)).nbytes
        size = max(_BYTES_AT_ONCE // row_bytes, 1)
        groups = threads.chunks(0, len(self._dataset), size)
        return threads.ordered_map(
            lambda rows: self._dataset.read(rows, fields=[field])[field], groups
        )

    def moments(self, field: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
        key = "moments", self._dataset.info.fingerprint, field
        mean, std = storage.cached(key, lambda: self._moments(field))
        return tuple(mean), tuple(std)

    def never_observed(self) -> np.ndarray:
        """Marks the values of an example that are NaN in every one."""
        never = np.ones(self._dataset.info.image_shape, bool)
        is_sliding = self._dataset.recording and self._dataset.info.kind.axes[0] == "time"
        for batch in self.batches("image"):
            never &= np.isnan(batch).all(axis=(0, 1) if is_sliding else 0)
            if not never.any():
                break
        return never

    def _moments(self, field: str) -> tuple[list[float], list[float]]:
        """Merges batches by Chan's rule, which stays exact where the mean dwarfs the std."""
        count, mean, squares = np.zeros(1), np.zeros(1), np.zeros(1)
        for batch in self.batches(field):
            channels = batch.shape[-1] if batch.ndim > 1 else 1
            values = batch.reshape(-1, channels).astype(np.float64)
            size, own_mean, variance = _observed_moments(values)
            shift, total = own_mean - mean, np.maximum(count + size, 1)
            squares = squares + size * (variance + shift**2 * count / total)
            count, mean = count + size, mean + shift * size / total
        std = np.sqrt(squares / np.maximum(count, 1))
        # A channel that never changes has nothing to scale.
        std = np.where(std > 1e-7 * np.abs(mean), std, std_of_constant(mean))
        # As float32, so that the last bits of a sum do not make two machines' models differ.
        return mean.astype(np.float32).tolist(), std.astype(np.float32).tolist()


def _observed_moments(values: np.ndarray) -> tuple[np.ndarray | int, np.ndarray, np.ndarray]:
    """Returns each column's count, mean and variance, without its NaNs."""
    if not (missing := np.isnan(values)).any():
        return len(values), values.mean(axis=0), values.var(axis=0)
    known = np.ma.masked_array(values, missing)
    return known.count(axis=0), known.mean(axis=0).filled(0), known.var(axis=0).filled(0)
