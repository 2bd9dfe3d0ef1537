"""Masked diffusion of tokens: MD4 (arXiv 2406.04329) and MDLM (arXiv 2406.07524).

The model's space holds each token's number as a float. The mask is the number after the last.
"""

import dataclasses
import math
from typing import Literal, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from diffuse.diffusion.codecs import Latents, Shape
from diffuse.diffusion.guidance import Denoiser
from diffuse.diffusion.network import (
    Batched,
    Labels,
    Network,
    Output,
    PerExample,
    Times,
    per_example,
)
from diffuse.diffusion.objectives import Batch, Losses, drop_labels
from diffuse.diffusion.process import CorruptionProcess, Prediction
from diffuse.diffusion.solvers import Memory, Solver, Step
from diffuse.errors import UserError

_Uniforms = Float[Array, "batch length 4"]
_Logits = Float[Array, "batch length symbols"]
_EARLIEST = 1e-3
_IMPOSSIBLE = -1e9  # Guidance could not extrapolate an infinite logit.


@dataclasses.dataclass(frozen=True)
class Symbols:
    """The codec of tokens, which keep their numbers."""

    is_latent, is_float = False, True

    def latent_shape(self, image_shape: Shape) -> Shape:
        return image_shape

    def encode(self, images: Latents) -> tuple[Latents, None]:
        return images, None

    def normalise(self, latents: Latents) -> Batched:
        return latents.astype(jnp.float32)

    def decode(self, x: Batched) -> Latents:
        return jnp.asarray(x).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Masking(CorruptionProcess):
    """Each token survives to timestep t with probability 1 − t, or 1 − sin(πt/2) for `cosine`.

    The best prediction does not depend on t (arXiv 2406.03736), so the network is told the masked
    fraction in its place. A prompt or an edit is then a state that it was trained on.

    Attributes:
        vocabulary_size: The trainer sets it from the data.
    """

    schedule: Literal["linear", "cosine"] = "linear"
    vocabulary_size: int = 0
    is_absorbing = True

    def __post_init__(self) -> None:
        if self.schedule not in ("linear", "cosine"):
            raise UserError(f"The schedule is {self.schedule!r}. It must be linear or cosine.")

    def for_vocabulary(self, size: int) -> Self:
        if not size:
            raise UserError("Masking is for tokens. Set train_ds.kind=tokens, or use a Process.")
        return dataclasses.replace(self, vocabulary_size=size)

    def masked_fraction(self, t: Times) -> Times:
        return t if self.schedule == "linear" else jnp.sin(math.pi / 2 * t)

    def time_at(self, masked_fraction: float) -> float:
        is_linear = self.schedule == "linear"
        return masked_fraction if is_linear else 2 / math.pi * math.asin(masked_fraction)

    def is_masked(self, x: Batched) -> Bool[Array, "batch length"]:
        return x == self.vocabulary_size

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> jax.Array:
        """Uniform numbers for each token: to mask it, and for a solver's order, count and draw."""
        return jax.random.uniform(key, (*shape, 4))

    def corrupt(self, data: Batched, noise: _Uniforms, t: Times) -> Batched:
        is_hidden = noise[..., 0] < per_example(self.masked_fraction(t), data)
        return jnp.where(is_hidden, self.vocabulary_size, data)

    def prior(self, noise: _Uniforms, t: Times) -> Batched:
        return jnp.full(noise.shape[:-1], self.vocabulary_size, noise.dtype)

    def output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return *shape, self.vocabulary_size

    def call(self, network: Network, x: Batched, labels: Labels) -> Output:
        return network(x, 1000 * self.is_masked(x).mean(axis=1), labels)

    def predict(
        self, network: Network, x: Batched, t: Times, labels: Labels, end: Times | None = None
    ) -> Prediction:
        """Gives logits, which guidance extrapolates. A visible token is certain."""
        certain = _IMPOSSIBLE * (x[..., None] != jnp.arange(self.vocabulary_size))

        def copied(logits: _Logits) -> Prediction:
            return Prediction(jnp.where(self.is_masked(x)[..., None], logits, certain))

        output = self.call(network, x, labels)
        auxiliary = None if output.auxiliary is None else copied(output.auxiliary)
        return copied(output.prediction)._replace(auxiliary=auxiliary)

    def bound(
        self,
        network: Network,
        data: Batched,
        labels: Labels,
        noise: _Uniforms,
        level: PerExample,
    ) -> tuple[PerExample, Output]:
        """Masks 1 + ⌊level·L⌋ of the L tokens, and returns their mean cross-entropy.

        Over uniform levels, that is the loss integrated over every t at which so many are masked
        (arXiv 2110.02037): the same bound in nats a token for any schedule, with less variance.
        """
        count = jnp.minimum(jnp.floor(level * data.shape[1]) + 1, data.shape[1])
        x = jnp.where(_among_highest(noise[..., 0], count), self.vocabulary_size, data)
        nats, output = self.cross_entropy(network, x, data, labels)
        return nats / count, output

    def cross_entropy(
        self, network: Network, x: Batched, data: Batched, labels: Labels
    ) -> tuple[PerExample, Output]:
        """Sums over the tokens that are masked in `x`."""
        output = self.call(network, x, labels)
        nats = optax.softmax_cross_entropy_with_integer_labels(
            output.prediction, data.astype(jnp.int32)
        )
        return jnp.where(self.is_masked(x), nats, 0).sum(axis=1), output


