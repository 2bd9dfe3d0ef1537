"""Renames and transposes weights to diffusers' form and back, by one table of layers."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax import traverse_util

from diffuse.errors import UserError
from diffuse.utils.trees import Params

Tensors = dict[str, np.ndarray]


class Layer(NamedTuple):
    """What one of our layers is in diffusers.

    Attributes:
        names: The layers whose outputs ours joins.
        side: Of their convolution, where ours is a dense layer.
        are_copies: Each of them is the whole of ours instead.
    """

    names: tuple[str, ...]
    side: int = 0
    are_copies: bool = False


Table = Mapping[str, Layer]
"""By our layer's dotted name. It may list layers that a network does not have."""


def to_theirs(params: Params, table: Table) -> Tensors:
    tensors = {}
    for ours, weight in traverse_util.flatten_dict(params, sep=".").items():
        layer, names = _counterparts(ours, table)
        array, count = np.asarray(weight), len(names)
        parts = [array] * count if layer.are_copies else np.split(array, count, axis=-1)
        for name, part in zip(names, parts, strict=True):
            if ours.endswith(".kernel"):
                side = layer.side
                part = part.reshape(side, side, -1, part.shape[-1]) if side else part
                part = part.transpose(3, 2, 0, 1) if part.ndim == 4 else part.T
            tensors[name] = part
    return tensors


def to_ours(tensors: Tensors, table: Table, shapes: Params, where: str) -> Params:
    """Returns float32 weights of those `shapes`, which must account for every tensor."""
    blank = jax.tree.map(lambda leaf: np.broadcast_to(False, leaf.shape), shapes)
    _check(tensors, to_theirs(blank, table), where)
    params = {}
    for ours, wanted in traverse_util.flatten_dict(shapes, sep=".").items():
        layer, names = _counterparts(ours, table)
        parts = [
            np.asarray(tensors[n], np.float32) for n in names[: 1 if layer.are_copies else None]
        ]
        if ours.endswith(".kernel"):
            parts = [part.transpose(2, 3, 1, 0) if part.ndim == 4 else part.T for part in parts]
        params[ours] = np.concatenate(parts, axis=-1).reshape(wanted.shape)
        if not np.isfinite(params[ours]).all():
            raise UserError(f"{names[0]} of {where} holds NaN or infinity. Use other weights.")
    return traverse_util.unflatten_dict(params, sep=".")


def _counterparts(ours: str, table: Table) -> tuple[Layer, list[str]]:
    name, _, kind = ours.rpartition(".")
    ending = "bias" if kind == "bias" else "weight"
    return table[name], [f"{theirs}.{ending}" for theirs in table[name].names]


def _check(tensors: Tensors, wanted: Tensors, where: str) -> None:
    for name in sorted(tensors.keys() | wanted.keys()):
        if name not in wanted:
            cause = f"they also have {name}"
        elif name not in tensors:
            cause = f"they lack {name}"
        elif np.shape(tensors[name]) != wanted[name].shape:
            cause = f"{name} has shape {np.shape(tensors[name])}, not {wanted[name].shape}"
        else:
            continue
        raise UserError(f"The weights do not match {where}: {cause}. Copy both from one model.")
