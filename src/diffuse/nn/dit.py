"""The Diffusion Transformer (arXiv 2212.09748), with its later variants as options."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.diffusion.network import Labels, Output
from diffuse.diffusion.shapes import PerExample
from diffuse.errors import UserError, suggest
from diffuse.nn.attention import is_forward_mode
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.dit_blocks import Block, FinalLayer
from diffuse.nn.embeddings import TimeEmbedding, position_table
from diffuse.nn.layers import Linear, patchify, unpatchify
from diffuse.nn.precision import compute_dtype
from diffuse.nn.protocol import Traits
from diffuse.nn.shapes import NHWC, Modulation, Tokens
from diffuse.nn.stack import block_weights, run_blocks
from diffuse.nn.text import Context

# Width, depth and heads.
SIZES = {"S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "XL": (1152, 28, 16)}
_DEEPEST_UNROLLED = 12


class DiT(nn.Module):
    """With the defaults it is the paper's network.

    Attributes:
        size: S, B, L or XL. It gives whichever of `width`, `depth` and `heads` are not set.
        patch: The side of a token's patch.
        learn_variance: Also predicts a variance, for the hybrid loss.
        few_step: Also takes the span of time to cross, for MeanFlow.
        rms_norm, swiglu, rope, qk_norm: LightningDiT's changes (arXiv 2501.01423).
        head_depth, head_width, head_heads: A DDT head (arXiv 2504.05741) of that many blocks
            follows the trunk. It embeds the input afresh, and the trunk's tokens are its condition.
        text_depth: Blocks that adapt a caption's tokens, before the trunk attends to them.
        num_classes, null_class: The trainer sets them from the data and the objective.
        dtype: float32 or bfloat16. By default, bfloat16 on an accelerator.
        remat: Computes each block again in the backward pass, to save memory.
        scan: Compiles one block and loops over it. By default, on an accelerator past 12 blocks.
    """

    size: str = "S"
    patch: int = 2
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
    text_depth: int = dataclasses.field(default=0, metadata={"stored_if_set": True})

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

        time_embedding = TimeEmbedding(width, name="time")(time)
        if self.few_step:
            span = jnp.zeros_like(time) if span is None else span
            time_embedding += TimeEmbedding(width, name="span")(span)
        time_embedding = condition = time_embedding[:, None, None]
        if self.num_classes:
            rows, small = self.num_classes + self.null_class, nn.initializers.normal(0.02)
            embed = nn.Embed(rows, width, embedding_init=small, name="label")
            condition += embed(classes)[:, None, None]
        if vector is not None:
            condition += vector[:, None, None]
        condition = condition.astype(dtype)

        patches = patchify(x, self.patch).astype(dtype)
        tokens = Linear(width, name="patches")(patches)
        tokens += jnp.asarray(position_table(*tokens.shape[1:]), dtype)
        hidden = self._stack("block", depth, heads, tokens, condition, context)
        tokens = hidden[-1]

        if self.head_depth:
            summary = nn.silu(tokens + time_embedding.astype(dtype))
            condition = Linear(self.head_width, name="head_condition")(summary)
            tokens = Linear(self.head_width, name="head_patches")(patches)
            head = self._stack("head_block", self.head_depth, self.head_heads, tokens, condition)
            tokens = head[-1]

        features = self.patch**2 * channels * (2 if self.learn_variance else 1)
        tokens = FinalLayer(features, self.rms_norm, name="final")(tokens, condition)
        images = unpatchify(tokens, self.patch)
        variance = images[..., channels:] if self.learn_variance else None
        return Output(images[..., :channels], variance, tuple(hidden))

    @nn.nowrap
    def traits(self) -> Traits:
        inputs = {"label", "conditions", "time", "span", "modulation", "patches", "head_patches"}
        unrolled = self.clone(scan=False) if self.is_scanned() else None
        outer = frozenset({*inputs, "final"})
        return Traits(outer, few_step=self.few_step, unrolled=unrolled, takes_conditions=True)

    @nn.nowrap
    def is_scanned(self) -> bool:
        if self.scan is not None:
            return self.scan
        _, depth, _ = self._dimensions()
        return depth > _DEEPEST_UNROLLED and jax.default_backend() != "cpu"

    @nn.nowrap
    def _stack(
        self,
        name: str,
        depth: int,
        heads: int,
        tokens: Tokens,
        condition: Modulation,
        context: Context | None = None,
    ) -> list[Tokens]:
        options = self.mlp_ratio, self.rms_norm, self.swiglu, self.rope, self.qk_norm
        block = Block(heads, *options, forward_mode=self.few_step or is_forward_mode(), parent=None)
        names = [f"{name}_{index}" for index in range(depth)]
        weights = block_weights(self, block, names, tokens, condition, context)
        scan = self.is_scanned()
        return run_blocks(block, weights, tokens, condition, context, scan=scan, remat=self.remat)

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
        if min(width, depth, heads, self.patch, self.head_width, self.head_heads) < 1:
            raise UserError("A DiT's width, depth, heads and patch must each be at least 1.")
        self._check_width("", width, heads)
        if self.head_depth:
            self._check_width("head_", self.head_width, self.head_heads)
        return width, depth, heads

    @nn.nowrap
    def _check_width(self, prefix: str, width: int, heads: int) -> None:
        # Position waves come in fours: over the whole width, and with RoPE within each head.
        unit = 4 * heads if self.rope else math.lcm(4, heads)
        if width % unit:
            raise UserError(
                f"A DiT with {prefix}heads={heads} needs a {prefix}width that is a multiple of "
                f"{unit}, not {width}. Use {-(-width // unit) * unit}, or change the heads."
            )

    @nn.nowrap
    def _check_patch(self, shape: tuple[int, ...]) -> None:
        _, height, width, _ = shape
        if height % self.patch or width % self.patch:
            fitting = [p for p in range(1, 17) if height % p == width % p == 0]
            raise UserError(
                f"The patch size {self.patch} does not divide the model's {height}×{width} input. "
                f"Change aux.image_size, or set model.network.patch to one of {fitting}."
            )
