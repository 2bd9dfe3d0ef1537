"""The DDPM++ U-Net, as EDM (arXiv 2206.00364) builds it."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from diffuse.diffusion.network import Labels, Output
from diffuse.diffusion.shapes import PerExample
from diffuse.errors import UserError
from diffuse.nn.attention import is_forward_mode
from diffuse.nn.conditioning import Conditioning
from diffuse.nn.layers import Norm
from diffuse.nn.precision import compute_dtype
from diffuse.nn.protocol import Traits
from diffuse.nn.shapes import NHWC
from diffuse.nn.text import Context, ContextAttention

# The last layer of each branch starts this small, so that every block starts near the identity.
_CLOSING_GAIN = 1e-5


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
    """

    width: int = 128
    multipliers: Sequence[int] = (2, 2, 2)
    blocks_per_level: int = 4
    attention_levels: Sequence[int] = (1,)
    dropout: float = 0.13
    num_classes: int = 0
    null_class: bool = False
    dtype: str | None = None
    remat: bool = False
    text_depth: int = dataclasses.field(default=0, metadata={"stored_if_set": True})

    @nn.compact
    def __call__(self, x: NHWC, time: PerExample, labels: Labels, *, train: bool = False) -> Output:
        self._check(*x.shape[1:3])
        dtype = compute_dtype(self.dtype)
        conditioning = Conditioning(self.width, self.text_depth, name="conditions")
        joined, classes, vector, context = conditioning(x, labels)
        condition = self._condition(time, classes, vector, dtype), context
        kind = nn.remat(_Block) if self.remat else _Block
        block = functools.partial(kind, dropout=self.dropout if train else 0.0, dtype=dtype)
        levels = list(enumerate(self.width * multiplier for multiplier in self.multipliers))

        h = _convolution(self.width, dtype, "stem")(joined)
        skips = [h]
        for level, channels in levels:
            if level > 0:
                h = block(h.shape[-1], resample="down", name=f"down_{level}")(h, condition)
                skips.append(h)
            attention = level in self.attention_levels
            for index in range(self.blocks_per_level):
                h = block(channels, attention, name=f"encoder_{level}_{index}")(h, condition)
                skips.append(h)

        h = block(h.shape[-1], attention=True, name="middle_0")(h, condition)
        h = block(h.shape[-1], name="middle_1")(h, condition)

        for level, channels in reversed(levels):
            for index in range(self.blocks_per_level + 1):
                attention = level in self.attention_levels and index == self.blocks_per_level
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = block(channels, attention, name=f"decoder_{level}_{index}")(h, condition)
            if level > 0:
                h = block(channels, resample="up", name=f"up_{level}")(h, condition)

        h = nn.silu(_normalise(h, "final_norm"))
        h = _convolution(x.shape[-1], dtype, "final", _CLOSING_GAIN)(h)
        return Output(prediction=h.astype(jnp.float32))

    @nn.nowrap
    def traits(self) -> Traits:
        gain = math.sqrt(self.num_classes)
        outer = frozenset({"label", "conditions", "final"})
        return Traits(outer, ("label", "kernel"), gain, takes_conditions=True)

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
        angles = time[:, None] * 10_000.0 ** -jnp.linspace(0, 1, self.width // 2)
        features = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        if self.num_classes:
            # The null class is out of range, so its one-hot vector is all zeros.
            one_hot = jax.nn.one_hot(labels, self.num_classes) * math.sqrt(self.num_classes)
            features += _dense(self.width, dtype, "label")(one_hot)
        if vector is not None:
            features += vector
        for name in ("condition_0", "condition_1"):
            features = nn.silu(_dense(4 * self.width, dtype, name)(features))
        return features


class _Block(nn.Module):
    channels: int
    attention: bool = False
    resample: str | None = None
    dropout: float = 0.0
    dtype: jnp.dtype = jnp.dtype("float32")

    @nn.compact
    def __call__(
        self, x: NHWC, given: tuple[Float[Array, "batch condition"], Context | None]
    ) -> Float[Array, "batch new_height new_width new_channels"]:
        channels, dtype, (condition, context) = self.channels, self.dtype, given
        h = self._resampled(nn.silu(_normalise(x, "norm_0")))
        h = _convolution(channels, dtype, "conv_0")(h)
        h += _dense(channels, dtype, "condition")(condition)[:, None, None]
        h = nn.silu(_normalise(h, "norm_1"))
        h = nn.Dropout(self.dropout, deterministic=False)(h)
        h = _convolution(channels, dtype, "conv_1", _CLOSING_GAIN)(h)
        if self.resample or x.shape[-1] != channels:
            x = _dense(channels, dtype, "skip")(self._resampled(x))
        x = (x + h) / math.sqrt(2)
        if not self.attention:
            return x
        tokens = _normalise(x, "norm_2").reshape(len(x), -1, 1, channels)
        qkv = _dense(3 * channels, dtype, "qkv", math.sqrt(0.2))(tokens)
        h = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=-1)).reshape(x.shape)
        x = (x + _dense(channels, dtype, "out", _CLOSING_GAIN)(h)) / math.sqrt(2)
        if context is not None:
            x += ContextAttention(1, is_forward_mode(), name="context")(Norm()(x), context)
        return x

    def _resampled(self, x: NHWC) -> Float[Array, "batch new_height new_width channels"]:
        batch, height, width, channels = x.shape
        if self.resample == "down":
            return x.reshape(batch, height // 2, 2, width // 2, 2, channels).mean(axis=(2, 4))
        if self.resample == "up":
            return x.repeat(2, axis=1).repeat(2, axis=2)
        return x


def _normalise(x: NHWC, name: str) -> NHWC:
    channels = x.shape[-1]
    # At most 32 groups, of at least 4 channels.
    groups = max(n for n in range(1, min(32, channels // 4) + 1) if channels % n == 0)
    return nn.GroupNorm(groups, epsilon=1e-6, dtype=x.dtype, name=name)(x)


def _xavier(gain: float) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(gain**2, "fan_avg", "uniform")


def _dense(features: int, dtype: jnp.dtype, name: str, gain: float = 1.0) -> nn.Dense:
    return nn.Dense(features, dtype=dtype, kernel_init=_xavier(gain), name=name)


def _convolution(features: int, dtype: jnp.dtype, name: str, gain: float = 1.0) -> nn.Conv:
    return nn.Conv(features, (3, 3), dtype=dtype, kernel_init=_xavier(gain), name=name)
