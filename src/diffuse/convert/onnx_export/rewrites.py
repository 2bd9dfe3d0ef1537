"""JAX's primitives that ONNX lacks, or lays out differently, in terms of simpler ones.

Each function is traced. It takes a primitive's operands and parameters, and ignores its hints.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

OPERATOR = jax.extend.core.Primitive("onnx_operator")
OPERATOR.def_abstract_eval(lambda *inputs, like, **_: like)
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def operator(kind: str, *inputs: Array, shape: Any, dtype: Any = None, **attributes: Any) -> Array:
    """Stands for one ONNX operator, whose result has the first input's dtype by default."""
    like = jax.core.ShapedArray(tuple(shape), dtype or inputs[0].dtype)
    return OPERATOR.bind(*inputs, kind=kind, like=like, attributes=tuple(attributes.items()))


def required(values: Array, condition: Array, message: str) -> Array:
    """Returns the values, or fails unless the condition holds everywhere.

    ONNX has no assertion. An index out of range is an error, which quotes the node's name.
    """
    failed = (~condition).any().astype(np.int32)
    return values + operator("Gather", jnp.zeros(1, values.dtype), failed, shape=(), name=message)


def _others(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def _dot_general(
    left: Array, right: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Array:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    rows = _others(left.ndim, left_summed, left_batch)
    columns = _others(right.ndim, right_summed, right_batch)
    batch, tall, deep = ([left.shape[a] for a in axes] for axes in (left_batch, rows, left_summed))
    wide = [right.shape[axis] for axis in columns]
    m, k, n = map(math.prod, (tall, deep, wide))
    dtype = preferred_element_type or jnp.result_type(left, right)
    left = left.astype(dtype).transpose(*left_batch, *rows, *left_summed).reshape(*batch, m, k)
    right = right.astype(dtype).transpose(*right_batch, *right_summed, *columns)
    product = operator("MatMul", left, right.reshape(*batch, k, n), shape=(*batch, m, n))
    return product.reshape((*batch, *tall, *wide))


def _convolution(x: Array, kernel: Array, **params: Any) -> Array:
    if params["batch_group_count"] != 1:
        raise NotImplementedError("with batch groups")
    x_axes, kernel_axes, out_axes = params["dimension_numbers"]
    shape = jax.eval_shape(functools.partial(lax.conv_general_dilated_p.bind, **params), x, kernel)
    x, padding = x.transpose(x_axes), np.array(params["padding"])
    if padding.min() < 0 or max(params["lhs_dilation"]) > 1:
        spread = [(*ends, n - 1) for ends, n in zip(padding, params["lhs_dilation"], strict=True)]
        x, padding = lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 2 + spread), 0 * padding
    y = operator(
        "Conv",
        x,
        kernel.transpose(kernel_axes),
        shape=[shape.shape[axis] for axis in out_axes],
        pads=tuple(padding.T.ravel().tolist()),
        strides=tuple(params["window_strides"]),
        dilations=tuple(params["rhs_dilation"]),
        group=params["feature_group_count"],
    )
    return y.transpose(np.argsort(out_axes))


def _pad(x: Array, fill: Array, *, padding_config: Any) -> Array:
    for axis, (_, _, between) in enumerate(padding_config):
        if between:
            x = jnp.expand_dims(x, axis + 1)
            x = lax.pad(x, fill, [(0, between * (a == axis + 1), 0) for a in range(x.ndim)])
            x = lax.collapse(x, axis, axis + 2)
            x = lax.slice_in_dim(x, 0, x.shape[axis] - between, axis=axis)
    ends = np.array(padding_config, int).reshape(-1, 3)[:, :2]
    if not ends.any():
        return x
    shape = [size + int(added) for size, added in zip(x.shape, ends.sum(axis=1), strict=True)]
    return operator("Pad", x, jnp.asarray(ends.T.ravel()), fill, shape=shape)


class _Windows(NamedTuple):
    """Where a gather reads or a scatter writes, as ONNX's GatherND and ScatterND take it.

    Attributes:
        order: Of the operand's axes. Those that are indexed come first.
        places: (*rows, *window, indexed axes), for each row of the indices.
        axes: The operand's axis behind each of the window's, and then those that are taken whole.
        inside: For each row, whether its window needed no clamping.
    """

    order: list[int]
    places: Array
    axes: list[int]
    inside: Array


def _windows(
    shape: Sequence[Any],
    sizes: Sequence[Any],
    indices: Array,
    indexed: Sequence[int],
    batching: Sequence[int],
    rows_batching: Sequence[int],
) -> _Windows:
    rows, indices = indices.shape[:-1], indices.astype(np.int32)
    starts = {axis: indices[..., column] for column, axis in enumerate(indexed)}
    others = _others(len(shape), batching)
    partial = [axis for axis in others if sizes[axis] != shape[axis]] or others[:1]
    whole = _others(len(shape), batching, partial)
    full = *rows, *(sizes[axis] for axis in partial)
    columns = [lax.broadcasted_iota(np.int32, full, axis) for axis in rows_batching]
    inside = jnp.ones(rows, bool)
    for axis, start in starts.items():
        starts[axis] = start.clip(0, shape[axis] - sizes[axis])
        inside &= starts[axis] == start
    for position, axis in enumerate(partial, len(rows)):
        start = jnp.broadcast_to(starts.get(axis, 0), rows).reshape(*rows, *[1] * len(partial))
        columns.append(start + lax.broadcasted_iota(np.int32, full, position))
    return _Windows([*batching, *partial, *whole], jnp.stack(columns, -1), partial + whole, inside)


def _gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Array:
    dims, rows = dimension_numbers, indices.shape[:-1]
    batching = dims.operand_batching_dims, dims.start_indices_batching_dims
    at = _windows(x.shape, slice_sizes, indices, dims.start_index_map, *batching)
    shape = *rows, *(slice_sizes[axis] for axis in at.axes)
    found = operator("GatherND", x.transpose(at.order), at.places, shape=shape)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        found = jnp.where(at.inside.reshape(*rows, *[1] * len(at.axes)), found, fill_value)
    found = found.transpose(*range(len(rows)), *len(rows) + np.argsort(at.axes))
    kept = _others(x.ndim, dims.collapsed_slice_dims, dims.operand_batching_dims)
    found = found.reshape((*rows, *(slice_sizes[axis] for axis in kept)))
    return jnp.moveaxis(found, range(len(rows), found.ndim), dims.offset_dims)


def _scatter(
    reduction: str,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array:
    dims, rows = dimension_numbers, indices.shape[:-1]
    updates = jnp.moveaxis(updates, dims.update_window_dims, range(len(rows), updates.ndim))
    spanned = _others(x.ndim, dims.inserted_window_dims, dims.operand_batching_dims)
    given = dict(zip(spanned, updates.shape[len(rows) :], strict=True))
    sizes = [given.get(axis, 1) for axis in range(x.ndim)]
    batching = dims.operand_batching_dims, dims.scatter_indices_batching_dims
    at = _windows(x.shape, sizes, indices, dims.scatter_dims_to_operand_dims, *batching)
    updates = updates.reshape((*rows, *(sizes[axis] for axis in sorted(at.axes))))
    updates = updates.transpose(*range(len(rows)), *len(rows) + np.argsort(np.argsort(at.axes)))
    # What lies outside goes to a spare row.
    x, places, last = x.transpose(at.order), at.places, len(dims.operand_batching_dims)
    padded = jnp.pad(x, [(0, int(axis == last)) for axis in range(x.ndim)])
    if mode != lax.GatherScatterMode.CLIP:
        inside = at.inside.reshape(*rows, *[1] * (places.ndim - len(rows)))
        places = jnp.where(inside | (np.arange(places.shape[-1]) != last), places, x.shape[last])
    y = operator("ScatterND", padded, places, updates, shape=padded.shape, reduction=reduction)
    return lax.slice_in_dim(y, 0, x.shape[last], axis=last).transpose(np.argsort(at.order))


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: Any) -> Array:
    axes = tuple(range(x.ndim))
    dims = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(x, jnp.stack(starts), dims, slice_sizes, mode="clip")


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    axes = tuple(range(x.ndim))
    dims = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, jnp.stack(starts), update, dims, mode="clip")


