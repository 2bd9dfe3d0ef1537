"""What the core expects of a network."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer, Shaped

from diffuse.diffusion.shapes import Batched, PerExample

CLASS = "label"
"""The key of the class among a model's several conditions."""
GUIDANCE = "guidance_input"
"""The key under which a network that learns its guidance is told which. See `with_guidance`."""
Labels = Integer[Array, " batch"] | dict[str, Shaped[Array, "batch ..."]]
"""What each example is conditioned on: its class number alone, or each condition by name."""
Nulls = int | dict[str, ArrayLike]
"""What stands for no label, or for each condition when it is left out."""


class Output(NamedTuple):
    """What a network returns.

    Attributes:
        prediction: Shaped like the input; the parameterization says what it means.
        variance: From -1 to 1 between a DDPM step's least and greatest variance, if learned.
        hidden: Each transformer block's tokens, or the features of each level of a U-Net's encoder.
        auxiliary: The prediction of a second head, if there is one.
    """

    prediction: Batched
    variance: Batched | None = None
    hidden: tuple[Float[Array, "batch _rows _columns _features"], ...] = ()
    auxiliary: Batched | None = None


class Network(Protocol):
    """A network with its weights bound. Few-step networks also take the span of time to cross."""

    def __call__(
        self, x: Batched, time: PerExample, labels: Labels, span: PerExample | None = None
    ) -> Output: ...


def per_example(values: Shaped[Array, "..."], like: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Appends axes so that a scalar, or one value for each example, broadcasts over `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def with_guidance(
    labels: Labels,
    scale: PerExample,
    interval: tuple[ArrayLike, ArrayLike] = (0.0, 1.0),
    end: float = 1.0,
) -> Labels:
    """Adds three numbers for each example, from 0 to 1. Zeros are no guidance and no interval.

    They are 1 − 1/scale, and the fractions of the times up to `end` below and above the interval.
    """
    lowest, highest = (jnp.clip(jnp.broadcast_to(t, scale.shape) / end, 0, 1) for t in interval)
    numbers = jnp.stack([1 - 1 / scale, lowest, 1 - highest], axis=1)
    return (labels if isinstance(labels, dict) else {CLASS: labels}) | {GUIDANCE: numbers}


def guidance_in(labels: Labels) -> Float[Array, "batch 3"] | None:
    """Returns the numbers that `with_guidance` added, if it did."""
    return labels.get(GUIDANCE) if isinstance(labels, dict) else None


def without(labels: Labels, nulls: Nulls, dropped: Mapping[str, ArrayLike]) -> Labels:
    """Puts null values in place of the named conditions: everywhere, or in the marked examples."""
    if not (isinstance(labels, dict) and isinstance(nulls, dict)):
        return without({CLASS: labels}, {CLASS: nulls}, dropped)[CLASS]  # type: ignore[dict-item]
    return {
        name: jnp.where(
            per_example(jnp.asarray(dropped.get(name, False)), value), nulls[name], value
        )
        for name, value in labels.items()
    }
