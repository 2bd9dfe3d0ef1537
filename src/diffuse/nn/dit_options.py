"""The options of a DiT, by the paper that brought each, and the checks of its sizes."""

import math

import flax.linen as nn

from diffuse.errors import UserError, suggest

# Width, depth and heads.
SIZES = {"S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "XL": (1152, 28, 16)}


class DiTOptions(nn.Module):
    """The fields of `DiT`. Any of them work together.

    Attributes:
        size: S, B, L or XL. It gives whichever of `width`, `depth` and `heads` are not set.
        patch: The side of a token's patch.
        learn_variance: Also predicts a variance, for the hybrid loss.
        few_step: Also takes the span of time to cross, for MeanFlow.
        rms_norm, swiglu, rope, qk_norm: LightningDiT's changes (arXiv 2501.01423).
        head_depth, head_width, head_heads: A head of that many blocks follows the trunk. It embeds
            the input afresh, and the trunk's tokens are its condition.
        num_classes, null_class: The trainer sets them from the data and the objective.
        dtype: float32 or bfloat16. By default, bfloat16 on an accelerator.
        remat: Computes each block again in the backward pass, to save memory.
        scan: Compiles one block and loops over it. By default, on an accelerator past 12 blocks.
        text_depth: Blocks that adapt a caption's tokens, before the trunk attends to them.
        class_std: Of the class embeddings at the start. At the paper's 0.02, the embedding of the
            time drowns them for most of a short run.

    RAE (arXiv 2510.11690):
        condition_silu: The trunk's condition passes a SiLU before that of each modulation layer.
        fourier_time: Embeds time at random frequencies, which are stored and never trained.

    DDT (arXiv 2504.05741):
        head_projection: Without it, no SiLU and linear layer lie between the trunk and the head's
            modulation layers.
        time_period: The frequencies of the time's waves fall from 1 towards 1/time_period.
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
        auxiliary_depth: That head's own blocks, before its final layer.
        guidance_input: Also takes the scale and the interval of a guidance that it learns.

    The DiT of diffusers:
        mlp_epsilon: That of the norm before each block's MLP.
        embedders_per_block: Each block of the trunk embeds the time and the class itself. The
            layers after the trunk use the first block's.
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
    text_depth: int = 0
    class_std: float = 0.02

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

    mlp_epsilon: float = 1e-6
    embedders_per_block: bool = False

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
