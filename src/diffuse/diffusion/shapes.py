"""The arrays of the core. Within one call, axes of the same name have the same size."""

from jaxtyping import Array, Float

Batched = Float[Array, "batch *example"]
"""A batch in the model's space, or noise for one. Images are (batch, height, width, channels)."""
PerExample = Float[Array, " batch"]
Scalar = Float[Array, ""]
Times = Scalar | PerExample
"""One time for the whole batch, or one for each example."""
Elementwise = Float[Array, "*shape"]
"""For a function that treats each number on its own."""
