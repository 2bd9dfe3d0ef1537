"""Reads a checkpoint onto the devices that there are now, however many wrote it."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from kauldron import kd

from diffuse import migrations
from diffuse.errors import UserError
from diffuse.runs import checkpoints
from diffuse.utils.trees import Params

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, ocp.metadata.ArrayMetadata)


def read(
    checkpoint: epath.Path, like: kd.train.TrainState, donate: bool = False
) -> kd.train.TrainState:
    """Reads the parts that `like` has. `donate` frees its arrays first."""
    check_fit(checkpoint, like)
    parts = _parts(like)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), parts
    )
    for leaf in jax.tree.leaves(parts) if donate else ():
        if isinstance(leaf, jax.Array):
            leaf.delete()
    arguments = ocp.args.PyTreeRestore(
        item=shapes,
        restore_args=ocp.checkpoint_utils.construct_restore_args(shapes),
        partial_restore=True,
    )
    with migrations.arrays_of(checkpoint) as tree:
        restored = ocp.PyTreeCheckpointer().restore(tree, args=arguments)
    return like.replace(**jax.tree.map(_zeros_if_absent, restored))


def check_fit(checkpoint: epath.Path, like: kd.train.TrainState) -> None:
    checkpoints.contents(checkpoint)
    with migrations.arrays_of(checkpoint) as tree:
        stored = _shapes(ocp.PyTreeCheckpointHandler().metadata(tree).tree)
    wanted = _shapes(_parts(like))
    # A network must use all its weights. An average or an optimiser's state may be left behind.
    for name in [*wanted, *(name for name in stored if name.startswith("params."))]:
        if stored.get(name) != wanted.get(name) and name not in migrations.STATE_ADDED_LATER:
            raise UserError(
                f"{checkpoint} does not fit this config: {name} is {stored.get(name, 'absent')} "
                f"there, and {wanted.get(name, 'absent')} here. A run keeps its network, optimiser "
                "and averages. To change them, start another --workdir, perhaps from this run's "
                "weights with configs/finetune.py."
            )


def _zeros_if_absent(leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return leaf


def _parts(state: kd.train.TrainState) -> Params:
    return {name: part for name, part in vars(state).items() if jax.tree.leaves(part)}


def _shapes(tree: Params) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): tuple(leaf.shape)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, _ARRAYS)
    }
