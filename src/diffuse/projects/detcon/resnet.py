"""ResNet (arXiv 1512.03385), layer for layer as torchvision builds it."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp

from diffuse.errors import UserError
from diffuse.nn.convolution import Conv
from diffuse.nn.precision import compute_dtype
from diffuse.nn.shapes import NHWC, Tokens

_Conv = functools.partial(
    Conv, use_bias=False, kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal")
)


class ResNet(nn.Module):
    """Maps NHWC images to their last feature map. The defaults are ResNet-50's.

    Attributes:
        blocks: How many each stage has. A later stage halves the size and doubles the width.
        bottleneck: Three convolutions in a block, with four times the width between blocks.
        small_stem: Starts with one 3×3 convolution of stride 2, and no pooling.
        momentum: Of BatchNorm's running statistics, which span all devices.
        dtype: `float32` or `bfloat16`. By default bfloat16 on an accelerator.
    """

    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    bottleneck: bool = True
    small_stem: bool = False
    momentum: float = 0.9
    dtype: str | None = None

    @nn.compact
    def __call__(self, images: NHWC, train: bool = False) -> Tokens:
        if min(self.width, min(self.blocks, default=0)) < 1:
            raise UserError(
                f"The ResNet has width {self.width} and blocks {self.blocks}. Each must be at "
                "least 1."
            )
        dtype = compute_dtype(self.dtype)
        norm = functools.partial(nn.BatchNorm, not train, momentum=self.momentum, dtype=dtype)
        x = _Conv(self.width, 3 if self.small_stem else 7, 2, name="conv1")(images.astype(dtype))
        x = nn.relu(norm(name="bn1")(x))
        if not self.small_stem:
            x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                width, stride = self.width * 2**stage, 2 if stage and not index else 1
                x = _Block(width, stride, self.bottleneck, norm, name=f"layer{stage + 1}_{index}")(
                    x
                )
        return x.astype(jnp.float32)


class _Block(nn.Module):
    """Equation 1, or Equation 2 where the shape changes."""

    width: int
    stride: int
    bottleneck: bool
    norm: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: NHWC) -> Tokens:
        layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            layers = [(self.width, 1, 1), layers[0], (4 * self.width, 1, 1)]
        y = x
        for number, layer in enumerate(layers, 1):
            y = _Conv(*layer, name=f"conv{number}")(nn.relu(y) if number > 1 else y)
            y = self.norm(name=f"bn{number}")(y)
        if x.shape != y.shape or self.stride != 1:
            x = _Conv(y.shape[-1], 1, self.stride, name="downsample_0")(x)
            x = self.norm(name="downsample_1")(x)
        return nn.relu(x + y)
