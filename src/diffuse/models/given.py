"""What editing and likelihoods are given: a trained model, and images to check against it."""

from typing import Protocol

import jax
import numpy as np
import numpy.typing as npt

from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.trees import Params


class Trained(Protocol):
    """The part of `Model` that they use."""

    @property
    def description(self) -> Description: ...

    @property
    def params(self) -> Params: ...

    def encode(self, images: npt.ArrayLike) -> jax.Array: ...


def image_shape(model: Description, upscale: int = 1) -> tuple[int, int, int]:
    """Returns the shape of images that are `upscale` times smaller than the model's."""
    height, width, channels = model.image_shape
    if not isinstance(upscale, int | np.integer) or upscale < 1:
        raise UserError(f"`upscale` must be a whole number of 2 or more, not {upscale}.")
    if height % upscale or width % upscale:
        raise UserError(
            f"`upscale` must divide both sides of the model's {height}×{width} images, and "
            f"{upscale} does not."
        )
    return height // upscale, width // upscale, channels


def checked_images(model: Description, images: npt.ArrayLike, upscale: int = 1) -> np.ndarray:
    """Returns them as NHWC uint8 or float32. One image, or one channel, needs no axis."""
    shape = image_shape(model, upscale)
    try:
        values = np.asarray(images)
    except ValueError as error:
        raise UserError("The images differ in shape. Give all one.") from error
    forms = [shape, shape[:2]] if shape[-1] == 1 else [shape]
    if not (values.size and any(form in (values.shape, values.shape[1:]) for form in forms)):
        scaled = f" to enlarge {upscale} times" if upscale > 1 else ""
        raise UserError(
            f"The images have shape {values.shape}. This model takes "
            f"{'×'.join(map(str, shape))} images{scaled}, with a first axis for several (NHWC)."
        )
    values = values.reshape(-1, *shape)
    if not model.is_float:
        if values.dtype != np.uint8:
            raise UserError(
                f"The images are {values.dtype}, and this model was trained on bytes. Give uint8 "
                "pixels from 0 to 255."
            )
        return values
    if values.dtype.kind not in "uif":
        raise UserError(f"The images are {values.dtype}. Give numbers in the data's own units.")
    return values.astype(np.float32, copy=False)


def check_finite(images: np.ndarray) -> None:
    if images.dtype.kind == "f" and not (fine := np.isfinite(images).all(axis=(1, 2, 3))).all():
        raise UserError(
            f"Image {fine.argmin()}, counted from 0, holds NaN or infinity. Replace those values."
        )
