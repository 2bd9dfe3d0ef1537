"""Carries a model's weights over to a network with other classes or more conditions.

The new network then computes what the old one did: a new condition changes nothing yet.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from diffuse.conditions import Condition
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.nn import conditioning
from diffuse.nn.protocol import traits_of
from diffuse.utils.progress import warn
from diffuse.utils.trees import Params

Path = tuple[str, ...]


@functools.lru_cache(8)
def shapes_of(model: Description) -> Params:
    return jax.eval_shape(model.init_params, jax.random.key(0))


def conditions_with(base: Description, wanted: Sequence[Condition]) -> tuple[Condition, ...]:
    """Returns the base's conditions as it knows them, and then those that it lacks."""
    kept = {condition.name: condition for condition in base.conditions}
    for condition in wanted:
        if (own := kept.setdefault(condition.name, condition)) is condition:
            continue
        if type(own) is not type(condition):
            raise UserError(
                f"The base's condition {own.name!r} is a {type(own).__name__}, and cannot become "
                f"a {type(condition).__name__}. Leave that out: the base's conditions are kept."
            )
        kept[own.name] = _with_dropout_of(own, condition)
    return tuple(kept.values())


def _with_dropout_of(own: Any, wanted: Any) -> Condition:
    """The other fields say what the weights mean, so they stay the base's."""
    for field in dataclasses.fields(wanted):
        then, now = getattr(own, field.name), getattr(wanted, field.name)
        if field.compare and field.name != "dropout" and now not in (then, field.default):
            raise UserError(
                f"The base's weights fit the condition {own.name!r} with {field.name}={then}, not "
                f"{now}. Set it to {then}."
            )
    return (
        own if own.dropout == wanted.dropout else dataclasses.replace(own, dropout=wanted.dropout)
    )


def inherited(old: Description, params: Params, new: Description, source: str) -> Params:
    """Returns the weights of `new` that follow from `params`. The others may start anew.

    It works under `jax.jit`.
    """
    stored, wanted = (traverse_util.flatten_dict(tree) for tree in (params, shapes_of(new)))
    stored = _with_classes(stored, wanted, old, new, source)
    stored = _with_conditions(stored, wanted, old, new, source)
    for path, value in stored.items():
        if path not in wanted:
            raise UserError(
                f"This network has no place for {'.'.join(path)} of {source}. "
                "Use that model's network."
            )
        if wanted[path].shape != value.shape:
            raise UserError(
                f"{'.'.join(path)} has shape {value.shape} in {source}, and "
                f"{wanted[path].shape} here. Use that model's network and number of channels."
            )
    return traverse_util.unflatten_dict(stored)


def _with_classes(
    stored: dict[Path, Any], wanted: dict[Path, Any], old: Description, new: Description, name: str
) -> dict[Path, Any]:
    path = traits_of(new.network).class_table
    if path in stored and path in wanted:
        return stored | {path: _relabelled(stored[path], old, new, wanted[path].shape[0])}
    if path in stored:  # The data has no classes.
        return {p: value for p, value in stored.items() if p in wanted or not _is_beside(p, path)}
    if path in wanted:
        return _zeros(wanted, path) | stored
    if old.class_names and new.class_names not in (old.class_names, ()):
        raise UserError(
            f"The network of {name} does not say where its classes are, so they cannot be matched "
            "with the data's other ones. Give it `traits()` with a `class_table`."
        )
    return stored


def _relabelled(table: Any, old: Description, new: Description, rows: int) -> jax.Array:
    count = len(old.class_names)
    if len(table) > count:
        neutral = table[count]
    else:  # A null class with no row adds nothing.
        neutral = jnp.zeros_like(table[0]) if old.network.null_class else table.mean(axis=0)
    places = {name: place for place, name in enumerate(old.class_names)}
    chosen = [places.get(name, count) for name in new.class_names]
    chosen += [count] * (rows - len(chosen))
    gain = traits_of(old.network).class_gain / traits_of(new.network).class_gain
    return gain * jnp.concatenate([table[:count], neutral[None]])[np.array(chosen)]


def _with_conditions(
    stored: dict[Path, Any], wanted: dict[Path, Any], old: Description, new: Description, name: str
) -> dict[Path, Any]:
    known, shapes = old.condition_shapes.keys(), new.condition_shapes
    if shapes.keys() <= known:
        return stored
    channels, numbers, texts = conditioning.kept_inputs(new.shape, shapes, new.roles, known)
    if texts.any() and not texts.all():
        raise UserError(f"{name} attends to a text already, and a second would change it at once.")
    module = traits_of(new.network).conditioning
    first, last = ((*module, layer, "kernel") for layer in conditioning.VECTOR_LAYERS)
    found = dict(stored)
    if not numbers.all() and last not in wanted:
        warn(
            f"The network of {name} does not say where its `Conditioning` is, so the new "
            "vector is random at first. Give it `traits()` with `conditioning`."
        )
    elif not numbers.all() and last not in stored:
        found |= _zeros(wanted, last)
    for path in stored.keys() & wanted.keys():
        if stored[path].shape != wanted[path].shape:
            kept = numbers if path == first else channels
            found[path] = _widened(stored[path], kept, wanted[path].shape)
    return found


def _zeros(wanted: dict[Path, Any], weight: Path) -> dict[Path, Any]:
    """Returns a weight's whole layer as zeros."""
    return {p: jnp.zeros(like.shape) for p, like in wanted.items() if _is_beside(p, weight)}


def _is_beside(path: Path, weight: Path) -> bool:
    return path == weight or (len(path) > 1 and path[:-1] == weight[:-1])


def _widened(kernel: Any, kept: np.ndarray, shape: tuple[int, ...]) -> Any:
    """Gives new inputs rows of zeros. A patch's kernel has the inputs again for each pixel."""
    if kernel.ndim < 2 or shape[-2] % len(kept):
        return kernel
    rows = np.flatnonzero(np.resize(kept, shape[-2]))
    if kernel.shape != (*shape[:-2], len(rows), shape[-1]):
        return kernel
    return jnp.zeros(shape).at[..., rows, :].set(kernel)
