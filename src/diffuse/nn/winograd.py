"""3×3 convolution with a quarter of the multiplications: F(4×4, 3×3) of arXiv 1509.09308.

XLA's own convolution already runs at a CPU's peak, so only less arithmetic can be faster.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from diffuse.nn.shapes import NHWC, Kernel, Tokens

TILE = 4
_WINDOW = TILE + 2
# With infinity. In float32 they round several times less than the paper's 0, ±1 and ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def _evaluation(terms: int) -> Float[np.ndarray, "points {terms}"]:
    """Maps a polynomial's coefficients to its values at the points (Toom and Cook)."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


# The paper's Bᵀ, G and Aᵀ.
_OF_INPUT = np.linalg.inv(_evaluation(_WINDOW)).T.round(12)
_OF_KERNEL, _OF_OUTPUT = _evaluation(3), _evaluation(TILE).T


def _mixed(matrix: Float[np.ndarray, "rows parts"], parts: Sequence[Array], axis: int) -> Array:
    """Multiplies by a small matrix term by term, which XLA fuses into one pass."""
    rows = ([float(a) * part for a, part in zip(row, parts, strict=True) if a] for row in matrix)
    return jnp.stack([sum(terms[1:], terms[0]) for terms in rows], axis)


def _windows(x: Array, axis: int) -> list[Array]:
    """Returns every window's first element along an axis, then its second, and so on."""
    reach = x.shape[axis] - _WINDOW + 1
    return [jax.lax.slice_in_dim(x, start, start + reach, TILE, axis) for start in range(_WINDOW)]


@jax.jit
def _convolve(x: NHWC, kernel: Kernel) -> Tokens:
    """Equation 8. Without the barriers XLA would compute each stage again for every reader."""
    batch, height, width, channels = x.shape
    barrier = jax.lax.optimization_barrier
    x = barrier(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    x = barrier(_mixed(_OF_INPUT, _windows(x, 1), 0))
    x = _mixed(_OF_INPUT, _windows(x, 3), 0)
    spread = np.einsum("ai,bj->baij", _OF_KERNEL, _OF_KERNEL).reshape(_WINDOW**2, 9)
    weights = jnp.asarray(spread, kernel.dtype) @ kernel.reshape(9, -1)
    y = x.reshape(_WINDOW**2, -1, channels) @ weights.reshape(_WINDOW**2, channels, -1)
    y = y.reshape(_WINDOW, _WINDOW, batch, height // TILE, width // TILE, -1)
    y = barrier(_mixed(_OF_OUTPUT, list(y), 4))
    return _mixed(_OF_OUTPUT, list(y), 2).reshape(batch, height, width, -1)


@jax.custom_jvp
def convolve(x: NHWC, kernel: Kernel) -> Tokens:
    """Pads by one pixel. The sides must be multiples of `TILE`."""
    return _convolve(x, kernel)


def _convolve_jvp(primals: tuple[NHWC, Kernel], tangents: Sequence[Array]) -> tuple[Tokens, Tokens]:
    (x, kernel), (x_change, kernel_change) = primals, tangents
    y, changes = convolve(x, kernel), []
    if not isinstance(x_change, SymbolicZero):
        # The backward pass transposes this once more, and so is one more fast convolution.
        mirrored = kernel[::-1, ::-1].swapaxes(2, 3)
        changes += jax.linear_transpose(lambda g: _convolve(g, mirrored), y)(x_change)
    if not isinstance(kernel_change, SymbolicZero):
        changes.append(_convolve(x, kernel_change))
    return y, functools.reduce(jnp.add, changes)


convolve.defjvp(_convolve_jvp, symbolic_zeros=True)
