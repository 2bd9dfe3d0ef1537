"""The DDPM++ U-Net as EDM (arXiv 2206.00364) builds it, with its relatives as options."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from diffuse.diffusion.network import Labels, Output
from diffuse.diffusion.shapes import PerExample
from diffuse.errors import UserError
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.precision import compute_dtype
from diffuse.nn.protocol import Traits
from diffuse.nn.shapes import NHWC, Tokens
from diffuse.nn.unet_blocks import (
    CLOSING_GAIN,
    Block,
    Given,
    GroupNorm,
    convolution,
    dense,
    doubled,
)
from diffuse.nn.unet_design import UNetDesign


class UNet(nn.Module):
    """A convolutional denoiser. The defaults are EDM's CIFAR-10 network.

    Attributes:
        width: Channels of the first convolution. The time embedding is four times as wide.
        multipliers: Each level's channels over `width`. Every level halves the one before.
        blocks_per_level: Encoder blocks at each level. The decoder has one more.
        attention_levels: Levels with self-attention, where 0 is the input's size.
        dropout: Share of activations dropped in each block while training.
        num_classes: Number of labels, or 0 to ignore them.
        null_class: Whether the label `num_classes` is accepted, and means no label.
        dtype: Precision of the computation. Parameters are always float32.
        remat: Computes each block again in the backward pass, to save memory.
        text_depth: Blocks that adapt a caption's tokens. Each self-attention is followed by
            attention to them.
        learn_variance: Also predicts a variance, for the hybrid loss.
        design: The finer choices, in which other projects' U-Nets differ from EDM's.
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

    @nn.compact
    def __call__(self, x: NHWC, time: PerExample, labels: Labels, *, train: bool = False) -> Output:
        self._check(*x.shape[1:3])
        design, dtype, outputs = self.design, compute_dtype(self.dtype), x.shape[-1]
        conditioning = Conditioning(self.width, self.text_depth, name="conditions")
        x, classes, vector, context = conditioning(2 * x - 1 if design.centre_input else x, labels)
        given = self._condition(time, classes, vector, dtype), context
        kind = nn.remat(Block) if self.remat else Block
        block = functools.partial(kind, design=design, dropout=self.dropout if train else 0.0)
        levels = list(enumerate(self.level_channels()))

        h = convolution(self.width, dtype, "stem")(x)
        skips, hidden = [h], []
        for level, channels in levels:
            if level > 0:
                h = self._halved(block, level, h, given)
                skips.append(h)
            attention = level in self.attention_levels
            for index in range(self.blocks_per_level):
                h = block(channels, attention, name=f"encoder_{level}_{index}")(h, given)
                skips.append(h)
            hidden.append(h)

        for index in range(design.middle_blocks):
            attention = design.middle_attention and index == 0
            h = block(h.shape[-1], attention, is_middle=True, name=f"middle_{index}")(h, given)

        for level, channels in reversed(levels):
            for index in range(self.blocks_per_level + 1):
                attention = self._decoder_attends(level, index)
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = block(channels, attention, name=f"decoder_{level}_{index}")(h, given)
            if level > 0:
                h = self._doubled(block, level, h, given)

        h = nn.silu(GroupNorm(design.groups, design.epsilon, name="final_norm")(h))
        features = outputs * (2 if self.learn_variance else 1)
        h = convolution(features, dtype, "final", CLOSING_GAIN)(h).astype(jnp.float32)
        variance = h[..., outputs:] if self.learn_variance else None
        return Output(h[..., :outputs], variance, tuple(hidden))

    @nn.nowrap
    def traits(self) -> Traits:
        outer = frozenset({"label", "conditions", "final"})
        if self.design.class_table:
            return Traits(outer, takes_conditions=True, plain_kernels=True)
        gain = math.sqrt(self.num_classes)
        return Traits(outer, ("label", "kernel"), gain, takes_conditions=True, plain_kernels=True)

    @nn.nowrap
    def level_channels(self) -> list[int]:
        return [round(self.width * multiplier) for multiplier in self.multipliers]

    @nn.nowrap
    def _decoder_attends(self, level: int, index: int) -> bool:
        if self.design.decoder_attention_levels is None:
            return level in self.attention_levels and index == self.blocks_per_level
        return level in self.design.decoder_attention_levels

    @nn.nowrap
    def _halved(self, block: Callable[..., Block], level: int, h: NHWC, given: Given) -> Tokens:
        channels, name = h.shape[-1], f"down_{level}"
        if level not in self.design.down_convolutions:
            return block(channels, resample="down", name=name)(h, given)
        padding = [(self.design.down_padding, 1)] * 2
        return convolution(channels, h.dtype, name, strides=2, padding=padding)(h)

    @nn.nowrap
    def _doubled(self, block: Callable[..., Block], level: int, h: NHWC, given: Given) -> Tokens:
        channels, name = h.shape[-1], f"up_{level}"
        if level not in self.design.up_convolutions:
            return block(channels, resample="up", name=name)(h, given)
        return convolution(channels, h.dtype, name)(doubled(h))

    def _check(self, height: int, width: int) -> None:
        if not self.multipliers or self.width < 4 or self.width % 2:
            raise UserError("A U-Net needs an even width of 4 or more, and a multiplier or more.")
        count = len(self.multipliers)
        if any(not 0 <= level < count for level in self.attention_levels):
            raise UserError(
                f"attention_levels is {list(self.attention_levels)}, but this U-Net has only "
                f"levels 0 to {count - 1}. Give level numbers, not sizes."
            )
        factor = 2 ** (count - 1)
        if height % factor or width % factor:
            raise UserError(
                f"A U-Net with {count} levels needs sides that are multiples of {factor}, not "
                f"{height}x{width}. Change the image size, or give fewer multipliers."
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
            features += dense(self.width, "label")(one_hot.astype(dtype))
        if vector is not None:
            features += vector
        size = design.embedding_width or 4 * self.width
        features = nn.silu(dense(size, "condition_0")(features.astype(dtype)))
        features = dense(size, "condition_1")(features)
        if self.num_classes and design.class_table:
            rows, zeros = self.num_classes + self.null_class, nn.initializers.zeros
            features += nn.Embed(rows, size, dtype, embedding_init=zeros, name="label")(labels)
        return nn.silu(features)
