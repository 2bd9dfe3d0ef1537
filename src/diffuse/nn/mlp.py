"""A residual MLP, for points and other examples whose values have no neighbours."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.diffusion.network import Batched, Labels, Output, PerExample, guidance_in
from diffuse.errors import UserError
from diffuse.nn.attention import ContextAttention
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.embeddings import TimeEmbedding
from diffuse.nn.layers import Linear, Norm, compute_dtype
from diffuse.nn.protocol import Traits

_TIME_FEATURES = 32


class MLP(nn.Module):
    """It flattens an example of any shape. The timestep and the labels join each block.

    Attributes:
        depth: The number of residual blocks, each of two layers.
        frequencies: The input is joined by the sines and cosines of this many learned projections
            of it (arXiv 2006.10739), with which fine detail is learned sooner.
        frequency_std: Of those projections at the start, in radians for each unit of the input.
        dropout: Fraction of activations dropped in each block while training.
        learn_variance, few_step, guidance_input, auxiliary_after, dtype: As for `DiT`.
        num_classes, null_class: The trainer sets them from the data and the objective.
    """

    width: int = 128
    depth: int = 3
    frequencies: int = 0
    frequency_std: float = 2.0
    dropout: float = 0.0
    learn_variance: bool = False
    few_step: bool = False
    guidance_input: bool = False
    auxiliary_after: int = 0
    num_classes: int = 0
    null_class: bool = False
    dtype: str | None = "float32"

    @nn.compact
    def __call__(
        self,
        x: Batched,
        time: PerExample,
        labels: Labels,
        span: PerExample | None = None,
        *,
        train: bool = False,
    ) -> Output:
        self._check()
        shape, width, dtype = x.shape, self.width, compute_dtype(self.dtype)
        conditioning = Conditioning(width, forward_mode=self.few_step, name="conditions")
        joined, classes, vector, context = conditioning(x, labels)
        condition = self._embed_time(time, span, labels) + (0 if vector is None else vector)
        if self.num_classes:
            rows, init = self.num_classes + self.null_class, nn.initializers.normal(0.5)
            condition += nn.Embed(rows, width, embedding_init=init, name="label")(classes)

        h = Linear(width, name="input")(joined.reshape(len(x), -1))
        if self.frequencies:
            init = nn.initializers.normal(self.frequency_std / math.sqrt(math.prod(shape[1:])))
            angles = Linear(self.frequencies, init, name="frequencies")(x.reshape(len(x), -1))
            waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
            h += Linear(width, nn.initializers.zeros, name="waves")(waves)
        h, condition, hidden = h.astype(dtype), condition.astype(dtype), []
        for index in range(self.depth):
            if context is not None:
                attention = ContextAttention(1, self.few_step, name=f"context_{index}")
                h += attention(Norm()(h)[:, None], context)[:, 0]
            inner = nn.silu(Linear(width, name=f"first_{index}")(h) + condition)
            inner = nn.Dropout(self.dropout, deterministic=not train)(inner)
            h += Linear(width, name=f"second_{index}")(inner)
            hidden.append(h)

        def decode(name: str, h: jax.Array) -> jax.Array:
            layer = Linear(math.prod(shape[1:]), nn.initializers.zeros, name=name)
            return layer(h.astype(jnp.float32)).reshape(shape)

        variance = decode("variance", h) if self.learn_variance else None
        auxiliary = None
        if self.auxiliary_after:
            auxiliary = decode("auxiliary_final", hidden[self.auxiliary_after - 1])
        return Output(decode("final", h), variance, tuple(hidden), auxiliary)

    @nn.nowrap
    def traits(self) -> Traits:
        inputs = {"label", "conditions", "input", "frequencies", "waves", "time", "span"}
        outputs = {"final", "variance", "auxiliary_final"}
        return Traits(
            frozenset({*inputs, *outputs, *(f"guidance_{index}" for index in range(3))}),
            few_step=self.few_step,
            takes_conditions=True,
            plain_kernels=True,
            takes_guidance=self.guidance_input,
            auxiliary_head=bool(self.auxiliary_after),
        )

    @nn.nowrap
    def _embed_time(self, time: PerExample, span: PerExample | None, labels: Labels) -> jax.Array:
        numbers, zeros = {"time": time}, jnp.zeros_like(time)
        if self.few_step:
            numbers["span"] = zeros if span is None else span
        if self.guidance_input:
            given = guidance_in(labels)
            numbers |= {f"guidance_{n}": zeros if given is None else given[:, n] for n in range(3)}
        embedded = (
            TimeEmbedding(self.width, features=_TIME_FEATURES, name=name)(values)
            for name, values in numbers.items()
        )
        return sum(embedded, zeros[:, None])

    @nn.nowrap
    def _check(self) -> None:
        if min(self.width, self.depth) < 1 or self.frequencies < 0 or not 0 <= self.dropout < 1:
            raise UserError(
                "An MLP needs a width and a depth of at least 1, frequencies of at least 0, and a "
                "dropout from 0 to below 1."
            )
        if not 0 <= self.auxiliary_after <= self.depth:
            raise UserError(
                f"The auxiliary head follows {self.auxiliary_after} of this MLP's {self.depth} "
                f"blocks. Set auxiliary_after from 1 to {self.depth}, or to 0 for no head."
            )
