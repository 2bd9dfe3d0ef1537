"""Small layers that the networks have in common. Their parameters are always float32."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffuse.errors import UserError, suggest
from diffuse.nn.cpu import convolution
from diffuse.nn.cpu.matmul import matmul

# Within one call, axes of the same name have the same size.
Tokens = Float[Array, "batch tokens features"]
NHWC = Float[Array, "batch height width channels"]
FeatureMap = Float[Array, "batch rows columns features"]

_DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}


def compute_dtype(name: str | None) -> jnp.dtype:
    """Returns the named dtype. `None` means bfloat16 on an accelerator and float32 on a CPU."""
    if name is None:
        name = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    if name not in _DTYPES:
        raise UserError(f"There is no network dtype {name!r}. {suggest(name, _DTYPES)}")
    return jnp.dtype(_DTYPES[name])


class Linear(nn.Module):
    """A dense layer in the input's dtype, with Xavier weights by default."""

    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()
    use_bias: bool = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "*leading inputs"]
    ) -> Float[Array, "*leading {self.features}"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        # XLA's CPU backend is much faster on plain matrices, above all in the backward pass.
        rows = matmul(x.reshape(-1, x.shape[-1]), kernel.astype(x.dtype))
        if self.use_bias:
            rows += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return rows.reshape(*x.shape[:-1], self.features)


class Norm(nn.Module):
    """LayerNorm with no parameters, or RMSNorm with a gain (arXiv 1910.07467, Equation 4).

    Statistics are taken in float32.
    """

    rms: bool = False
    epsilon: float = 1e-6

    @nn.compact
    def __call__(self, x: Float[Array, "*leading features"]) -> Float[Array, "*leading features"]:
        y = x.astype(jnp.float32)
        if not self.rms:
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.epsilon)
        if self.rms:
            y *= self.param("scale", nn.initializers.ones, x.shape[-1:])
        return y.astype(x.dtype)


def conv2d(features: int, size: int, stride: int = 1, **options: Any) -> nn.Conv:
    """Returns a square convolution of odd size, padded evenly as PyTorch pads."""
    options.update(padding=size // 2, conv_general_dilated=convolution.im2col)
    return nn.Conv(features, (size, size), stride, **options)
