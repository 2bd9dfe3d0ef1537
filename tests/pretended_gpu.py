"""Runs JAX's cuDNN code on a CPU, as far as lowering. Only the hardware's answers are made up."""

import contextlib
import types
from unittest import mock

import jax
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
