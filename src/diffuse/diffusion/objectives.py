"""Objectives turn a batch into a loss. This file holds the protocol and plain denoising."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from diffuse.diffusion.guidance import Denoiser
from diffuse.diffusion.network import (
    AREAS,
    CLASS,
    Batched,
    Labels,
    Network,
    Nulls,
    Output,
    PerExample,
    Times,
    missing_in,
    without,
)
from diffuse.diffusion.process import Process
from diffuse.diffusion.timesteps import LogitNormalTimes, TimeDensity
from diffuse.errors import UserError

_HEAVIEST = 50.0


class Teacher(NamedTuple):
    """What a student learns from.

    Attributes:
        denoise: The teacher as it samples this batch's labels, with its guidance.
        times: The grid on which the student takes its steps.
        is_clipped: Whether samples are clipped to [-1, 1], as pixels are.
    """

    network: Network
    denoise: Denoiser
    times: np.ndarray
    is_clipped: bool


class Batch(NamedTuple):
    """Clean examples in the model's space.

    Attributes:
        labels: One class number for each example; zeros if the data has no classes. With other
            conditions, or missing values, a dict of them all. An objective passes it on unopened.
        null_label: The label that stands for "none", which is the number of classes. With other
            conditions, a dict of each one's null value.
        features: A frozen encoder's tokens, if the objective asks for them.
        dropout: By name, the dropout of each condition but the class.
        teacher: Given in distillation.
    """

    data: Batched
    labels: Labels
    null_label: Nulls
    features: Float[Array, "batch ..."] | None = None
    dropout: dict[str, float] | None = None
    teacher: Teacher | None = None


class Losses(NamedTuple):
    """The loss of each example, other values to log by name, and the network's output."""

    loss: PerExample
    logs: dict[str, PerExample]
    output: Output


class Objective(Protocol):
    """It runs inside a compact Flax module, so it may create modules that train beside the net."""

    @property
    def label_dropout(self) -> float:
        """The fraction of labels that are dropped. Above 0, the network gets a null class."""

    def __call__(self, network: Network, process: Any, batch: Batch, key: PRNGKeyArray) -> Losses:
        """Samples its timesteps and noise from `key`. It may need one kind of process."""


def teacher_of(batch: Batch) -> Teacher:
    if batch.teacher is None:
        raise UserError("This objective learns from a teacher. Use it in tasks.Distillation.")
    return batch.teacher


def example_mean(values: Float[Array, "batch ..."], labels: Labels | None = None) -> PerExample:
    """Given the batch's labels, it weights cells by any areas, and leaves out missing values."""
    if isinstance(labels, dict) and AREAS in labels:
        values *= labels[AREAS] if values.ndim == labels[AREAS].ndim else labels[AREAS][..., 0]
    if labels is None or (missing := missing_in(labels)) is None:
        return values.reshape(len(values), -1).mean(axis=1)
    observed = ~missing if values.ndim == missing.ndim else ~missing.all(axis=-1)
    count = observed.reshape(len(values), -1).sum(axis=1)
    return jnp.where(observed, values, 0).reshape(len(values), -1).sum(axis=1) / count.clip(1)


def drop_labels(batch: Batch, rate: float, key: PRNGKeyArray) -> Labels:
    """Replaces that fraction of the classes by the null label, and each other condition's own."""
    if not 0 <= rate <= 1:
        raise UserError(f"label_dropout is a fraction from 0 to 1, not {rate}.")
    if not isinstance(batch.labels, dict):
        dropped = jax.random.bernoulli(key, float(rate), batch.labels.shape)
        return jnp.where(dropped, jnp.asarray(batch.null_label), batch.labels)
    names, rates = sorted(batch.labels), {CLASS: rate, **(batch.dropout or {})}
    coin, shared, *own = jax.random.uniform(key, (2 + len(names), len(batch.data)))
    # Half of the examples lose their conditions together, since guidance asks for that case.
    uniforms = {
        name: jnp.where(coin < 0.5, shared, value) for name, value in zip(names, own, strict=True)
    }
    return without(batch.labels, batch.null_label, {n: uniforms[n] < rates[n] for n in names})


def cosine_similarity(
    a: Float[Array, "*leading size"], b: Float[Array, "*leading size"]
) -> Float[Array, "*leading"]:
    """Compares along the last axis. Its gradient stays finite at a new network's zero output."""

    def unit(v: Float[Array, "*leading size"]) -> Float[Array, "*leading size"]:
        return v * jax.lax.rsqrt(jnp.sum(v * v, axis=-1, keepdims=True) + 1e-8)

    return jnp.sum(unit(a) * unit(b), axis=-1)


