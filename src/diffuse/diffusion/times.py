"""Densities of training times."""

import dataclasses
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from diffuse.diffusion.paths import DiscretePath
from diffuse.diffusion.process import CorruptionProcess
from diffuse.diffusion.shapes import Elementwise
from diffuse.errors import UserError

_Array = TypeVar("_Array", jax.Array, np.ndarray)


def shifted(fraction: _Array, shift: float) -> _Array:
    """SD3's time shift on [0, 1] (arXiv 2403.03206, Equation 23).

    Above 1 it moves towards noise, as larger images need.
    """
    return shift * fraction / (1 + (shift - 1) * fraction)


class TimeDensity(Protocol):
    def __call__(
        self, process: CorruptionProcess, key: PRNGKeyArray, count: int
    ) -> Float[Array, " {count}"]:
        """Draws times at which the process is valid."""


def _within_range(process: CorruptionProcess, fraction: Elementwise) -> Elementwise:
    first, last = process.time_range
    return first + (last - first) * fraction


@dataclasses.dataclass(frozen=True)
class UniformTimes:
    shift: float = 1.0

    def __call__(
        self, process: CorruptionProcess, key: PRNGKeyArray, count: int
    ) -> Float[Array, " {count}"]:
        return _within_range(process, shifted(jax.random.uniform(key, (count,)), self.shift))


@dataclasses.dataclass(frozen=True)
class LogitNormalTimes:
    """SD3's density (arXiv 2403.03206, Equation 19): the logit of the time is normal."""

    mean: float = 0.0
    deviation: float = 1.0
    shift: float = 1.0

    def __call__(
        self, process: CorruptionProcess, key: PRNGKeyArray, count: int
    ) -> Float[Array, " {count}"]:
        logits = self.mean + self.deviation * jax.random.normal(key, (count,))
        return _within_range(process, shifted(jax.nn.sigmoid(logits), self.shift))


@dataclasses.dataclass(frozen=True)
class LogNormalNoise:
    """EDM's density (arXiv 2206.00364, Table 1): ln(σ/α) is normal."""

    mean: float = -1.2
    deviation: float = 1.2

    def __call__(
        self, process: CorruptionProcess, key: PRNGKeyArray, count: int
    ) -> Float[Array, " {count}"]:
        ratio = jnp.exp(self.mean + self.deviation * jax.random.normal(key, (count,)))
        return jnp.clip(process.path.time_at(ratio), *process.time_range)


@dataclasses.dataclass(frozen=True)
class DiscreteTimes:
    """Each step of a discrete path, equally often."""

    def __call__(
        self, process: CorruptionProcess, key: PRNGKeyArray, count: int
    ) -> Float[Array, " {count}"]:
        steps = discrete_path(process, "DiscreteTimes").steps
        return jax.random.randint(key, (count,), 1, steps + 1) / steps


def discrete_path(process: CorruptionProcess, user: str) -> DiscretePath:
    """Returns the path of a process that must be discrete for `user` to work."""
    if not isinstance(process.path, DiscretePath):
        raise UserError(
            f"{user} works on the numbered steps of a DDPM chain, and "
            f"{type(process.path).__name__} has none. Use DiscretePath, or replace {user}."
        )
    return process.path
