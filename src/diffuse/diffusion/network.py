"""What the core expects of a network."""

from typing import NamedTuple, Protocol

import jax


class Output(NamedTuple):
    """What a network returns.

    Attributes:
        prediction: Shaped like the input; the parameterization says what it means.
        variance: From -1 to 1 between a DDPM step's least and greatest variance, if learned.
        hidden: Each transformer block's tokens, as (batch, rows, columns, width).
    """

    prediction: jax.Array
    variance: jax.Array | None = None
    hidden: tuple[jax.Array, ...] = ()


class Network(Protocol):
    """A network with its weights bound. Few-step networks also take the span of time to cross."""

    def __call__(
        self, x: jax.Array, time: jax.Array, labels: jax.Array, span: jax.Array | None = None
    ) -> Output: ...


def per_example(values: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes so that a scalar, or one value for each example, broadcasts over `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))
