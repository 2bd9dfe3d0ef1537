"""DDIM and DDPM as the schedulers of diffusers take their steps, for the models made with them."""

import dataclasses
from typing import Literal

import jax.numpy as jnp

from diffuse.diffusion.denoisers import Denoiser
from diffuse.diffusion.process import Prediction, Process
from diffuse.diffusion.shapes import Batched, Times
from diffuse.diffusion.solvers import DDIM, DDPM, Memory, Solver, Step
from diffuse.diffusion.times import discrete_path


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
