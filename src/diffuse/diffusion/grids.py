"""Sampling grids: `steps + 1` times that fall from noise to 0."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer, Real

from diffuse.diffusion.process import CorruptionProcess
from diffuse.diffusion.times import discrete_path, shifted
from diffuse.errors import UserError, suggest

SPACINGS = ("leading", "trailing", "linspace")


class Grid(Protocol):
    def __call__(
        self, process: CorruptionProcess, steps: int
    ) -> Float[np.ndarray, " {steps}+1"]: ...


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
            return np.append(process.path.time_at(jnp.asarray(roots**self.rho)), 0)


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
