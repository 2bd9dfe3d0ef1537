"""Clocks convert our time to the value that a network is fed."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from diffuse.diffusion.paths import Path


class Clock(Protocol):
    def __call__(self, path: Path, t: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class LinearClock:
    """scale·t + offset. DiT's step index is (1000, −1), and SiT's reversed time is (−1, 1)."""

    scale: float = 1.0
    offset: float = 0.0

    def __call__(self, path: Path, t: jax.Array) -> jax.Array:
        return self.scale * t + self.offset


@dataclasses.dataclass(frozen=True)
class LogNoiseClock:
    """EDM's ln(σ/α)/4."""

    def __call__(self, path: Path, t: jax.Array) -> jax.Array:
        alpha, sigma = path.scales(t)
        return jnp.log(sigma / alpha) / 4
