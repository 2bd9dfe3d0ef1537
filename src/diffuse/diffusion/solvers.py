"""Solvers carry a batch from one timestep to an earlier one."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from diffuse.diffusion.guidance import Denoiser
from diffuse.diffusion.network import Batched, Count, Scalar, Times, Widened
from diffuse.diffusion.process import Prediction, Process
from diffuse.diffusion.timesteps import discrete_path

Memory: TypeAlias = PyTree[Array]
"""What a solver keeps from one step to the next."""


class Step(NamedTuple):
    """One of `total` steps, from `t` down to `end`, with fresh `noise` of the process's kind.

    All four are traced, so that one compiled sampler serves any number of steps.
    """

    t: Scalar
    end: Scalar
    noise: Widened
    total: Count


class Solver(Protocol):
    """Subclass it to inherit the default of keeping no memory between steps."""

    def init(self, x: Batched) -> Memory:
        """Returns the memory before the first step."""
        return None

    def step(
        self, denoise: Denoiser, process: Any, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        """Returns the batch at `step.end`, and the new memory. It may need one kind of process."""


def _euler(denoise: Denoiser, process: Process, x: Batched, step: Step) -> tuple[Batched, Batched]:
    slope = process.velocity(denoise(x, step.t), step.t)
    return x + (step.end - step.t) * slope, slope


@dataclasses.dataclass(frozen=True)
class Euler(Solver):
    """First order."""

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        return _euler(denoise, process, x, step)[0], memory


@dataclasses.dataclass(frozen=True)
class Heun(Solver):
    """Second order: Algorithm 1 of EDM (arXiv 2206.00364).

    It corrects the last step too, unless the velocity is singular at t = 0.
    """

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        guess, slope = _euler(denoise, process, x, step)

        def corrected() -> Batched:
            end_slope = process.velocity(denoise(guess, step.end), step.end)
            return x + (step.end - step.t) * (slope + end_slope) / 2

        return jax.lax.cond(step.end >= process.time_range[0], corrected, lambda: guess), memory


@dataclasses.dataclass(frozen=True)
class EulerMaruyama(Solver):
    """SiT's SDE (arXiv 2401.08740), with W = strength·σ(t). The last step adds no noise."""

    strength: float = 1.0

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        prediction, size = denoise(x, step.t), step.t - step.end
        # W·score = −strength·ε, which stays finite as σ vanishes.
        drift = process.velocity(prediction, step.t) + self.strength * prediction.noise
        std = jnp.sqrt(2 * self.strength * process.path.scales(step.t)[1] * size)
        return x - size * drift + jnp.where(step.end > 0, std, 0) * step.noise, memory


def _step_variances(process: Process, step: Step) -> tuple[Scalar, Scalar]:
    """Returns the variance that noising adds over the step, and that of its reversal given x0."""
    alpha, sigma = process.path.scales(step.t)
    end_alpha, end_sigma = process.path.scales(step.end)
    forward = sigma**2 - (alpha / end_alpha * end_sigma) ** 2
    return forward, forward * (end_sigma / sigma) ** 2


def _remaining_std(end_sigma: Scalar, fresh_variance: Scalar) -> Scalar:
    return jnp.sqrt(jnp.maximum(end_sigma**2 - fresh_variance, 0))


@dataclasses.dataclass(frozen=True)
class DDIM(Solver):
    """Noises the predicted image again: Equations 12 and 16 of arXiv 2010.02502.

    `eta` runs from deterministic (0) to DDPM's noise (1).
    """

    eta: float = 0.0

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        prediction = denoise(x, step.t)
        alpha, sigma = process.path.scales(step.end)
        fresh = self.eta**2 * _step_variances(process, step)[1]
        kept = _remaining_std(sigma, fresh) * prediction.noise
        return alpha * prediction.data + kept + jnp.sqrt(fresh) * step.noise, memory


@dataclasses.dataclass(frozen=True)
class DDPM(Solver):
    """Ancestral sampling: Algorithm 2 of arXiv 2006.11239.

    The variance is the posterior's (Equation 7), or a learned one (2102.09672, Equation 15).
    """

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        prediction = denoise(x, step.t)
        alpha, sigma = process.path.scales(step.end)
        forward, variance = _step_variances(process, step)
        mean = alpha * prediction.data + _remaining_std(sigma, variance) * prediction.noise
        if prediction.variance is not None:
            fraction = (prediction.variance + 1) / 2
            variance = jnp.exp(fraction * jnp.log(forward) + (1 - fraction) * jnp.log(variance))
        return mean + jnp.where(step.end > 0, jnp.sqrt(variance), 0) * step.noise, memory


