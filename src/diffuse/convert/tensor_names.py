"""Renames and transposes weights to PyTorch's form and back, by one table of layers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax import traverse_util

from diffuse.errors import UserError
from diffuse.utils.trees import Params

Tensors = Mapping[str, np.ndarray]
_ENDINGS = {"kernel": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}


class Layer(NamedTuple):
    """What one of our layers is in PyTorch, where a name is not enough.

    Attributes:
        names: The layers whose outputs ours concatenates.
        side: Of their convolution, where ours is a dense layer.
        are_copies: Each of them is the whole of ours instead.
    """

    names: tuple[str, ...]
    side: int = 0
    are_copies: bool = False


Table = Mapping[str, str | Layer]
"""By the dotted name of our layer or bare parameter. One that is not listed keeps its name."""


def to_theirs(params: Params, table: Table) -> dict[str, np.ndarray]:
    """PyTorch lays a kernel out as (out, in, rows, columns)."""
    tensors = {}
    for ours, weight in traverse_util.flatten_dict(params, sep=".").items():
        (names, side, are_copies), array = _counterpart(ours, table), np.asarray(weight)
        parts = [array] * len(names) if are_copies else np.split(array, len(names), axis=-1)
        for name, part in zip(names, parts, strict=True):
            if ours.endswith(".kernel"):
                part = part.reshape(side, side, -1, part.shape[-1]) if side else part
                part = np.moveaxis(part, (-1, -2), (0, 1))
            tensors[name] = part
    return tensors


def to_ours(
    tensors: Tensors, table: Table, shapes: Params, mismatch: Callable[[str], UserError]
) -> Params:
    """Returns float32 weights of those `shapes`, which must account for every tensor.

    `mismatch` makes the error from a clause that says how they do not.
    """
    blank = jax.tree.map(lambda leaf: np.broadcast_to(False, leaf.shape), shapes)
    expected = to_theirs(blank, table)
    for name in sorted(tensors.keys() | expected.keys()):
        if name not in expected:
            raise mismatch(f"it also has {name}")
        if name not in tensors:
            raise mismatch(f"it lacks {name}")
        if (found := np.shape(tensors[name])) != expected[name].shape:
            raise mismatch(f"{name} has the unexpected shape {found}, not {expected[name].shape}")

    params = {}
    for ours, leaf in traverse_util.flatten_dict(shapes, sep=".").items():
        names, _, are_copies = _counterpart(ours, table)
        names = names[:1] if are_copies else names
        parts = [np.asarray(tensors[name], np.float32) for name in names]
        if ours.endswith(".kernel"):
            parts = [np.moveaxis(part, (0, 1), (-1, -2)) for part in parts]
        # A lone tensor stays a view of its mapped file.
        joined = np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0]
        if not np.isfinite(joined).all():
            raise UserError(f"The tensor {names[0]} holds NaN or infinity. Use other weights.")
        params[ours] = joined.reshape(leaf.shape)
    return traverse_util.unflatten_dict(params, sep=".")


def _counterpart(ours: str, table: Table) -> Layer:
    """Returns the layer with the full names of its tensors."""
    name, _, kind = ours.rpartition(".")
    name, ending = (name, f".{_ENDINGS[kind]}") if kind in _ENDINGS else (ours, "")
    found = table.get(name, name)
    layer = Layer((found,)) if isinstance(found, str) else found
    return layer._replace(names=tuple(theirs + ending for theirs in layer.names))
