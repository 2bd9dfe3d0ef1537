"""A convolution whose gradient is fast on a CPU."""

import flax.linen as nn
import jax

from diffuse.nn import cpu_kernels
from diffuse.nn.shapes import NHWC, Kernel, Tokens

# A matrix product needs a copy of every window, which at full size would take gigabytes.
_MOST_COPIED = 2**23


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
