"""Carries noise to images, with any path, parameterization, grid and solver."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from diffusers import SchedulerMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from .torch_process import PROCESS_PARTS, Pair, Prediction, Process
from .torch_saving import SavesItsCode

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
            fraction = (learned + 1) / 2
            variance = (fraction * forward.log() + (1 - fraction) * variance.log()).exp()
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


def build(record: Any) -> Any:
    """Makes the object that a config describes by its `type` and its fields."""
    if not isinstance(record, dict):
        return record
    fields = {name: build(value) for name, value in record.items() if name != "type"}
    return (PROCESS_PARTS | SOLVERS)[record["type"]](**fields)


@dataclasses.dataclass
class Sampler:
    """Samples one batch. From `scale` on, the fields are those of the two guidances."""

    process: Process
    solver: Callable[..., Tensor]
    steps: int
    grid: Callable[..., Any]
    clip: bool
    scale: float
    channels: int | None
    interval: list[float] | None
    on: list[str] | None
    internal_scale: float
    internal_interval: list[float] | None

    def __post_init__(self) -> None:
        if not isinstance(self.steps, numbers.Integral) or self.steps < 1:
            raise ValueError(f"`num_inference_steps` must be 1 or more, not {self.steps!r}.")
        if not math.isfinite(self.scale):
            raise ValueError(f"`guidance_scale` must be finite, not {self.scale}.")
        if not math.isfinite(self.internal_scale):
            raise ValueError(f"`internal_guidance` must be finite, not {self.internal_scale}.")
        if self.channels is not None and self.channels < 1:
            raise ValueError(f"`guidance_channels` must be 1 or more, not {self.channels}.")
        if self.interval and (len(self.interval) != 2 or self.interval[0] > self.interval[1]):
            raise ValueError(f"`guidance_interval` is (lowest, highest), not {self.interval}.")

    def sample(
        self,
        network: Callable[..., Tensor],
        strong: dict,
        weak: dict | None,
        noise: Tensor,
        step_noise: Callable[[int], Tensor],
        progress_bar: Callable,
    ) -> Tensor:
        """Guides from the `weak` labels, if there are any, towards the `strong` ones."""
        both = weak and {name: torch.cat([strong[name], weak[name]]) for name in strong}
        lowest, highest = self.interval or (-math.inf, math.inf)

        def denoise(x: Tensor, t: Tensor, end: Tensor | None = None) -> Prediction:
            if both and lowest <= t <= highest:
                y, weak_y = self.output(network, torch.cat([x, x]), t, end, both).chunk(2)
                guided = min(self.channels or x.shape[1], x.shape[1])
                y[:, :guided] += (self.scale - 1) * (y - weak_y)[:, :guided]
            else:
                y = self.output(network, x, t, end, strong)
            prediction = self.process.separate(x, t, y)
            return self.process.clipped(x, t, prediction, 1.0) if self.clip else prediction

        times = torch.from_numpy(self.grid(self.process, self.steps)).float()
        x = noise * self.process.path.start_std(times[0])
        for index in progress_bar(range(self.steps)):
            step = Step(times[index], times[index + 1], step_noise(index), self.steps)
            x = self.solver(denoise, self.process, x, step)
        return x

    def output(
        self, network: Callable[..., Tensor], x: Tensor, t: Tensor, end: Tensor | None, labels: dict
    ) -> Tensor:
        """Calls the network in its units. The solver works in float32, whatever its dtype."""
        path = self.process.path
        time = x.new_full([len(x)], float(self.process.clock(path, t)))
        span = None if end is None else x.new_full([len(x)], float(t - end))
        scaled = x * self.process.parameterization.input_scale(path, t)
        lowest, highest = self.internal_interval or (-math.inf, math.inf)
        if self.internal_scale != 1 and lowest <= t <= highest:
            return network(scaled, time, labels, span, self.internal_scale).float()
        return network(scaled, time, labels, span).float()


class DiffuseScheduler(SchedulerMixin, SavesItsCode):
    """`defaults` holds the model's settings, and `solvers` those that a call may name."""

    @register_to_config
    def __init__(self, process: dict, defaults: dict, solvers: dict) -> None:
        pass

    def sampler(self, solver: str | None = None, **changes: Any) -> Sampler:
        """Returns the defaults, with whichever changes are not `None`."""
        config = self.config
        if solver is not None and solver not in list(config.solvers):
            known = ", ".join(config.solvers)
            raise ValueError(f"This pipeline has no solver {solver!r}. Choose from: {known}.")
        changes["solver"] = config.solvers.get(solver)
        settings = config.defaults | {name: v for name, v in changes.items() if v is not None}
        return Sampler(build(config.process), **{name: build(v) for name, v in settings.items()})
