"""Shows how well an RAE decoder redraws images."""

from typing import Self

import numpy as np
from kauldron import kd

from diffuse import pixels
from diffuse.errors import UserError
from diffuse.models import rae, weights
from diffuse.training.evaluator import Evaluator, Result

_BATCH_SIZE, _PAIRS_SHOWN = 32, 30


class Reconstructions(Evaluator):
    """The PSNR of images that are not trained on, and a grid of some beside their redrawings.

    It reads the data's `val` split, or the examples that `train_ds.hold_out` keeps.
    """

    num_examples: int = 256

    def check(self) -> None:
        super().check()
        if self.num_examples < 1:
            raise UserError(f"{self.name} needs at least one example, not {self.num_examples}.")
        _ = self.base_cfg.train_ds.held_out

    def smoke_test(self) -> Self:
        return self.replace(num_examples=2, ema=None)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        data, network = self.base_cfg.train_ds, self.base_cfg.model.description.network
        params, held_out = self.params(state, step)[weights.NETWORK], data.held_out
        count = min(self.num_examples, len(held_out))
        rows = np.arange(count) * len(held_out) // count
        squared_error = 0.0
        pairs: list[np.ndarray] = []
        for start in range(0, count, _BATCH_SIZE):
            images = held_out.read(rows[start : start + _BATCH_SIZE], fields=["image"])["image"]
            drawn = pixels.to_bytes(rae.draw(network, params, data.encoding.teacher(images)))
            squared_error += np.square(drawn - images.astype(np.float64)).mean(axis=(1, 2, 3)).sum()
            pairs.extend(np.stack([images, drawn], axis=1)[: _PAIRS_SHOWN - len(pairs)])
        psnr = 10 * np.log10(255**2 * count / squared_error)
        return Result({"psnr": float(psnr)}, pixels.grid(np.concatenate(pairs), columns=10))
