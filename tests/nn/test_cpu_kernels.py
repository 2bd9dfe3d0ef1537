"""The CPU's kernels against the plain formulas, with XLA's optimisations on.

The kernels exist to steer those optimisations, and the other tests compile without them. So they
run in a process with a user's settings, which is this file as a script.
"""

import functools
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse.nn import DiT
from diffuse.nn.cpu import convolution, kernels, matmul
from diffuse.utils import runtime

LAYOUT = "NHWC", "HWIO", "NHWC"
MASK = np.arange(9) < np.array([[9], [4]])
NETWORK = DiT(width=32, depth=1, heads=2, rope=True, qk_norm=True, dtype="float32")
TIMES_AND_LABELS = np.float32([0.1, 0.4, 0.6, 0.9]), np.zeros(4, np.int32)


def plain_attention(q, k, v):
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits, where=MASK[:, None, None]), v)


def in_bfloat16(x, kernel):
    with matmul.in_bfloat16():
        return matmul.matmul(x, kernel)


def convolutions(tuned, stride, padding):
    options = {"dimension_numbers": LAYOUT}
    return [
        lambda x, kernel, way=way: way(x, kernel, (stride, stride), padding, **options)
        for way in (tuned, jax.lax.conv_general_dilated)
    ]


def with_tangent(function):
    return lambda *inputs: jnp.stack(jax.jvp(function, inputs, tuple(map(jnp.flip, inputs))))


def dit(x, weights):
    return NETWORK.apply(jax.tree.map(lambda w: w / 8, weights), x, *TIMES_AND_LABELS).prediction


def cases():
    """Returns each case's tuned function, its plain one, and the shapes of their inputs."""
    winograd = map(with_tangent, convolutions(convolution.winograd, 1, "SAME"))
    x = np.zeros((4, 16, 16, 1), np.float32)
    weights = jax.eval_shape(NETWORK.init, jax.random.key(0), x, *TIMES_AND_LABELS)
    return {
        "attention": (
            functools.partial(kernels.attention, mask=MASK, custom_vjp=True),
            plain_attention,
            [(2, 7, 3, 16), (2, 9, 3, 16), (2, 9, 3, 16)],
        ),
        "gelu": (lambda x: kernels.with_stored_gradient(kernels.gelu(x)), jax.nn.gelu, [(3, 50)]),
        "narrowing": (matmul.matmul, jnp.dot, [(257, 70), (70, 33)]),
        "narrowing_bfloat16": (in_bfloat16, jnp.dot, [(257, 70), (70, 33)]),
        "widening_bfloat16": (in_bfloat16, jnp.dot, [(257, 33), (33, 70)]),
        "im2col": (
            *convolutions(convolution.im2col, 1, [(1, 1)] * 2),
            [(2, 7, 6, 3), (3, 3, 3, 4)],
        ),
        "im2col_strided": (
            *convolutions(convolution.im2col, 2, [(2, 2)] * 2),
            [(2, 7, 6, 3), (5, 5, 3, 4)],
        ),
        "winograd": (*winograd, [(2, 16, 32, 128), (3, 3, 128, 130)]),
        # XLA fuses the kernels with their neighbours, so a whole network is checked too.
        "dit": (dit, dit, [x.shape, jax.tree.map(lambda leaf: leaf.shape, weights)]),
    }


def value_and_gradients(function, shapes):
    random = np.random.default_rng(0)

    def normal(shape):
        """bfloat16 holds these exactly, so that rounding the inputs changes nothing."""
        return random.normal(size=shape).astype(jnp.bfloat16).astype(np.float32)

    def run(inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return value, pull_back(normal(value.shape))

    inputs = jax.tree.map(normal, shapes, is_leaf=lambda node: isinstance(node, tuple))
    return jax.tree.leaves(jax.device_get(jax.jit(run)(inputs)))


def test_values_and_gradients_are_the_plain_formulas_with_optimisations_on(tmp_path):
    quick = "JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"
    environment = {name: value for name, value in os.environ.items() if name not in quick}
    command = [sys.executable, __file__, tmp_path / "found"]
    subprocess.run(command, env=environment | {"JAX_PLATFORMS": "cpu"}, check=True)
    found = pickle.loads((tmp_path / "found").read_bytes())
    with jax.default_matmul_precision("highest"):
        for name, (_, plain, shapes) in cases().items():
            for actual, wanted in zip(found[name], value_and_gradients(plain, shapes), strict=True):
                largest = np.abs(wanted).max()
                assert largest > 0, name
                np.testing.assert_allclose(actual, wanted, 0, 1e-5 * largest, err_msg=name)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators convolve directly")
@pytest.mark.parametrize("name", ["im2col", "im2col_strided", "winograd"])
def test_those_convolutions_are_large_or_small_enough_for_their_kernels(name):
    tuned, _, shapes = cases()[name]
    assert "conv_general_dilated" not in str(jax.make_jaxpr(tuned)(*map(jnp.zeros, shapes)))


if __name__ == "__main__":
    runtime.configure()
    assert not jax.config.read("jax_disable_most_optimizations")
    results = {name: value_and_gradients(f, shapes) for name, (f, _, shapes) in cases().items()}
    with open(sys.argv[1], "wb") as file:
        pickle.dump(results, file)
