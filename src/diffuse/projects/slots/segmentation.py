"""Scores and shows how a slot autoencoder segments images into objects."""

import jax
import numpy as np
from kauldron import kd

from diffuse import pixels
from diffuse.data.dataset import OWN_MASKS
from diffuse.models import weights
from diffuse.projects.slots.discovery import SlotsDescription
from diffuse.training.evaluators.base import Result, check_finite
from diffuse.training.evaluators.held_out import HeldOutEvaluator
from diffuse.utils.progress import say

_ROWS_SHOWN, _SMALLEST_SIDE_SHOWN = 8, 64
_decompose = jax.jit(SlotsDescription.decompose, static_argnums=0)


class Segmentation(HeldOutEvaluator):
    """`fg_ari` and `mse` on held-out images, and rows of input, reconstruction and slot masks.

    Data with no ground-truth masks gets no `fg_ari`.

    Attributes:
        seed: Decides where the slots start.
    """

    num_examples: int = 1024
    seed: int = 0

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model, params = self.base_cfg.model.description, self.params(state, step)[weights.NETWORK]
        held_out = self.base_cfg.train_ds.held_out
        has_masks = held_out.info.masks == OWN_MASKS
        if not has_masks:
            say(f"note: {held_out.info.name} has no masks, so {self.name} gives no fg_ari.")
        scores: dict[str, list[float]] = {"fg_ari": [], "mse": []}
        for start, batch in self._batches(["image", "mask"] if has_masks else ["image"]):
            key = jax.random.fold_in(jax.random.key(self.seed), start)
            output = jax.device_get(_decompose(model, params, batch["image"], key))
            check_finite(output.reconstruction, "reconstructions")
            errors = np.square(output.reconstruction - batch["image"] / 255)
            scores["mse"].extend(errors.mean(axis=(1, 2, 3)))
            if has_masks:
                scores["fg_ari"].extend(map(foreground_ari, batch["mask"], output.masks.argmax(1)))
            if not start:
                picture = _picture(batch["image"], output.reconstruction, output.masks)
        return Result({name: float(np.mean(s)) for name, s in scores.items() if s}, picture)


def foreground_ari(true: np.ndarray, predicted: np.ndarray) -> float:
    """The adjusted Rand index of one image, over the pixels whose true id is not 0."""
    from sklearn.metrics import adjusted_rand_score  # Slow to import.

    return float(adjusted_rand_score(true[true != 0], predicted[true != 0]))


def _picture(images: np.ndarray, reconstructions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    greys = masks[..., None].repeat(images.shape[-1], axis=-1)
    outputs = pixels.to_bytes(2 * np.concatenate([reconstructions[:, None], greys], axis=1) - 1)
    tiles = np.concatenate([images[:, None], outputs], axis=1)[:_ROWS_SHOWN]
    zoom = -(-_SMALLEST_SIDE_SHOWN // min(images.shape[1:3]))
    enlarged = np.concatenate(tiles).repeat(zoom, axis=1).repeat(zoom, axis=2)
    return pixels.grid(enlarged, columns=tiles.shape[1], gap=2)
