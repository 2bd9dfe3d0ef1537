"""The kernel distance, KID (arXiv 1801.01401)."""

import numpy as np
from jaxtyping import Float, Real

_BLOCK = 1000


def kernel_distance(
    real: Real[np.ndarray, "real width"],
    fake: Real[np.ndarray, "fake width"],
    *,
    subsets: int = 100,
    subset_size: int = 1000,
) -> float:
    """Returns the unbiased squared MMD under (a·b/width + 1)³, which can fall below zero.

    The usual average over subsets only approximates the estimate on the whole sets. So the whole
    sets are used wherever that costs no more: by default, up to 10,000 rows each.
    """
    if max(len(real), len(fake)) ** 2 <= subsets * subset_size**2:
        return _squared_mmd(real, fake)
    generator = np.random.default_rng(0)

    def draw(features: Real[np.ndarray, "rows width"]) -> Real[np.ndarray, "drawn width"]:
        return features[generator.permutation(len(features))[:subset_size]]

    return float(np.mean([_squared_mmd(draw(real), draw(fake)) for _ in range(subsets)]))


def _squared_mmd(x: Real[np.ndarray, "rows width"], y: Real[np.ndarray, "others width"]) -> float:
    """Equation 3 of Gretton et al., A Kernel Two-Sample Test (2012)."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    return float(_mean_within(x) + _mean_within(y) - 2 * _kernel_sum(x, y) / (len(x) * len(y)))


def _mean_within(x: Real[np.ndarray, "rows width"]) -> float:
    diagonal = _kernel(np.einsum("ij,ij->i", x, x), x.shape[1]).sum()
    return (_kernel_sum(x, x) - diagonal) / (len(x) * (len(x) - 1))


def _kernel_sum(x: Real[np.ndarray, "rows width"], y: Real[np.ndarray, "others width"]) -> float:
    tops = range(0, len(x), _BLOCK)
    return sum(_kernel(x[top : top + _BLOCK] @ y.T, x.shape[1]).sum() for top in tops)


def _kernel(products: Float[np.ndarray, "*shape"], width: int) -> Float[np.ndarray, "*shape"]:
    base = products / width + 1
    return base * base * base  # Many times faster than NumPy's general power.
