"""Checks the examples and masks that a trained model is given."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
import numpy.typing as npt
from PIL import Image

from diffuse.errors import UserError
from diffuse.kinds import Tokens
from diffuse.models.description import Description
from diffuse.models.device_weights import DeviceWeights
from diffuse.models.masks import marked_pixels
from diffuse.utils.progress import warn
from diffuse.utils.trees import Params


class Trained(Protocol):
    """The part of `Model` that edits and likelihoods use."""

    @property
    def description(self) -> Description: ...

    @property
    def params(self) -> Params: ...

    @property
    def on_devices(self) -> DeviceWeights: ...

    def encode(self, images: npt.ArrayLike) -> jax.Array: ...


def as_array(given: Any, name: str, read: Callable[[Image.Image], npt.ArrayLike]) -> np.ndarray:
    """Stacks what a caller gives. `read` takes each of Pillow's pictures."""
    if isinstance(given, Image.Image):
        return np.asarray(read(given))
    if isinstance(given, list | tuple):
        given = [read(item) if isinstance(item, Image.Image) else item for item in given]
    if np.ma.is_masked(given) and name != "mask":
        given = given.astype(np.result_type(given, np.float32)).filled(np.nan)
    try:
        return np.asarray(given)
    except ValueError as error:
        raise UserError(f"The rows of `{name}` differ in shape. Give all one.") from error


def colours(picture: Image.Image, channels: int) -> np.ndarray:
    """NumPy would take a palette's indices for grey values."""
    mode = "L" if channels == 1 else "RGB"
    return np.asarray(picture.convert(mode) if picture.mode == "P" else picture)


def checked_masks(mask: npt.ArrayLike, *sizes: tuple[int, ...]) -> np.ndarray:
    """Returns the pixels to sample anew, as NHW booleans of one of those sizes."""
    values = _finite_mask(as_array(mask, "mask", _marked))
    for size in sizes:
        if values.size and size in (values.shape, values.shape[1:]):
            values = values.reshape(-1, *size, 1)
        elif values.shape[:-1] == size:
            values = values[None]
        if values.size and values.ndim == 4 and values.shape[1:3] == size:
            return np.stack([_marked(one) for one in values])
    raise UserError(
        f"`mask` has shape {values.shape}, and the images are {sizes[0][0]}×{sizes[0][1]}. Give it "
        "that size, with a first axis for several."
    )


def checked_array_masks(mask: npt.ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """For examples that are no images. A mask has their shape, or leaves out the channels."""
    values = _finite_mask(as_array(mask, "mask", np.asarray))
    for form in (shape, (*shape[:-1], 1), shape[:-1]):
        if values.size and form and form in (values.shape, values.shape[1:]):
            return values.reshape(-1, *form, *[1] * (len(shape) - len(form))) != 0
    raise UserError(
        f"`mask` has shape {values.shape}, and an example {shape}. Give it that shape, with or "
        "without the channels, and with a first axis for several."
    )


def _finite_mask(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise UserError("`mask` must hold finite numbers. Remove any NaN, infinity or text.")
    return values


def warn_if_empty(masks: np.ndarray) -> None:
    if not masks.any():
        warn("The mask is black everywhere, so nothing is redrawn.")


def _marked(mask: Image.Image | np.ndarray) -> np.ndarray:
    try:
        return marked_pixels(mask)
    except ValueError as error:
        raise UserError(f"The mask is unclear: {error}. Give True where to redraw.") from None


def image_shape(model: Description, upscale: int = 1) -> tuple[int, ...]:
    """Returns the shape of examples that are `upscale` times smaller than the model's."""
    if not isinstance(upscale, int | np.integer) or upscale < 1:
        raise UserError(f"`upscale` must be a whole number of 2 or more, not {upscale}.")
    if upscale == 1:
        return model.image_shape
    if not model.is_image:
        raise UserError("`upscale` enlarges images, and this model's examples are none.")
    height, width, channels = model.image_shape
    if height % upscale or width % upscale:
        raise UserError(
            f"`upscale` must divide both sides of the model's {height}×{width} images, and "
            f"{upscale} does not."
        )
    return height // upscale, width // upscale, channels


def checked_images(model: Description, images: npt.ArrayLike, upscale: int = 1) -> np.ndarray:
    """Returns them as uint8, float32 or tokens. One example, or one channel, needs no axis."""
    shape = image_shape(model, upscale)
    kind, listed = model.kind, [images] if isinstance(images, str) else images
    if (
        isinstance(kind, Tokens)
        and isinstance(listed, list | tuple)
        and listed
        and all(isinstance(x, str) for x in listed)
    ):
        images = kind.stacked(kind.encode_all(listed, "The text"), shape[0], "the text")
    values = as_array(images, "images", lambda picture: colours(picture, model.channels))
    forms = [shape, shape[:-1]] if shape[-1] == 1 else [shape]
    noun = "images" if model.is_image else "examples"
    if not (values.size and any(form in (values.shape, values.shape[1:]) for form in forms)):
        scaled = f" to enlarge {upscale} times" if upscale > 1 else ""
        raise UserError(
            f"The {noun} have shape {values.shape}. This model takes "
            f"{'×'.join(map(str, shape))} {noun}{scaled}, with "
            "a first axis for several, and channels last."
        )
    values = values.reshape(-1, *shape)
    if isinstance(kind, Tokens):
        return kind.checked(values, "The data")
    if not model.is_float:
        if values.dtype != np.uint8:
            raise UserError(
                f"The {noun} are {values.dtype}, and this model was trained on bytes. Give uint8 "
                "pixels from 0 to 255."
            )
        return values
    if values.dtype.kind not in "uif":
        raise UserError(f"The {noun} are {values.dtype}. Give numbers in the data's own units.")
    return values.astype(np.float32, copy=False)


def check_no_infinity(images: np.ndarray) -> None:
    if images.dtype.kind == "f" and (bad := np.isinf(images).reshape(len(images), -1).any(1)).any():
        raise UserError(
            f"Example {bad.argmax()}, counted from 0, holds infinity. Replace it, or mark it as "
            "missing with NaN."
        )
