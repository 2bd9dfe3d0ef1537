"""The kernel distance, KID (arXiv 1801.01401)."""

import numpy as np


def kernel_distance(
    real: np.ndarray, fake: np.ndarray, *, subsets: int = 100, subset_size: int = 1000
) -> float:
    """Returns the unbiased squared MMD under (a·b/width + 1)³, averaged over seeded subsets.

    A set no larger than a subset is used whole. Being unbiased, the estimate can fall below zero.
    """
    generator = np.random.default_rng(0)

    def draw(features: np.ndarray) -> np.ndarray:
        rows = generator.permutation(len(features))[:subset_size]
        return features[np.sort(rows)].astype(np.float64)

    rounds = subsets if max(len(real), len(fake)) > subset_size else 1
    return float(np.mean([_squared_mmd(draw(real), draw(fake)) for _ in range(rounds)]))


def _squared_mmd(x: np.ndarray, y: np.ndarray) -> float:
    return (
        _mean_off_diagonal(_kernel(x, x))
        + _mean_off_diagonal(_kernel(y, y))
        - 2 * _kernel(x, y).mean()
    )


def _kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    base = a @ b.T / a.shape[1] + 1
    return base * base * base  # Many times faster than NumPy's general power.


def _mean_off_diagonal(matrix: np.ndarray) -> float:
    return (matrix.sum() - np.trace(matrix)) / (len(matrix) * (len(matrix) - 1))
