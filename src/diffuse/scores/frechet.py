"""The Fréchet distance (arXiv 1706.08500), from means and covariances that are streamed."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Integer, Real

# Each update passes over every covariance matrix, so small batches are gathered first.
_ROWS_PER_UPDATE = 4096
PARTS = 10


@dataclasses.dataclass(frozen=True)
class Moments:
    """The mean and covariance (divided by N − 1) of a set of features.

    Attributes:
        count: The size of the set. Other tools' files do not record it.
        parts: The moments of a random partition of the set, for resampling.
    """

    mean: Real[np.ndarray, " width"]
    covariance: Real[np.ndarray, "width width"]
    count: int | None = None
    parts: tuple["Moments", ...] = ()

    @classmethod
    def of(cls, features: Real[np.ndarray, "rows width"]) -> "Moments":
        mean = features.mean(axis=0, dtype=np.float64)
        centred = features - mean
        return cls(mean, centred.T @ centred / max(len(features) - 1, 1), len(features))


def merge(parts: Sequence[Moments]) -> Moments:
    """Returns the moments of a union, by the update of Chan, Golub and LeVeque (1979).

    Everything stays centred, so a large mean loses nothing.
    """
    counts = np.array([part.count for part in parts])
    means = np.stack([part.mean for part in parts])
    mean = counts @ means / counts.sum()
    scatter = (means - mean).T * counts @ (means - mean)
    for count, part in zip(counts, parts, strict=True):
        scatter += (count - 1) * part.covariance
    return Moments(mean, scatter / max(counts.sum() - 1, 1), int(counts.sum()))


def random_groups(count: int, group_size: int) -> Integer[np.ndarray, " {count}"]:
    """Gives each of `count` items a group, at random because sets often come sorted by class."""
    return np.random.default_rng(0).permutation(count) // group_size


class MomentStream:
    """Takes `count` rows of features in batches, and holds only the moments of `parts` groups."""

    def __init__(self, count: int, parts: int = PARTS) -> None:
        self._groups = random_groups(count, math.ceil(count / parts))
        self._parts: dict[int, Moments] = {}
        self._waiting: list[np.ndarray] = []
        self._done = 0

    @classmethod
    def over(cls, features: Real[np.ndarray, "rows width"]) -> Moments:
        """Streams an array that is already whole, which spares a float64 copy of it."""
        stream = cls(len(features))
        for start in range(0, len(features), _ROWS_PER_UPDATE):
            stream.add(features[start : start + _ROWS_PER_UPDATE])
        return stream.result()

    def add(self, features: Real[np.ndarray, "rows width"]) -> None:
        self._waiting.append(features)
        if sum(map(len, self._waiting)) >= _ROWS_PER_UPDATE:
            self._update()

    def result(self) -> Moments:
        if self._waiting:
            self._update()
        parts = tuple(self._parts.values())
        return dataclasses.replace(merge(parts), parts=parts) if len(parts) > 1 else parts[0]

    def _update(self) -> None:
        rows, self._waiting = np.concatenate(self._waiting), []
        groups = self._groups[self._done : self._done + len(rows)]
        self._done += len(rows)
        for group in np.unique(groups):
            new = Moments.of(rows[groups == group])
            self._parts[group] = merge([self._parts[group], new]) if group in self._parts else new


class Frechet:
    """Measures distances from one reference, whose covariance is factored only once."""

    def __init__(self, reference: Moments) -> None:
        self._reference = reference
        values, vectors = np.linalg.eigh(reference.covariance)
        kept = _above_rounding(values)
        self._factor = vectors[:, kept] * np.sqrt(values[kept])

    def distance(self, other: Moments) -> float:
        """Returns ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½).

        With Σ₁ = FFᵀ, the symmetric FᵀΣ₂F has the eigenvalues of Σ₁Σ₂. So the root's trace is
        real and finite even for singular covariances, with nothing added to their diagonals.
        """
        values = np.linalg.eigvalsh(self._factor.T @ other.covariance @ self._factor)
        root_trace = np.sqrt(values[_above_rounding(values)]).sum()
        shift = self._reference.mean - other.mean
        traces = np.trace(self._reference.covariance) + np.trace(other.covariance)
        return max(float(shift @ shift + traces - 2 * root_trace), 0.0)

    def spread(self, other: Moments) -> float | None:
        """Estimates the std of `distance` over fresh samples like `other`, if that has parts.

        This is the grouped jackknife: each resample leaves one part out.
        """
        parts = other.parts
        if len(parts) < 3:
            return None
        distances = [self.distance(merge(parts[:i] + parts[i + 1 :])) for i in range(len(parts))]
        return float(np.sqrt((len(parts) - 1) * np.var(distances)))


def _above_rounding(eigenvalues: Float[np.ndarray, " width"]) -> Bool[np.ndarray, " width"]:
    return eigenvalues > np.finfo(np.float64).eps * eigenvalues.max(initial=0.0)
