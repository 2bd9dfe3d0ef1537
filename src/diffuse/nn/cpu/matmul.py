"""The matmul of a dense layer, in float32 or with its inputs rounded to bfloat16.

A CPU's 16-bit units take bfloat16 inputs, and give float32 sums. XLA uses them only for a plain
matmul of two row-major matrices. JAX's derivative of one has a transposed operand, so the rounded
matmul is a primitive whose derivatives are plain matmuls too.
"""

import contextlib
import functools
import pathlib

import jax
import jax.extend
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from diffuse.nn.cpu import is_targeted

_Matrix = Float[Array, "_rows _columns"]
_IN_BFLOAT16 = jax.make_user_context(default_value=False)
# With less, the conversions cost what the units save.
_MIN_SIDE, _MIN_ROWS = 32, 256


def in_bfloat16(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Rounds the inputs of the large float32 matmuls that are traced within it."""
    return _IN_BFLOAT16(enabled)


@functools.cache
def has_bfloat16_units() -> bool:
    """Zen 4, Cooper Lake and their successors have them. Only Linux on x86 is checked."""
    info = pathlib.Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text().split()


def matmul(
    rows: Float[Array, "rows inputs"], kernel: Float[Array, "inputs outputs"]
) -> Float[Array, "rows outputs"]:
    is_large = len(rows) >= _MIN_ROWS and min(kernel.shape) >= _MIN_SIDE
    if _IN_BFLOAT16.value and is_large and rows.dtype == kernel.dtype == jnp.float32:
        return _rounded(rows, kernel)
    if is_large and len(kernel) > kernel.shape[1] and is_targeted():
        kernel = _with_transposed_gradient(kernel)
    return rows @ kernel


@jax.custom_jvp
def _with_transposed_gradient(kernel: _Matrix) -> _Matrix:
    """XLA computes aᵀ·b up to twice as fast when `a` is the narrower of the two."""
    return kernel


_with_transposed_gradient.defjvps(lambda tangent, *_: jax.lax.optimization_barrier(tangent.T).T)


def _rounded(left: _Matrix, right: _Matrix, transposed: str = "") -> _Matrix:
    return _PRIMITIVE.bind(left, right, transposed=transposed)


def _multiply(left: _Matrix, right: _Matrix, *, transposed: str) -> _Matrix:
    left, right = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    if not transposed:
        return dot(left, right)
    if transposed == "right":
        return dot(left, _copied_transpose(right))
    if left.size <= right.size:
        return dot(_copied_transpose(left), right)
    return _copied_transpose(dot(_copied_transpose(right), left))


def _copied_transpose(matrix: _Matrix) -> _Matrix:
    """XLA folds a whole transpose into the matmul, even across a barrier, but not two halves."""
    return jnp.concatenate([half.T for half in jnp.array_split(matrix, 2, axis=1)])


def _shape(left: _Matrix, right: _Matrix, *, transposed: str) -> jax.core.ShapedArray:
    shape = left.shape[transposed == "left"], right.shape[transposed != "right"]
    return jax.core.ShapedArray(shape, jnp.float32)


def _d_left(gradient: _Matrix, left: object, right: _Matrix, *, transposed: str) -> _Matrix:
    if transposed == "left":
        return _rounded(right, gradient, "right")
    return _rounded(gradient, right, "" if transposed else "right")


def _d_right(gradient: _Matrix, left: _Matrix, right: object, *, transposed: str) -> _Matrix:
    if transposed == "right":
        return _rounded(gradient, left, "left")
    return _rounded(left, gradient, "" if transposed else "left")


def _batched(
    operands: tuple[Array, Array], axes: tuple[int | None, int | None], *, transposed: str
) -> tuple[Array, int]:
    """XLA has no kernel for some batched forms, so these are rounded and stay in float32."""
    sides = {"": "ij,jk->ik", "left": "ji,jk->ik", "right": "ij,kj->ik"}[transposed]
    rounded = (jax.lax.reduce_precision(operand, 8, 7) for operand in operands)
    return jax.vmap(functools.partial(jnp.einsum, sides), axes)(*rounded), 0


_PRIMITIVE = jax.extend.core.Primitive("bfloat16_matmul")
_PRIMITIVE.def_impl(jax.jit(_multiply, static_argnames="transposed"))
_PRIMITIVE.def_abstract_eval(_shape)
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_multiply, multiple_results=False))
ad.defbilinear(_PRIMITIVE, _d_left, _d_right)
batching.primitive_batchers[_PRIMITIVE] = _batched
