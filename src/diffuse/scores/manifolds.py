"""Scores that compare the two sets' features pair by pair: precision, recall and KID.

Pairs are taken a block at a time, in float64. scikit-learn's neighbours would need a float64 copy
of each whole set to decide ties as exactly.
"""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Real

_BLOCK, _KERNEL_BLOCK = 2048, 1000
# Squared distances this close to a radius, relative to the squared norms, are on the boundary.
# Otherwise rounding would decide the ties that repeated images make.
_TIE = 1e-12


def manifold_scores(
    real: Real[np.ndarray, "real width"],
    fake: Real[np.ndarray, "fake width"],
    k: int,
    *,
    block: int = _BLOCK,
    on_progress: Callable[[int], None] = lambda done: None,
) -> dict[str, float]:
    """Returns `precision` and `recall` (arXiv 1904.06991), `density` and `coverage` (2002.09797).

    Each point's ball reaches its k-th nearest neighbour in its own set, which needs over `k` rows.
    As in the papers, a boundary is inside the ball for the first two and outside for the others.
    `on_progress` receives the rows finished, out of `len(real) + 2 * len(fake)`.
    """
    real_radii = _squared_radii(real, k, block, on_progress)
    fake_radii = _squared_radii(fake, k, block, lambda done: on_progress(len(real) + done))
    tie = _TIE * max(float(np.einsum("ij,ij->i", x, x).max()) for x in (real, fake))
    precise = np.zeros(len(fake), bool)
    recalled, covered = np.zeros((2, len(real)), bool)
    memberships = 0
    for rows, columns, distances in _blocks(fake, real, block):
        precise[rows] |= (distances <= real_radii[columns] + tie).any(axis=1)
        recalled[columns] |= (distances <= fake_radii[rows, None] + tie).any(axis=0)
        inside = distances < real_radii[columns] - tie
        covered[columns] |= inside.any(axis=0)
        memberships += int(np.count_nonzero(inside))
        on_progress(len(real) + len(fake) + rows.start)
    return {
        "precision": float(precise.mean()),
        "recall": float(recalled.mean()),
        "density": memberships / (k * len(fake)),
        "coverage": float(covered.mean()),
    }


def squared_distances(
    a: Real[np.ndarray, "rows width"], b: Real[np.ndarray, "columns width"]
) -> Float[np.ndarray, "rows columns"]:
    """Returns the squared Euclidean distance from each row of `a` to each row of `b`."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    distances = (-2 * a) @ b.T
    distances += np.einsum("ij,ij->i", a, a)[:, None]
    distances += np.einsum("ij,ij->i", b, b)
    return np.maximum(distances, 0, out=distances)


def _squared_radii(
    points: Real[np.ndarray, "rows width"], k: int, block: int, on_progress: Callable[[int], None]
) -> Float[np.ndarray, " rows"]:
    # One more than k, because a point's nearest neighbour is itself.
    nearest = np.full((len(points), k + 1), np.inf)
    for rows, _, distances in _blocks(points, points, block):
        candidates = np.concatenate([nearest[rows], distances], axis=1)
        candidates.partition(k, axis=1)
        nearest[rows] = candidates[:, : k + 1]
        on_progress(rows.start)
    return nearest[:, k]


def _blocks(
    a: Real[np.ndarray, "rows width"], b: Real[np.ndarray, "columns width"], size: int
) -> Iterator[tuple[slice, slice, Float[np.ndarray, "_rows _columns"]]]:
    for top in range(0, len(a), size):
        rows = slice(top, top + size)
        for left in range(0, len(b), size):
            columns = slice(left, left + size)
            yield rows, columns, squared_distances(a[rows], b[columns])


def kernel_distance(
    real: Real[np.ndarray, "real width"],
    fake: Real[np.ndarray, "fake width"],
    *,
    subsets: int = 100,
    subset_size: int = 1000,
) -> float:
    """Returns KID (arXiv 1801.01401), the unbiased squared MMD under (a·b/width + 1)³.

    It can fall below zero. The usual average over subsets only approximates the estimate on the
    whole sets, so those are used wherever that costs no more: by default, up to 10,000 rows each.
    """
    if max(len(real), len(fake)) ** 2 <= subsets * subset_size**2:
        return _squared_mmd(real, fake)
    generator = np.random.default_rng(0)
    pairs = (
        [side[generator.permutation(len(side))[:subset_size]] for side in (real, fake)]
        for _ in range(subsets)
    )
    return float(np.mean([_squared_mmd(*pair) for pair in pairs]))


def _squared_mmd(x: Real[np.ndarray, "rows width"], y: Real[np.ndarray, "others width"]) -> float:
    """Equation 3 of Gretton et al., A Kernel Two-Sample Test (2012)."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    return float(_mean_within(x) + _mean_within(y) - 2 * _kernel_sum(x, y) / (len(x) * len(y)))


def _mean_within(x: Real[np.ndarray, "rows width"]) -> float:
    diagonal = _kernel(np.einsum("ij,ij->i", x, x), x.shape[1]).sum()
    return (_kernel_sum(x, x) - diagonal) / (len(x) * (len(x) - 1))


def _kernel_sum(x: Real[np.ndarray, "rows width"], y: Real[np.ndarray, "others width"]) -> float:
    blocks = np.split(x, range(_KERNEL_BLOCK, len(x), _KERNEL_BLOCK))
    return sum(_kernel(block @ y.T, x.shape[1]).sum() for block in blocks)


def _kernel(products: Float[np.ndarray, "*shape"], width: int) -> Float[np.ndarray, "*shape"]:
    base = products / width + 1
    return base * base * base  # Many times faster than scikit-learn's general power.
