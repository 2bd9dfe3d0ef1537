"""A convolution whose gradient is fast on a CPU."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

# A matrix product needs a copy of every window, which at full size would take gigabytes.
_MOST_COPIED = 2**23


class Conv(nn.Module):
    """A square convolution of odd size in the input's dtype, padded evenly as PyTorch pads."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = True
    kernel_init: Any = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = self.size, self.size, x.shape[-1], self.features
        kernel = self.param("kernel", self.kernel_init, shape).astype(x.dtype)
        fits = self.size == 1 or x.size * (self.size / self.stride) ** 2 <= _MOST_COPIED
        convolve = _by_matmul if fits and jax.default_backend() == "cpu" else _directly
        y = convolve(x, kernel, self.stride)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


def _directly(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding = [(len(kernel) // 2,) * 2] * 2
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)


def _by_matmul(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    size, (_, height, width, _) = len(kernel), x.shape
    padded = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    windows = [
        padded[:, top : top + height : stride, left : left + width : stride]
        for top in range(size)
        for left in range(size)
    ]
    columns = jnp.concatenate(windows, axis=-1)
    rows = columns.reshape(-1, columns.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return rows.reshape(*columns.shape[:-1], -1)
