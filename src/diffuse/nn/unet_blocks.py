"""The blocks of a U-Net. Each computes in its input's dtype."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.errors import UserError
from diffuse.nn.attention import attend, is_forward_mode, merge_heads, split_heads
from diffuse.nn.convolution import convolve
from diffuse.nn.layers import Linear, Norm
from diffuse.nn.shapes import NHWC, Tokens
from diffuse.nn.text import Context, ContextAttention
from diffuse.nn.unet_design import UNetDesign

CLOSING_GAIN = 1e-5
"""The last layer of each branch starts this small, so that every block starts near the identity."""
Given = tuple[Float[Array, "batch condition"], Context | None]
"""The embedding of the time and the other conditions, and any text."""
_PerChannel = Float[Array, "batch 1 1 channels"]


class Block(nn.Module):
    """Two convolutions beside a shortcut, and then perhaps attention."""

    channels: int
    attention: bool = False
    resample: str | None = None
    is_middle: bool = False
    design: UNetDesign = UNetDesign()
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: NHWC, given: Given) -> Tokens:
        channels, design, (condition, context) = self.channels, self.design, given
        divisor = design.middle_divisor if self.is_middle else design.divisor
        h = self._resampled(nn.silu(self._norm("norm_0")(x)))
        h = convolution(channels, x.dtype, "conv_0")(h)
        if design.scale_shift:
            values = dense(2 * channels, "condition")(condition)[:, None, None]
            h = self._norm("norm_1")(h) * (1 + values[..., :channels]) + values[..., channels:]
        else:
            h = self._norm("norm_1")(h + dense(channels, "condition")(condition)[:, None, None])
        h = nn.Dropout(self.dropout, deterministic=False)(nn.silu(h))
        h = convolution(channels, x.dtype, "conv_1", CLOSING_GAIN)(h)
        x = self._resampled(x)
        if x.shape[-1] != channels or (self.resample and design.project_resampled):
            x = dense(channels, "skip")(x)
        x = (x + h) / divisor
        if not self.attention:
            return x
        x = (x + self._attended(x)) / divisor
        if context is not None:
            x += ContextAttention(1, is_forward_mode(), name="context")(Norm()(x), context)
        return x

    @nn.nowrap
    def _norm(self, name: str, groups: int | None = None) -> "GroupNorm":
        return GroupNorm(groups or self.design.groups, self.design.epsilon, name=name)

    @nn.nowrap
    def _attended(self, x: NHWC) -> NHWC:
        channels, groups = self.channels, self.design.middle_groups if self.is_middle else None
        heads, spare = divmod(channels, self.design.head_size or channels)
        if spare:
            raise UserError(
                f"Heads of size {self.design.head_size} do not divide a U-Net level's {channels} "
                "channels. Change one of them."
            )
        h = x if groups == 0 else self._norm("norm_2", groups)(x)
        qkv = dense(3 * channels, "qkv", math.sqrt(0.2))(h).reshape(len(x), -1, 3 * channels)
        q, k, v = (split_heads(part, heads) for part in jnp.split(qkv, 3, axis=-1))
        # Attention is a small part of the work, and this form serves `jax.jvp` too.
        h = merge_heads(attend(q, k, v, forward_mode=True), heads).reshape(x.shape)
        return dense(channels, "out", CLOSING_GAIN)(h)

    @nn.nowrap
    def _resampled(self, x: NHWC) -> Tokens:
        batch, height, width, channels = x.shape
        if self.resample == "down":
            return x.reshape(batch, height // 2, 2, width // 2, 2, channels).mean(axis=(2, 4))
        return doubled(x) if self.resample == "up" else x


class GroupNorm(nn.Module):
    """Equations 1 and 7 of arXiv 1803.08494, with statistics in float32.

    It averages over pixels first and within groups after, which a CPU does three times as fast.
    """

    groups: int | None
    epsilon: float

    @nn.compact
    def __call__(self, x: NHWC) -> NHWC:
        batch, _, _, channels = x.shape
        groups = self.groups or max(
            n for n in range(1, min(32, channels // 4) + 1) if channels % n == 0
        )
        if channels % groups:
            raise UserError(
                f"{groups} groups do not divide a U-Net level's {channels} channels. "
                "Change one of them."
            )

        def group_mean(values: NHWC) -> _PerChannel:
            means = values.reshape(batch, -1, channels).mean(axis=1)
            means = means.reshape(batch, 1, 1, groups, -1).mean(axis=-1)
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


def doubled(x: NHWC) -> Float[Array, "batch 2*height 2*width channels"]:
    return x.repeat(2, axis=1).repeat(2, axis=2)


def dense(features: int, name: str, gain: float = 1.0) -> Linear:
    return Linear(features, _xavier(gain), name=name)


def convolution(
    features: int, dtype: jnp.dtype, name: str, gain: float = 1.0, **options: Any
) -> nn.Conv:
    options.update(dtype=dtype, kernel_init=_xavier(gain), conv_general_dilated=convolve)
    return nn.Conv(features, (3, 3), name=name, **options)


def _xavier(gain: float) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(gain**2, "fan_avg", "uniform")
