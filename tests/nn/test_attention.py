"""The choice of cuDNN's kernel. With no GPU here, XLA's version of the same call stands in."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse.nn import attention

QKV = np.random.default_rng(0).normal(size=(3, 4, 6, 8)).astype("f4")


def plain(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(1, 2) / np.sqrt(8)) @ v


def pretend_gpu(monkeypatch, capability):
    device = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    attention._cudnn_accepts.cache_clear()


@pytest.mark.parametrize(
    ("capability", "dtype", "forward_mode", "flags", "is_fused"),
    [
        ("9.0", "bfloat16", False, "", True),
        ("10.0", "bfloat16", False, "", True),
        ("7.5", "bfloat16", False, "", False),
        ("gfx90a", "bfloat16", False, "", False),
        ("9.0", "float32", False, "", False),
        ("9.0", "bfloat16", True, "", False),
        ("9.0", "bfloat16", False, "--xla_gpu_deterministic_ops=true", False),
    ],
)
def test_the_fused_kernel_is_used_where_it_can_be(
    monkeypatch, capability, dtype, forward_mode, flags, is_fused
):
    asked, real = [], jax.nn.dot_product_attention

    def stand_in(*qkv, implementation):
        asked.append(implementation)
        return real(*qkv, implementation="xla")

    wanted = plain(*QKV)
    pretend_gpu(monkeypatch, capability)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setenv("XLA_FLAGS", flags)
    attend = jax.jit(lambda qkv: attention.attend(*qkv.astype(dtype), forward_mode=forward_mode))
    np.testing.assert_allclose(attend(QKV).astype("f4"), wanted, atol=0.04)
    assert set(asked) == ({"cudnn"} if is_fused else set())


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine without cuDNN")
def test_a_gpu_without_cudnn_gets_the_plain_form(monkeypatch):
    wanted = plain(*QKV)
    pretend_gpu(monkeypatch, "9.0")
    actual = attention.attend(*jnp.asarray(QKV, "bfloat16"))
    np.testing.assert_allclose(actual.astype("f4"), wanted, atol=0.04)