@dataclasses.dataclass(frozen=True)
class MaskedCrossEntropy:
    """Its mean bounds the negative log-likelihood, in nats a token.

    Attributes:
        by_count: Samples how many tokens are masked, as `Masking.bound` does. Without it, it
            samples a timestep and weighs by −a′(t)/(1 − a(t)), as the papers do.
    """

    label_dropout: float = 0.1
    by_count: bool = True

    def __call__(
        self, network: Network, process: Masking, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        _require_masking(process, "The objective MaskedCrossEntropy")
        level_key, noise_key, label_key = jax.random.split(key, 3)
        count = len(batch.data)
        level = (jax.random.uniform(level_key) + jnp.arange(count) / count) % 1
        noise = process.noise(noise_key, batch.data.shape)
        labels = drop_labels(batch, self.label_dropout, label_key)
        if self.by_count:
            loss, output = process.bound(network, batch.data, labels, noise, level)
            return Losses(loss, {}, output)
        t = _EARLIEST + (1 - _EARLIEST) * level
        return self.at(network, process, batch.data, labels, t, noise)

    def at(
        self,
        network: Network,
        process: Masking,
        data: Batched,
        labels: Labels,
        t: PerExample,
        noise: _Uniforms,
    ) -> Losses:
        """The papers' loss at given timesteps and noise."""
        fraction, rate = jax.jvp(process.masked_fraction, (t,), (jnp.ones_like(t),))
        nats, output = process.cross_entropy(network, process.corrupt(data, noise, t), data, labels)
        return Losses(rate / fraction * nats / data.shape[1], {}, output)


@dataclasses.dataclass(frozen=True)
class Unmasking(Solver):
    """Reveals each masked token with probability (a(s) − a(t))/(1 − a(t)), and it then stays.

    A step reveals the expected number, rounded at random. Tokens of one step are drawn
    independently, so this errs less than a coin for each. With a step for each token it is exact.

    Attributes:
        order: `random`, or `confident` for the likeliest draws first (MaskGIT, arXiv 2202.04200).
        temperature: Divides the logits. At 0 the likeliest token is taken.
        redraw: Every step reveals at least one token. Each step that is then left over hides one
            that was drawn, and draws it again. That is Gibbs sampling: it keeps an exact model's
            distribution, and mends the early draws of another.
    """

    order: Literal["random", "confident"] = "random"
    temperature: float = 1.0
    redraw: bool = False

    def __post_init__(self) -> None:
        if self.order not in ("random", "confident"):
            raise UserError(f"The order is {self.order!r}. It must be random or confident.")
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"The temperature is {self.temperature}. Give a number from 0 up.")

    def init(self, x: Batched) -> Memory:
        return x if self.redraw else None

    def step(
        self, denoise: Denoiser, process: Masking, x: Batched, memory: Memory, step: Step
    ) -> tuple[Batched, Memory]:
        _require_masking(process, "The solver unmask")
        hiding, priority, rounding, draw = jnp.moveaxis(step.noise, -1, 0)
        if self.redraw:
            is_free, is_done = process.is_masked(memory), ~process.is_masked(x).any(axis=1)
            again = is_free & _among_highest(jnp.where(is_free, hiding, -1), is_done * 1.0)
            x = jnp.where(again & ~jnp.isnan(x), process.vocabulary_size, x)
        logits, masked = denoise(x, step.t).data, process.is_masked(x)
        drawn = self._drawn(logits, draw)
        confidence = jnp.take_along_axis(jax.nn.softmax(logits), drawn[..., None], -1)[..., 0]
        if self.order == "confident":
            priority = confidence
        chance = 1 - process.masked_fraction(step.end) / process.masked_fraction(step.t)
        expected = chance * masked.sum(axis=1)
        count = jnp.maximum(jnp.floor(expected) + (rounding[:, 0] < expected % 1), self.redraw)
        reveals = masked & _among_highest(jnp.where(masked, priority, -1), count)
        # Logits of NaN must not pass for a token.
        return jnp.where(jnp.isnan(confidence), jnp.nan, jnp.where(reveals, drawn, x)), memory

    def _drawn(self, logits: _Logits, uniform: Batched) -> jax.Array:
        if not self.temperature:
            return logits.argmax(axis=-1)
        totals = jax.nn.softmax(logits / self.temperature).cumsum(axis=-1)
        return (totals[..., :-1] <= uniform[..., None] * totals[..., -1:]).sum(axis=-1)


def _among_highest(values: Batched, count: PerExample) -> Bool[Array, "batch length"]:
    return jnp.argsort(jnp.argsort(-values, axis=1), axis=1) < count[:, None]


def _require_masking(process: CorruptionProcess, what: str) -> None:
    if not isinstance(process, Masking):
        raise UserError(
            f"{what} is for tokens, and this model's process is {type(process).__name__}, not "
            "diffusion.Masking. Choose another."
        )
