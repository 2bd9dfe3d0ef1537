"""The choice of cuDNN's kernel. With no GPU here, JAX's own code lowers it for one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pretended_gpu import for_cuda, pretended_gpu

from diffuse.nn import attention

QKV = np.random.default_rng(0).normal(size=(3, 4, 6, 8)).astype("f4")


def plain(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(1, 2) / np.sqrt(8)) @ v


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
    qkv = jnp.zeros((3, 4, 6, size), dtype)
    monkeypatch.setenv("XLA_FLAGS", flags)
    gradient = jax.grad(lambda qkv: attention.attend(*qkv, forward_mode=forward_mode).sum())
    with pretended_gpu(capability):
        program = for_cuda(gradient, qkv)
    assert ("__cudnn$fmhaSoftmax(" in program) == is_fused
    assert ("__cudnn$fmhaSoftmaxBackward(" in program) == is_fused


def test_the_fused_kernel_is_asked_for_the_plain_formula(monkeypatch):
    """Its values need a GPU, so XLA's version of the same call stands in."""
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *qkv, implementation: real(*qkv))
    np.testing.assert_allclose(attention._fused(*QKV), plain(*QKV), atol=1e-5)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without cuDNN")
def test_a_gpu_without_cudnn_gets_the_plain_form():
    qkv, wanted = jnp.asarray(QKV, "bfloat16"), plain(*QKV)
    with pretended_gpu("9.0", has_cudnn=False):
        actual = attention.attend(*qkv)
    np.testing.assert_allclose(actual.astype("f4"), wanted, atol=0.04)
