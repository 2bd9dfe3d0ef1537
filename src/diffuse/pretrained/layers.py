"""The layers that the frozen transformers share, on weights as `transformers` names them.

Tokens stay flattened over the batch, because XLA's CPU backend is much faster on plain matrices.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.utils.trees import Params


def read_dense(tensors: Mapping[str, np.ndarray], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Also takes a convolution over patches."""
    weight = tensors[f"{name}.weight"]
    bias = tensors.get(f"{name}.bias", np.zeros(len(weight), np.float32))
    return weight.reshape(len(weight), -1), bias


def read_norm(tensors: Mapping[str, np.ndarray], name: str) -> tuple[np.ndarray, np.ndarray]:
    return tensors[f"{name}.weight"], tensors[f"{name}.bias"]


def dense(x: jax.Array, layer: tuple[jax.Array, jax.Array]) -> jax.Array:
    """The weight stays (out, in), as stored: to transpose a network's would take seconds."""
    weight, bias = layer
    return x @ weight.T + bias


def norm(
    x: jax.Array, layer: tuple[jax.typing.ArrayLike, jax.typing.ArrayLike], eps: float
) -> jax.Array:
    gain, bias = layer
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + eps) * gain + bias


def embed_patches(images: jax.Array, layer: tuple[jax.Array, jax.Array], patch: int) -> jax.Array:
    """Maps square NHWC images to (N, patches, width). Pixels past the last patch are dropped."""
    count, side = len(images), images.shape[1] // patch
    x = images[:, : side * patch, : side * patch].reshape(count, side, patch, side, patch, -1)
    x = x.transpose(0, 1, 3, 5, 2, 4).reshape(count * side * side, -1)
    return dense(x, layer).reshape(count, side * side, -1)


def attend(x: jax.Array, context: jax.Array, block: Params, count: int, heads: int) -> jax.Array:
    """Lets the tokens `x` of each of `count` examples attend to its tokens in `context`."""
    depth = x.shape[-1] // heads
    query, key, value = (
        dense(tokens, block[name]).reshape(count, -1, heads, depth).swapaxes(1, 2)
        for name, tokens in (("query", x), ("key", context), ("value", context))
    )
    attention = jax.nn.softmax(query @ key.swapaxes(2, 3) / math.sqrt(depth))
    return dense((attention @ value).swapaxes(1, 2).reshape(x.shape), block["mix"])