def _reduce_window(
    combine: Callable[[Array, Array], Array], empty: float, x: Array, **params: Any
) -> Array:
    sizes, strides, gaps = (params[f"window_{n}"] for n in ("dimensions", "strides", "dilation"))
    spread = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(x, x.dtype.type(empty), [(*ends, n - 1) for ends, n in spread])
    reach = [side - (size - 1) * gap for side, size, gap in zip(x.shape, sizes, gaps, strict=True)]
    corners = itertools.product(*map(range, [0] * x.ndim, np.multiply(sizes, gaps), gaps))
    parts = (
        lax.slice(x, corner, [a + b for a, b in zip(corner, reach, strict=True)], strides)
        for corner in corners
    )
    return functools.reduce(combine, parts)


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in ends]


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    pairs = list(zip(reps, x.shape, strict=True))
    repeated = lax.broadcast_in_dim(x, sum(pairs, ()), range(1, 2 * x.ndim, 2))
    return repeated.reshape([count * size for count, size in pairs])


def _integer_pow(x: Array, *, y: int) -> Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


def _round(x: Array, *, rounding_method: Any) -> Array:
    if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO:
        return jnp.sign(x) * jnp.floor(abs(x) + 0.5)
    return operator("Round", x, shape=x.shape)


def _expm1(x: Array, **_: Any) -> Array:
    """Kahan's form, in which the rounding of eˣ cancels."""
    u = jnp.exp(x)
    return jnp.where(u == 1, x, jnp.where(abs(x) > 1, u - 1, (u - 1) * x / jnp.log(u)))


