"""Translates a traced JAX function into ONNX nodes, a primitive at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from etils import epath
from jax.extend.core import JaxprEqn, Literal

from diffuse.convert.onnx_export.graph import Graph, Value, constant, dtype_of
from diffuse.convert.onnx_export.rewrites import OPERATOR, REWRITES
from diffuse.errors import UserError

_Rule = Callable[..., Value | Sequence[Value]]
"""It takes the graph, the equation and the operands."""
_FLAG = jax.ShapeDtypeStruct((), bool)
_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul neg "
    "sign sin sinh sqrt sub tan tanh"
)
_ELEMENTWISE = {name: name.title() for name in _SAME_NAME.split()} | {
    "add_any": "Add",
    "logistic": "Sigmoid",
    "pow": "Pow",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt_to": "Less",
    "le_to": "LessOrEqual",
}
_HINTS = "copy copy_p device_put name optimization_barrier sharding_constraint stop_gradient"
_CALLS = "checkpoint closed_call custom_jvp_call custom_vjp_call jit remat2"
_COMPOSITE = "call_hi_primitive"
"""It carries its own rewrite."""
# These operators take int64 as their second input, which JAX does not have.
_INDEXED = "GatherND", "ScatterND", "Pad"


def lowered(graph: Graph, traced: Any, inputs: Sequence[Value]) -> list[Value]:
    """Adds the nodes of a jaxpr, and returns its outputs."""
    jaxpr, values = getattr(traced, "jaxpr", traced), {}
    for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        values[variable] = constant(value, variable.aval.dtype)
    known: dict[Any, Value] = values | dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return constant(atom.val, dtype) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        if eqn.outvars:  # The others print, or call Python.
            results = _applied(graph, eqn, [*map(read, eqn.invars)])
            known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _applied(graph: Graph, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
    name = eqn.primitive.name
    try:
        if name in REWRITES or name == _COMPOSITE:
            rewrite = functools.partial(REWRITES.get(name, eqn.primitive.to_lojax), **eqn.params)
            return lowered(graph, jax.make_jaxpr(rewrite)(*_types(eqn.invars)), operands)
        if name not in _RULES:
            raise NotImplementedError
        results = _RULES[name](graph, eqn, *operands)
    except NotImplementedError as error:
        place = jax.extend.source_info_util.summarize(eqn.source_info)
        raise UserError(
            f"The ONNX export lacks JAX's operation {f'`{name}` {error}'.strip()}, which the model "
            f"uses{f' at {place}' * bool(place)}. Write that part with other operations."
        ) from None
    return [results] if isinstance(results, str | np.ndarray) else results


def _types(atoms: Sequence[Any]) -> list[Any]:
    return [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]


def _input(eqn: JaxprEqn) -> Any:
    return eqn.invars[0].aval


def _output(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _elementwise(kind: str, graph: Graph, eqn: JaxprEqn, *xs: Value, **attributes: Any) -> Value:
    if _input(eqn).dtype != bool or kind == "Equal":
        return graph.op(kind, *xs, **attributes)
    numbers = (graph.cast(x, np.int32) for x in xs)
    return graph.cast(graph.op(kind, *numbers), bool)


def _logical(kind: str, graph: Graph, eqn: JaxprEqn, *xs: Value) -> Value:
    return graph.op(kind if _output(eqn).dtype == bool else f"Bitwise{kind}", *xs)


def _shift(direction: str, graph: Graph, eqn: JaxprEqn, *xs: Value) -> Value:
    dtype = _output(eqn).dtype
    unsigned = (graph.cast(x, f"u{dtype.itemsize}") for x in xs)
    return graph.cast(graph.op("BitShift", *unsigned, direction=direction), dtype)


def _select(graph: Graph, eqn: JaxprEqn, which: Value, first: Value, *others: Value) -> Value:
    dtype = dtype_of(_output(eqn).dtype)
    # onnxruntime's Where takes no booleans and no wide unsigned numbers.
    usual = dtype if dtype.name in ("float32", "int32", "uint8") else np.dtype(np.int64)
    result, *cases = (x if usual == dtype else graph.cast(x, usual) for x in (first, *others))
    for number, case in enumerate(cases, 1):
        is_flag = _input(eqn).dtype == bool
        chosen = which if is_flag else graph.op("Equal", which, constant(number, _input(eqn).dtype))
        result = graph.op("Where", chosen, case, result)
    return result if usual == dtype else graph.cast(result, dtype)


def _convert(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    dtype = dtype_of(_output(eqn).dtype)
    return x if dtype == dtype_of(_input(eqn).dtype) else graph.cast(x, dtype)


def _reshape(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    if order := eqn.params.get("dimensions") if eqn.primitive.name == "reshape" else None:
        x = _transposed(graph, x, order)
    return graph.reshape(x, _output(eqn).shape)


def _transposed(graph: Graph, x: Value, order: Sequence[int]) -> Value:
    if isinstance(x, np.ndarray):
        return x.transpose(order)
    return graph.op("Transpose", x, perm=[*map(int, order)])


def _broadcast(graph: Graph, x: Value, sizes: Any, axes: Sequence[int], shape: Any) -> Value:
    by_axis = dict(zip(axes, sizes, strict=True))
    padded = tuple(by_axis.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, padded)
    return x if padded == shape else graph.op("Expand", x, graph.sizes(shape))


def _broadcast_in_dim(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    axes = eqn.params["broadcast_dimensions"]
    return _broadcast(graph, x, _input(eqn).shape, axes, _output(eqn).shape)


def _iota(graph: Graph, eqn: JaxprEqn) -> Value:
    shape, axis = _output(eqn).shape, eqn.params["dimension"]
    start, end, step = (graph.reshape(graph.sizes([n]), ()) for n in (0, shape[axis], 1))
    numbers = graph.cast(graph.op("Range", start, end, step), dtype_of(_output(eqn).dtype))
    return _broadcast(graph, numbers, [shape[axis]], [axis], shape)


def _slice(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    shape, params = _input(eqn).shape, eqn.params
    strides = params["strides"] or [1] * len(shape)
    parts = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    cuts = [(*part[:2], a, part[2]) for a, part in enumerate(parts) if part != (0, shape[a], 1)]
    return graph.op("Slice", x, *map(graph.sizes, zip(*cuts, strict=True))) if cuts else x


def _reverse(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return _reversed(graph, x, eqn.params["dimensions"])


def _reversed(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    last, before_first = [-1] * len(axes), [-(2**63)] * len(axes)
    return graph.op("Slice", x, *map(graph.sizes, (last, before_first, axes, last))) if axes else x


def _reduce(kind: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph.op(kind, x, graph.sizes(eqn.params["axes"]), keepdims=0, noop_with_empty_axes=1)


def _arg(kind: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    x = graph.cast(x, np.int32) if _input(eqn).dtype == bool else x
    return graph.cast(graph.op(kind, x, axis=eqn.params["axes"][0], keepdims=0), _output(eqn).dtype)


def _cumsum(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph.op("CumSum", x, np.array(eqn.params["axis"]), reverse=int(eqn.params["reverse"]))


def _top_k(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    inputs, axis = (x, graph.sizes([eqn.params["k"]])), eqn.params.get("axis", -1)
    values, places = graph.multiple("TopK", inputs, 2, axis=axis)
    return [values, graph.cast(places, np.int32)]


def _sort(graph: Graph, eqn: JaxprEqn, *xs: Value) -> list[Value]:
    """It is stable, so several keys are sorted by from the last to the first."""
    axis, found = eqn.params["dimension"], list(xs)
    count = graph.sizes([_input(eqn).shape[axis]])
    for key in reversed(range(eqn.params["num_keys"])):
        _, places = graph.multiple("TopK", (found[key], count), 2, axis=axis, largest=0)
        found = [graph.op("GatherElements", x, places, axis=axis) for x in found]
    return found


def _wrap_key(graph: Graph, eqn: JaxprEqn, words: Value) -> Value:
    words = graph.cast(words, np.uint64)
    high, low = (graph.op("Gather", words, np.array(n), axis=-1) for n in (0, 1))
    high = graph.op("BitShift", high, np.array(32, np.uint64), direction="LEFT")
    return graph.op("BitwiseOr", high, low)


def _unwrap_key(graph: Graph, eqn: JaxprEqn, keys: Value) -> Value:
    keys = graph.reshape(keys, (*_input(eqn).shape, 1))
    words = graph.op("BitShift", keys, np.array([32, 0], np.uint64), direction="RIGHT")
    return graph.cast(graph.op("BitwiseAnd", words, np.array(2**32 - 1, np.uint64)), np.uint32)


def _operator(graph: Graph, eqn: JaxprEqn, *xs: Value) -> Value:
    kind, inputs = eqn.params["kind"], list(xs)
    if kind in _INDEXED:
        inputs[1] = graph.cast(inputs[1], np.int64)
    return graph.op(kind, *inputs, **dict(eqn.params["attributes"]))


def _call(graph: Graph, eqn: JaxprEqn, *xs: Value) -> list[Value]:
    return lowered(graph, eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], xs)


def _cond(graph: Graph, eqn: JaxprEqn, index: Value, *xs: Value) -> Sequence[Value]:
    def chosen(graph: Graph, number: int) -> Sequence[Value]:
        """Runs this branch, or an earlier one."""
        if not number:
            return lowered(graph, eqn.params["branches"][0], xs)
        then, otherwise = graph.inner(), graph.inner()
        results = lowered(then, eqn.params["branches"][number], xs), chosen(otherwise, number - 1)
        bodies = {
            f"{name}_branch": body.finished({}, _named(graph, _types(eqn.outvars)), values)
            for name, body, values in zip(("then", "else"), (then, otherwise), results, strict=True)
        }
        is_this = graph.op("GreaterOrEqual", index, constant(number, _input(eqn).dtype))
        return graph.multiple("If", [is_this], len(eqn.outvars), **bodies)

    return chosen(graph, len(eqn.params["branches"]) - 1)


def _named(graph: Graph, types: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(graph.new_names(len(types)), types, strict=True))


def _loop(
    graph: Graph,
    limits: tuple[Value, Value],
    carried: Sequence[Value],
    types: Sequence[Any],
    step: Callable[[Graph, str, list[str]], Sequence[Value]],
) -> list[str]:
    """`step` returns whether to go on, and values of these types: the carried, then the stacked."""
    body, counter = graph.inner(), np.zeros((), np.int64)
    inputs = _named(graph, [counter, _FLAG, *types[: len(carried)]])
    index, _, *state = inputs
    proto = body.finished(inputs, _named(graph, [_FLAG, *types]), step(body, index, state))
    return graph.multiple("Loop", [*limits, *carried], len(types), body=proto)


def _while(graph: Graph, eqn: JaxprEqn, *xs: Value) -> list[str]:
    params = eqn.params
    if params["cond_jaxpr"].out_avals[0].shape:
        raise NotImplementedError("with a condition that differs between examples")
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(graph: Graph, state: Sequence[Value]) -> Value:
        return lowered(graph, params["cond_jaxpr"], [*xs[:first], *state])[0]

    def step(body: Graph, index: str, state: list[str]) -> list[Value]:
        results = lowered(body, params["body_jaxpr"], [*xs[first:second], *state])
        return [goes_on(body, results), *results]

    return _loop(graph, ("", goes_on(graph, xs[second:])), xs[second:], _types(eqn.outvars), step)


def _scan(graph: Graph, eqn: JaxprEqn, *xs: Value) -> list[Value]:
    params, true = eqn.params, np.array(True)
    inner = params["jaxpr"]

    def unstacked(outer: Sequence[Any], within: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, within, strict=True))

    carries, whole = unstacked(eqn.outvars, inner.out_avals), unstacked(eqn.invars, inner.in_avals)
    order = [0] * params["reverse"]
    sliced = [_reversed(graph, x, order) for x in xs[whole:]]

    def step(body: Graph, index: str, state: list[str]) -> list[Value]:
        rows = (body.op("Gather", x, index) for x in sliced)
        return [true, *lowered(body, inner, [*xs[: whole - carries], *state, *rows])]

    limits = graph.reshape(graph.sizes([params["length"]]), ()), true
    results = _loop(graph, limits, xs[whole - carries : whole], inner.out_avals, step)
    return [*results[:carries], *(_reversed(graph, y, order) for y in results[carries:])]


_RULES: dict[str, _Rule] = {
    **{name: functools.partial(_elementwise, kind) for name, kind in _ELEMENTWISE.items()},
    **{name: functools.partial(_logical, name.title()) for name in ("and", "or", "xor", "not")},
    **{
        f"reduce_{name}": functools.partial(_reduce, f"Reduce{name.title()}")
        for name in ("sum", "prod", "max", "min")
    },
    **dict.fromkeys(_HINTS.split(), lambda graph, eqn, *xs: xs),
    **dict.fromkeys(_CALLS.split(), _call),
    OPERATOR.name: _operator,
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda graph, eqn, *xs: graph.op("Concat", *xs, axis=eqn.params["dimension"]),
    "cond": _cond,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "dim_as_value": lambda graph, eqn: graph.cast(
        graph.reshape(graph.sizes([eqn.params["dim"]]), ()), _output(eqn).dtype
    ),
    "iota": _iota,
    "random_seed": lambda graph, eqn, seed: graph.cast(graph.cast(seed, np.uint32), np.uint64),
    "random_unwrap": _unwrap_key,
    "random_wrap": _wrap_key,
    "rem": functools.partial(_elementwise, "Mod", fmod=1),
    "reshape": _reshape,
    "rev": _reverse,
    "scan": _scan,
    "select_n": _select,
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right_logical": functools.partial(_shift, "RIGHT"),
    "slice": _slice,
    "sort": _sort,
    "squeeze": _reshape,
    "top_k": _top_k,
    "transpose": lambda graph, eqn, x: _transposed(graph, x, eqn.params["permutation"]),
    "while": _while,
}


def write(
    function: Callable[[Any, dict[str, jax.Array]], jax.Array],
    weights: Any,
    inputs: dict[str, jax.ShapeDtypeStruct],
    output: str,
    path: epath.Path,
) -> None:
    """Writes `function(weights, inputs)` as a model. The first input's first size is `BATCH`."""
    traced = jax.make_jaxpr(function)(weights, inputs)
    graph = Graph(next(iter(inputs)))
    values = lowered(graph, traced, [*map(constant, jax.tree.leaves(weights)), *sorted(inputs)])
    graph.write(graph.finished(inputs, {output: traced.out_avals[0]}, values), path)
