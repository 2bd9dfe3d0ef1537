"""Holds a frozen network's weights, and keeps a copy on whichever devices hold the images."""

import contextlib
import hashlib
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from diffuse.utils.trees import Params


class Weights:
    """A tree of NumPy arrays that moves to each set of devices once, not on every call."""

    def __init__(self, tree: Params) -> None:
        self.tree = tree
        self._copies: dict[Mesh | None, Params] = {}

    def beside(self, images: jax.Array | np.ndarray) -> Params:
        """Returns the weights, replicated over the mesh that `images` are sharded on."""
        mesh = None
        if isinstance(images, jax.Array) and not isinstance(images, jax.core.Tracer):
            mesh = getattr(images.sharding, "mesh", None)
        if mesh not in self._copies:
            # The copies outlive any trace that asks for them first.
            with jax.ensure_compile_time_eval():
                self._copies[mesh] = jax.tree.map(lambda x: _replicate(x, mesh), self.tree)
        return self._copies[mesh]


def digest(tensors: Mapping[str, np.ndarray]) -> str:
    """Returns the SHA-256 of named tensors, which does not depend on the file's format."""
    total = hashlib.sha256()
    for name in sorted(tensors):
        total.update(f"{name}{tensors[name].shape}".encode())
        total.update(np.ascontiguousarray(tensors[name], "<f4").data)
    return total.hexdigest()


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Stops accelerators from rounding products, which would make scores depend on the device."""
    return jax.default_matmul_precision("highest")


def _replicate(array: np.ndarray, mesh: Mesh | None) -> jax.Array:
    if mesh is None:
        return jax.device_put(array)
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
