"""The Fréchet distance between two Gaussians (arXiv 1706.08500), and its spread."""

import numpy as np
from jaxtyping import Bool, Float

from diffuse.scores.moments import Moments, merge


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
        """Estimates the deviation of `distance` over fresh draws of `other`, if it has parts.

        This is the grouped jackknife: each resample leaves one part out.
        """
        parts = other.parts
        if len(parts) < 3:
            return None
        distances = [self.distance(merge(parts[:i] + parts[i + 1 :])) for i in range(len(parts))]
        return float(np.sqrt((len(parts) - 1) * np.var(distances)))


def _above_rounding(eigenvalues: Float[np.ndarray, " width"]) -> Bool[np.ndarray, " width"]:
    return eigenvalues > np.finfo(np.float64).eps * eigenvalues.max(initial=0.0)
