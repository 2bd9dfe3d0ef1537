"""The DDPM++ U-Net as EDM (arXiv 2206.00364) builds it, with its relatives as options."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from diffuse.diffusion.network import Batched, Labels, Output, PerExample
from diffuse.errors import UserError
from diffuse.nn.attention import Context, ContextAttention, dot_product_attention, split_heads
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.cpu.convolution import any_rank
from diffuse.nn.layers import Linear, Norm, compute_dtype
from diffuse.nn.protocol import Traits

# The last layer of each branch starts this small, so that every block starts near the identity.
_OUTPUT_GAIN = 1e-5
_Grid = Float[Array, "batch *sides channels"]
_Resized = Float[Array, "batch ... features"]
_Conditions = tuple[Float[Array, "batch condition"], Context | None]
"""The embedding of the timestep and the labels, and any text."""


@dataclasses.dataclass(frozen=True)
class UNetDesign:
    """The choices in which one project's U-Net differs from another's.

    The defaults are EDM's. `diffuse import` sets those of diffusers' `UNet2DModel`.

    Attributes:
        divisor, middle_divisor: What each residual sum is divided by.
        groups, epsilon: Of the norms. By default at most 32 groups, of at least 4 channels.
        head_size: Channels of an attention head. By default there is one head.
        scale_shift: The timestep scales and shifts a block's second norm, and is not added before
            it (arXiv 2105.05233, Section 3.1).
        decoder_attention_levels: Levels at which every decoder block attends. By default the last
            block does, at the encoder's `attention_levels`.
        down_convolutions, up_convolutions: Levels that a single convolution enters or leaves, in
            place of a block.
        down_padding: Zeros above and to the left of such a strided convolution: 0 or 1.
        project_resampled: Whether a block that resamples has a layer on its shortcut.
        middle_blocks, middle_attention: The blocks between encoder and decoder, and whether the
            first attends.
        middle_groups: Groups of the norm before that attention, if not `groups`. 0 is no norm.
        cosines_first, time_shift: The timestep's sinusoids. Of n, frequency i is
            10000^(−i/(n − shift)).
        embedding_width: Of the timestep, if not four times the network's width.
        class_table: Adds a table's row to the finished timestep embedding. It starts at zero.
        centre_input: Maps the input x to 2x − 1.
    """

    divisor: float = math.sqrt(2)
    middle_divisor: float = math.sqrt(2)
    groups: int | None = None
    epsilon: float = 1e-6
    head_size: int | None = None
    scale_shift: bool = False
    decoder_attention_levels: tuple[int, ...] | None = None
    down_convolutions: tuple[int, ...] = ()
    up_convolutions: tuple[int, ...] = ()
    down_padding: int = 1
    project_resampled: bool = True
    middle_blocks: int = 2
    middle_attention: bool = True
    middle_groups: int | None = None
    cosines_first: bool = False
    time_shift: float = 1
    embedding_width: int | None = None
    class_table: bool = False
    centre_input: bool = False


class UNet(nn.Module):
    """A convolutional denoiser. The defaults are EDM's CIFAR-10 network.

    It takes (batch, *sides, channels) with one, two or three sides. A side that its levels cannot
    halve is padded with zeros, and the output is cropped back.

    Attributes:
        width: Channels of the first convolution. The timestep embedding is four times as wide.
        multipliers: Each level's channels over `width`. Every level halves the one before.
        blocks_per_level: Encoder blocks at each level. The decoder has one more.
        attention_levels: Levels with self-attention, where 0 is the input's size.
        dropout: Fraction of activations dropped in each block while training.
        num_classes: Number of labels, or 0 to ignore them.
        null_class: Whether the label `num_classes` is accepted, and means no label.
        dtype: Precision of the computation. Parameters are always float32.
        remat: Gradient checkpointing: computes each block again in the backward pass.
        text_depth: Blocks that adapt a caption's tokens. Each self-attention is followed by
            attention to them.
        learn_variance: Also predicts a variance, for the hybrid loss.
        design: The finer choices, in which other projects' U-Nets differ from EDM's.
        augmentation_input: Also takes what `diffusion.Augmented` did to each example.
    """

    width: int = 128
    multipliers: Sequence[float] = (2, 2, 2)
    blocks_per_level: int = 4
    attention_levels: Sequence[int] = (1,)
    dropout: float = 0.13
    num_classes: int = 0
    null_class: bool = False
    dtype: str | None = None
    remat: bool = False
    text_depth: int = 0
    learn_variance: bool = False
    design: UNetDesign = UNetDesign()
    augmentation_input: bool = False

    @nn.compact
    def __call__(
        self, x: Batched, time: PerExample, labels: Labels, *, train: bool = False
    ) -> Output:
        self._check(x.shape[1:])
        design, dtype, outputs = self.design, compute_dtype(self.dtype), x.shape[-1]
        conditioning = Conditioning(
            self.width,
            self.text_depth,
            augmentation_input=self.augmentation_input,
            name="conditions",
        )
        x, classes, vector, context = conditioning(2 * x - 1 if design.centre_input else x, labels)
        conditions = self._condition(time, classes, vector, dtype), context
        kind = nn.remat(_Block) if self.remat else _Block
        block = functools.partial(kind, design=design, dropout=self.dropout if train else 0.0)
        levels = list(enumerate(self.level_channels()))

        sides, multiple = x.shape[1:-1], 2 ** (len(levels) - 1)
        x = jnp.pad(x, [(0, 0), *((0, -side % multiple) for side in sides), (0, 0)])
        h = _conv(x.astype(dtype), self.width, "stem")
        skips, hidden = [h], []
        for level, channels in levels:
            if level > 0:
                h = self._down(block, level, h, conditions)
                skips.append(h)
            attention = level in self.attention_levels
            for index in range(self.blocks_per_level):
                h = block(channels, attention, name=f"encoder_{level}_{index}")(h, conditions)
                skips.append(h)
            hidden.append(h)

        for index in range(design.middle_blocks):
            attention = design.middle_attention and index == 0
            h = block(h.shape[-1], attention, is_middle=True, name=f"middle_{index}")(h, conditions)

        for level, channels in reversed(levels):
            for index in range(self.blocks_per_level + 1):
                attention = self._decoder_attends(level, index)
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = block(channels, attention, name=f"decoder_{level}_{index}")(h, conditions)
            if level > 0:
                h = self._up(block, level, h, conditions)

        h = nn.silu(_GroupNorm(design.groups, design.epsilon, name="final_norm")(h))
        features = outputs * (2 if self.learn_variance else 1)
        h = _conv(h, features, "final", _OUTPUT_GAIN)[:, *map(slice, sides)].astype(jnp.float32)
        variance = h[..., outputs:] if self.learn_variance else None
        return Output(h[..., :outputs], variance, tuple(hidden))

    @nn.nowrap
    def traits(self) -> Traits:
        is_table = self.design.class_table
        return Traits(
            frozenset({"label", "conditions", "final"}),
            class_table=("label", "embedding" if is_table else "kernel"),
            class_gain=1.0 if is_table else math.sqrt(self.num_classes),
            takes_conditions=True,
            plain_kernels=True,
            takes_augmentation=self.augmentation_input,
        )

    @nn.nowrap
    def level_channels(self) -> list[int]:
        return [round(self.width * multiplier) for multiplier in self.multipliers]

    @nn.nowrap
    def _decoder_attends(self, level: int, index: int) -> bool:
        if self.design.decoder_attention_levels is None:
            return level in self.attention_levels and index == self.blocks_per_level
        return level in self.design.decoder_attention_levels

    @nn.nowrap
    def _down(
        self, block: Callable[..., nn.Module], level: int, h: _Grid, conditions: _Conditions
    ) -> _Resized:
        channels, name = h.shape[-1], f"down_{level}"
        if level not in self.design.down_convolutions:
            return block(channels, resample="down", name=name)(h, conditions)
        padding = [(self.design.down_padding, 1)] * (h.ndim - 2)
        return _conv(h, channels, name, strides=2, padding=padding)

    @nn.nowrap
    def _up(
        self, block: Callable[..., nn.Module], level: int, h: _Grid, conditions: _Conditions
    ) -> _Resized:
        channels, name = h.shape[-1], f"up_{level}"
        if level not in self.design.up_convolutions:
            return block(channels, resample="up", name=name)(h, conditions)
        return _conv(_upsample(h), channels, name)

    def _check(self, shape: tuple[int, ...]) -> None:
        if len(shape) - 1 not in (1, 2, 3):
            raise UserError(
                "A U-Net takes examples with one to three sides before their channels, and these "
                f"have the shape {shape}. Use an MLP for points, or else a DiT."
            )
        if not self.multipliers or self.width < 4 or self.width % 2:
            raise UserError("A U-Net needs an even width of 4 or more, and a multiplier or more.")
        count = len(self.multipliers)
        if any(not 0 <= level < count for level in self.attention_levels):
            raise UserError(
                f"attention_levels is {list(self.attention_levels)}, but this U-Net has only "
                f"levels 0 to {count - 1}. Give level numbers, not sizes."
            )

    def _condition(
        self,
        time: PerExample,
        labels: Integer[Array, " batch"],
        vector: Float[Array, "batch features"] | None,
        dtype: jnp.dtype,
    ) -> Float[Array, "batch condition"]:
        design, count = self.design, self.width // 2
        slowest = (count - 1) / (count - design.time_shift)
        angles = time[:, None] * 10_000.0 ** -jnp.linspace(0, slowest, count)
        waves = [jnp.sin(angles), jnp.cos(angles)]
        features = jnp.concatenate(waves[::-1] if design.cosines_first else waves, axis=-1)
        if self.num_classes and not design.class_table:
            # The null class is out of range, so its one-hot vector is all zeros.
            one_hot = jax.nn.one_hot(labels, self.num_classes) * math.sqrt(self.num_classes)
            features += _dense(self.width, "label")(one_hot.astype(dtype))
        if vector is not None:
            features += vector
        size = design.embedding_width or 4 * self.width
        features = nn.silu(_dense(size, "condition_0")(features.astype(dtype)))
        features = _dense(size, "condition_1")(features)
        if self.num_classes and design.class_table:
            rows, zeros = self.num_classes + self.null_class, nn.initializers.zeros
            features += nn.Embed(rows, size, dtype, embedding_init=zeros, name="label")(labels)
        return nn.silu(features)


class _Block(nn.Module):
    """Two convolutions beside a shortcut, and then perhaps attention, in the input's dtype."""

    channels: int
    attention: bool = False
    resample: str | None = None
    is_middle: bool = False
    design: UNetDesign = UNetDesign()
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: _Grid, conditions: _Conditions) -> _Resized:
        channels, design, (condition, context) = self.channels, self.design, conditions
        divisor = design.middle_divisor if self.is_middle else design.divisor
        h = self._resample(nn.silu(self._norm("norm_0")(x)))
        h = _conv(h, channels, "conv_0")
        if design.scale_shift:
            values = _over_grid(_dense(2 * channels, "condition")(condition), h)
            h = self._norm("norm_1")(h) * (1 + values[..., :channels]) + values[..., channels:]
        else:
            h = self._norm("norm_1")(h + _over_grid(_dense(channels, "condition")(condition), h))
        h = nn.Dropout(self.dropout, deterministic=False)(nn.silu(h))
        h = _conv(h, channels, "conv_1", _OUTPUT_GAIN)
        x = self._resample(x)
        if x.shape[-1] != channels or (self.resample and design.project_resampled):
            x = _dense(channels, "skip")(x)
        x = (x + h) / divisor
        if not self.attention:
            return x
        x = (x + self._attention(x)) / divisor
        if context is not None:
            x += ContextAttention(1, name="context")(Norm()(x), context)
        return x

    @nn.nowrap
    def _norm(self, name: str, groups: int | None = None) -> "_GroupNorm":
        return _GroupNorm(groups or self.design.groups, self.design.epsilon, name=name)

    @nn.nowrap
    def _attention(self, x: _Grid) -> _Grid:
        channels, groups = self.channels, self.design.middle_groups if self.is_middle else None
        heads, spare = divmod(channels, self.design.head_size or channels)
        if spare:
            raise UserError(
                f"Heads of size {self.design.head_size} do not divide a U-Net level's {channels} "
                "channels. Change one of them."
            )
        h = x if groups == 0 else self._norm("norm_2", groups)(x)
        qkv = _dense(3 * channels, "qkv", math.sqrt(0.2))(h)
        q, k, v = (split_heads(part, heads) for part in jnp.split(qkv, 3, axis=-1))
        # Attention is a small part of the work, and this form serves `jax.jvp` too.
        h = dot_product_attention(q, k, v, forward_mode=True).reshape(x.shape)
        return _dense(channels, "out", _OUTPUT_GAIN)(h)

    @nn.nowrap
    def _resample(self, x: _Grid) -> _Resized:
        if self.resample == "down":
            pairs = [size for side in x.shape[1:-1] for size in (side // 2, 2)]
            return x.reshape(len(x), *pairs, -1).mean(axis=range(2, len(pairs) + 1, 2))
        return _upsample(x) if self.resample == "up" else x


class _GroupNorm(nn.Module):
    """Equations 1 and 7 of arXiv 1803.08494, with statistics in float32.

    Unlike Flax's, it averages over pixels first, which a CPU does three times as fast.
    """

    groups: int | None
    epsilon: float

    @nn.compact
    def __call__(self, x: _Grid) -> _Grid:
        batch, *_, channels = x.shape
        groups = self.groups or max(
            n for n in range(1, min(32, channels // 4) + 1) if channels % n == 0
        )
        if channels % groups:
            raise UserError(
                f"{groups} groups do not divide a U-Net level's {channels} channels. "
                "Change one of them."
            )

        def group_mean(values: _Grid) -> Float[Array, "batch ... channels"]:
            means = values.reshape(batch, -1, channels).mean(axis=1)
            means = _over_grid(means.reshape(batch, groups, -1).mean(axis=-1), x)
            return means.repeat(channels // groups, axis=-1)

        y = x.astype(jnp.float32)
        mean = group_mean(y)
        variance = jnp.maximum(group_mean(y * y) - mean * mean, 0)
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        # Otherwise XLA works these out again for every pixel.
        mean, gain = jax.lax.optimization_barrier(
            (mean, scale * jax.lax.rsqrt(variance + self.epsilon))
        )
        return ((y - mean) * gain + bias).astype(x.dtype)


def _over_grid(vectors: Float[Array, "batch features"], like: _Grid) -> _Resized:
    return jnp.expand_dims(vectors, range(1, like.ndim - 1))


def _upsample(x: _Grid) -> _Resized:
    return functools.reduce(lambda y, axis: y.repeat(2, axis), range(1, x.ndim - 1), x)


def _dense(features: int, name: str, gain: float = 1.0) -> Linear:
    return Linear(features, _xavier(gain), name=name)


def _conv(x: _Grid, features: int, name: str, gain: float = 1.0, **options: Any) -> _Resized:
    options.update(dtype=x.dtype, kernel_init=_xavier(gain), conv_general_dilated=any_rank)
    return nn.Conv(features, (3,) * (x.ndim - 2), name=name, **options)(x)


def _xavier(gain: float) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(gain**2, "fan_avg", "uniform")
