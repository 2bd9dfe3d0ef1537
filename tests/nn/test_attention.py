"""The choice of cuDNN's kernel. With no GPU here, JAX's own code lowers it for one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pretended_gpu import for_cuda, pretended_gpu

from diffuse.nn import attention
from diffuse.nn.attention import dot_product_attention

QKV = np.random.default_rng(0).normal(size=(3, 2, 6, 3, 8)).astype("f4")
LENGTHS = 4, 2
MASK = np.arange(6) < np.array(LENGTHS)[:, None]


def plain(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("...qhd,...khd->...hqk", q, k) / np.sqrt(8))
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


def without_padding(q, k, v):
    return jnp.stack([plain(q[i], k[i, :n], v[i, :n]) for i, n in enumerate(LENGTHS)])


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "forward_mode", "flags", "is_fused"),
    [
        ("9.0", "bfloat16", 8, False, "", True),
        ("10.0", "bfloat16", 72, False, "", True),
        ("9.0", "bfloat16", 12, False, "", False),
        ("7.5", "bfloat16", 8, False, "", False),
        ("gfx90a", "bfloat16", 8, False, "", False),
        ("9.0", "float32", 8, False, "", False),
        ("9.0", "bfloat16", 8, True, "", False),
        ("9.0", "bfloat16", 8, False, "--xla_gpu_deterministic_ops=true", False),
    ],
)
def test_the_fused_kernel_is_used_where_it_can_be(
    monkeypatch, capability, dtype, size, forward_mode, flags, is_fused
):
    qkv = jnp.zeros((3, 2, 6, 3, size), dtype)
    monkeypatch.setenv("XLA_FLAGS", flags)
    gradient = jax.grad(lambda qkv: dot_product_attention(*qkv, forward_mode=forward_mode).sum())
    with pretended_gpu(capability):
        program = for_cuda(gradient, qkv)
    assert ("__cudnn$fmhaSoftmax(" in program) == is_fused
    assert ("__cudnn$fmhaSoftmaxBackward(" in program) == is_fused


def test_the_fused_kernel_is_asked_for_the_plain_formula(monkeypatch):
    """Its values need a GPU, so XLA's version of the same call stands in."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *qkv, mask, implementation: real(*qkv, mask=mask)
    )
    np.testing.assert_allclose(attention._cudnn(*QKV), plain(*QKV), atol=1e-5)
    np.testing.assert_allclose(attention._cudnn(*QKV, MASK), without_padding(*QKV), atol=1e-5)


def test_the_fused_kernel_takes_a_mask_over_fewer_keys():
    q, kv, mask = (
        jnp.zeros((4, 16, 2, 8), "bfloat16"),
        jnp.zeros((4, 6, 2, 8), "bfloat16"),
        np.tri(4, 6) > 0,
    )
    gradient = jax.grad(lambda q: dot_product_attention(q, kv, kv, mask=mask).sum())
    with pretended_gpu():
        assert "__cudnn$fmhaScaleBiasSoftmaxBackward(" in for_cuda(gradient, q)


def test_masked_keys_change_neither_values_nor_gradients():
    results = []
    for function in (without_padding, lambda *qkv: dot_product_attention(*qkv, mask=MASK)):
        value, pull_back = jax.vjp(function, *QKV)
        results.append([value, *pull_back(QKV[0])])
    np.testing.assert_allclose(*results, atol=2e-5)


def test_a_function_that_was_traced_before_still_follows_forward_mode():
    function = jax.jit(dot_product_attention)
    function(*QKV)
    with attention.in_forward_mode():
        found = jax.jvp(function, tuple(QKV), tuple(QKV[::-1]))
    np.testing.assert_allclose(found, jax.jvp(plain, tuple(QKV), tuple(QKV[::-1])), atol=2e-5)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without cuDNN")
def test_a_gpu_without_cudnn_gets_the_plain_form():
    qkv, wanted = jnp.asarray(QKV, "bfloat16"), plain(*QKV)
    with pretended_gpu("9.0", has_cudnn=False):
        actual = dot_product_attention(*qkv)
    np.testing.assert_allclose(actual.astype("f4"), wanted, atol=0.04)
