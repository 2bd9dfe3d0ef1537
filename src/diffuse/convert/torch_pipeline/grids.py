"""Grids."""

import dataclasses

import numpy as np
import torch

from .process import Process


@dataclasses.dataclass
class UniformGrid:
    """A grid gives `steps + 1` falling times. These are even, before SD3's shift."""

    shift: float
    last_step: float | None
    stop: float

    def __call__(self, process: Process, steps: int) -> np.ndarray:
        if self.last_step is None:
            even = np.linspace(1, self.stop, steps + 1)
        else:
            even = np.append(np.linspace(1, self.last_step, steps), self.stop)
        return process.time_range[1] * self.shift * even / (1 + (self.shift - 1) * even)


@dataclasses.dataclass
class KarrasGrid:
    """Equation 5 of EDM (arXiv 2206.00364)."""

    sigma_min: float
    sigma_max: float
    rho: float

    def __call__(self, process: Process, steps: int) -> np.ndarray:
        alpha, sigma = process.path.scales(torch.tensor(process.time_range[1], device="cpu"))
        greatest = min(self.sigma_max, float(sigma / alpha))
        roots = np.linspace(greatest ** (1 / self.rho), self.sigma_min ** (1 / self.rho), steps)
        return np.append(process.path.time_at(torch.from_numpy(roots**self.rho).float()), 0)


@dataclasses.dataclass
class RespacedGrid:
    """Evenly chosen steps of a discrete path (arXiv 2102.09672, Section 4)."""

    integer_stride: bool

    def __call__(self, process: Process, steps: int) -> np.ndarray:
        total = process.path.steps
        if steps > total:
            raise ValueError(f"{steps} steps run past this model's {total}. Ask for fewer.")
        if self.integer_stride:
            kept = np.arange(0, total, -(-total // steps))
        elif steps == 1:
            kept = np.array([total - 1])
        else:
            kept = np.round(np.cumsum([0.0] + [(total - 1) / (steps - 1)] * (steps - 1)))
        if len(kept) != steps:
            raise ValueError(f"No whole stride keeps {steps} of {total} steps. Try {len(kept)}.")
        return np.append(kept[::-1] + 1, 0) / total


@dataclasses.dataclass
class SpacedGrid:
    """Steps of a discrete path as diffusers' schedulers choose them (arXiv 2305.08891, Table 2)."""

    spacing: str
    offset: int

    def __call__(self, process: Process, steps: int) -> np.ndarray:
        total = process.path.steps
        kept = {
            "leading": np.arange(steps)[::-1] * (total // steps) + self.offset,
            "trailing": np.arange(total, 0, -total / steps)[:steps].round() - 1,
            "linspace": np.linspace(0, total - 1, steps).round()[::-1],
        }[self.spacing]
        if steps > total or kept[0] >= total:
            raise ValueError(f"{steps} steps run past this model's {total}. Ask for fewer.")
        return np.append(kept + 1, 0) / total


GRIDS = {
    "uniform_grid": UniformGrid,
    "karras_grid": KarrasGrid,
    "respaced_grid": RespacedGrid,
    "spaced_grid": SpacedGrid,
}
