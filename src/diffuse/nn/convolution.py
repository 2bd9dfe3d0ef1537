"""Convolutions that are fast on a CPU, and in their gradients too."""

from typing import Any

import flax.linen as nn
import jax

from diffuse.nn import cpu_kernels, winograd
from diffuse.nn.shapes import NHWC, Kernel, Tokens

# A matrix product needs a copy of every window, which at full size would take gigabytes.
_MOST_COPIED = 2**23
# With less, Winograd's transforms cost about what they save.
_FEWEST_CHANNELS, _FEWEST_PIXELS = 128, 1024


class Conv(nn.Module):
    """A square convolution of odd size in the input's dtype, padded evenly as PyTorch pads."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: NHWC) -> Tokens:
        shape = self.size, self.size, x.shape[-1], self.features
        kernel = self.param("kernel", self.kernel_init, shape).astype(x.dtype)
        fits = self.size == 1 or x.size * (self.size / self.stride) ** 2 <= _MOST_COPIED
        is_cpu = jax.default_backend() == "cpu"
        convolve = cpu_kernels.convolve_by_matmul if fits and is_cpu else _directly
        y = convolve(x, kernel, self.stride)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


def _directly(x: NHWC, kernel: Kernel, stride: int) -> Tokens:
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)


def convolve(
    x: NHWC, kernel: Kernel, strides: tuple[int, int], padding: Any, **options: Any
) -> Tokens:
    """Takes the place of `conv_general_dilated` in a Flax `Conv` with no dilation or groups."""
    batch, height, width, _ = x.shape
    is_plain = (len(kernel), tuple(strides), padding) == (3, (1, 1), "SAME")
    is_tiled = height % winograd.TILE == width % winograd.TILE == 0
    pays = min(kernel.shape[2:]) >= _FEWEST_CHANNELS and batch * height * width >= _FEWEST_PIXELS
    if is_plain and is_tiled and pays and x.dtype == "float32" and jax.default_backend() == "cpu":
        return winograd.convolve(x, kernel)
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
