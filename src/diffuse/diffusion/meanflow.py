"""MeanFlow (arXiv 2505.13447): learns the average velocity between two times."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from diffuse.diffusion.network import CLASS, Labels, Network, Output, per_example, without
from diffuse.diffusion.objectives import Batch, Losses, drop_labels, example_mean
from diffuse.diffusion.parameterizations import Velocity
from diffuse.diffusion.process import Process
from diffuse.diffusion.shapes import Batched, PerExample
from diffuse.diffusion.times import LogitNormalTimes, TimeDensity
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
        label_dropout: The share of examples trained without their label.
        instant_share: The share of each batch whose step has no length: plain flow matching.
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
        t, end = draw_steps(self.times, self.instant_share, process, time_key, len(batch.data))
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
        mean_error = example_mean((output.prediction - target) ** 2)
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
        lowest, highest = self.guidance_interval
        applies = differing(batch.labels, null) & (lowest <= t) & (t <= highest)
        return jax.lax.stop_gradient(jnp.where(per_example(applies, x), guided, velocity))


def draw_steps(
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
