"""The timesteps of training, as densities, and of sampling, as grids that fall to 0."""

import dataclasses
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PRNGKeyArray, Real

from diffuse.diffusion.network import Elementwise
from diffuse.diffusion.paths import DiscretePath
from diffuse.diffusion.process import CorruptionProcess
from diffuse.errors import UserError, suggest

_Array = TypeVar("_Array", jax.Array, np.ndarray)
_PADDED_LENGTH = 4096


def shifted(fraction: _Array, shift: float) -> _Array:
    """SD3's time shift on [0, 1] (arXiv 2403.03206, Equation 23).

    Above 1 it moves towards noise, as larger images need.
    """
    return shift * fraction / (1 + (shift - 1) * fraction)


class TimeDensity(Protocol):
    def __call__(
        self, process: CorruptionProcess, key: PRNGKeyArray, count: int
    ) -> Float[Array, " {count}"]:
        """Samples timesteps at which the process is valid."""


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
    """SD3's density (arXiv 2403.03206, Equation 19): the timestep's logit is normal.

    `deviation` is its std, and `shift` the time shift.
    """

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
    """EDM's density (arXiv 2206.00364, Table 1): ln(σ/α) is normal, with std `deviation`."""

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


SPACINGS = ("leading", "trailing", "linspace")


class Grid(Protocol):
    def __call__(
        self, process: CorruptionProcess, steps: int
    ) -> Float[np.ndarray, " {steps}+1"]: ...


def padded(grid: Float[np.ndarray, " times"]) -> Float[np.ndarray, " more"]:
    """Repeats a grid's last value up to a round length, so that its own needs no compilation."""
    return np.pad(grid, (0, -len(grid) % _PADDED_LENGTH), mode="edge").astype(np.float32)


@dataclasses.dataclass(frozen=True)
class UniformGrid:
    """Equal steps before the time shift. SiT's SDE sampler sets a `last_step` of 0.04.

    The steps end at `stop`, before the shift. RAE's sampler stops at 0.001.
    """

    shift: float = 1.0
    last_step: float | None = None
    stop: float = 0.0

    def __call__(self, process: CorruptionProcess, steps: int) -> Float[np.ndarray, " {steps}+1"]:
        if self.last_step is None:
            fractions = np.linspace(1, self.stop, steps + 1)
        else:
            fractions = np.append(np.linspace(1, self.last_step, steps), self.stop)
        return process.time_range[1] * shifted(fractions, self.shift)


@dataclasses.dataclass(frozen=True)
class KarrasGrid:
    """Equal steps in (σ/α)^(1/rho), then one step to 0: Equation 5 of EDM (arXiv 2206.00364)."""

    sigma_min: float = 0.002
    sigma_max: float = 80.0
    rho: float = 7.0

    def __call__(self, process: CorruptionProcess, steps: int) -> Float[np.ndarray, " {steps}+1"]:
        with jax.ensure_compile_time_eval():
            alpha, sigma = process.path.scales(jnp.asarray(process.time_range[1]))
            greatest = min(self.sigma_max, float(sigma / alpha))
            roots = np.linspace(greatest ** (1 / self.rho), self.sigma_min ** (1 / self.rho), steps)
            times = process.path.time_at(jnp.asarray(padded(roots**self.rho)))
        return np.append(np.asarray(times)[:steps], 0)


@dataclasses.dataclass(frozen=True)
class RespacedGrid:
    """Evenly chosen steps of a discrete path, as in Section 4 of arXiv 2102.09672.

    `integer_stride` is DDIM's choice of them.
    """

    integer_stride: bool = False

    def __call__(self, process: CorruptionProcess, steps: int) -> Float[np.ndarray, " {steps}+1"]:
        total = _chain_length(process, "RespacedGrid", steps)
        kept = _strided(total, steps) if self.integer_stride else _spread(total, steps)
        return np.append(kept[::-1] + 1, 0) / total


@dataclasses.dataclass(frozen=True)
class SpacedGrid:
    """Steps of a discrete path as diffusers chooses them: Table 2 of arXiv 2305.08891.

    Attributes:
        spacing: `leading` takes whole strides up from step `offset`, `trailing` goes down from the
            last step, and `linspace` has both the first and the last.
    """

    spacing: str = "leading"
    offset: int = 0

    def __post_init__(self) -> None:
        if self.spacing not in SPACINGS:
            hint = suggest(self.spacing, SPACINGS)
            raise UserError(f"There is no spacing {self.spacing!r}. {hint}")

    def __call__(self, process: CorruptionProcess, steps: int) -> Float[np.ndarray, " {steps}+1"]:
        total = _chain_length(process, "SpacedGrid", steps)
        kept = {
            "leading": np.arange(steps)[::-1] * (total // steps) + self.offset,
            "trailing": np.arange(total, 0, -total / steps)[:steps].round() - 1,
            "linspace": np.linspace(0, total - 1, steps).round()[::-1],
        }[self.spacing]
        if kept[0] >= total:
            raise UserError(
                f"With an offset of {self.offset}, {steps} steps run past the chain's {total}. "
                "Ask for fewer."
            )
        return np.append(kept + 1, 0) / total


def _chain_length(process: CorruptionProcess, user: str, steps: int) -> int:
    total = discrete_path(process, user).steps
    if steps > total:
        raise UserError(f"This model's chain has {total} steps. Ask for at most that many.")
    return total


def _spread(total: int, steps: int) -> Real[np.ndarray, " {steps}"]:
    if steps == 1:
        return np.array([total - 1])
    # The stride is summed, not multiplied, so that ties round as in the original code.
    return np.round(np.cumsum([0.0] + [(total - 1) / (steps - 1)] * (steps - 1)))


def _strided(total: int, steps: int) -> Integer[np.ndarray, " {steps}"]:
    kept = np.arange(0, total, -(-total // steps))
    if len(kept) != steps:
        raise UserError(
            f"No whole stride keeps {steps} of {total} steps. "
            f"Ask for {len(kept)}, or set integer_stride=False."
        )
    return kept
