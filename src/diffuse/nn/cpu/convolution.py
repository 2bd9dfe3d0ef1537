"""Replacements for `conv_general_dilated`, in a Flax `Conv` with no dilation or groups.

Each calls the original where that is as fast, as it is on every accelerator.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from diffuse.nn.cpu import is_targeted
from diffuse.nn.cpu.matmul import matmul

_Input = Float[Array, "batch height width channels"]
_Kernel = Float[Array, "side side channels features"]
_Output = Float[Array, "batch rows columns features"]

# im2col copies every window, which at full size would take gigabytes.
_MAX_COPIED = 2**23
# With less, Winograd's transforms cost about what they save.
_MIN_CHANNELS, _MIN_PIXELS = 128, 1024
_UNDILATED = {"lhs_dilation": None, "rhs_dilation": None}
_TILE = 4
_WINDOW = _TILE + 2
# With infinity. In float32 they round several times less than the paper's 0, ±1 and ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def im2col(
    x: _Input, kernel: _Kernel, strides: tuple[int, int], padding: Any, **options: Any
) -> _Output:
    """Copies every window into a row of one matrix. The padding must be half the odd kernel."""
    size, stride, (_, height, width, _) = len(kernel), strides[0], x.shape
    fits = size == 1 or x.size * (size / stride) ** 2 <= _MAX_COPIED
    if not fits or not is_targeted():
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
    padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    windows = [
        padded[:, top : top + height : stride, left : left + width : stride]
        for top in range(size)
        for left in range(size)
    ]
    columns = jnp.concatenate(windows, axis=-1)
    rows = matmul(columns.reshape(-1, columns.shape[-1]), kernel.reshape(-1, kernel.shape[-1]))
    return rows.reshape(*columns.shape[:-1], -1)


def winograd(
    x: _Input, kernel: _Kernel, strides: tuple[int, int], padding: Any, **options: Any
) -> _Output:
    """A 3×3 convolution with a quarter of the multiplications: F(4×4, 3×3) of arXiv 1509.09308.

    XLA's wide convolutions already run at a CPU's peak, so only less arithmetic can be faster.
    """
    batch, height, width, _ = x.shape
    is_plain = (len(kernel), tuple(strides), padding) == (3, (1, 1), "SAME")
    is_tiled = height % _TILE == width % _TILE == 0
    is_large = min(kernel.shape[2:]) >= _MIN_CHANNELS and batch * height * width >= _MIN_PIXELS
    is_cpu_float32 = x.dtype == "float32" and is_targeted()
    if is_plain and is_tiled and is_large and is_cpu_float32:
        return _winograd(x, kernel)
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)


def any_rank(
    x: Float[Array, "batch ... channels"],
    kernel: Float[Array, "... channels features"],
    strides: tuple[int, ...],
    padding: Any,
    **options: Any,
) -> Float[Array, "batch ... features"]:
    """For kernels of side 3. XLA has no fast convolution of volumes, so it gets their slices."""
    if x.ndim == 4:
        return winograd(x, kernel, (strides[0], strides[1]), padding, **options)
    if x.ndim == 3 or padding != "SAME" or max(strides) > 1 or not is_targeted():
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
    batch, depth, height, width, channels = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])
    slices = jnp.concatenate([padded[:, first : first + depth] for first in range(3)], axis=-1)
    y = winograd(
        slices.reshape(batch * depth, height, width, 3 * channels),
        jnp.concatenate(list(kernel), axis=2),
        (1, 1),
        padding,
        **options | {"dimension_numbers": ("NHWC", "HWIO", "NHWC")} | _UNDILATED,
    )
    return y.reshape(batch, depth, height, width, -1)


def _evaluation(terms: int) -> Float[np.ndarray, "points {terms}"]:
    """Maps a polynomial's coefficients to its values at the points (Toom and Cook)."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# The paper's Bᵀ, G and Aᵀ.
_INPUT_TRANSFORM = np.linalg.inv(_evaluation(_WINDOW)).T.round(12)
_KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = _evaluation(3), _evaluation(_TILE).T


def _transform(matrix: Float[np.ndarray, "rows parts"], parts: Sequence[Array], axis: int) -> Array:
    """Multiplies by a small matrix term by term, which XLA fuses into one pass."""
    rows = ([float(a) * part for a, part in zip(row, parts, strict=True) if a] for row in matrix)
    return jnp.stack([sum(terms[1:], terms[0]) for terms in rows], axis)


def _windows(x: Array, axis: int) -> list[Array]:
    """Returns every window's first element along an axis, then its second, and so on."""
    reach = x.shape[axis] - _WINDOW + 1
    return [jax.lax.slice_in_dim(x, start, start + reach, _TILE, axis) for start in range(_WINDOW)]


@jax.jit
def _winograd_forward(x: _Input, kernel: _Kernel) -> _Output:
    """Equation 8. Without the barriers XLA would compute each stage again for every reader."""
    batch, height, width, channels = x.shape
    barrier = jax.lax.optimization_barrier
    x = barrier(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    x = barrier(_transform(_INPUT_TRANSFORM, _windows(x, 1), 0))
    x = _transform(_INPUT_TRANSFORM, _windows(x, 3), 0)
    both_axes = np.einsum("ai,bj->baij", _KERNEL_TRANSFORM, _KERNEL_TRANSFORM)
    weights = jnp.asarray(both_axes.reshape(_WINDOW**2, 9), kernel.dtype) @ kernel.reshape(9, -1)
    y = x.reshape(_WINDOW**2, -1, channels) @ weights.reshape(_WINDOW**2, channels, -1)
    y = y.reshape(_WINDOW, _WINDOW, batch, height // _TILE, width // _TILE, -1)
    y = barrier(_transform(_OUTPUT_TRANSFORM, list(y), 4))
    return _transform(_OUTPUT_TRANSFORM, list(y), 2).reshape(batch, height, width, -1)


@jax.custom_jvp
def _winograd(x: _Input, kernel: _Kernel) -> _Output:
    return _winograd_forward(x, kernel)


def _winograd_jvp(
    primals: tuple[_Input, _Kernel], tangents: Sequence[Array]
) -> tuple[_Output, _Output]:
    (x, kernel), (d_x, d_kernel) = primals, tangents
    y, terms = _winograd(x, kernel), []
    if not isinstance(d_x, SymbolicZero):
        # The backward pass transposes this once more, and so is one more fast convolution.
        mirrored = kernel[::-1, ::-1].swapaxes(2, 3)
        terms += jax.linear_transpose(lambda g: _winograd_forward(g, mirrored), y)(d_x)
    if not isinstance(d_kernel, SymbolicZero):
        terms.append(_winograd_forward(x, d_kernel))
    return y, functools.reduce(jnp.add, terms)


_winograd.defjvp(_winograd_jvp, symbolic_zeros=True)
