"""Routes a model's conditions to the places where a network takes them, by their roles."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from diffuse.diffusion.network import CLASS, Labels, Role, roles_in
from diffuse.nn.attention import is_forward_mode
from diffuse.nn.layers import Linear, patchify
from diffuse.nn.text import Context, ContextEmbedding

VECTOR_LAYERS = "first", "second"
"""The layers of `Conditioning` that read the vectors, and that give their embedding."""


class Conditioned(NamedTuple):
    """What `Conditioning` returns.

    Attributes:
        x: The noisy input, with the channels of the conditions that are images after its own.
        classes: Each example's class, or zeros if the model has none.
        vector: To add to the embedding of the time, if any condition is a vector or a text.
        context: The tokens for `ContextAttention`, if any condition is a text.
    """

    x: Float[Array, "batch height width joined"]
    classes: Integer[Array, " batch"]
    vector: Float[Array, "batch features"] | None
    context: Context | None


class Conditioning(nn.Module):
    """It has weights only if a condition is a vector or a text, which it embeds at this `width`.

    Attributes:
        text_depth: Blocks that adapt a text's tokens.
        forward_mode: Whether training differentiates it by `jax.jvp`, as MeanFlow does.
    """

    width: int
    text_depth: int = 0
    forward_mode: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], labels: Labels
    ) -> Conditioned:
        if not isinstance(labels, dict):
            return Conditioned(x, labels, None, None)
        roles = roles_in(labels, x.ndim - 1)
        given = {role: [n for n in roles if roles[n] == role] for role in get_args(Role)}
        images = [_at_size(labels[name], *x.shape[1:3]) for name in given["input"]]
        vector = None
        if vectors := [labels[name].reshape(len(x), -1) for name in given["modulation"]]:
            hidden = nn.silu(Linear(self.width, name="first")(jnp.concatenate(vectors, axis=-1)))
            vector = Linear(self.width, nn.initializers.normal(0.02), name="second")(hidden)
        contexts, forward_mode = [], self.forward_mode or is_forward_mode()
        for name in given["context"]:
            embedding = ContextEmbedding(
                self.width, self.text_depth, forward_mode, name=f"tokens_{name}"
            )
            context, pooled = embedding(labels[name])
            contexts.append(context)
            vector = pooled if vector is None else vector + pooled
        joined = (
            jax.tree.map(lambda *each: jnp.concatenate(each, 1), *contexts) if contexts else None
        )
        classes = labels.get(CLASS, jnp.zeros(len(x), jnp.int32))
        return Conditioned(jnp.concatenate([x, *images], axis=-1), classes, vector, joined)


def kept_inputs(
    shape: tuple[int, ...],
    conditions: Mapping[str, tuple[int, ...]],
    roles: Mapping[str, Role],
    kept: Collection[str],
) -> tuple[
    Bool[np.ndarray, " _channels"], Bool[np.ndarray, " _numbers"], Bool[np.ndarray, " _texts"]
]:
    """Marks the joined channels, the vectors' numbers and the texts that `kept` conditions give.

    `shape` is that of one noisy example, and `conditions` has each one's encoded shape by name.
    """
    channels, numbers, texts = [True] * shape[-1], [], []
    at_size = functools.partial(_at_size, rows=shape[0], columns=shape[1])
    for name, encoded in sorted(conditions.items()):
        if roles[name] == "input":
            joined = jax.eval_shape(at_size, jax.ShapeDtypeStruct((1, *encoded), jnp.float32))
            channels += [name in kept] * joined.shape[-1]
        elif roles[name] == "context":
            texts.append(name in kept)
        else:
            numbers += [name in kept] * math.prod(encoded)
    return np.array(channels), np.array(numbers, bool), np.array(texts, bool)


def _at_size(
    images: Float[Array, "batch _height _width _channels"], rows: int, columns: int
) -> Float[Array, "batch rows columns depth"]:
    """Beside latents, each block of pixels becomes channels, so that nothing of it is lost."""
    side = -(-images.shape[1] // rows)
    if images.shape[1:3] != (shape := (rows * side, columns * side)):
        images = jax.image.resize(images, (len(images), *shape, images.shape[-1]), "nearest")
    return patchify(images, side)
