"""Solvers."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .process import Pair, Prediction, Process

# A solver carries a batch over one step. Each is made afresh for a batch, so it may keep a memory.
Denoiser = Callable[..., Prediction]


class Step(NamedTuple):
    """One of `total` steps, from `t` down to `end`, with fresh unit Gaussian `noise`."""

    t: Tensor
    end: Tensor
    noise: Tensor
    total: int


def root(variance: Tensor) -> Tensor:
    return variance.clamp(min=0).sqrt()


def step_variances(process: Process, step: Step) -> Pair:
    """Returns the variance that noising adds over the step, and that of its reversal."""
    alpha, sigma = process.path.scales(step.t)
    end_alpha, end_sigma = process.path.scales(step.end)
    forward = sigma**2 - (alpha / end_alpha * end_sigma) ** 2
    return forward, forward * (end_sigma / sigma) ** 2


class Euler:
    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        return x + (step.end - step.t) * process.velocity(denoise(x, step.t), step.t)


class Heun:
    """Algorithm 1 of EDM (arXiv 2206.00364)."""

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        slope = process.velocity(denoise(x, step.t), step.t)
        if step.end >= process.time_range[0]:
            guess = x + (step.end - step.t) * slope
            slope = (slope + process.velocity(denoise(guess, step.end), step.end)) / 2
        return x + (step.end - step.t) * slope


@dataclasses.dataclass
class EulerMaruyama:
    """SiT's SDE (arXiv 2401.08740)."""

    strength: float

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        prediction, size = denoise(x, step.t), step.t - step.end
        x = x - size * (process.velocity(prediction, step.t) + self.strength * prediction.noise)
        variance = 2 * self.strength * process.path.scales(step.t)[1] * size
        return x + root(variance) * step.noise if step.end > 0 else x


@dataclasses.dataclass
class DDIM:
    """Equations 12 and 16 of arXiv 2010.02502."""

    eta: float

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        data, noise, _ = denoise(x, step.t)
        alpha, sigma = process.path.scales(step.end)
        fresh = self.eta**2 * step_variances(process, step)[1]
        return alpha * data + root(sigma**2 - fresh) * noise + root(fresh) * step.noise


class DDPM:
    """Algorithm 2 of arXiv 2006.11239, with a learned variance (2102.09672) if there is one."""

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        data, noise, learned = denoise(x, step.t)
        alpha, sigma = process.path.scales(step.end)
        forward, variance = step_variances(process, step)
        mean = alpha * data + root(sigma**2 - variance) * noise
        if learned is not None:
            share = (learned + 1) / 2
            variance = (share * forward.log() + (1 - share) * variance.log()).exp()
        return mean + root(variance) * step.noise if step.end > 0 else mean


@dataclasses.dataclass
class DPMSolverPP2M:
    """DPM-Solver++(2M) (arXiv 2211.01095). `eta` runs from its Algorithm 2 (0) to its SDE (1)."""

    eta: float
    previous: Pair | None = None

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        data = ahead = denoise(x, step.t).data
        alpha, sigma = process.path.scales(step.t)
        end_alpha, end_sigma = process.path.scales(step.end)
        size = (end_alpha * sigma).log() - (alpha * end_sigma).log()
        if self.previous is not None and size.isfinite():
            ahead = data + size / (2 * self.previous[1]) * (data - self.previous[0])
        self.previous = data, size
        kept = end_sigma * (-self.eta * size).exp() if self.eta else end_sigma
        x = kept / sigma * x + (end_alpha - kept / sigma * alpha) * ahead
        return x + root(end_sigma**2 - kept**2) * step.noise


class FlowMap:
    """Crosses a step at a few-step model's average velocity (arXiv 2505.13447, Equation 12)."""

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        return x + (step.end - step.t) * process.velocity(denoise(x, step.t, step.end), step.t)


@dataclasses.dataclass
class Churn:
    """Adds noise back before each step of another solver (arXiv 2206.00364, Algorithm 2)."""

    solver: Callable[..., Tensor]
    amount: float
    sigma_min: float
    sigma_max: float
    noise_scale: float

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        alpha, sigma = process.path.scales(step.t)
        if alpha > 0 and self.sigma_min <= (ratio := sigma / alpha) <= self.sigma_max:
            growth = 1 + min(self.amount / step.total, math.sqrt(2) - 1)
            step = step._replace(t=process.path.time_at(ratio * growth))
            new_alpha, new_sigma = process.path.scales(step.t)
            added = root(new_sigma**2 - (new_alpha * ratio) ** 2)
            x = new_alpha / alpha * x + self.noise_scale * added * step.noise
        return self.solver(denoise, process, x, step)


@dataclasses.dataclass
class SchedulerDDIM:
    """DDIM as diffusers' `DDIMScheduler` takes it, for a model that came from there."""

    clip: float | None
    ends_at_data: bool
    whole_stride: bool

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        data, noise, _ = denoise(x, step.t)
        total = process.path.steps
        end = step.end.clamp(min=0 if self.ends_at_data else 1 / total)
        if self.whole_stride:
            end = end.maximum(((step.t * total).round() - total // step.total) / total)
        alpha, sigma = process.path.scales(end)
        return alpha * (data.clamp(-self.clip, self.clip) if self.clip else data) + sigma * noise


@dataclasses.dataclass
class SchedulerDDPM:
    """The same for `DDPMScheduler`. `variance` stands in for a learned one, from -1 to 1."""

    clip: float | None
    variance: float | None

    def __call__(self, denoise: Denoiser, process: Process, x: Tensor, step: Step) -> Tensor:
        prediction = denoise(x, step.t)
        if self.clip:
            prediction = process.clipped(x, step.t, prediction, self.clip)
        if self.variance is not None:
            prediction = prediction._replace(variance=step.t.new_tensor(self.variance))
        return DDPM()(lambda x, t: prediction, process, x, step)


SOLVERS = {
    "euler": Euler,
    "heun": Heun,
    "euler_maruyama": EulerMaruyama,
    "ddim": DDIM,
    "ddpm": DDPM,
    "dpmpp_2m": DPMSolverPP2M,
    "flow_map": FlowMap,
    "churn": Churn,
    "scheduler_ddim": SchedulerDDIM,
    "scheduler_ddpm": SchedulerDDPM,
}
