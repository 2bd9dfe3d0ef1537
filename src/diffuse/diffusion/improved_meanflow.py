"""Improved MeanFlow (arXiv 2512.02012): one step, at a guidance that is chosen when sampling."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from diffuse.diffusion.denoisers import in_one_batch
from diffuse.diffusion.meanflow import adaptively_weighted, differing, draw_steps, null_labels
from diffuse.diffusion.network import Labels, Network, Output, per_example, with_guidance
from diffuse.diffusion.objectives import Batch, Losses, drop_labels, example_mean
from diffuse.diffusion.process import Prediction, Process
from diffuse.diffusion.shapes import Batched, PerExample
from diffuse.diffusion.times import LogitNormalTimes, TimeDensity
from diffuse.errors import UserError


@dataclasses.dataclass(frozen=True)
class ImprovedMeanFlow:
    """Needs a DiT with `few_step`, `guidance_input` and `auxiliary_after`.

    The main head learns the average velocity, and the auxiliary head the instantaneous one. Each is
    read through the parameterization, so with `Data()` both predict images, as in pixel MeanFlow.

    Attributes:
        times: The density of both ends of a step.
        label_dropout: The fraction of examples trained without their label.
        instant_share: The fraction of each batch whose step has no length.
        largest_guidance: The scale is log-uniform from 1 to this.
        weight_power: As in `MeanFlow`, for each head's error.
    """

    times: TimeDensity = LogitNormalTimes(mean=-0.4)
    label_dropout: float = 0.1
    instant_share: float = 0.5
    largest_guidance: float = 8.0
    weight_power: float = 1.0

    def __post_init__(self) -> None:
        if not 1 < self.largest_guidance < math.inf:
            raise UserError(f"largest_guidance must be above 1, not {self.largest_guidance}.")

    def __call__(
        self, network: Network, process: Process, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        time_key, noise_key, label_key, guidance_key = jax.random.split(key, 4)
        count = len(batch.data)
        t, end = draw_steps(self.times, self.instant_share, process, time_key, count)
        noise = jax.random.normal(noise_key, batch.data.shape)
        batch = batch._replace(labels=drop_labels(batch, self.label_dropout, label_key))
        power, *margins = jax.random.uniform(guidance_key, (3, count))
        # Each bound lies in its own half of the path. A step of no length is guided at any time.
        below, above = (jnp.where(t == end, 0, margin * process.path.end / 2) for margin in margins)
        scale, interval = self.largest_guidance**power, (below, process.path.end - above)
        return self.between(network, process, batch, t, end, noise, scale, interval)

    def between(
        self,
        network: Network,
        process: Process,
        batch: Batch,
        t: PerExample,
        end: PerExample,
        noise: Batched,
        scale: PerExample,
        interval: tuple[PerExample, PerExample],
    ) -> Losses:
        """The loss for given steps, noise and guidance."""
        x = process.noised(batch.data, noise, t)
        scale_at_t = jnp.where((interval[0] <= t) & (t <= interval[1]), scale, 1)
        tangent, push = self._velocity_and_push(network, process, batch, x, t, scale_at_t)
        target = process.velocity(Prediction(batch.data, noise), t) + push
        labels = with_guidance(batch.labels, scale, interval, process.path.end)

        def average(x: Batched, t: PerExample) -> tuple[Batched, Output]:
            output = process.call(network, x, t, labels, end)
            return process.velocity(process.separate(x, t, output), t), output

        # MeanFlow follows the example's own velocity here, and takes in all its variance.
        mean, rate, output = jax.jvp(average, (x, t), (tangent, jnp.ones_like(t)), has_aux=True)
        implied = mean + per_example(t - end, x) * jax.lax.stop_gradient(rate)
        instant = process.velocity(process.separate(x, t, _auxiliary(output)), t)
        errors = {
            "mse": example_mean((implied - target) ** 2),
            "auxiliary_mse": example_mean((instant - target) ** 2),
        }
        main, other = (
            adaptively_weighted(e, x[0].size, self.weight_power) for e in errors.values()
        )
        return Losses(main + other, errors, output)

    def _velocity_and_push(
        self,
        network: Network,
        process: Process,
        batch: Batch,
        x: Batched,
        t: PerExample,
        scale: PerExample,
    ) -> tuple[Batched, Batched]:
        """Returns the predicted velocity, and what guidance adds to the target.

        That is (1 − 1/scale)·(predicted − null). Once the prediction meets its target, it is
        null + scale·(conditional − null): classifier-free guidance.
        """

        def head(
            x: Batched, time: PerExample, labels: Labels, span: PerExample | None = None
        ) -> Output:
            return _auxiliary(network(x, time, labels, span))

        denoise, labels = (
            functools.partial(process.predict, head),
            with_guidance(batch.labels, scale),
        )
        if (null := null_labels(batch, self.label_dropout)) is None:
            velocity = process.velocity(denoise(x, t, labels), t)
            return jax.lax.stop_gradient(velocity), jnp.zeros_like(x)
        both = in_one_batch(denoise, x, t, labels, with_guidance(null, jnp.ones_like(scale)), None)
        strong, weak = (process.velocity(each, t) for each in both)
        factor = per_example(jnp.where(differing(batch.labels, null), 1 - 1 / scale, 0), x)
        return jax.lax.stop_gradient((strong, factor * (strong - weak)))


def _auxiliary(output: Output) -> Output:
    if output.auxiliary is None:
        raise UserError(
            "ImprovedMeanFlow reads the velocity from an auxiliary head, and this network has "
            "none. Use a DiT with auxiliary_after, as configs/imf.py does."
        )
    return Output(output.auxiliary)
