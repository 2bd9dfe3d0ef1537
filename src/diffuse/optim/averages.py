"""Moving averages (EMA) of the weights. They are float32 and start as a copy of the weights."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.errors import UserError
from diffuse.utils.trees import Params


class Average(Protocol):
    def rate(self, step: jax.Array) -> jax.Array:
        """Returns the fraction that the weights after update `step` get; the first update is 1."""


@dataclasses.dataclass(frozen=True)
class EMA:
    """An exponential average. Warm-up caps the decay at (1 + step)/(10 + step)."""

    decay: float = 0.9999
    warm_up: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise UserError(f"An EMA's decay must be at least 0 and below 1, not {self.decay}.")

    def rate(self, step: jax.Array) -> jax.Array:
        return jnp.maximum(1 - self.decay, 9 / (10 + step) if self.warm_up else 0)


@dataclasses.dataclass(frozen=True)
class HalfLifeEMA:
    """EDM's average (arXiv 2206.00364), with a half-life of `steps`.

    Early on, the half-life is at most `ramp` of the training so far.
    """

    steps: float
    ramp: float = 0.05

    def rate(self, step: jax.Array) -> jax.Array:
        return -jnp.expm1(-np.log(2) / jnp.minimum(self.steps, self.ramp * (step - 1)))


@dataclasses.dataclass(frozen=True)
class PowerEMA:
    """EDM2's average, whose length is a fixed fraction of the training so far.

    Its decay is Equation 127 of arXiv 2312.02696.

    Attributes:
        length: The std of the averaging profile over the steps so far (σ_rel).
        snapshots: Keeps a copy at every checkpoint, to rebuild any other length afterwards.
    """

    length: float = 0.05
    snapshots: bool = False

    def __post_init__(self) -> None:
        power_exponent(self.length)

    def rate(self, step: jax.Array) -> jax.Array:
        return -jnp.expm1((power_exponent(self.length) + 1) * jnp.log1p(-1 / step))


def power_exponent(length: float) -> float:
    """Returns the γ with length² = (γ+1)/((γ+2)²(γ+3)), EDM2's Equation 123."""
    if not 0 < length < 12**-0.5:
        raise UserError(f"An average's relative length lies between 0 and 0.288, not {length}.")
    inverse = length**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


def start(params: Params) -> Params:
    return jax.tree.map(lambda p: jnp.array(p, jnp.float32), params)


def update(average: Average, averaged: Params, params: Params, step: jax.Array) -> Params:
    rate = average.rate(step)
    return jax.tree.map(lambda a, p: a + rate * (p - a), averaged, params)


def mixing_weights(
    steps: Sequence[int], lengths: Sequence[float], target_step: int, target_length: float
) -> np.ndarray:
    """Post-hoc EMA: each snapshot's weight in the fit to another length, EDM2's Algorithm 3."""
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