@dataclasses.dataclass(frozen=True)
class DPMSolverPP2M(Solver):
    """DPM-Solver++(2M): second order from one evaluation a step, by reusing the one before.

    `eta` runs from Algorithm 2 of arXiv 2211.01095 (0), which is deterministic, to the paper's
    SDE (1), which renews as much noise as DDPM.
    """

    eta: float = 0.0

    def init(self, x: Batched) -> Memory:
        # An endless previous step makes the first step first order.
        return jnp.zeros_like(x), jnp.asarray(jnp.inf, x.dtype)

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        previous_data, previous_size = memory
        data = denoise(x, step.t).data
        alpha, sigma = process.path.scales(step.t)
        end_alpha, end_sigma = process.path.scales(step.end)
        size = jnp.log(end_alpha * sigma) - jnp.log(alpha * end_sigma)
        lead = jnp.where(jnp.isfinite(size), size / (2 * previous_size), 0)
        extrapolated = data + lead * (data - previous_data)
        kept = jnp.exp(-self.eta * size) if self.eta else 1.0
        shrink = kept * end_sigma / sigma
        x = shrink * x + (end_alpha - shrink * alpha) * extrapolated
        if self.eta:
            x += _remaining_std(end_sigma, (kept * end_sigma) ** 2) * step.noise
        return x, (data, size)


@dataclasses.dataclass(frozen=True)
class FlowMap(Solver):
    """Crosses each step at a few-step model's average velocity (arXiv 2505.13447, Equation 12)."""

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        average = process.velocity(denoise(x, step.t, step.end), step.t)
        return x + (step.end - step.t) * average, memory


@dataclasses.dataclass(frozen=True)
class Churn(Solver):
    """EDM's stochastic sampler: adds some noise back before each step of a deterministic solver.

    It is Algorithm 2 of arXiv 2206.00364. The fields are its S_churn, S_min, S_max and S_noise,
    with the paper's ImageNet-64 values.
    """

    solver: Solver = Heun()
    amount: float = 40.0
    sigma_min: float = 0.05
    sigma_max: float = 50.0
    noise_scale: float = 1.003

    def init(self, x: Batched) -> Memory:
        return self.solver.init(x)

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        path = process.path
        alpha, sigma = path.scales(step.t)
        ratio = sigma / alpha
        active = (self.sigma_min <= ratio) & (ratio <= self.sigma_max) & (alpha > 0)
        growth = jnp.minimum(self.amount / step.total, math.sqrt(2) - 1)
        raised = path.time_at(ratio * (1 + growth))
        new_alpha, new_sigma = path.scales(raised)
        added = _remaining_std(new_sigma, (new_alpha * ratio) ** 2)
        noisier = new_alpha / alpha * x + self.noise_scale * added * step.noise
        step = step._replace(t=jnp.where(active, raised, step.t))
        return self.solver.step(denoise, process, jnp.where(active, noisier, x), memory, step)


@dataclasses.dataclass(frozen=True)
class SchedulerDDIM(Solver):
    """`DDIMScheduler`, which adds no noise.

    Attributes:
        clip: Holds the predicted data within ±clip. Unlike `Sampler.clip`, it leaves the predicted
            noise as it was.
        ends_at_data: Otherwise it stops at the chain's first step, where a little noise is left.
        whole_stride: Crosses at most ⌊chain / steps⌋ of the chain's steps at a time, even where the
            grid goes on from further down.
    """

    clip: float | None = None
    ends_at_data: bool = True
    whole_stride: bool = False

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        def limited(x: Batched, t: Times, end: Times | None = None) -> Prediction:
            prediction, limit = denoise(x, t, end), self.clip or jnp.inf
            return prediction._replace(data=prediction.data.clip(-limit, limit))

        total = discrete_path(process, "SchedulerDDIM").steps
        end = jnp.maximum(step.end, 0 if self.ends_at_data else 1 / total)
        if self.whole_stride:
            end = jnp.maximum(end, (jnp.round(step.t * total) - total // step.total) / total)
        return DDIM().step(limited, process, x, memory, step._replace(end=end))


@dataclasses.dataclass(frozen=True)
class SchedulerDDPM(Solver):
    """`DDPMScheduler`.

    Attributes:
        clip: Holds the predicted data within ±clip.
        variance: -1 is the least that a step may add, and 1 the most (arXiv 2006.11239,
            Section 3.2). `None` leaves it to the network.
    """

    clip: float | None = None
    variance: Literal[-1, 1] | None = -1

    def step(
        self, denoise: Denoiser, process: Process, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        def adjusted(x: Batched, t: Times, end: Times | None = None) -> Prediction:
            prediction = denoise(x, t, end)
            if self.clip:
                data = prediction.data.clip(-self.clip, self.clip)
                prediction = process.with_data(prediction, x, t, data)
            if self.variance is None:
                return prediction
            return prediction._replace(variance=jnp.full_like(x, self.variance))

        return DDPM().step(adjusted, process, x, memory, step)
