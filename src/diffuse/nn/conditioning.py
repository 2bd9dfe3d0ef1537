"""Routes a model's conditions to the places where a network takes them, by their roles."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from diffuse.diffusion.network import AUGMENTATION, CLASS, Labels, Role, as_mapping, roles_in
from diffuse.nn.attention import Context, ContextAttention
from diffuse.nn.cpu.kernels import gelu
from diffuse.nn.embeddings import patch_grid, patchify
from diffuse.nn.layers import Linear, Norm

VECTOR_LAYERS = "first", "second"
"""The layers of `Conditioning` that read the vectors, and that give their embedding."""
_HEAD_SIZE = 64


class Conditioned(NamedTuple):
    """What `Conditioning` returns.

    Attributes:
        x: The noisy input, followed by the channels of each condition in the role `input`.
        classes: Each example's class, or zeros if the model has none.
        vector: To add to the timestep's embedding, if any condition is a vector or a text.
        context: The tokens for `ContextAttention`, if any condition is a text.
    """

    x: Float[Array, "batch *sides joined"]
    classes: Integer[Array, " batch"]
    vector: Float[Array, "batch features"] | None
    context: Context | None


class Conditioning(nn.Module):
    """It has weights only if a condition is a vector or a text, which it embeds at this `width`.

    Examples may have any rank. A condition in the role `input` has their sides, or multiples of
    them, as pixels have beside latents. Each block of it then becomes channels, so nothing is lost.

    Attributes:
        text_depth: Blocks that adapt a text's tokens.
        forward_mode: Whether training differentiates it by `jax.jvp`, as MeanFlow does.
        augmentation_input: Also embeds the numbers of `diffusion.Augmented`. Sampling has none.
    """

    width: int
    text_depth: int = 0
    forward_mode: bool = False
    augmentation_input: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch *sides channels"], labels: Labels) -> Conditioned:
        labels = as_mapping(labels)
        roles = roles_in(labels, x.ndim - 1)
        names = {role: [name for name in roles if roles[name] == role] for role in get_args(Role)}
        inputs = [_space_to_depth(labels[name], x.shape[1:-1]) for name in names["input"]]
        vector = None
        if vectors := [labels[name].reshape(len(x), -1) for name in names["modulation"]]:
            hidden = nn.silu(Linear(self.width, name="first")(jnp.concatenate(vectors, axis=-1)))
            vector = Linear(self.width, nn.initializers.normal(0.02), name="second")(hidden)
        contexts = []
        for name in names["context"]:
            embedding = ContextEmbedding(
                self.width, self.text_depth, self.forward_mode, name=f"tokens_{name}"
            )
            context, pooled = embedding(labels[name])
            contexts.append(context)
            vector = pooled if vector is None else vector + pooled
        if self.augmentation_input:
            layer = Linear(self.width, nn.initializers.zeros, use_bias=False, name="augmentation")
            told = layer(labels.get(AUGMENTATION, jnp.zeros((len(x), 9))))
            vector = told if vector is None else vector + told
        joined = (
            jax.tree.map(lambda *each: jnp.concatenate(each, 1), *contexts) if contexts else None
        )
        classes = labels.get(CLASS, jnp.zeros(len(x), jnp.int32))
        return Conditioned(jnp.concatenate([x, *inputs], axis=-1), classes, vector, joined)


class ContextEmbedding(nn.Module):
    """Maps a frozen encoder's tokens to `width`, and adapts them in `depth` blocks (MiniT2I).

    It reads their last channel as the mask, and also returns their mean as a vector.
    """

    width: int
    depth: int = 0
    forward_mode: bool = False

    @nn.compact
    def __call__(
        self, encoded: Float[Array, "batch length channels"]
    ) -> tuple[Context, Float[Array, "batch {self.width}"]]:
        width, mask = self.width, encoded[..., -1] > 0
        present = mask[..., None]
        # Encoders differ widely in scale.
        tokens = Linear(width, name="first")(Norm()(jnp.where(present, encoded[..., :-1], 0)))
        heads = 1 if width % _HEAD_SIZE else width // _HEAD_SIZE
        for index in range(self.depth):
            attention = ContextAttention(heads, self.forward_mode, name=f"attention_{index}")
            normed = Norm()(tokens)
            tokens += attention(normed, Context(normed, mask))
            hidden = gelu(Linear(4 * width, name=f"widen_{index}")(Norm()(tokens)))
            tokens += Linear(width, nn.initializers.zeros, name=f"narrow_{index}")(hidden)
        tokens = jnp.where(present, Norm()(tokens), 0)
        count = present.sum(axis=1)
        mean = tokens.sum(axis=1) / jnp.maximum(count, 1)
        pooled = Linear(width, nn.initializers.zeros, name="pooled")(mean)
        return Context(tokens, mask), jnp.where(count > 0, pooled, 0)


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
    for name, encoded in sorted(conditions.items()):
        if roles[name] == "input":
            channels += [name in kept] * math.prod(_block(encoded[:-1], shape[:-1])) * encoded[-1]
        elif roles[name] == "context":
            texts.append(name in kept)
        else:
            numbers += [name in kept] * math.prod(encoded)
    return np.array(channels), np.array(numbers, bool), np.array(texts, bool)


def _block(condition_sides: Sequence[int], sides: Sequence[int]) -> tuple[int, ...]:
    """Returns the sides of the block of a condition that joins one position of the input."""
    block = patch_grid(condition_sides, sides)
    # An image's blocks are square, whatever its aspect ratio. Stored weights depend on that.
    return (block[0], block[0]) if len(block) == 2 else block


def _space_to_depth(
    condition: Float[Array, "batch ... _channels"], sides: Sequence[int]
) -> Float[Array, "batch ... _depth"]:
    """A condition whose sides are no multiples of these is first resized, by nearest neighbours."""
    batch, *condition_sides, channels = condition.shape
    block = _block(condition_sides, sides)
    whole = [side * size for side, size in zip(sides, block, strict=True)]
    return patchify(jax.image.resize(condition, (batch, *whole, channels), "nearest"), block)
