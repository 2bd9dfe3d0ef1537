"""Rebuilds a power-function average of any length from snapshots (EDM2, arXiv 2312.02696)."""

from collections.abc import Sequence

import numpy as np

from diffuse.optim.averages import power_exponent


def mixing_weights(
    steps: Sequence[int], lengths: Sequence[float], target_step: int, target_length: float
) -> np.ndarray:
    """Returns each snapshot's weight in the least-squares fit to an average: Algorithm 3."""
    at = np.asarray(steps, np.float64)
    exponents = np.array([power_exponent(length) for length in lengths])
    between = _overlap(at[:, None], exponents[:, None], at, exponents)
    with_target = _overlap(
        at, exponents, np.asarray(float(target_step)), np.asarray(power_exponent(target_length))
    )
    weights = np.linalg.solve(between, with_target)
    return weights / weights.sum()


def _overlap(a: np.ndarray, gamma_a: np.ndarray, b: np.ndarray, gamma_b: np.ndarray) -> np.ndarray:
    """The inner product of two averaging profiles that end at steps `a` and `b`: Equation 151."""
    early, late = np.minimum(a, b), np.maximum(a, b)
    decay = (early / late) ** np.where(a < b, gamma_b, gamma_a)
    return (gamma_a + 1) * (gamma_b + 1) * decay / ((gamma_a + gamma_b + 1) * late)
