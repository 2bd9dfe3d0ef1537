"""Paths, parameterizations, clocks and grids of timesteps."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A path gives x = α(t)·data + σ(t)·noise, with t = 0 at the data. `scales` returns α and σ, `rates`
# their derivatives, and `time_at` the time at which σ/α has a value. Times are float32 scalars on
# the CPU, so that a solver can branch on them without waiting for the device.
Pair = tuple[Tensor, Tensor]


class Path:
    def scales(self, t: Tensor) -> Pair:
        raise NotImplementedError

    def start_std(self, t: Tensor) -> Tensor:
        return self.scales(t)[1]


@dataclasses.dataclass
class LinearPath(Path):
    noise_scale: float

    def scales(self, t: Tensor) -> Pair:
        return 1 - t, self.noise_scale * t

    def rates(self, t: Tensor) -> Pair:
        return -torch.ones_like(t), torch.full_like(t, self.noise_scale)

    def time_at(self, ratio: Tensor) -> Tensor:
        return 1 / (1 + self.noise_scale / ratio)


class EDMPath(Path):
    def scales(self, t: Tensor) -> Pair:
        return torch.ones_like(t), t

    def rates(self, t: Tensor) -> Pair:
        return torch.zeros_like(t), torch.ones_like(t)

    def time_at(self, ratio: Tensor) -> Tensor:
        return ratio


class UnitVariance(Path):
    """α² + σ² = 1."""

    def log_signal(self, t: Tensor) -> Pair:
        """Returns ln α² and its derivative."""
        raise NotImplementedError

    def scales(self, t: Tensor) -> Pair:
        value, _ = self.log_signal(t)
        return (value / 2).exp(), (-value.expm1()).sqrt()

    def rates(self, t: Tensor) -> Pair:
        (alpha, sigma), (_, slope) = self.scales(t), self.log_signal(t)
        return alpha * slope / 2, -(alpha**2) * slope / (2 * sigma)

    def start_std(self, t: Tensor) -> Tensor:
        return torch.ones_like(t)


class CosinePath(UnitVariance):
    def scales(self, t: Tensor) -> Pair:
        return (math.pi / 2 * (1 - t)).sin(), (math.pi / 2 * t).sin()

    def rates(self, t: Tensor) -> Pair:
        alpha, sigma = self.scales(t)
        return -math.pi / 2 * sigma, math.pi / 2 * alpha

    def time_at(self, ratio: Tensor) -> Tensor:
        return ratio.atan() * 2 / math.pi


@dataclasses.dataclass
class VPPath(UnitVariance):
    """The variance-preserving SDE (arXiv 2011.13456, Equation 11)."""

    beta_min: float
    beta_max: float

    def log_signal(self, t: Tensor) -> Pair:
        growth = self.beta_max - self.beta_min
        return -t * (self.beta_min + growth * t / 2), -(self.beta_min + growth * t)

    def time_at(self, ratio: Tensor) -> Tensor:
        decay, growth = 2 * (ratio**2).log1p(), self.beta_max - self.beta_min
        return decay / (self.beta_min + (self.beta_min**2 + growth * decay).sqrt())


class DiscretePath(UnitVariance):
    """DDPM's chain. Its step i lies at t = (i+1)/steps, and ln α is linear between the steps."""

    def __init__(self, betas: list[float]) -> None:
        self.steps = len(betas)
        self.table = np.append(0.0, np.log1p(-np.array(betas)).cumsum())

    def log_signal(self, t: Tensor) -> Pair:
        position = t * self.steps
        below = min(max(math.ceil(position - 1e-3) - 1, 0), self.steps - 1)
        value, above = self.table[below : below + 2].tolist()
        slope = torch.full_like(t, above - value)
        return value + slope * (position - below), slope * self.steps

    def time_at(self, ratio: Tensor) -> Tensor:
        times = np.linspace(0, 1, self.steps + 1)
        return ratio.new_tensor(np.interp((ratio**2).log1p().numpy(), -self.table, times))


class Parameterization:
    """The network predicts p·data + q·noise, and `coefficients` returns p and q."""

    def input_scale(self, path: Any, t: Tensor) -> Tensor:
        return torch.ones_like(t)