def _log1p(x: Array, **_: Any) -> Array:
    u = 1 + x
    return jnp.where(u == 1, x, jnp.where(x > 1, jnp.log(u), jnp.log(u) * x / (u - 1)))


def _atan2(y: Array, x: Array, **_: Any) -> Array:
    angle = jnp.where(y == 0, 0, jnp.arctan(y / x))
    return angle + jnp.where(x < 0, jnp.where(y < 0, -np.pi, np.pi), 0)


@functools.cache
def _erf_inv_fit() -> np.polynomial.Chebyshev:
    """erf⁻¹(x)/x is smooth in s = √−ln(1 − x²), which stays below 4 in float32 (Giles, 2012)."""
    from scipy import special

    def ratio(s: np.ndarray) -> np.ndarray:
        x = np.sqrt(-np.expm1(-s * s))
        return special.erfinv(x) / x

    return np.polynomial.Chebyshev.interpolate(ratio, 22, (0, 4))


def _erf_inv(x: Array, **_: Any) -> Array:
    """It sums the series by Clenshaw's recurrence."""
    z = jnp.sqrt(-jnp.log((1 - x) * (1 + x))) / 2 - 1
    first, *rest = _erf_inv_fit().coef.tolist()
    near: Any = 0.0
    far: Any = 0.0
    for term in reversed(rest):
        near, far = 2 * z * near - far + term, near
    return x * jnp.where(abs(x) == 1, np.inf, z * near - far + first)


