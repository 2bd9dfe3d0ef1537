"""What a network predicts, y = p(t)·x0 + q(t)·ε, and the clock that gives it the timestep."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp

from diffuse.diffusion.network import Elementwise
from diffuse.diffusion.paths import Path


class Parameterization(Protocol):
    """Subclass it to inherit the default input scale."""

    def coefficients(self, path: Path, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        """Returns p and q."""

    def input_scale(self, path: Path, t: Elementwise) -> Elementwise:
        """Returns the factor on x_t before the network sees it."""
        return jnp.ones_like(t)


@dataclasses.dataclass(frozen=True)
class Velocity(Parameterization):
    """dx/dt. SiT's time runs the other way, so its checkpoints predict `towards_data`."""

    towards_data: bool = False

    def coefficients(self, path: Path, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        p, q = path.rates(t)
        return (-p, -q) if self.towards_data else (p, q)


@dataclasses.dataclass(frozen=True)
class Noise(Parameterization):
    """ε."""

    def coefficients(self, path: Path, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        return jnp.zeros_like(t), jnp.ones_like(t)


@dataclasses.dataclass(frozen=True)
class Data(Parameterization):
    """x0."""

    def coefficients(self, path: Path, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        return jnp.ones_like(t), jnp.zeros_like(t)


@dataclasses.dataclass(frozen=True)
class V(Parameterization):
    """α·ε − σ·x0, from Section 4 of arXiv 2202.00512."""

    def coefficients(self, path: Path, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        alpha, sigma = path.scales(t)
        return -sigma, alpha


@dataclasses.dataclass(frozen=True)
class Preconditioned(Parameterization):
    """EDM's choice: input and target have unit variance at every noise level.

    The network is the F of Equation 7 (arXiv 2206.00364), with the factors of Table 1. By
    Equation 8, the plain squared error on this target is EDM's weighted loss on the denoiser.
    `data_deviation` is σ_data, the data's std.
    """

    data_deviation: float = 0.5

    def coefficients(self, path: Path, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        alpha, sigma = path.scales(t)
        scale = self.input_scale(path, t)
        return sigma * scale / self.data_deviation, -alpha * self.data_deviation * scale

    def input_scale(self, path: Path, t: Elementwise) -> Elementwise:
        alpha, sigma = path.scales(t)
        return jax.lax.rsqrt(sigma**2 + (alpha * self.data_deviation) ** 2)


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
