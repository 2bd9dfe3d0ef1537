"""Reads a network's weights from an export or a run folder, without Kauldron."""

import jax
import numpy as np
from etils import epath
from flax import traverse_util

from diffuse import migrations
from diffuse.errors import UserError, suggest
from diffuse.optim import averages
from diffuse.pretrained import frozen_weights, torch_file
from diffuse.runs import checkpoints
from diffuse.runs.checkpoints import checkpoint_folder, checkpoint_steps
from diffuse.utils import files
from diffuse.utils.trees import Params

FILENAME = "model.safetensors"
NETWORK = "net"
"""Where a task keeps its network among the trained parameters."""
RAW = "none"
"""The value of `ema` that chooses the weights as trained."""


def write_safetensors(path: epath.Path, params: Params) -> None:
    """Stores a tree of weights under dotted names."""
    flat = traverse_util.flatten_dict(params, sep=".")
    tensors = {name: np.asarray(value) for name, value in flat.items()}
    with files.replacing(path) as partial:
        frozen_weights.write(partial, tensors, {"format_version": "1"})


def read_safetensors(path: epath.Path) -> Params:
    return traverse_util.unflatten_dict(torch_file.read(path), sep=".")


def read(folder: epath.Path, step: int | None = None, ema: str | float | None = None) -> Params:
    """Returns the network's weights.

    Args:
        folder: A run folder or an export.
        step: A run's checkpoint; by default the newest.
        ema: The name of an average, `RAW`, or a relative length to rebuild from snapshots.
            By default, the run's first average.
    """
    if (folder / FILENAME).exists():
        if step is not None or ema is not None:
            raise UserError(f"{folder} holds one set of weights, so leave out --step and --ema.")
        return read_safetensors(folder / FILENAME)
    length = _as_length(ema)
    if length is not None:
        return _rebuild(folder, step, length)
    return _read_checkpoint(checked_checkpoint(folder, step), ema)


def read_collection(run: epath.Path, step: int | None, name: str) -> Params:
    """Returns a Flax collection that the task keeps beside its parameters."""
    return _read_checkpoint(checked_checkpoint(run, step), None, ("collections", name))


def checked_checkpoint(folder: epath.Path, step: int | None) -> epath.Path:
    """Returns the folder of that checkpoint or the newest, if its checksums agree."""
    steps = checkpoint_steps(folder)
    if not steps:
        raise UserError(f"{folder} has no checkpoint yet. Train it, or wait for the first save.")
    if step is not None and step not in steps:
        raise UserError(f"{folder} has no checkpoint of step {step}. It has {steps}.")
    checkpoint = checkpoint_folder(folder, steps[-1] if step is None else step)
    if damage := checkpoints.damage(checkpoint):
        raise UserError(
            f"The checkpoint {checkpoint} is damaged and cannot be read: {damage}. "
            f"Choose another with --step. The run has {steps}."
        )
    return checkpoint


def _as_length(ema: str | float | None) -> float | None:
    try:
        return None if ema is None else float(ema)
    except ValueError:
        return None


def _read_checkpoint(
    checkpoint: epath.Path, ema: str | float | None, prefix: tuple[str, ...] = ()
) -> Params:
    import orbax.checkpoint as ocp  # It takes seconds to load, and exports do not need it.

    try:
        names = [*checkpoints.contents(checkpoint)["averages"], RAW]
        name = names[0] if ema is None else str(ema)
        if name not in names:
            raise UserError(f"This run has no average {name!r}. {suggest(name, names)}")
        owner = ("params",) if name == RAW else ("collections", "averages", name)
        prefix = prefix or (*owner, NETWORK)
        with migrations.arrays_of(checkpoint) as folder:
            reader = ocp.PyTreeCheckpointer()
            stored = ocp.PyTreeCheckpointHandler().metadata(folder).tree
            wanted = traverse_util.unflatten_dict(
                {
                    path: ocp.RestoreArgs(restore_type=np.ndarray)
                    for path in traverse_util.flatten_dict({key: stored[key] for key in prefix[:1]})
                    if path[: len(prefix)] == prefix
                }
            )
            tree = reader.restore(
                folder,
                args=ocp.args.PyTreeRestore(item=wanted, restore_args=wanted, partial_restore=True),
            )
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types for damaged files.
        raise UserError(
            f"The checkpoint {checkpoint} cannot be read ({type(error).__name__}). "
            "Choose an earlier one with --step."
        ) from error
    for key in prefix:
        tree = tree[key]
    return tree


def _rebuild(run: epath.Path, step: int | None, length: float) -> Params:
    folder = run / "snapshots"
    paths = sorted(folder.glob("[0-9]*_*.safetensors")) if folder.exists() else []
    saved = [(int(p.stem.split("_")[0]), float(p.stem.split("_")[1]), p) for p in paths]
    if not saved:
        raise UserError(
            f"{run} has no snapshots to rebuild an average from. "
            "Train with averages such as PowerEMA(0.05, snapshots=True)."
        )
    first, last = saved[0][0], saved[-1][0]
    step = last if step is None else step
    if not first <= step <= last:
        raise UserError(f"The snapshots of {run} span steps {first} to {last}, not {step}.")
    steps, lengths, sources = zip(*(item for item in saved if item[0] <= step), strict=True)
    total = None
    for weight, path in zip(
        averages.mixing_weights(steps, lengths, step, length), sources, strict=True
    ):
        # The weights are large and of both signs, so the sum needs float64.
        part = jax.tree.map(lambda a, w=weight: w * a.astype(np.float64), read_safetensors(path))
        total = part if total is None else jax.tree.map(np.add, total, part)
    return jax.tree.map(lambda a: a.astype(np.float32), total)
