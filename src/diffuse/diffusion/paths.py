"""Paths give x_t = α(t)·x0 + σ(t)·ε, with t = 0 at the data (SiT, arXiv 2401.08740, Equation 1)."""

import dataclasses
import functools
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from diffuse.diffusion.network import Elementwise
from diffuse.errors import UserError, suggest

_SCHEDULES = ("linear", "quadratic", "cosine")


class Path(Protocol):
    """Subclass it to inherit the defaults."""

    def scales(self, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        """Returns α and σ."""

    def time_at(self, noise_ratio: Elementwise) -> Elementwise:
        """Returns the time at which σ/α has this value."""

    @property
    def end(self) -> float:
        """The noisiest time."""
        return 1.0

    def rates(self, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        """Returns dα/dt and dσ/dt."""
        return jax.jvp(self.scales, (t,), (jnp.ones_like(t),))[1]

    def start_deviation(self, t: Elementwise) -> Elementwise:
        """Returns the std of the noise that sampling starts from."""
        return self.scales(t)[1]


@dataclasses.dataclass(frozen=True)
class LinearPath(Path):
    """The straight line of flow matching (arXiv 2210.02747) and rectified flow (2209.03003).

    It ends at noise whose std is `noise_scale`. JiT sets that to the image's side over 256.
    """

    noise_scale: float = 1.0

    def scales(self, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        return 1 - t, self.noise_scale * t

    def time_at(self, noise_ratio: Elementwise) -> Elementwise:
        return 1 / (1 + self.noise_scale / noise_ratio)


class _UnitVariance(Path):
    def start_deviation(self, t: Elementwise) -> Elementwise:
        return jnp.ones_like(t)


@dataclasses.dataclass(frozen=True)
class CosinePath(_UnitVariance):
    """SiT's generalised variance-preserving (GVP) path."""

    def scales(self, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        # In float32, cos(π/2) is slightly negative, and sin(0) is exact.
        return jnp.sin(jnp.pi / 2 * (1 - t)), jnp.sin(jnp.pi / 2 * t)

    def time_at(self, noise_ratio: Elementwise) -> Elementwise:
        return jnp.arctan(noise_ratio) * 2 / jnp.pi


def _unit_variance_scales(log_signal: Elementwise) -> tuple[Elementwise, Elementwise]:
    """Returns α and σ from ln α², without cancellation near the data."""
    return jnp.exp(log_signal / 2), jnp.sqrt(-jnp.expm1(log_signal))


@dataclasses.dataclass(frozen=True)
class VPPath(_UnitVariance):
    """The variance-preserving SDE (arXiv 2011.13456, Equation 11), with β linear in time."""

    beta_min: float = 0.1
    beta_max: float = 20.0

    def scales(self, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        growth = self.beta_max - self.beta_min
        return _unit_variance_scales(-t * (self.beta_min + growth * t / 2))

    def time_at(self, noise_ratio: Elementwise) -> Elementwise:
        twice_decay = 2 * jnp.log1p(noise_ratio**2)
        growth = self.beta_max - self.beta_min
        return twice_decay / (self.beta_min + jnp.sqrt(self.beta_min**2 + growth * twice_decay))


@dataclasses.dataclass(frozen=True)
class DiscretePath(_UnitVariance):
    """DDPM's chain. Its step i, counted from 0, lies at t = (i+1)/steps.

    At the steps it is Equation 4 of arXiv 2006.11239. Between them ln α is interpolated, so
    continuous solvers work on it too.

    Attributes:
        schedule: `linear` spaces β evenly, and `quadratic` its root. `cosine` is Equation 17 of
            arXiv 2102.09672, and reads neither bound.
        table: The β of each step, in place of a schedule.
    """

    steps: int = 1000
    beta_min: float = 1e-4
    beta_max: float = 0.02
    schedule: str = "linear"
    table: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", tuple(self.table))
        if self.schedule not in _SCHEDULES:
            hint = suggest(self.schedule, _SCHEDULES)
            raise UserError(f"There is no schedule {self.schedule!r}. {hint}")
        if self.table and (len(self.table) != self.steps or not all(0 < b < 1 for b in self.table)):
            raise UserError(f"A chain of {self.steps} steps needs that many β, between 0 and 1.")

    @functools.cached_property
    def betas(self) -> Float[np.ndarray, " steps"]:
        if self.table:
            return np.array(self.table)
        if self.schedule == "cosine":
            signal = np.cos((np.linspace(0, 1, self.steps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
            return np.minimum(1 - signal[1:] / signal[:-1], 0.999)
        if self.schedule == "quadratic":
            return np.linspace(self.beta_min**0.5, self.beta_max**0.5, self.steps) ** 2
        return np.linspace(self.beta_min, self.beta_max, self.steps)

    @functools.cached_property
    def log_signal(self) -> Float[np.ndarray, " times"]:
        """ln α² at t = 0, 1/steps, …, 1, in float64."""
        return np.concatenate([[0.0], np.cumsum(np.log1p(-self.betas))])

    def scales(self, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        position = t * self.steps
        # A time on a step belongs to the stretch below it, which is the one a solver crosses next.
        below = jnp.clip(jnp.ceil(position - 1e-3) - 1, 0, self.steps - 1).astype(jnp.int32)
        slope = jnp.asarray(np.diff(self.log_signal))[below]
        return _unit_variance_scales(
            jnp.asarray(self.log_signal)[below] + slope * (position - below)
        )

    def time_at(self, noise_ratio: Elementwise) -> Elementwise:
        times = np.linspace(0, 1, self.steps + 1)
        return jnp.interp(jnp.log1p(noise_ratio**2), -self.log_signal, times)


@dataclasses.dataclass(frozen=True)
class EDMPath(Path):
    """EDM's path (arXiv 2206.00364, Table 1): the data keeps its scale, and time is σ."""

    sigma_max: float = 80.0

    @property
    def end(self) -> float:
        return self.sigma_max

    def scales(self, t: Elementwise) -> tuple[Elementwise, Elementwise]:
        return jnp.ones_like(t), t

    def time_at(self, noise_ratio: Elementwise) -> Elementwise:
        return noise_ratio
