"""BYOL's augmentation, on the device, with a mask that follows the crop and the flip."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from diffuse.errors import UserError

_CROP_ATTEMPTS = 10
_LUMA = 0.2989, 0.5870, 0.1140


@dataclasses.dataclass(frozen=True)
class View:
    """A random view of an image. The steps run in the order of the attributes.

    Attributes:
        min_area: The crop covers from this fraction of the image to all of it.
        flip, jitter, grey, blur, solarise: The probability of each step.
        brightness, contrast, saturation, hue: The largest changes that the jitter makes.
    """

    min_area: float = 0.08
    flip: float = 0.5
    jitter: float = 0.8
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.2
    hue: float = 0.1
    grey: float = 0.2
    blur: float = 1.0
    solarise: float = 0.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not 0 <= value <= 1:
                raise UserError(f"A view's {name} is {value}. It must be from 0 to 1.")

    def __call__(
        self, key: jax.Array, images: jax.Array, masks: jax.Array, size: tuple[int, ...]
    ) -> tuple[jax.Array, jax.Array]:
        """Maps uint8 NHWC images and their NHW masks to views in [0, 1], and those views' masks."""
        # One sample for everything compiles far sooner than a key for each decision.
        uniforms = jax.random.uniform(key, (len(images), 16 + 2 * _CROP_ATTEMPTS))
        planes = images.transpose(0, 3, 1, 2) / 255
        planes, masks = jax.vmap(functools.partial(self._one, size))(uniforms, planes, masks)
        return planes.transpose(0, 2, 3, 1), masks

    def _one(
        self, size: tuple[int, ...], uniforms: jax.Array, image: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Takes a CHW image, and numbers that are uniform on [0, 1)."""
        flip, jitter, grey, blur, solarise, blur_amount = uniforms[:6]
        amounts, order, corner, tries = jnp.split(uniforms[6:], (4, 8, 10))
        extent = _crop_extent(mask.shape, self.min_area, *tries.reshape(2, -1))
        image, mask = _crop(image, mask, corner * (jnp.array(mask.shape) - extent), extent, size)
        image, mask = (jnp.where(flip < self.flip, a[..., ::-1], a) for a in (image, mask))
        if self.jitter:
            limits = jnp.array([self.brightness, self.contrast, self.saturation, self.hue])
            jittered = _jitter(image, limits * (2 * amounts - 1), jnp.argsort(order))
            image = jnp.where(jitter < self.jitter, jittered, image)
        if len(image) == 3:
            luma = sum(weight * plane for weight, plane in zip(_LUMA, image, strict=True))
            image = jnp.where(grey < self.grey, luma, image)
        if self.blur:
            image = jnp.where(blur < self.blur, _blur(image, 0.1 + 1.9 * blur_amount), image)
        return jnp.where((solarise < self.solarise) & (image >= 0.5), 1 - image, image), mask


def _crop_extent(
    shape: tuple[int, ...], min_area: float, areas: jax.Array, ratios: jax.Array
) -> jax.Array:
    """Returns the height and width of the first try that fits, or else the first, cut to fit."""
    sides = jnp.sqrt((min_area + (1 - min_area) * areas) * math.prod(shape))
    stretches = (4 / 3) ** (ratios - 0.5)
    extents, whole = jnp.stack([sides / stretches, sides * stretches], -1), jnp.array(shape)
    return jnp.clip(extents[(extents <= whole).all(-1).argmax()], 1, whole)


def _crop(
    image: jax.Array, mask: jax.Array, start: jax.Array, extent: jax.Array, size: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    zoom = jnp.array(size) / extent
    image = jax.image.scale_and_translate(
        image, (len(image), *size), (1, 2), zoom, -start * zoom, "cubic", antialias=False
    )
    for axis, count in enumerate(size):
        centres = start[axis] + (jnp.arange(count) + 0.5) / zoom[axis]
        mask = mask.take(centres.astype(jnp.int32), axis=axis, mode="clip")
    return image.clip(0, 1), mask


def _jitter(image: jax.Array, amounts: jax.Array, order: jax.Array) -> jax.Array:
    def change(index: int, image: jax.Array) -> jax.Array:
        mean, is_colour = image.mean(axis=(1, 2), keepdims=True), len(image) == 3
        changed = (
            image + amounts[0],
            mean + (image - mean) * (1 + amounts[1]),
            _saturate(image, 1 + amounts[2]) if is_colour else image,
            _shift_hue(image, amounts[3]) if is_colour else image,
        )
        return jax.lax.select_n(order[index], *changed).clip(0, 1)

    return jax.lax.fori_loop(0, 4, change, image)


def _value_and_chroma(image: jax.Array) -> tuple[jax.Array, jax.Array]:
    value = functools.reduce(jnp.maximum, image)
    return value, jnp.maximum(value - functools.reduce(jnp.minimum, image), 1e-12)


def _saturate(image: jax.Array, factor: jax.Array) -> jax.Array:
    """Multiplies HSV's saturation, up to 1."""
    value, chroma = _value_and_chroma(image)
    return value - (value - image) * jnp.minimum(factor, value / chroma)


def _shift_hue(image: jax.Array, shift: jax.Array) -> jax.Array:
    (red, green, blue), (value, chroma) = image, _value_and_chroma(image)
    others = jnp.where(green == value, 2 + (blue - red) / chroma, 4 + (red - green) / chroma)
    sixths = jnp.where(red == value, (green - blue) / chroma, others) + 6 * shift
    phase = sixths + jnp.array([5.0, 3.0, 1.0])[:, None, None]
    phase -= 6 * jnp.floor(phase / 6)
    return value - chroma * jnp.minimum(phase, 4 - phase).clip(0, 1)


def _blur(image: jax.Array, std: jax.Array) -> jax.Array:
    """A Gaussian blur, cut off at about a tenth of each side."""

    def matrix(side: int) -> jax.Array:
        distance = jnp.abs(jnp.arange(side)[:, None] - jnp.arange(side))
        weights = jnp.exp(-0.5 * (distance / std) ** 2) * (distance <= side // 20)
        return weights / weights.sum(-1, keepdims=True)

    return matrix(image.shape[1]) @ image @ matrix(image.shape[2]).T