def _bitcast(x: Array, *, new_dtype: Any) -> Array:
    """Random floats are made of bits. It is exact for normal numbers."""
    if {x.dtype, np.dtype(new_dtype)} <= {np.dtype(np.int32), np.dtype(np.uint32)}:
        return x.astype(new_dtype)
    if (x.dtype, new_dtype) != (np.uint32, np.float32):
        raise NotImplementedError(f"from {x.dtype} to {np.dtype(new_dtype)}")
    sign, exponent, fraction = (n.astype(np.float32) for n in (x >> 31, x >> 23 & 255, x << 9 >> 9))
    return (1 - 2 * sign) * 2 ** (exponent - 127) * (1 + fraction * 2**-23)


def _threefry(*words: Array) -> list[Array]:
    """Threefry-2×32 with 20 rounds (Salmon et al., 2011), from which JAX has its random bits."""
    first, second, x, y = jnp.broadcast_arrays(*words)
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    x, y = x + first, y + second
    for turn in range(1, 6):
        for bits in _THREEFRY_ROTATIONS[(turn - 1) % 2]:
            x += y
            y = x ^ (y << bits | y >> 32 - bits)
        x, y = x + keys[turn % 3], y + keys[(turn + 1) % 3] + turn
    return [x, y]


def _of_each_key(function: Callable[..., Array], keys: Array, *others: Array) -> Array:
    if jax.random.key_impl(keys) != "threefry2x32":
        raise NotImplementedError("with any generator but threefry2x32")
    shape = jnp.broadcast_shapes(keys.shape, *(other.shape for other in others))
    for _ in shape:
        function = jax.vmap(function)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return function(words, *(jnp.broadcast_to(other, shape) for other in others))


def _random_bits(
    keys: Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1, **_: Any
) -> Array:
    if num_streams != 1:
        raise NotImplementedError("with several streams")
    bits = jax.extend.random.threefry_prng_impl.random_bits
    return _of_each_key(lambda words: bits(words, bit_width, shape), keys)


def _random_split(keys: Array, *, shape: tuple[int, ...], **_: Any) -> Array:
    split = jax.extend.random.threefry_prng_impl.split
    return jax.random.wrap_key_data(_of_each_key(lambda words: split(words, shape), keys))


def _random_fold_in(keys: Array, numbers: Array, **_: Any) -> Array:
    def folded(words: Array, number: Array) -> Array:
        return jnp.stack(_threefry(words[0], words[1], jnp.uint32(0), number.astype(np.uint32)))

    return jax.random.wrap_key_data(_of_each_key(folded, keys, numbers))


REWRITES: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "bitcast_convert_type": _bitcast,
    "cbrt": lambda x, **_: jnp.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "erf_inv": _erf_inv,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "exp2": lambda x, **_: 2**x,
    "expm1": _expm1,
    "gather": _gather,
    "integer_pow": _integer_pow,
    "iota_2x32_shape": lambda *, shape, **_: [
        jnp.zeros(shape, np.uint32),
        lax.iota(np.uint32, math.prod(shape)).reshape(shape),
    ],
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "ne": lambda x, y: ~lax.eq(x, y),
    "pad": _pad,
    "random_bits": _random_bits,
    "random_fold_in": _random_fold_in,
    "random_split": _random_split,
    "reduce_and": lambda x, *, axes, **_: ~lax.reduce_or(~x, axes),
    "reduce_or": lambda x, *, axes, **_: x.astype(np.int32).max(axes) > 0,
    "reduce_window_max": functools.partial(_reduce_window, jnp.maximum, -np.inf),
    "reduce_window_min": functools.partial(_reduce_window, jnp.minimum, np.inf),
    "reduce_window_sum": functools.partial(_reduce_window, jnp.add, 0),
    "round": _round,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "scatter": functools.partial(_scatter, "none"),
    **{f"scatter-{n}": functools.partial(_scatter, n) for n in ("add", "mul", "min", "max")},
    "split": _split,
    "square": lambda x: x * x,
    "stack": lambda *xs, axis: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
    "threefry2x32": _threefry,
    "tile": _tile,
    "unstack": lambda x, *, axis: [
        lax.index_in_dim(x, n, axis, False) for n in range(x.shape[axis])
    ],
}