class LossWeight(Protocol):
    def __call__(self, process: Process, t: Times, error: PerExample) -> PerExample:
        """Returns each example's loss, given its mean squared error."""


class _LogUncertainty(nn.Module):
    features: int

    @nn.compact
    def __call__(self, time: PerExample) -> PerExample:
        frequency_key, phase_key = jax.random.split(jax.random.key(0))
        frequencies = jax.random.normal(frequency_key, (self.features,))
        phases = jax.random.uniform(phase_key, (self.features,))
        waves = jnp.sqrt(2.0) * jnp.cos(2 * jnp.pi * (time[:, None] * frequencies + phases))
        direction = self.param("direction", nn.initializers.normal(1.0), (self.features,))
        return waves @ (direction / jnp.linalg.norm(direction))


@dataclasses.dataclass(frozen=True)
class LearnedWeight:
    """error·e^(−u) + u, where u learns the logarithm of the error at each noise level.

    It is Equation 21 of EDM2 (arXiv 2312.02696).
    """

    features: int = 128

    def __call__(self, process: Process, t: Times, error: PerExample) -> PerExample:
        u = _LogUncertainty(self.features, name="loss_weight")(process.clock(process.path, t))
        return error * jnp.exp(-u) + u


@dataclasses.dataclass(frozen=True)
class VelocityWeight:
    """Takes the error on the velocity, whatever the network predicts (JiT, arXiv 2511.13720).

    For a predicted image on the linear path, it is error/max(t, `Process.velocity_floor`)².
    """

    def __call__(self, process: Process, t: Times, error: PerExample) -> PerExample:
        # The velocity is linear in the prediction, so this is its change for a change of 1.
        unit = process.separate(jnp.zeros_like(error), t, Output(jnp.ones_like(error)))
        return error * process.velocity(unit, t) ** 2


@dataclasses.dataclass(frozen=True)
class BalancedWeight:
    """The geometric mean of the error on the target and the error on v.

    An error in predicted noise costs next to nothing near pure noise, where colours and layout are
    settled, and those are what new data changes most. This weight is 1/α there.
    """

    def __call__(self, process: Process, t: Times, error: PerExample) -> PerExample:
        alpha, sigma = process.path.scales(t)
        p, q = process.parameterization.coefficients(process.path, t)
        return error * jnp.minimum(jnp.hypot(alpha, sigma) / abs(alpha * q - sigma * p), _HEAVIEST)


@dataclasses.dataclass(frozen=True)
class Denoising:
    """Squared error on the process's target: flow matching, SiT, EDM or DDPM's simple loss.

    See Equation 1 of arXiv 2209.03003, Equation 8 of 2206.00364 and Equation 14 of 2006.11239.

    Attributes:
        times: The density of training times.
        label_dropout: The fraction of examples trained without their label, for guidance.
        weight: Reweights the error by time.
        direction_weight: Weight of LightningDiT's 1 − cosine term (arXiv 2501.01423), taken along
            channels.
        auxiliary_weight: Weight of the error of the network's auxiliary head, if it has one, for
            internal guidance (arXiv 2512.24176).
    """

    times: TimeDensity = LogitNormalTimes()
    label_dropout: float = 0.1
    weight: LossWeight | None = None
    direction_weight: float = 0.0
    auxiliary_weight: float = dataclasses.field(default=0.5, kw_only=True)

    def __call__(
        self, network: Network, process: Process, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        time_key, noise_key, label_key = jax.random.split(key, 3)
        t = self.times(process, time_key, len(batch.data))
        noise = jax.random.normal(noise_key, batch.data.shape)
        labels = drop_labels(batch, self.label_dropout, label_key)
        return self.at(network, process, batch.data, labels, t, noise)

    def at(
        self,
        network: Network,
        process: Process,
        data: Batched,
        labels: Labels,
        t: Times,
        noise: Batched,
    ) -> Losses:
        """The loss at given times and noise."""
        output = process.call(network, process.noised(data, noise, t), t, labels)
        target = process.target(data, noise, t)
        error = example_mean((output.prediction - target) ** 2, labels)
        logs = {"mse": error}
        if output.auxiliary is not None:
            logs["auxiliary_mse"] = example_mean((output.auxiliary - target) ** 2, labels)
            error = error + self.auxiliary_weight * logs["auxiliary_mse"]
        loss = self.weight(process, t, error) if self.weight else error
        if self.direction_weight:
            misalignment = example_mean(1 - cosine_similarity(output.prediction, target), labels)
            loss += self.direction_weight * misalignment
        return Losses(loss, logs, output)
