"""The Diffusion Transformer (arXiv 2212.09748), with its later variants as options."""

import functools
import itertools
import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from diffuse.diffusion.network import Batched, Labels, Output, PerExample, guidance_in
from diffuse.errors import UserError, suggest
from diffuse.nn import embeddings, token_dropping
from diffuse.nn.attention import Context
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.layers import Linear, compute_dtype
from diffuse.nn.protocol import Traits
from diffuse.nn.transformer import Block, BlockInputs, FinalLayer, block_weights, run_blocks

# Width, depth and heads.
SIZES = {"S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "XL": (1152, 28, 16)}
_GUIDANCE_LAYERS = "guidance_scale", "guidance_below", "guidance_above"

_Grid = Float[Array, "batch *grid features"]
_Embeddings = Float[Array, "batch #embedders width"]
"""Usually one embedder serves every block."""


class DiT(nn.Module):
    """With the defaults it is the paper's network. Any of its fields work together.

    It takes (batch, *sides, channels) with one side or more: a series, an image, a volume. The
    pairs of channels of the position table, and of RoPE in each head, are split evenly between the
    sides. Any extra pairs go to the first sides. `Output.hidden` is (batch, *grid, width).

    Attributes:
        size: S, B, L or XL. It gives whichever of `width`, `depth` and `heads` are not set.
        patch: The side of a token's patch, or one for each of the input's sides. A side that it
            does not divide is padded with zeros, and the output is cropped back.
        tokens: With `patch=None`, the patch is the smallest that makes at most this many tokens.
        input_skip: Each token adds a gain of its choice times its input to its output. Without it,
            a patch of more values than `width` can neither keep nor remove all of its noise.
        learn_variance: Also predicts a variance, for the hybrid loss.
        few_step: Also takes the span of time to cross, for MeanFlow.
        rms_norm, swiglu, rope, qk_norm: LightningDiT's changes (arXiv 2501.01423).
        head_depth, head_width, head_heads: A head of that many blocks follows the trunk. It embeds
            the input afresh, and the trunk's tokens are its condition.
        num_classes, null_class: The trainer sets them from the data and the objective.
        vocabulary_size: The trainer sets it for tokens. The input is then (batch, length) numbers,
            with the mask after the last, and the prediction has that many logits for each.
        dtype: float32 or bfloat16. By default, bfloat16 on an accelerator.
        remat: Gradient checkpointing: computes each block again in the backward pass.
        scan: Compiles one block and loops over it. That compiles sooner and runs more slowly,
            so by default the blocks are unrolled.
        text_depth: Blocks that adapt a caption's tokens, before the trunk attends to them.
        class_std: Of the class embeddings at the start. At the paper's 0.02, the timestep's
            embedding outweighs them for most of a short run.
        dropout: In training, this fraction of the outputs of each attention and MLP is dropped.
        augmentation_input: Also takes what `diffusion.Augmented` did to each example.

    RAE (arXiv 2510.11690):
        condition_silu: The trunk's condition passes a SiLU before that of each modulation layer.
        fourier_time: Embeds the timestep at random frequencies, which are stored and never trained.

    DDT (arXiv 2504.05741):
        head_projection: Without it, no SiLU and linear layer lie between the trunk and the head's
            modulation layers.
        time_period: The frequencies of the timestep's sinusoids fall from 1 towards 1/time_period.
        position_table: Whether DiT's fixed table is added to the trunk's tokens.
        rope_span: RoPE's positions run evenly from 0 to this along each side, whatever its length.
        inner_bias: Whether the blocks' queries, keys, values and MLPs have biases.
        final_layer_norm: The last norm is a LayerNorm, even with `rms_norm`.

    JiT (arXiv 2511.13720):
        bottleneck: Patches are embedded through this many features, a linear map of low rank.
        prefix_tokens, prefix_from: That many learned tokens, plus the embedding of the class and
            of any vector or caption, join the trunk at that block, counted from 0.

    Internal Guidance (arXiv 2512.24176) and improved MeanFlow (arXiv 2512.02012):
        auxiliary_after: A second output head reads the patches' tokens after this many blocks.
        auxiliary_depth: The blocks of that head, before its final layer.
        guidance_input: Also takes the scale and the interval of a guidance that it learns.

    TREAD (arXiv 2501.04765):
        token_dropout: In training, this fraction of each example's patches skips `sparse_blocks`.
        sparse_blocks: The first and the last of those, counted from 0. By default they are all but
            a sixth of the trunk at each end.

    The DiT of diffusers:
        mlp_epsilon: That of the norm before each block's MLP.
        embedders_per_block: Each block of the trunk embeds the timestep and the class itself.
            The layers after the trunk use the first block's.
    """

    size: str = "S"
    patch: int | Sequence[int] | None = 2
    width: int | None = None
    depth: int | None = None
    heads: int | None = None
    mlp_ratio: float = 4.0
    learn_variance: bool = False
    few_step: bool = False
    rms_norm: bool = False
    swiglu: bool = False
    rope: bool = False
    qk_norm: bool = False
    head_depth: int = 0
    head_width: int = 2048
    head_heads: int = 16
    num_classes: int = 0
    null_class: bool = False
    dtype: str | None = None
    remat: bool = False
    scan: bool | None = None
    text_depth: int = 0
    class_std: float = 0.02
    tokens: int = 256
    input_skip: bool = False

    condition_silu: bool = False
    fourier_time: bool = False

    head_projection: bool = True
    time_period: float = 10000.0
    position_table: bool = True
    rope_span: float | None = None
    inner_bias: bool = True
    final_layer_norm: bool = False

    bottleneck: int = 0
    prefix_tokens: int = 0
    prefix_from: int = 0

    auxiliary_after: int = 0
    auxiliary_depth: int = 0
    guidance_input: bool = False

    token_dropout: float = 0.0
    sparse_blocks: Sequence[int] | None = None

    mlp_epsilon: float = 1e-6
    embedders_per_block: bool = False

    vocabulary_size: int = 0
    dropout: float = 0.0
    augmentation_input: bool = False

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
        width, depth, heads = self._dimensions()
        if self.vocabulary_size:
            init = nn.initializers.normal(1.0)
            x = nn.Embed(self.vocabulary_size + 1, width, embedding_init=init, name="symbols")(
                x.astype(jnp.int32)
            )
        sides, channels = x.shape[1:-1], self.vocabulary_size or x.shape[-1]
        patch, dtype = self._patch_for(x.shape[1:]), compute_dtype(self.dtype)
        conditioning = Conditioning(
            width, self.text_depth, self.few_step, self.augmentation_input, name="conditions"
        )
        joined, classes, vector, context = conditioning(x, labels)

        def over_grid(vectors: jax.Array) -> jax.Array:
            return vectors.reshape(len(x), *[1] * len(sides), -1).astype(dtype)

        times = self._embed_time(time, span, labels, width)
        embedded = self._embed_labels(classes, vector, times.shape)
        summed = sum(embedded, times)
        summed = nn.silu(summed) if self.condition_silu else summed
        conditions = [over_grid(summed[:, index]) for index in range(summed.shape[1])]
        prefix = None
        if self.prefix_tokens:
            table = self.param("prefix", nn.initializers.normal(0.02), (self.prefix_tokens, width))
            prefix = (table + sum(embedded, jnp.zeros_like(times))[:, :1]).astype(dtype)

        patches = embeddings.patchify(joined, patch).astype(dtype)
        tokens = self._embed_patches(patches, width)
        kept = None
        if train and self.token_dropout:
            key, grid = self.make_rng("dropout"), patches.shape[1:-1]
            kept = token_dropping.choose(key, len(x), grid, self.token_dropout)
        blocks = functools.partial(self._blocks, dropout=self.dropout if train else 0.0)
        hidden = blocks("block", depth, heads, tokens, conditions, context, prefix, kept)
        tokens, condition = hidden[-1], conditions[0]

        if self.head_depth:
            condition = tokens + over_grid(times[:, 0])
            if self.head_projection:
                condition = Linear(self.head_width, name="head_condition")(nn.silu(condition))
            tokens = Linear(self.head_width, name="head_patches")(patches)
            head = blocks("head_block", self.head_depth, self.head_heads, tokens, [condition])
            tokens = head[-1]

        def decode(name: str, tokens: jax.Array, condition: jax.Array, outputs: int) -> jax.Array:
            rms_norm = self.rms_norm and not self.final_layer_norm
            size = math.prod(patch) * outputs
            out = FinalLayer(size + self.input_skip, rms_norm, name=name)(tokens, condition)
            if self.input_skip:
                noisy = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, outputs - channels)])
                out = out[..., :size] + out[..., size:] * embeddings.patchify(noisy, patch)
            return embeddings.unpatchify(out, patch, sides)

        out = decode("final", tokens, condition, channels * (2 if self.learn_variance else 1))
        variance = out[..., channels:] if self.learn_variance else None

        auxiliary = None
        if self.auxiliary_after:
            tokens = hidden[self.auxiliary_after - 1]
            if self.auxiliary_depth:
                inputs = tokens, conditions[:1], context
                tokens = blocks("auxiliary_block", self.auxiliary_depth, heads, *inputs)[-1]
            auxiliary = decode("auxiliary_final", tokens, conditions[0], channels)
        return Output(out[..., :channels], variance, tuple(hidden), auxiliary)

    @nn.nowrap
    def traits(self) -> Traits:
        inputs = {"label", "conditions", "span", "prefix", "bottleneck", "patches", "head_patches"}
        embedders = {*self._time_layers(), *_GUIDANCE_LAYERS, "symbols"}
        return Traits(
            frozenset({*inputs, *embedders, "modulation", "final", "auxiliary_final"}),
            few_step=self.few_step,
            unrolled=self.clone(scan=False) if self.is_scanned() else None,
            takes_conditions=True,
            plain_kernels=True,
            takes_guidance=self.guidance_input,
            auxiliary_head=bool(self.auxiliary_after),
            takes_augmentation=self.augmentation_input,
        )

    @nn.nowrap
    def is_scanned(self) -> bool:
        return bool(self.scan) and not self.embedders_per_block

    @nn.nowrap
    def _time_layers(self) -> list[str]:
        count = self._dimensions()[1] if self.embedders_per_block else 1
        return ["time", *(f"time_{index}" for index in range(1, count))]

    @nn.nowrap
    def _embed_time(
        self, time: PerExample, span: PerExample | None, labels: Labels, width: int
    ) -> _Embeddings:
        def embed(name: str, value: jax.Array) -> jax.Array:
            layer = embeddings.TimeEmbedding(width, self.time_period, self.fourier_time, name=name)
            return layer(value)[:, None]

        times = jnp.concatenate([embed(name, time) for name in self._time_layers()], axis=1)
        zeros = jnp.zeros_like(time)
        if self.few_step:
            times += embed("span", zeros if span is None else span)
        if self.guidance_input:
            guidance = guidance_in(labels)
            for index, name in enumerate(_GUIDANCE_LAYERS):
                times += embed(name, zeros if guidance is None else guidance[:, index])
        return times

    @nn.nowrap
    def _embed_labels(
        self,
        classes: Integer[Array, " batch"],
        vector: Float[Array, "batch width"] | None,
        shape: tuple[int, ...],
    ) -> list[_Embeddings]:
        embedded = []
        if self.num_classes:
            rows, init = self.num_classes + self.null_class, nn.initializers.normal(self.class_std)
            table = nn.Embed(rows, math.prod(shape[1:]), embedding_init=init, name="label")
            embedded.append(table(classes).reshape(shape))
        if vector is not None:
            embedded.append(vector[:, None])
        return embedded

    @nn.nowrap
    def _embed_patches(self, patches: _Grid, width: int) -> Float[Array, "batch *grid {width}"]:
        if self.bottleneck:
            patches = Linear(self.bottleneck, use_bias=False, name="bottleneck")(patches)
        tokens = Linear(width, name="patches")(patches)
        if self.position_table:
            tokens += jnp.asarray(embeddings.position_table(*tokens.shape[1:]), tokens.dtype)
        return tokens

    @nn.nowrap
    def _blocks(
        self,
        name: str,
        depth: int,
        heads: int,
        patches: _Grid,
        conditions: Sequence[jax.Array],
        context: Context | None = None,
        prefix: Float[Array, "batch count features"] | None = None,
        kept: token_dropping.Kept | None = None,
        *,
        dropout: float,
    ) -> list[_Grid]:
        """Runs blocks on the flattened grid, and returns the grid after each.

        It takes one condition for all the blocks, or one for each.
        """
        batch, *grid, width = patches.shape
        tokens, count = patches.reshape(batch, -1, width), math.prod(grid)

        def inputs_for(index: int, tokens: jax.Array) -> BlockInputs:
            condition, rope = conditions[index % len(conditions)], None
            if self.rope:
                angles = embeddings.rope_angles(*grid, width // heads, span=self.rope_span)
                # Prefix tokens are not rotated.
                angles = np.pad(angles, [(tokens.shape[1] - count, 0), (0, 0)])
                rope = embeddings.rope_table(angles, tokens.dtype)
            condition = condition.reshape(batch, -1, condition.shape[-1])
            key = self.make_rng("dropout") if dropout else None
            return BlockInputs(condition, rope, context, key)

        block = Block(
            heads,
            mlp_ratio=self.mlp_ratio,
            rms_norm=self.rms_norm,
            swiglu=self.swiglu,
            qk_norm=self.qk_norm,
            inner_bias=self.inner_bias,
            mlp_epsilon=self.mlp_epsilon,
            forward_mode=self.few_step,
            dropout=dropout,
            parent=None,
        )
        names = [f"{name}_{index}" for index in range(depth)]
        weights = block_weights(self, block, names, tokens, inputs_for(0, tokens))
        # Blocks run as one stretch for as long as they have the same tokens and condition.
        cuts = {*range(len(conditions)), 0 if prefix is None else self.prefix_from, depth}
        sparse = range(0) if kept is None else self._sparse_range(depth)
        hidden: list[jax.Array] = []
        for start, end in itertools.pairwise(sorted(cuts | {sparse.start, sparse.stop})):
            if prefix is not None and start == self.prefix_from:
                tokens = jnp.concatenate([prefix, tokens], axis=1)
            run = functools.partial(
                run_blocks, block, weights[start:end], scan=self.is_scanned(), remat=self.remat
            )
            inputs = inputs_for(start, tokens)
            if kept is not None and start in sparse:
                hidden += token_dropping.on_kept(run, tokens, inputs, kept, tokens.shape[1] - count)
            else:
                hidden += run(tokens, inputs)
            tokens = hidden[-1]
        return [each[:, -count:].reshape(patches.shape) for each in hidden]

    @nn.nowrap
    def _sparse_range(self, depth: int) -> range:
        dense = max(depth // 6, 1)
        ends = (dense, depth - dense - 1) if self.sparse_blocks is None else self.sparse_blocks
        # The loss covers every patch, so the last block must see them all.
        if np.shape(ends) != (2,) or not 0 <= ends[0] <= ends[1] < depth - 1:
            which = "the middle blocks" if self.sparse_blocks is None else f"blocks {ends}"
            raise UserError(
                f"Tokens cannot skip {which} in a DiT of depth {depth}. Set sparse_blocks "
                "to (first, last), counted from 0 and before its last block, or token_dropout to 0."
            )
        return range(ends[0], ends[1] + 1)

    @nn.nowrap
    def _patch_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the patch's size along each side of an example."""
        rank = len(shape) - 1
        if rank < 1:
            raise UserError(
                f"A DiT needs examples with a side before their channels, and these have the shape "
                f"{shape}. Give them an axis of channels, or use another network."
            )
        if self.patch is None:
            return embeddings.patch_within(shape[:-1], self.tokens)
        patch = tuple(self.patch) if isinstance(self.patch, Sequence) else (self.patch,) * rank
        if len(patch) != rank or not all(isinstance(n, int | np.integer) and n > 0 for n in patch):
            raise UserError(
                f"The DiT's patch is {self.patch}, and its input has the shape {shape}. Give one "
                f"whole number of at least 1, or {rank} of them: one for each side."
            )
        return patch

    @nn.nowrap
    def _dimensions(self) -> tuple[int, int, int]:
        if self.size not in SIZES:
            raise UserError(f"There is no DiT size {self.size!r}. {suggest(self.size, SIZES)}")
        width, depth, heads = (
            preset if chosen is None else chosen
            for chosen, preset in zip(
                (self.width, self.depth, self.heads), SIZES[self.size], strict=True
            )
        )
        if min(width, depth, heads, self.head_width, self.head_heads, self.tokens) < 1:
            raise UserError("A DiT's width, depth, heads and tokens must each be at least 1.")
        if min(self.bottleneck, self.prefix_tokens) < 0 or self.time_period <= 0:
            raise UserError(
                "A DiT's bottleneck and prefix_tokens must be at least 0, which is none, and its "
                "time_period above 0."
            )
        if self.prefix_tokens and not 0 <= self.prefix_from < depth:
            raise UserError(
                f"The prefix tokens join at block {self.prefix_from}, and this DiT's blocks are 0 "
                f"to {depth - 1}. Set prefix_from to one of those."
            )
        if not 0 <= self.auxiliary_after <= depth or self.auxiliary_depth < 0:
            raise UserError(
                f"The auxiliary head follows {self.auxiliary_after} of this DiT's {depth} blocks, "
                f"and has {self.auxiliary_depth} of its own. Set auxiliary_after from 1 to "
                f"{depth}, or to 0 for no head, and auxiliary_depth to at least 0."
            )
        for name, rate in ("token_dropout", self.token_dropout), ("dropout", self.dropout):
            if not 0 <= rate < 1:
                raise UserError(f"{name} is {rate}. Give a fraction from 0 to below 1, as 0.1.")
        if self.vocabulary_size and (self.input_skip or self.learn_variance):
            raise UserError("input_skip and learn_variance have no meaning for tokens. Unset them.")
        if self.token_dropout:
            self._sparse_range(depth)
        self._check_width("", width, heads)
        if self.head_depth:
            self._check_width("head_", self.head_width, self.head_heads)
        return width, depth, heads

    @nn.nowrap
    def _check_width(self, prefix: str, width: int, heads: int) -> None:
        # An image's positions take channels in fours: of the width, and with RoPE of each head.
        unit = 4 * heads if self.rope else math.lcm(4, heads)
        if width % unit:
            raise UserError(
                f"A DiT with {prefix}heads={heads} needs a {prefix}width that is a multiple of "
                f"{unit}, not {width}. Use {-(-width // unit) * unit}, or change the heads."
            )
