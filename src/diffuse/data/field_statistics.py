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

    def _moments(self, field: str) -> tuple[list[float], list[float]]:
        """Merges batches by Chan's rule, which stays exact where the mean dwarfs the std."""
        count, mean, squares = 0, np.zeros(1), np.zeros(1)
        for batch in self.batches(field):
            channels = batch.shape[-1] if batch.ndim > 1 else 1
            values = batch.reshape(-1, channels).astype(np.float64)
            shift, total = values.mean(axis=0) - mean, count + len(values)
            squares = squares + len(values) * (values.var(axis=0) + shift**2 * count / total)
            count, mean = total, mean + shift * len(values) / total
        std = np.sqrt(squares / count)
        # A channel that never changes has nothing to scale.
        std = np.where(std > 1e-7 * np.abs(mean), std, std_of_constant(mean))
        # As float32, so that the last bits of a sum do not make two machines' models differ.
        return mean.astype(np.float32).tolist(), std.astype(np.float32).tolist()
