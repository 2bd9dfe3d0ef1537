"""Other libraries' resizing rules as matrices, since `jax.image.resize` matches none of them.

Each rule returns the (new, old) matrix that resizes one axis.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from diffuse.errors import UserError

Rule = Callable[[int, int], np.ndarray]


def cubic(old: int, new: int) -> np.ndarray:
    """PyTorch's plain bicubic: a = -0.75, edge pixels repeated, no antialiasing."""
    source = _centres(old, new)
    taps = np.floor(source)[:, None] + np.arange(-1, 3)
    return _clamped(taps, _keys_kernel(taps - source[:, None], a=-0.75), old)


def antialiased_cubic(old: int, new: int) -> np.ndarray:
    """PyTorch's and Pillow's antialiased bicubic: a = -0.5, and wider when it shrinks."""
    distance = (np.arange(old) - _centres(old, new)[:, None]) / max(old / new, 1.0)
    weights = _keys_kernel(distance, a=-0.5)
    return weights / weights.sum(axis=1, keepdims=True)


def linear(old: int, new: int) -> np.ndarray:
    """PyTorch's plain bilinear, which aligns the centres of pixels."""
    return _between_neighbours(_centres(old, new), old)


def corner_linear(old: int, new: int) -> np.ndarray:
    """TensorFlow 1's bilinear, which aligns the top left corners of pixels."""
    return _between_neighbours(np.arange(new) * old / new, old)


def area(old: int, new: int) -> np.ndarray:
    """The mean of what each new pixel covers."""
    edges = np.arange(new + 1)[:, None] * old / new
    return np.diff(np.clip(edges - np.arange(old), 0, 1), axis=0) * new / old


def resize(images: jax.Array | np.ndarray, size: int, rule: Rule) -> jax.Array:
    """Resizes float NHWC images to `size` × `size`."""
    rows, columns = (rule(old, size).astype(np.float32) for old in images.shape[1:3])
    return jnp.einsum("yh,xw,nhwc->nyxc", rows, columns, images, precision="highest")


def with_pillow(
    images: np.ndarray, size: int, method: int = Image.Resampling.BICUBIC
) -> np.ndarray:
    """Resizes uint8 NHWC images to `size` × `size`. No matrix rounds as Pillow does."""
    check_colour_or_grey(images)
    planes = images[..., 0] if images.shape[-1] == 1 else images
    resized = (Image.fromarray(x).resize((size, size), method) for x in planes)
    return np.stack([np.atleast_3d(np.asarray(x)) for x in resized])


def check_colour_or_grey(images: jax.Array | np.ndarray) -> None:
    if images.ndim != 4 or images.dtype != np.uint8 or images.shape[-1] not in (1, 3):
        raise UserError(
            "Pretrained networks read uint8 NHWC images with 1 or 3 channels, and these are "
            f"{images.dtype} {tuple(images.shape)}. Convert them; `pixels` features score any "
            "number of channels."
        )


def _centres(old: int, new: int) -> np.ndarray:
    return (np.arange(new) + 0.5) * old / new - 0.5


def _between_neighbours(source: np.ndarray, old: int) -> np.ndarray:
    taps = np.floor(source)[:, None] + np.arange(2)
    return _clamped(taps, 1 - np.abs(taps - source[:, None]), old)


def _keys_kernel(distance: np.ndarray, a: float) -> np.ndarray:
    x = np.abs(distance)
    near, far = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
    return np.where(x <= 1, near, np.where(x < 2, far, 0.0))


def _clamped(taps: np.ndarray, weights: np.ndarray, old: int) -> np.ndarray:
    """Gathers each row's taps into a matrix. Taps past an edge count for the edge pixel."""
    matrix = np.zeros((len(taps), old))
    rows = np.arange(len(taps))[:, None]
    np.add.at(matrix, (rows, np.clip(taps, 0, old - 1).astype(int)), weights)
    return matrix
