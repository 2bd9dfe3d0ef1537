"""Clocks convert our time to the value that a network is fed."""

import dataclasses
from typing import Protocol

import jax.numpy as jnp

from diffuse.diffusion.paths import Path
from diffuse.diffusion.shapes import Elementwise


class Clock(Protocol):
    def __call__(self, path: Path, t: Elementwise) -> Elementwise: ...


@dataclasses.dataclass(frozen=True)
class LinearClock:
    """scale·t + offset. DiT's step index is (1000, −1), and SiT's reversed time is (−1, 1)."""

    scale: float = 1.0
    offset: float = 0.0

    def __call__(self, path: Path, t: Elementwise) -> Elementwise:
        return self.scale * t + self.offset


@dataclasses.dataclass(frozen=True)
class LogNoiseClock:
    """EDM's c_noise, ln(σ/α)/4 (arXiv 2206.00364, Table 1)."""

    def __call__(self, path: Path, t: Elementwise) -> Elementwise:
        alpha, sigma = path.scales(t)
        return jnp.log(sigma / alpha) / 4
