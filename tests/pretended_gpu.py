"""Runs JAX's cuDNN code on a CPU, as far as lowering. Only the hardware's answers are made up."""

import contextlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo

from diffuse.nn import attention


@contextlib.contextmanager
def pretended_gpu(capability="9.0", *, has_cudnn=True):
    device = types.SimpleNamespace(compute_capability=capability)
    versions = types.SimpleNamespace(cudnn_get_version=lambda: 91100) if has_cudnn else None
    with (
        mock.patch.object(jax, "local_devices", lambda: [device]),
        mock.patch.object(fused_attention_stablehlo, "cuda_versions", versions),
    ):
        try:
            yield
        finally:
            attention._cudnn_accepts.cache_clear()


def for_cuda(function, *arguments):
    """Returns the program that a GPU's compiler would be given."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@contextlib.contextmanager
def cudnn_stand_in(most_heads=2**16 - 1):
    """Computes cuDNN's calls with XLA, and holds them to its rules. Yields each call's batch size.

    The gradient of a key past its length is NaN, since the real kernel may leave it unwritten.
    """
    real, sizes = jax.nn.dot_product_attention, []

    @jax.custom_vjp
    def unwritten_past(keys, lengths):
        return keys

    def backward(lengths, gradient):
        is_written = jnp.arange(gradient.shape[1]) < lengths[:, None]
        return jnp.where(is_written[..., None, None], gradient, jnp.nan), None

    unwritten_past.defvjp(lambda keys, lengths: (keys, lengths), backward)

    def attend(q, k, v, *, implementation, query_seq_lengths=None, key_value_seq_lengths=None):
        assert implementation == "cudnn" and len(q) * q.shape[2] <= most_heads
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0
        sizes.append(len(q))
        if (lengths := key_value_seq_lengths) is not None:
            k, v = unwritten_past(k, lengths), unwritten_past(v, lengths)
        return real(q, k, v, query_seq_lengths=query_seq_lengths, key_value_seq_lengths=lengths)

    with (
        mock.patch.object(jax.nn, "dot_product_attention", attend),
        mock.patch.object(attention, "_has_cudnn", lambda *_: True),
        mock.patch.object(attention, "_CUDNN_MOST_HEADS", most_heads),
    ):
        yield sizes
