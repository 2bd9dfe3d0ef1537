"""Shows how well an RAE decoder redraws images."""

import numpy as np
from kauldron import kd

from diffuse import pixels
from diffuse.models import rae, weights
from diffuse.training.evaluators.base import Result, check_finite
from diffuse.training.evaluators.held_out import HeldOutEvaluator

_PAIRS_SHOWN = 30


class Reconstructions(HeldOutEvaluator):
    """The PSNR of images that are not trained on, and a grid of some beside their redrawings.

    It reads the data's `val` split, or the examples that `train_ds.hold_out` keeps.
    """

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        data, network = self.base_cfg.train_ds, self.base_cfg.model.description.network
        params = self.params(state, step)[weights.NETWORK]
        squared_error, count = 0.0, 0
        pairs: list[np.ndarray] = []
        for _, batch in self._batches(["image"]):
            images = batch["image"]
            count += len(images)
            redrawn = rae.draw(network, params, data.encoding.teacher(images))
            check_finite(redrawn, "reconstructions")
            drawn = pixels.to_bytes(redrawn)
            squared_error += np.square(drawn - images.astype(np.float64)).mean(axis=(1, 2, 3)).sum()
            pairs.extend(np.stack([images, drawn], axis=1)[: _PAIRS_SHOWN - len(pairs)])
        psnr = 10 * np.log10(255**2 * count / squared_error)
        return Result({"psnr": float(psnr)}, pixels.grid(np.concatenate(pairs), columns=10))
