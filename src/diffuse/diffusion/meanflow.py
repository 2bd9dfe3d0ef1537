"""MeanFlow (arXiv 2505.13447) and its improved form learn the average velocity over a step."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from diffuse.diffusion.guidance import in_one_batch, within
from diffuse.diffusion.network import (
    CLASS,
    Batched,
    Labels,
    Network,
    Output,
    PerExample,
    per_example,
    with_guidance,
    without,
)
from diffuse.diffusion.objectives import Batch, Losses, drop_labels, example_mean
from diffuse.diffusion.parameterizations import Velocity
from diffuse.diffusion.process import Prediction, Process
from diffuse.diffusion.timesteps import LogitNormalTimes, TimeDensity
from diffuse.errors import UserError


class Regression(NamedTuple):
    """The network's `output`, its `rate` of change along `velocity`, and its `target`."""

    output: Output
    velocity: Batched
    rate: Batched
    target: Batched


@dataclasses.dataclass(frozen=True)
class MeanFlow:
    """Needs the velocity parameterization and a network with `few_step=True`.

    Attributes:
        times: The density of both ends of a step.
        label_dropout: The fraction of examples trained without their label.
        instant_share: The fraction of each batch whose step has no length: plain flow matching.
        omega: Weight of the example's own velocity in the guided target.
        kappa: Weight of the network's conditional velocity in it. The guidance that the model
            learns is omega/(1 − kappa).
        guidance_interval: The times at which the target is guided.
        weight_power: The loss is E/(E + 0.01)^power, with no gradient through the divisor
            (Section 4.3).
    """

    times: TimeDensity = LogitNormalTimes(mean=-0.4)
    label_dropout: float = 0.1
    instant_share: float = 0.75
    omega: float = 1.0
    kappa: float = 0.0
    guidance_interval: tuple[float, float] = (0.0, 1.0)
    weight_power: float = 1.0

    def __call__(
        self, network: Network, process: Process, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        time_key, noise_key, label_key = jax.random.split(key, 3)
        t, end = sample_steps(self.times, self.instant_share, process, time_key, len(batch.data))
        noise = jax.random.normal(noise_key, batch.data.shape)
        batch = batch._replace(labels=drop_labels(batch, self.label_dropout, label_key))
        return self.between(network, process, batch, t, end, noise)

    def between(
        self,
        network: Network,
        process: Process,
        batch: Batch,
        t: PerExample,
        end: PerExample,
        noise: Batched,
    ) -> Losses:
        """Algorithm 1, for given steps and noise."""
        output, _, _, target = self.regression(network, process, batch, t, end, noise)
        mean_error = example_mean((output.prediction - target) ** 2, batch.labels)
        loss = adaptively_weighted(mean_error, target[0].size, self.weight_power)
        # The weighted loss stays near 1, so only the raw error shows progress.
        return Losses(loss, {"mse": mean_error}, output)

    def regression(
        self,
        network: Network,
        process: Process,
        batch: Batch,
        t: PerExample,
        end: PerExample,
        noise: Batched,
    ) -> Regression:
        """The target is the identity of Equation 6."""
        if process.parameterization != Velocity():
            raise UserError("MeanFlow predicts an average velocity. Use Velocity() with it.")
        x = process.noised(batch.data, noise, t)
        velocity = self._guided(network, process, batch, x, t, process.target(batch.data, noise, t))

        def average(x: Batched, t: PerExample) -> tuple[Batched, Output]:
            output = process.call(network, x, t, batch.labels, end)
            return output.prediction, output

        _, rate, output = jax.jvp(average, (x, t), (velocity, jnp.ones_like(t)), has_aux=True)
        target = jax.lax.stop_gradient(velocity - per_example(t - end, x) * rate)
        return Regression(output, velocity, rate, target)

    def _guided(
        self,
        network: Network,
        process: Process,
        batch: Batch,
        x: Batched,
        t: PerExample,
        velocity: Batched,
    ) -> Batched:
        """The guided velocity of Equation 21."""
        if (self.omega, self.kappa) == (1, 0) or _is_unconditional(batch):
            return velocity
        if (null := null_labels(batch, self.label_dropout)) is None:
            raise UserError(
                "Guidance in MeanFlow's target needs the null class. "
                "Set label_dropout above 0, or omega=1 and kappa=0."
            )
        guided = self.omega * velocity
        for weight, labels in ((self.kappa, batch.labels), (1 - self.omega - self.kappa, null)):
            if weight:
                guided += weight * process.call(network, x, t, labels, t).prediction
        applies = differing(batch.labels, null) & within(self.guidance_interval, t)
        return jax.lax.stop_gradient(jnp.where(per_example(applies, x), guided, velocity))


def sample_steps(
    times: TimeDensity, instant_share: float, process: Process, key: PRNGKeyArray, count: int
) -> tuple[Float[Array, " {count}"], Float[Array, " {count}"]]:
    """Returns each step's start and end. The first steps have no length."""
    pair = times(process, key, 2 * count).reshape(2, count)
    t = pair.max(axis=0)
    return t, jnp.where(jnp.arange(count) < int(count * instant_share), t, pair.min(axis=0))


def adaptively_weighted(mean_error: PerExample, size: int, power: float) -> PerExample:
    """Section 4.3, on the error summed over an example's `size` values."""
    error = mean_error * size
    return error / jax.lax.stop_gradient(error + 0.01) ** power


def null_labels(batch: Batch, label_dropout: float) -> Labels | None:
    """Returns the labels without all that training ever drops, or `None` if it drops nothing."""
    rates = {CLASS: label_dropout, **(batch.dropout or {})}
    names = batch.labels if isinstance(batch.labels, dict) else [CLASS]
    if _is_unconditional(batch) or not any(rates[name] for name in names):
        return None
    return without(batch.labels, batch.null_label, {name: rates[name] > 0 for name in names})


def differing(labels: Labels, others: Labels) -> Bool[Array, " batch"]:
    each = jax.tree.map(lambda a, b: (a != b).reshape(len(a), -1).any(1), labels, others)
    return jax.tree.reduce(jnp.logical_or, each)


def _is_unconditional(batch: Batch) -> bool:
    return isinstance(batch.null_label, int) and not batch.null_label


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
        t, end = sample_steps(self.times, self.instant_share, process, time_key, count)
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
        scale_at_t = jnp.where(within(interval, t), scale, 1)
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
            "mse": example_mean((implied - target) ** 2, labels),
            "auxiliary_mse": example_mean((instant - target) ** 2, labels),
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
