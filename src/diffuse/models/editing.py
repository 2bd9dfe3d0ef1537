"""Turns images, masks and a factor into what a model must keep, and keeps it exactly."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from diffuse.conditions.images import as_dtype_of
from diffuse.diffusion.codecs import Fitted
from diffuse.diffusion.guidance import Wrapper
from diffuse.diffusion.inpainting import Inpainting, times_from
from diffuse.diffusion.process import gaussian
from diffuse.diffusion.sampling import Sampler
from diffuse.errors import UserError
from diffuse.models import inference, validation
from diffuse.models.description import Description
from diffuse.models.sample_request import GivenLabels, Inputs, SampleRequest, make_request, routed
from diffuse.utils.progress import say

_DEFAULT_STEPS, _FEWEST_STEPS = 32, 8


def plan(
    model: Description,
    images: npt.ArrayLike,
    mask: npt.ArrayLike | None,
    strength: float | None,
    upscale: int,
) -> "Edit":
    """Checks a request. The arguments are those of `Model.edit`."""
    model.refuse_if_distilled("editing")
    if not model.process.is_absorbing:
        gaussian(model.process, "Editing")
    values = validation.checked_images(model, images, upscale)
    validation.check_no_infinity(values)
    sides, has_gaps = values.shape[1:-1], model.is_float and bool(np.isnan(values).any())
    check_request(mask is not None or has_gaps, strength, upscale)
    if has_gaps and upscale > 1:
        raise UserError("Images with missing values cannot be enlarged. Fill those in first.")
    if mask is None:
        masks = np.full((1, *sides, 1), upscale == 1 and strength is not None)
    elif model.is_image:
        marked = validation.checked_masks(mask, sides, model.image_shape[:2])
        masks = touched(marked[..., None], *sides)
    else:
        masks = validation.checked_array_masks(mask, model.image_shape)
    if upscale == 1 and not has_gaps:
        validation.warn_if_empty(masks)
    return Edit(model, values, masks, 1.0 if strength is None else float(strength), int(upscale))


def check_request(has_mask: bool, strength: float | None, upscale: int) -> None:
    if not has_mask and strength is None and upscale == 1:
        raise UserError("Say what to change: give `mask`, `strength` or `upscale`.")
    if strength is not None and not 0 <= strength <= 1:
        raise UserError(f"`strength` is a fraction of noise from 0 to 1, not {strength}.")


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """A checked request. Images and masks each repeat in turn.

    Attributes:
        images: `upscale` times smaller than the model's.
        masks: Of the images' size, with one channel or all. True marks what is not kept.
            Nor is NaN.
    """

    model: Description
    images: np.ndarray
    masks: np.ndarray
    strength: float
    upscale: int

    @property
    def _needs_guidance(self) -> bool:
        return not (self.masks.all() or self.model.process.is_absorbing)

    def steps(self, asked_for: int | None) -> int:
        """What is kept reaches the rest step by step, so an edit may take more than a sample."""
        if asked_for is None:
            return max(self.model.sampler.steps, _DEFAULT_STEPS)
        if 0 < asked_for < _FEWEST_STEPS and self._needs_guidance:
            say(
                f"note: This edit takes {_FEWEST_STEPS} steps. With fewer, what is new would not "
                "agree with what is kept."
            )
            return _FEWEST_STEPS
        return asked_for

    def request(
        self, labels: GivenLabels, inputs: Mapping[str, Inputs], *, cut_prompts: bool = False
    ) -> SampleRequest:
        """Checks the conditions. Those that are made from the image come from these images."""
        found = {name: x for name, (_, x) in routed(self.model, inputs, partial=True).items()}
        for condition in self.model.conditions:
            if condition.fields != ("image",) or found.keys() >= set(condition.inputs):
                continue
            rows = np.arange(len(self.images))
            randoms = [np.random.default_rng(row) for row in rows]
            made = dict(condition.from_data({"image": self._enlarged_at(rows)}, randoms))
            if "mask" in made:
                made["mask"] = _repeated(self.masks, self.upscale) | (self.upscale > 1)
            found = made | found
        if "mask" not in found and any("mask" in c.inputs for c in self.model.conditions):
            raise UserError(
                "This model needs a class map, and in an edit `mask` marks what to redraw. Give "
                "the map as `source`, or use a data set that has masks."
            )
        return make_request(self.model, labels, found, every_class=False, cut_prompts=cut_prompts)

    def batches(
        self,
        model: validation.Trained,
        request: SampleRequest,
        sampler: Sampler,
        guide: validation.Trained | None,
        num: int | None,
        seed: int,
        noise: np.ndarray | None,
        batch_size: int | None,
        wrappers: Sequence[Wrapper] = (),
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Returns a stream of the solver's output, each batch with its rows."""
        num = len(self.images) if num is None else num
        sampling = inference.Sampling(
            model, request, sampler, num, seed, guide, wrappers, noise, batch_size
        )
        if len(self.masks) > num:
            say(
                f"note: Only {num:,} of the {len(self.masks):,} masks are used, one for each image."
            )
        whole = sampler.grid(self.model.process, sampler.steps)
        times = times_from(self.model.process, whole, self.strength)
        keeps_any, is_noised = not self.masks.all(), times[0] < whole[0]

        def edit_at(rows: np.ndarray) -> tuple[jax.Array | None, Inpainting | None]:
            start = jnp.nan_to_num(model.encode(self._enlarged_at(rows)))
            inpainting = self._inpainting(model, start, rows) if keeps_any else None
            return start if is_noised else None, inpainting

        return sampling.batches(
            times, edit_at, Inpainting.posterior() if self._needs_guidance else None
        )

    def imposed(self, samples: np.ndarray, rows: np.ndarray, request: SampleRequest) -> np.ndarray:
        """Gives decoded samples exactly the pixels, or the blocks' means, that are kept."""
        samples, kept = request.imposed(samples, rows), self._images_at(rows)
        if self.upscale > 1:
            kept = _with_block_means(samples, kept)
        elif not self.strength:
            return kept  # An autoencoder would not return quite what it was given.
        return np.where(self._masks_at(rows, self.upscale), samples, kept)

    def _inpainting(
        self, model: validation.Trained, start: jax.Array, rows: np.ndarray
    ) -> Inpainting:
        if self.model.process.is_absorbing:
            return Inpainting(start, jnp.asarray(~self._masks_at(rows)))
        side, values = self._latent_block() if self.model.is_latent else self.upscale, start
        if self.upscale > 1 and not self.model.is_latent:
            values = model.encode(_repeated(self._images_at(rows), self.upscale))
        if isinstance(self.model.codec, Fitted):  # It may pad, and mixes the channels.
            masks = self.model.codec.cells(self._masks_at(rows, self.upscale))
        else:
            masks = self._masks_at(rows)
        free = touched(masks, *(size // side for size in self.model.shape[:-1]))
        limit = 1.0 if side > 1 and self.model.pixel_margin else np.inf
        return Inpainting(values, jnp.asarray(~_repeated(free, side)), side, limit)

    def _latent_block(self) -> int:
        """Returns the side of the blocks of latents whose means a small image decides.

        The latents of a blurred image are blurred too, so each block spans two small pixels.
        """
        if self.upscale == 1:
            return 1
        height, width, _ = self.model.shape
        wanted, largest = max(2 * height / self.images.shape[1], 2), math.gcd(height, width)
        sides = (side for side in range(1, largest) if largest % side == 0 and side >= wanted)
        return next(sides, largest)

    def _images_at(self, rows: np.ndarray) -> np.ndarray:
        return self.images[rows % len(self.images)]

    def _masks_at(self, rows: np.ndarray, factor: int = 1) -> np.ndarray:
        masks = self.masks[rows % len(self.masks)]
        return _repeated(
            masks | np.isnan(self._images_at(rows)) if self.model.is_float else masks, factor
        )

    def _enlarged_at(self, rows: np.ndarray) -> np.ndarray:
        """Returns the images at the model's size: smooth, and with the right means."""
        small = self._images_at(rows)
        if self.upscale == 1:
            return small
        shape = (len(rows), *self.model.image_shape)
        smooth = np.asarray(jax.image.resize(small.astype(np.float32), shape, "cubic"))
        return _with_block_means(smooth, small)


def touched(masks: np.ndarray, *grid: int) -> np.ndarray:
    """Lays a grid over a batch of masks, and marks each cell that overlaps a marked value."""
    for axis, cells in enumerate(grid, 1):
        edges = np.arange(cells + 1) * masks.shape[axis]
        before = np.insert(masks.cumsum(axis, np.int32), 0, 0, axis)
        masks = before.take(-(-edges[1:] // cells), axis) > before.take(edges[:-1] // cells, axis)
    return masks


def _repeated(images: np.ndarray, factor: int) -> np.ndarray:
    return images if factor == 1 else images.repeat(factor, axis=1).repeat(factor, axis=2)


def _with_block_means(images: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Shifts each block to its mean. Bytes stay in range, and come within half a grey level."""
    count, rows, columns, channels = means.shape
    blocks = images.reshape(count, rows, -1, columns, images.shape[1] // rows, channels)
    wanted = means[:, :, None, :, None].astype(np.float64)
    shift = wanted - blocks.mean(axis=(2, 4), keepdims=True, dtype=np.float64)
    if means.dtype == np.uint8:
        # Clipping takes back a part of a shift. This bisects for the least shift that suffices.
        way, reach = np.sign(shift), np.zeros_like(shift)
        for stride in 256 / 2 ** np.arange(16):
            tried = (blocks + way * (reach + stride)).clip(0, 255).mean(axis=(2, 4), keepdims=True)
            reach += stride * (way * (wanted - tried) > 0)
        shift = way * reach
    return as_dtype_of(means, blocks + shift).reshape(images.shape)
