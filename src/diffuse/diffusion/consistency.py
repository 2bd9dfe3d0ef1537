"""A student learns to cross in one step what a teacher crosses in many.

It is MeanFlow's identity (arXiv 2505.13447) with the teacher's velocity and a finite difference.
The ends of the student's steps are fixed, as in TRACT (arXiv 2303.04248), so its network needs no
second time, and any network and process will do.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from diffuse.diffusion.guidance import Denoiser, NetworkDenoiser
from diffuse.diffusion.network import (
    Batched,
    Elementwise,
    Labels,
    Network,
    Output,
    PerExample,
    per_example,
)
from diffuse.diffusion.objectives import Batch, Losses, example_mean, teacher_of
from diffuse.diffusion.process import Process
from diffuse.errors import UserError

# Sampling only ever asks at the start of a step, so this fraction of examples lies exactly there.
_AT_START = 0.125
_LOWEST_LEVEL = 0.02


@dataclasses.dataclass(frozen=True)
class Consistency:
    """Noise levels here are σ/(α + σ), which on the linear path is the time.

    Attributes:
        stride: The fall in level of the teacher's one step. The student can only be as good as
            the teacher is with such steps, and learns more slowly from shorter ones.
        weight_power: The loss is E/(E + 0.001)^power, with no gradient through the divisor.
    """

    stride: float = 0.12
    weight_power: float = 1.0
    label_dropout = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.stride <= 1:
            raise UserError(
                f"The teacher's stride must be above 0 and at most 1, not {self.stride}."
            )

    def __call__(
        self, network: Network, process: Process, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        student, teacher = NetworkDenoiser(network, process, batch.labels), teacher_of(batch)
        loss, error = self.loss(
            student, teacher.denoise, process, teacher.times, batch.data, key, batch.labels
        )
        # The weighted loss stays near 1, so only the raw error shows progress.
        return Losses(loss, {"mse": error}, Output(batch.data))

    def loss(
        self,
        student: Denoiser,
        teacher: Denoiser,
        process: Process,
        times: Float[np.ndarray, " times"],
        data: Batched,
        key: PRNGKeyArray,
        labels: Labels | None = None,
    ) -> tuple[PerExample, PerExample]:
        """Returns the loss and the plain error. The student takes DDIM steps over `times`."""
        step_key, level_key, noise_key = jax.random.split(key, 3)
        alpha, sigma = process.path.scales(jnp.asarray(times, data.dtype))
        levels = sigma / (alpha + sigma)
        step = jax.random.randint(step_key, data.shape[:1], 0, len(times) - 1)
        start, end = levels[step], levels[step + 1]
        rise = jnp.minimum(jax.random.uniform(level_key, step.shape) / (1 - _AT_START), 1)
        level = jnp.maximum(end + rise * (start - end), jnp.minimum(end + _LOWEST_LEVEL, start))
        t = time_at_level(process, level)
        x = process.noised(data, jax.random.normal(noise_key, data.shape), t)
        target = jax.lax.stop_gradient(self.target(student, teacher, process, x, level, end))
        error = example_mean((student(x, t).data - target) ** 2, labels) / level**2
        return error / jax.lax.stop_gradient(error + 1e-3) ** self.weight_power, error

    def target(
        self,
        student: Denoiser,
        teacher: Denoiser,
        process: Process,
        x: Batched,
        level: PerExample,
        end: PerExample,
    ) -> Batched:
        """The data with which one DDIM step lands where the teacher's and then the student's do."""
        middle = jnp.maximum(level - self.stride, end)
        first, later = teacher(x, time_at_level(process, level)), time_at_level(process, middle)
        rest = student(process.noised(first.data, first.noise, later), later).data
        # DDIM is linear in α/σ, so each prediction counts by how far that rises in its step.
        weight = jnp.where(middle > end, (level - middle) * end / ((level - end) * middle), 1)
        return rest + per_example(weight, x) * (first.data - rest)


def time_at_level(process: Process, level: Elementwise) -> Elementwise:
    return jnp.clip(process.path.time_at(level / jnp.maximum(1 - level, 1e-7)), *process.time_range)
