"""The arrays of the networks. Within one call, axes of the same name have the same size."""

from jaxtyping import Array, Float

NHWC = Float[Array, "batch height width channels"]
Tokens = Float[Array, "batch rows columns features"]
Modulation = Float[Array, "batch #rows #columns condition"]
"""What modulates tokens: a vector for each image, or one for each token."""
Heads = Float[Array, "heads tokens size"]
"""Queries, keys or values. Each image's heads are folded into the first axis."""
Kernel = Float[Array, "side side channels features"]
