"""The one mesh of devices that every program uses.

Arrays from two meshes cannot meet in cuDNN's attention, even if only an axis's name differs. So
this one equals the trainer's, which is Kauldron's, whenever there is one process.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

_AXIS = "devices"


def is_one_cpu() -> bool:
    """All of a machine's cores are one device, unless `jax_num_cpu_devices` is set."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def by_example() -> jax.NamedSharding:
    """Shards the first axis between this process's devices."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()), (_AXIS,))
    return jax.NamedSharding(mesh, jax.P(_AXIS))


def over_local_devices(batch: np.ndarray) -> jax.Array:
    """Shards a batch between this process's devices. One that does not divide is uncommitted."""
    return jax.device_put(batch, None if len(batch) % jax.local_device_count() else by_example())


def kept_by_example(tokens: jax.Array) -> jax.Array:
    """Constrains traced tokens to be sharded by example, if they are on such a mesh."""
    mesh = jax.typeof(tokens).sharding.mesh
    if mesh.auto_axes != (_AXIS,) or mesh.size == 1 or len(tokens) % mesh.size:
        return tokens
    return jax.lax.with_sharding_constraint(tokens, jax.NamedSharding(mesh, jax.P(_AXIS)))


def is_known(array: jax.Array) -> bool:
    """Whether its type tells on which devices it is. One that came from NumPy has no mesh."""
    return jax.device_count() == 1 or not jax.typeof(array).sharding.mesh.empty


def map_by_example(function: Callable[..., jax.Array], *arrays: jax.Array | None) -> jax.Array:
    """Calls it on each device of the first array's mesh, with that device's examples.

    If the devices do not divide the batch, each takes all of it.
    """
    first = jax.typeof(arrays[0])
    mesh = first.sharding.mesh
    devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    if devices == 1:
        return function(*arrays)
    spec = jax.P() if first.shape[0] % devices else jax.P(mesh.auto_axes)
    axes = frozenset(mesh.auto_axes)
    return jax.shard_map(
        function, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=axes, check_vma=False
    )(*arrays)
