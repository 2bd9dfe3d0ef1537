"""Keeps a model's weights on the devices, each in the dtype that a program uses it in.

Weights are stored in float32. A network that computes in bfloat16 casts most of them at every
evaluation. The traced program shows which, for any network, and those are cast once.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from diffuse.nn import mesh
from diffuse.utils.trees import Params

# They move values, and change none.
_LAYOUT = {"broadcast_in_dim", "concatenate", "reshape", "slice", "squeeze", "stack", "transpose"}
# Their last operands are the arguments of the programs in these parameters.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "scan": "jaxpr",
    "shard_map": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "cond": "branches",
    "while": "body_jaxpr",
}
_Origins = frozenset[int]
"""The places of the program's arguments that a value is a rearrangement of."""


class _Uses(NamedTuple):
    """The arguments that a program only casts to bfloat16, and all else that it computes."""

    only_cast: _Origins
    operations: list[tuple[Any, ...]]


_USES = weakref.WeakKeyDictionary[core.Jaxpr, _Uses]()


class DeviceWeights:
    """The copies that the last call used. The next reuses those whose source cannot change."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, np.dtype], tuple[Any, jax.Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceWeights, ()  # A pickled or copied model has other arrays.

    def put(self, tree: PyTree, dtypes: Sequence[np.dtype]) -> PyTree:
        """Returns the tree on every device, with its leaves in these dtypes."""
        leaves, structure = jax.tree.flatten(tree)
        keys = [(id(leaf), dtype) for leaf, dtype in zip(leaves, dtypes, strict=True)]
        wanted = {key for key, leaf in zip(keys, leaves, strict=True) if _is_immutable(leaf)}
        copies = self._copies = {key: self._copies[key] for key in wanted & self._copies.keys()}
        found, everywhere = [], _everywhere()
        for key, leaf in zip(keys, leaves, strict=True):
            if key in copies:
                found.append(copies[key][1])
                continue
            cast = leaf.astype(key[1]) if key[1] == jnp.bfloat16 else leaf
            found.append(jax.device_put(cast, everywhere))
            if key in wanted:
                copies[key] = leaf, found[-1]  # Holding the leaf keeps its id from being reused.
        return jax.tree.unflatten(structure, found)


def read_only(params: Params) -> Params:
    """Locks arrays that nothing else holds, so that their copies stay right."""
    for leaf in jax.tree.leaves(params):
        for array in _with_bases(leaf):
            array.flags.writeable = False
    return params


def trace(
    program: Callable[[PyTree], jax.stages.Traced], tree: PyTree
) -> tuple[jax.stages.Traced, list[np.dtype]]:
    """Traces a program whose first arguments are the tree, and returns the dtypes of its leaves."""
    leaves, structure = jax.tree.flatten(tree)
    types, everywhere = [jax.typeof(leaf) for leaf in leaves], _everywhere()

    def traced_with(dtypes: Sequence[np.dtype]) -> jax.stages.Traced:
        shapes = (
            jax.ShapeDtypeStruct(own.shape, dtype, sharding=everywhere, weak_type=own.weak_type)
            for own, dtype in zip(types, dtypes, strict=True)
        )
        return program(jax.tree.unflatten(structure, shapes))

    stored = [own.dtype for own in types]
    uses = _uses(traced := traced_with(stored))
    narrow = [
        np.dtype(jnp.bfloat16) if place in uses.only_cast and own.size > 1 else own.dtype
        for place, own in enumerate(types)
    ]
    if narrow != stored:
        # A network may read a weight's dtype, and then compute something else, or refuse.
        with contextlib.suppress(Exception):
            if _uses(other := traced_with(narrow)).operations == uses.operations:
                return other, narrow
    return traced, stored


def _everywhere() -> jax.NamedSharding:
    return mesh.by_example().update(spec=jax.P())


def _is_immutable(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return not any(array.flags.writeable for array in _with_bases(leaf))
    return isinstance(leaf, jax.Array)


def _with_bases(array: object) -> Iterator[np.ndarray]:
    """A view changes with the array that it looks at."""
    while isinstance(array, np.ndarray):
        yield array
        array = array.base


def _uses(traced: jax.stages.Traced) -> _Uses:
    program = traced.jaxpr.jaxpr
    if program not in _USES:
        cast, read, operations = set[int](), set[int](), []
        arguments = {value: frozenset([place]) for place, value in enumerate(program.invars)}
        for step, origins in _operations(program, arguments):
            if step and origins and _is_cast(step):
                cast |= origins
                continue
            read |= origins
            if step:
                values = *step.invars, *step.outvars
                operations.append((step.primitive, *(str(value.aval) for value in values)))
        _USES[program] = _Uses(frozenset(cast - read), operations)
    return _USES[program]


def _operations(
    program: core.Jaxpr, arguments: Mapping[Any, _Origins]
) -> Iterator[tuple[core.JaxprEqn | None, _Origins]]:
    """Yields each operation, at any depth, or `None` for a return, and the arguments it reads."""
    known = dict(arguments)

    def origins_of(values: Sequence[Any]) -> list[_Origins]:
        return [known.get(x, _Origins()) if isinstance(x, core.Var) else _Origins() for x in values]

    for step in program.eqns:
        name, origins = step.primitive.name, origins_of(step.invars)
        if name in _LAYOUT and all(origins):
            known |= dict.fromkeys(step.outvars, _Origins().union(*origins))
        elif name in _LAYOUT:
            yield None, _Origins().union(*origins)
        elif name in _CALLS:
            for inner in core.jaxprs_in_params({"": step.params[_CALLS[name]]}):
                others = len(origins) - len(inner.invars)
                yield None, _Origins().union(*origins[:others])
                yield from _operations(
                    inner, dict(zip(inner.invars, origins[others:], strict=True))
                )
        else:
            yield step, _Origins().union(*origins)
    yield None, _Origins().union(*origins_of(program.outvars))


def _is_cast(step: core.JaxprEqn) -> bool:
    return (
        step.primitive.name == "convert_element_type" and step.params["new_dtype"] == jnp.bfloat16
    )
