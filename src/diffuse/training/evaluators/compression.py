"""How well an autoencoder returns held-out examples, beside a plain way to store as few numbers."""

import functools
import math
from typing import Any

import jax
import numpy as np
from kauldron import kd

from diffuse import kinds, pictures, pixels
from diffuse.data.dataset import stratified
from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.models import vae, weights
from diffuse.models.batch_runner import in_usual_sizes
from diffuse.scores.gaps import filled
from diffuse.training.evaluators.base import Result, check_finite
from diffuse.training.evaluators.held_out import HeldOutEvaluator

_EXAMPLES_SHOWN, _POINTS_FITTED = 8, 4096


class Compression(HeldOutEvaluator):
    """An autoencoder's PSNR on held-out examples, beside that of resizing to as many numbers.

    The range is 255 for bytes, and for floats each channel's own. Missing values are left out.
    Points have no sides to resize, and keep that many principal components instead.
    """

    def check(self) -> None:
        super().check()
        if not isinstance(
            getattr(self.base_cfg.model, "description", None), vae.AutoencoderDescription
        ):
            raise UserError(f"{self.name} is for tasks.Autoencoding. Leave it out.")

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model, params = self._model, self.params(state, step)[weights.NETWORK]
        other = "resized" if model.image_shape[:-1] else "pca"
        channels, count, shown, ends = model.image_shape[-1], 0, list[Any](), []
        squares = np.zeros((2, channels))

        def round_trip(examples: jax.Array) -> jax.Array:
            latents = vae.encode(model, params, examples)[0]
            return vae.decode(model, params, latents)

        for _, batch in self._batches(["image"]):
            examples = batch["image"]
            x, decoded = np.asarray(model.scaled(examples)), in_usual_sizes(round_trip, examples)
            check_finite(decoded, "reconstructions")
            plain, gaps = model.scaling.decode(self._baseline(x)), np.isnan(x)
            found = [
                np.where(gaps, np.nan, each) if model.scale else pixels.to_bytes(each)
                for each in (decoded, plain)
            ]
            values = examples.reshape(-1, channels).astype(np.float64)
            squares += np.nansum((np.reshape(found, (2, -1, channels)) - values) ** 2, axis=1)
            ends += [np.fmin.reduce(values), np.fmax.reduce(values)]
            count += int((~gaps).sum())
            if not shown or kinds.plots_whole_sets(model.kind):
                shown.append((examples, *found))
        peak = np.fmax.reduce(ends) - np.fmin.reduce(ends) if model.scale else np.array(255.0)
        errors = (squares / np.where(peak > 0, peak, np.inf) ** 2).sum(axis=1) / count
        psnr, baseline = (-10 * np.log10(errors.clip(1e-20))).tolist()
        scalars = {"psnr": psnr, f"{other}_psnr": baseline, "psnr_gain": psnr - baseline}
        sets = map(np.concatenate, zip(*shown, strict=True))
        return Result(
            scalars, self._picture(dict(zip(("data", "decoded", other), sets, strict=True)))
        )

    @property
    def _model(self) -> vae.AutoencoderDescription:
        return self.base_cfg.model.description

    def _baseline(self, x: np.ndarray) -> Any:
        if x.ndim > 2:
            return resized(x, self._model.network.latent_shape(x.shape[1:]))
        return np.nan_to_num(x) @ self._components.T @ self._components

    @functools.cached_property
    def _components(self) -> np.ndarray:
        data = self.base_cfg.train_ds.dataset
        rows = stratified(min(_POINTS_FITTED, len(data)), len(data))
        x = np.nan_to_num(self._model.scaled(data.read(rows, fields=["image"])["image"]))
        return np.linalg.svd(x, full_matrices=False)[2][: self._model.network.latent_channels]

    def _picture(self, sets: dict[str, np.ndarray]) -> np.ndarray:
        kind, scale = self._model.kind, self._model.scale
        if kinds.plots_whole_sets(kind):
            decoded, data = (
                kinds.Examples([(x, 0) for x in sets[name]], len(sets[name]), (), scale)
                for name in ("decoded", "data")
            )
            return kind.plot(decoded, data)
        groups = (kind.columns(name, x[:_EXAMPLES_SHOWN], scale) for name, x in sets.items())
        return pictures.cards(pictures.by_channel(*groups)).grid()


def resized(x: np.ndarray, latent_shape: Shape) -> np.ndarray:
    """Shrinks a batch to `sides_for` and enlarges it again, by antialiased cubic interpolation.

    A missing value first takes that of the nearest in its channel, so it darkens no neighbour.
    """
    whole = filled(x, 0)
    small = (len(x), *sides_for(x.shape[1:], latent_shape), x.shape[-1])
    return np.asarray(jax.image.resize(jax.image.resize(whole, small, "cubic"), x.shape, "cubic"))


def sides_for(shape: Shape, latent_shape: Shape) -> Shape:
    """Returns sides in the latents' proportions that hold no fewer numbers, and few more."""
    grid, numbers = np.array(latent_shape[:-1]), min(math.prod(latent_shape), math.prod(shape))
    sides = np.ones_like(grid)
    while sides.prod() * shape[-1] < numbers:
        sides[np.where(sides < shape[:-1], (sides + 1) / grid, np.inf).argmin()] += 1
    return tuple(sides.tolist())
