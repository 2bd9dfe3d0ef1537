"""The annotations of shape are enforced in the tests, so a wrong one cannot stand."""

import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

from diffuse import diffusion
from diffuse.diffusion.objectives import drop_labels
from diffuse.nn import embeddings
from diffuse.scores import manifolds

X = np.zeros((2, 4, 4, 3), np.float32)
PROCESS = diffusion.Process()


def one_channel(x, time, labels, span):
    return diffusion.Output(x[..., :1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: PROCESS.noised(X, X[:1], jnp.zeros(2)),
        lambda: PROCESS.noised(X, X, jnp.zeros(1)),
        lambda: PROCESS.noised(X.astype(np.uint8), X, jnp.zeros(2)),
        lambda: PROCESS.call(one_channel, X, jnp.zeros(2), jnp.zeros(2, int)),
        lambda: drop_labels(diffusion.Batch(X, np.zeros(3, int), 1), 0.5, np.zeros(2, np.uint32)),
        lambda: embeddings.apply_rope(X[None], np.ones((1, 4, 2, 1), np.float32)),
        lambda: manifolds.squared_distances(np.zeros((2, 3)), np.zeros((2, 4))),
    ],
    ids=["noise", "times", "dtype", "result", "field", "rank", "numpy"],
)
def test_a_wrong_shape_fails_even_where_it_would_broadcast(call):
    with pytest.raises(TypeCheckError):
        call()


def test_a_right_shape_passes_from_either_library():
    noised = PROCESS.noised(X, jnp.ones_like(X), np.array([0.25, 0.5]))
    np.testing.assert_array_equal(noised[:, 0, 0, 0], [0.25, 0.5])
