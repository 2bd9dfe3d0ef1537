"""Keeps missing values from passing for a difference between two sets.

Real data may have NaN anywhere, and samples have none or few. Whatever fills a gap distorts a
statistic, so each side is also given the other's gaps, and both are distorted alike.
"""

import numpy as np
import numpy.typing as npt

_MOST_BYTES = 2**26


class Gaps:
    """Which values each example of a set lacks. It is false if none lacks any."""

    def __init__(self) -> None:
        self._packed: list[np.ndarray | None] = []
        self._bytes, self._random = 0, np.random.default_rng(0)

    def __bool__(self) -> bool:
        return self._bytes > 0

    def add(self, example: np.ndarray) -> None:
        if self._bytes < _MOST_BYTES:
            packed = np.packbits(missing) if (missing := np.isnan(example)).any() else None
            self._packed.append(packed)
            self._bytes += 0 if packed is None else packed.nbytes

    def cut_into(self, example: np.ndarray) -> np.ndarray:
        """Returns it with the gaps of a random example of the set."""
        if (packed := self._packed[self._random.integers(len(self._packed))]) is None:
            return example
        return np.where(
            np.unpackbits(packed, count=example.size).reshape(example.shape), np.nan, example
        )


def shared(a: np.ndarray, b: np.ndarray, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Gives each row of both the gaps of a random row of the other."""
    random = np.random.default_rng(seed)

    def cut(rows: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(other)[random.integers(len(other), size=len(rows))], np.nan, rows)

    return cut(a, b), cut(b, a)


def filled(examples: np.ndarray, mean: npt.ArrayLike) -> np.ndarray:
    """Fills a gap with the nearest value of its channel, or with `mean` if the example has none."""
    if not (missing := np.isnan(examples)).any():
        return examples
    from scipy import ndimage  # It is slow to load.

    whole = np.where(missing, np.asarray(mean, examples.dtype), examples)
    by_channel = missing.reshape(len(missing), -1, missing.shape[-1])
    for row, channel in np.argwhere(by_channel.any(axis=1) & ~by_channel.all(axis=1)):
        nearest = ndimage.distance_transform_edt(
            missing[row, ..., channel], return_distances=False, return_indices=True
        )
        whole[row, ..., channel] = examples[row, ..., channel][tuple(nearest)]
    return whole
