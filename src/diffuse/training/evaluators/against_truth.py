"""Evaluators that compare samples with the held-out examples whose conditions they were given."""

from collections.abc import Iterator

import numpy as np
from kauldron import kd

from diffuse.conditions import KnownPixels
from diffuse.errors import UserError
from diffuse.scores import spectra
from diffuse.scores.fidelity import FidelityStream
from diffuse.training.evaluators.base import Result
from diffuse.training.evaluators.sampling import SamplingEvaluator
from diffuse.utils.progress import say

_READ_AT_ONCE = 32


class _AgainstTruth(SamplingEvaluator):
    num_samples: int = 256

    @property
    def draws_examples(self) -> bool:
        return True

    def compare(self, samples: Iterator[np.ndarray]) -> Result:
        raise NotImplementedError

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        if "image" not in (info := self.asked.examples.info).fields:
            say(f"note: {info.name} holds latents and no pixels, so {self.name} skips it.")
            return Result({})
        result = self.compare(self.images(self.model(state, step)))
        return result._replace(notes=self.example_notes)

    def _truths(self) -> Iterator[np.ndarray]:
        rows = np.arange(self.num_samples)
        return map(self.asked.truth_at, np.split(rows, rows[_READ_AT_ONCE::_READ_AT_ONCE]))


class Fidelity(_AgainstTruth):
    """`psnr` and `ssim` of samples against their held-out truths.

    Floats are scaled by the truths' range in each channel. Inpainting copies the known pixels, so
    it also gets `psnr_hidden`, of the other pixels alone, and `hidden_fraction`.
    """

    def check(self) -> None:
        super().check()
        if not self.base_cfg.model.conditions:
            raise UserError(
                f"{self.name} compares a sample with the image that its conditions came from, and "
                "this model has no conditions. Remove it from cfg.evals."
            )

    def compare(self, samples: Iterator[np.ndarray]) -> Result:
        stream = FidelityStream(*self._range()) if self.scale else FidelityStream(0, 255)
        inpaints, done = any(isinstance(c, KnownPixels) for c in self.asked.model.conditions), 0
        for batch in samples:
            rows, done = done + np.arange(len(batch)), done + len(batch)
            hidden = self.asked.inputs_at(rows)["mask"] if inpaints else None
            stream.add(batch, self.asked.truth_at(rows), hidden)
        return Result(stream.result())

    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        ends = np.array([[x.min(axis=(0, 1, 2)), x.max(axis=(0, 1, 2))] for x in self._truths()])
        return ends.min(axis=(0, 1)), ends.max(axis=(0, 1))


class Spectra(_AgainstTruth):
    """Plots each channel's value histogram and radial power spectrum beside the held-out data's.

    It gives `histogram_error` and `spectrum_error`, and for each channel those and `std_ratio`.
    """

    def compare(self, samples: Iterator[np.ndarray]) -> Result:
        scale = self.scale or spectra.scale_of(self.asked.examples)
        real, fake = (spectra.Summary.of(side, scale) for side in (self._truths(), samples))
        errors = spectra.errors(real, fake)
        scalars = {name: float(values.mean()) for name, values in errors.items()}
        for name, values in (errors | {"std_ratio": fake.std / real.std}).items():
            scalars |= {f"{name}_{channel}": float(x) for channel, x in enumerate(values)}
        return Result(scalars, spectra.picture(real, fake))
