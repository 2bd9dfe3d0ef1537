"""What the core expects of a network."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Float, Integer, Shaped

from diffuse.diffusion.shapes import Batched, PerExample

Labels = Integer[Array, " batch"]
"""What each example is conditioned on: its class number."""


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
