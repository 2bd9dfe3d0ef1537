"""The one mesh of devices that every program uses.

Arrays from two meshes cannot meet in cuDNN's attention, even if only an axis's name differs. So
this one equals the trainer's, which is Kauldron's, whenever there is one process.
"""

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
