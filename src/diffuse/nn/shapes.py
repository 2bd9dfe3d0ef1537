"""The arrays of the networks. Within one call, axes of the same name have the same size."""

from jaxtyping import Array, Bool, Float

NHWC = Float[Array, "batch height width channels"]
Tokens = Float[Array, "batch rows columns features"]
Modulation = Float[Array, "batch #rows #columns condition"]
"""What modulates tokens: a vector for each image, or one for each token."""
Heads = Float[Array, "heads tokens size"]
"""Queries, or what they gather. Each image's heads are folded into the first axis."""
Keys = Float[Array, "heads keys size"]
"""Keys or values."""
KeyMask = Bool[Array, "heads keys"]
"""The keys that may be attended to. Each head needs at least one."""
Kernel = Float[Array, "side side channels features"]