@dataclasses.dataclass
class Velocity(Parameterization):
    towards_data: bool

    def coefficients(self, path: Any, t: Tensor) -> Pair:
        p, q = path.rates(t)
        return (-p, -q) if self.towards_data else (p, q)


class Noise(Parameterization):
    def coefficients(self, path: Any, t: Tensor) -> Pair:
        return torch.zeros_like(t), torch.ones_like(t)


class Data(Parameterization):
    def coefficients(self, path: Any, t: Tensor) -> Pair:
        return torch.ones_like(t), torch.zeros_like(t)


class V(Parameterization):
    def coefficients(self, path: Any, t: Tensor) -> Pair:
        alpha, sigma = path.scales(t)
        return -sigma, alpha


@dataclasses.dataclass
class Preconditioned(Parameterization):
    """EDM's (arXiv 2206.00364, Table 1)."""

    data_deviation: float

    def coefficients(self, path: Any, t: Tensor) -> Pair:
        (alpha, sigma), scale = path.scales(t), self.input_scale(path, t)
        return sigma * scale / self.data_deviation, -alpha * self.data_deviation * scale

    def input_scale(self, path: Any, t: Tensor) -> Tensor:
        alpha, sigma = path.scales(t)
        return (sigma**2 + (alpha * self.data_deviation) ** 2).rsqrt()


@dataclasses.dataclass
class LinearClock:
    """A clock gives the time that the network is fed."""

    scale: float
    offset: float

    def __call__(self, path: Any, t: Tensor) -> Tensor:
        return self.scale * t + self.offset


class LogNoiseClock:
    def __call__(self, path: Any, t: Tensor) -> Tensor:
        alpha, sigma = path.scales(t)
        return (sigma / alpha).log() / 4


class Prediction(NamedTuple):
    """A noisy image taken apart, with the network's learned variance if it has one."""

    data: Tensor
    noise: Tensor
    variance: Tensor | None


@dataclasses.dataclass
class Process:
    """`time_range` keeps clear of an end at which the prediction gives no velocity."""

    path: Any
    parameterization: Any
    clock: Any
    time_range: list[float]
    velocity_floor: float

    def separate(self, x: Tensor, t: Tensor, output: Tensor) -> Prediction:
        """Solves x = α·data + σ·noise and y = p·data + q·noise."""
        y, variance = (output, None) if output.shape == x.shape else output.chunk(2, dim=1)
        alpha, sigma = self.path.scales(t)
        p, q = self.parameterization.coefficients(self.path, t)
        divisor = alpha * q - sigma * p
        return Prediction((q * x - sigma * y) / divisor, (alpha * y - p * x) / divisor, variance)

    def velocity(self, prediction: Prediction, t: Tensor) -> Tensor:
        alpha_rate, sigma_rate = self.path.rates(t)
        exact = alpha_rate * prediction.data + sigma_rate * prediction.noise
        return exact * (t / self.velocity_floor) if t < self.velocity_floor else exact

    def clipped(self, x: Tensor, t: Tensor, prediction: Prediction, limit: float) -> Prediction:
        """Holds the data within ±limit, and works the noise out again."""
        (alpha, sigma), data = self.path.scales(t), prediction.data.clamp(-limit, limit)
        noise = (x - alpha * data) / sigma if sigma > 0 else prediction.noise
        return Prediction(data, noise, prediction.variance)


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


PROCESS_PARTS = {
    "process": Process,
    "linear_path": LinearPath,
    "cosine_path": CosinePath,
    "vp_path": VPPath,
    "discrete_path": DiscretePath,
    "edm_path": EDMPath,
    "velocity": Velocity,
    "noise": Noise,
    "data": Data,
    "v": V,
    "preconditioned": Preconditioned,
    "linear_clock": LinearClock,
    "log_noise_clock": LogNoiseClock,
    "uniform_grid": UniformGrid,
    "karras_grid": KarrasGrid,
    "respaced_grid": RespacedGrid,
    "spaced_grid": SpacedGrid,
}
