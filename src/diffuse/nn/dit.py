"""The Diffusion Transformer (arXiv 2212.09748), with its later variants as options."""

import itertools
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.diffusion.network import Labels, Output, guidance_in
from diffuse.diffusion.shapes import PerExample
from diffuse.nn.attention import is_forward_mode
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.dit_blocks import Block, FinalLayer
from diffuse.nn.dit_options import DiTOptions
from diffuse.nn.embeddings import TimeEmbedding, position_table
from diffuse.nn.layers import Linear, patchify, unpatchify, with_prefix, without_prefix
from diffuse.nn.precision import compute_dtype
from diffuse.nn.protocol import Traits
from diffuse.nn.shapes import NHWC, Modulation, Tokens
from diffuse.nn.stack import block_weights, run_blocks
from diffuse.nn.text import Context

_DEEPEST_UNROLLED = 12
_SMALL = nn.initializers.normal(0.02)
_GUIDANCE_LAYERS = "guidance_scale", "guidance_below", "guidance_above"


class DiT(DiTOptions):
    """With the defaults it is the paper's network. `DiTOptions` describes its fields."""

    @nn.compact
    def __call__(
        self,
        x: NHWC,
        time: PerExample,
        labels: Labels,
        span: PerExample | None = None,
        *,
        train: bool = False,
    ) -> Output:
        width, depth, heads = self._dimensions()
        self._check_patch(x.shape)
        dtype, channels = compute_dtype(self.dtype), x.shape[-1]
        conditioning = Conditioning(width, self.text_depth, self.few_step, name="conditions")
        x, classes, vector, context = conditioning(x, labels)

        # Each of these is (batch, embedders, width). Usually one embedder serves every block.
        times, subjects = self._embed_time(time, span, labels, width), []
        if self.num_classes:
            rows = self.num_classes + self.null_class
            start = nn.initializers.normal(self.class_std)
            embed = nn.Embed(rows, times[0].size, embedding_init=start, name="label")
            subjects.append(embed(classes).reshape(times.shape))
        if vector is not None:
            subjects.append(vector[:, None])
        summed = sum(subjects, times)
        summed = (nn.silu(summed) if self.condition_silu else summed).astype(dtype)
        conditions = [summed[:, index, None, None] for index in range(summed.shape[1])]
        prefix = None
        if self.prefix_tokens:
            table = self.param("prefix", _SMALL, (self.prefix_tokens, width))
            prefix = (table + sum(subjects, jnp.zeros_like(times))[:, :1]).astype(dtype)

        patches = patchify(x, self.patch).astype(dtype)
        tokens = self._embed_patches(patches, width)
        hidden = self._stack("block", depth, heads, tokens, conditions, context, prefix)
        tokens, condition = hidden[-1], conditions[0]
        rms_norm = self.rms_norm and not self.final_layer_norm

        if self.head_depth:
            condition = tokens + times[:, 0, None, None].astype(dtype)
            if self.head_projection:
                condition = Linear(self.head_width, name="head_condition")(nn.silu(condition))
            tokens = Linear(self.head_width, name="head_patches")(patches)
            head = self._stack("head_block", self.head_depth, self.head_heads, tokens, [condition])
            tokens = head[-1]

        features = self.patch**2 * channels * (2 if self.learn_variance else 1)
        final = FinalLayer(features, rms_norm, name="final")
        images = unpatchify(final(tokens, condition), self.patch)
        variance = images[..., channels:] if self.learn_variance else None

        auxiliary = None
        if self.auxiliary_after:
            tokens, own = hidden[self.auxiliary_after - 1], self.auxiliary_depth
            if own:
                inputs = tokens, conditions[:1], context
                tokens = self._stack("auxiliary_block", own, heads, *inputs)[-1]
            final = FinalLayer(self.patch**2 * channels, rms_norm, name="auxiliary_final")
            auxiliary = unpatchify(final(tokens, conditions[0]), self.patch)
        return Output(images[..., :channels], variance, tuple(hidden), auxiliary)

    @nn.nowrap
    def traits(self) -> Traits:
        inputs = {"label", "conditions", "span", "prefix", "bottleneck", "patches", "head_patches"}
        unrolled = self.clone(scan=False) if self.is_scanned() else None
        embedders = {*self._time_layers(), *_GUIDANCE_LAYERS}
        outer = frozenset({*inputs, *embedders, "modulation", "final", "auxiliary_final"})
        return Traits(
            outer,
            few_step=self.few_step,
            unrolled=unrolled,
            takes_conditions=True,
            plain_kernels=True,
            takes_guidance=self.guidance_input,
            auxiliary_head=bool(self.auxiliary_after),
        )

    @nn.nowrap
    def is_scanned(self) -> bool:
        if self.embedders_per_block:
            return False
        if self.scan is not None:
            return self.scan
        _, depth, _ = self._dimensions()
        return depth > _DEEPEST_UNROLLED and jax.default_backend() != "cpu"

    @nn.nowrap
    def _time_layers(self) -> list[str]:
        count = self._dimensions()[1] if self.embedders_per_block else 1
        return ["time", *(f"time_{index}" for index in range(1, count))]

    @nn.nowrap
    def _embed_time(
        self, time: PerExample, span: PerExample | None, labels: Labels, width: int
    ) -> Float[Array, "batch embedders {width}"]:
        def embed(name: str, value: jax.Array) -> jax.Array:
            layer = TimeEmbedding(width, self.time_period, self.fourier_time, name=name)
            return layer(value)[:, None]

        times = jnp.concatenate([embed(name, time) for name in self._time_layers()], axis=1)
        if self.few_step:
            times += embed("span", jnp.zeros_like(time) if span is None else span)
        if self.guidance_input:
            told = guidance_in(labels)
            for index, name in enumerate(_GUIDANCE_LAYERS):
                times += embed(name, jnp.zeros_like(time) if told is None else told[:, index])
        return times

    @nn.nowrap
    def _embed_patches(
        self, patches: Tokens, width: int
    ) -> Float[Array, "batch rows columns {width}"]:
        if self.bottleneck:
            patches = Linear(self.bottleneck, use_bias=False, name="bottleneck")(patches)
        tokens = Linear(width, name="patches")(patches)
        if self.position_table:
            tokens += jnp.asarray(position_table(*tokens.shape[1:]), tokens.dtype)
        return tokens

    @nn.nowrap
    def _stack(
        self,
        name: str,
        depth: int,
        heads: int,
        tokens: Tokens,
        conditions: Sequence[Modulation],
        context: Context | None = None,
        prefix: Float[Array, "batch count features"] | None = None,
    ) -> list[Tokens]:
        """Returns the patches' tokens after each block. It takes one condition, or one a block."""
        grid = tokens.shape[1], tokens.shape[2]
        block = Block(
            heads,
            *(self.mlp_ratio, self.rms_norm, self.swiglu, self.rope, self.qk_norm),
            forward_mode=self.few_step or is_forward_mode(),
            grid=grid,
            rope_span=self.rope_span,
            inner_bias=self.inner_bias,
            mlp_epsilon=self.mlp_epsilon,
            parent=None,
        )
        names = [f"{name}_{index}" for index in range(depth)]
        weights = block_weights(self, block, names, tokens, conditions[0], context)
        # Blocks run as one stretch for as long as their inputs keep one shape and one condition.
        cuts = {*range(len(conditions)), 0 if prefix is None else self.prefix_from, depth}
        hidden: list[jax.Array] = []
        for start, end in itertools.pairwise(sorted(cuts)):
            if prefix is not None and start == self.prefix_from:
                tokens = with_prefix(prefix, tokens)
            inputs = weights[start:end], tokens, conditions[start % len(conditions)], context
            hidden += run_blocks(block, *inputs, scan=self.is_scanned(), remat=self.remat)
            tokens = hidden[-1]
        return hidden if prefix is None else [without_prefix(each, *grid) for each in hidden]
