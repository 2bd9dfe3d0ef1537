"""What the core expects of a network."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer, Shaped

from diffuse.diffusion.shapes import Batched, PerExample

CLASS = "label"
"""The key of the class among a model's several conditions."""
Labels = Integer[Array, " batch"] | dict[str, Shaped[Array, "batch ..."]]
"""What each example is conditioned on: its class number alone, or each condition by name."""
Nulls = int | dict[str, ArrayLike]
"""What stands for no label, or for each condition when it is left out."""


class Output(NamedTuple):
    """What a network returns.

    Attributes:
        prediction: Shaped like the input; the parameterization says what it means.
        variance: From -1 to 1 between a DDPM step's least and greatest variance, if learned.
        hidden: Each transformer block's tokens.
    """

    prediction: Batched
    variance: Batched | None = None
    hidden: tuple[Float[Array, "batch rows columns _features"], ...] = ()


class Network(Protocol):
    """A network with its weights bound. Few-step networks also take the span of time to cross."""

    def __call__(
        self, x: Batched, time: PerExample, labels: Labels, span: PerExample | None = None
    ) -> Output: ...


def per_example(values: Shaped[Array, "..."], like: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Appends axes so that a scalar, or one value for each example, broadcasts over `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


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
