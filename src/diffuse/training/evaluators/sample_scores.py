"""Evaluators that score samples: against real data, their ground truths or their prompts."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from kauldron import kd

from diffuse.conditions import KnownPixels
from diffuse.data import Dataset
from diffuse.data.dataset import digest, evenly_spaced
from diffuse.errors import UserError
from diffuse.pretrained.features.extractors import Extractor
from diffuse.pretrained.features.siglip import DEFAULT, Siglip
from diffuse.scores import (
    extraction,
    neighbours,
    prompts,
    reference,
    requirements,
    scoring,
    spectra,
)
from diffuse.scores.fidelity import FidelityStream
from diffuse.training.evaluators.base import Result
from diffuse.training.evaluators.samples import SamplingEvaluator
from diffuse.utils import files
from diffuse.utils.progress import say, warn
from diffuse.utils.trees import Json

_READ_AT_ONCE = 32


class Scores(SamplingEvaluator):
    """Compares samples with real examples, and scores other real examples in their place.

    Attributes:
        features: `inception`, `dinov2`, `dinov2-small@56`, `pixels`, or a local file or folder.
            A kind of example other than images chooses its features itself.
        metrics: Any of fd, sfid, kid, is, precision, recall, density, coverage, histogram_error,
            spectrum_error, sliced_wasserstein and c2st. By default the kind's: fd for images.
        real: Data or saved statistics to compare with. By default, the training data.
        held_out: Compares with the data's `val` split, or what `train_ds.hold_out` keeps.
        num_real: Uses at most this many real examples.
        labels: `balanced` cycles through the classes, `random` samples them, and `data` gives each
            its share of the training data. By default `balanced`, but `data` for any metric of
            values. Beside other conditions, they are the examples' labels.
        k: The neighbour that sets the radii of precision, recall, density and coverage.
    """

    num_samples: int = 50_000
    features: str = "inception"
    metrics: tuple[str, ...] | None = None
    real: str | None = None
    num_real: int | None = None
    labels: str | None = None
    k: int = 3
    held_out: bool = False

    def settings(self) -> Json:
        data = None if self.real else self._data().info.fingerprint
        return super().settings() | {"metrics": self._metrics, "labels": self._labels, "data": data}

    def fingerprints(self, step: int) -> dict[str, str]:
        found = super().fingerprints(step)
        with contextlib.suppress(UserError):
            others = self._reference.other_splits.values()
            found["other_splits"] = digest(*(other.info.fingerprint for other in others))
            found |= {"real": self._reference.fingerprint} if self.real else {}
        with contextlib.suppress(UserError):
            # A name stands for the same weights for ever, and to check would download them.
            if any(files.absolute(p).exists() for p in self._features.rpartition("@")[::2] if p):
                found["features"] = self._extractor.provenance.weights_sha256[:32]
        return found

    def check(self) -> None:
        super().check()
        requirements.check_request(self._metrics, self.k, scoring.OF_EXAMPLES)
        if "spectrum_error" in self._metrics:
            spectra.check_has_spectrum(self.base_cfg.train_ds.info.image_shape, "spectrum_error")
        if self._labels not in ("balanced", "random", "data"):
            raise UserError(
                f"labels is {self.labels!r}. It must be 'balanced', 'random' or 'data'."
            )
        if self.held_out and self.real:
            raise UserError(f"{self.name} has both `real` and `held_out`. Set only one.")
        self._data()
        # Weights at a path need be there only when a score is asked for.
        if os.sep not in self._features or files.absolute(self._features).exists():
            extractor = extraction.open_features(self._features)
            if self.scale:
                extractor = extraction.check_reads_floats(extractor)
                requirements.check_extractor(extractor, self._metrics)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model, labels = self.model(state, step), None
        if self.labels == "random" and model.class_names:
            random = np.random.default_rng(self.seed)
            labels = random.integers(len(model.class_names), size=self.num_samples).tolist()
        elif self._labels == "data" and model.class_names:
            data = self.base_cfg.train_ds.dataset
            stored = np.sort(data.read(range(len(data)), fields=["label"])["label"])
            labels = stored[evenly_spaced(self.num_samples, len(stored))].tolist()
        parts = scoring.score_examples(
            dataclasses.replace(self._reference, count=self.num_real),
            lambda: extraction.ImageStream(self.images(model, labels), self.num_samples),
            self._extractor,
            self._metrics,
            self.k,
        )
        scores = functools.reduce(scoring.Comparison.joined, parts)
        chosen = "examples" if self.follows_examples else self._labels
        notes = {"labels": chosen if model.class_names else "none"} | scores.notes
        return _result(scores, notes | self.example_notes)

    @property
    def _metrics(self) -> tuple[str, ...]:
        return self.kind.metrics if self.metrics is None else self.metrics

    @property
    def _labels(self) -> str:
        return self.labels or (
            "data" if set(scoring.OF_VALUES) & set(self._metrics) else "balanced"
        )

    @property
    def _features(self) -> str:
        return self.kind.features or self.features

    @functools.cached_property
    def _extractor(self) -> Extractor:
        return extraction.open_features(self._features)

    @functools.cached_property
    def _reference(self) -> reference.Reference:
        data = self.base_cfg.train_ds
        if self.real:
            return reference.open_reference(self.real, **_options_like(data))
        if self.held_out:
            return reference.Reference(data.held_out, "held_out", {"train": data.dataset})
        others = reference.optional_split("held_out", lambda: data.held_out)
        return reference.Reference(data.dataset, "train", others or {})

    def _data(self) -> Dataset:
        data = self.base_cfg.train_ds
        return data.held_out if self.held_out else data.dataset


class Memorisation(SamplingEvaluator):
    """Shows samples beside their nearest training examples, and gives the fraction of near copies.

    Attributes:
        real: The training images, if the training data holds only their latents.
    """

    num_samples: int = 256
    real: str | None = None

    def fingerprints(self, step: int) -> dict[str, str]:
        found = super().fingerprints(step)
        with contextlib.suppress(UserError):
            found["real" if self.real else "train"] = self._training.info.fingerprint
        return found

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        training = self._training
        samples = np.concatenate(list(self.images(self.model(state, step))))
        others = reference.optional_split("held_out", lambda: self.base_cfg.train_ds.held_out)
        unseen = None if self.real else (others or {}).get("held_out")
        found = neighbours.memorisation(samples, training, unseen=unseen)
        return Result(found.scalars, found.picture, self.example_notes)

    @functools.cached_property
    def _training(self) -> Dataset:
        data = self.base_cfg.train_ds
        found = reference.open_side(self.real, **_options_like(data)) if self.real else data.sliding
        if not isinstance(found, Dataset):
            raise UserError(f"{self.real} holds statistics. Memorisation needs the images.")
        extraction.check_has_pixels(found)
        return found


class _AgainstTruth(SamplingEvaluator):
    """Compares samples with the held-out examples whose conditions they were given."""

    num_samples: int = 256

    @property
    def follows_examples(self) -> bool:
        return True

    def compare(self, samples: Iterator[np.ndarray]) -> Result:
        raise NotImplementedError

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        if "image" not in (info := self.request.examples.info).fields:
            say(f"note: {info.name} holds latents and no pixels, so {self.name} skips it.")
            return Result({})
        result = self.compare(self.images(self.model(state, step)))
        return result._replace(notes=self.example_notes)

    def _truths(self) -> Iterator[np.ndarray]:
        rows = np.arange(self.num_samples)
        return map(self.request.truth_at, np.split(rows, rows[_READ_AT_ONCE::_READ_AT_ONCE]))


class Fidelity(_AgainstTruth):
    """`psnr` and `ssim` of samples against their held-out ground truths.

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
        inpaints, done = any(isinstance(c, KnownPixels) for c in self.request.model.conditions), 0
        for batch in samples:
            rows, done = done + np.arange(len(batch)), done + len(batch)
            hidden = self.request.inputs_at(rows)["mask"] if inpaints else None
            stream.add(batch, self.request.truth_at(rows), hidden)
        return Result(stream.result())

    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        flat = (batch.reshape(-1, batch.shape[-1]) for batch in self._truths())
        # Unlike min and max, these pass over NaN.
        ends = np.concatenate([[np.fmin.reduce(values), np.fmax.reduce(values)] for values in flat])
        low, high = np.nan_to_num([np.fmin.reduce(ends), np.fmax.reduce(ends)])
        return low, high


class Spectra(_AgainstTruth):
    """Plots each channel's value histogram and radial power spectrum beside the held-out data's.

    It gives `histogram_error` and `spectrum_error`, and for each channel those and `std_ratio`.
    The error along each axis, and what training examples score, come with them.
    """

    def check(self) -> None:
        super().check()
        spectra.check_has_spectrum(self.base_cfg.train_ds.info.image_shape, f"evals.{self.name}")

    def compare(self, samples: Iterator[np.ndarray]) -> Result:
        scale = self.scale or spectra.scale_of(self.request.examples)
        real, fake = spectra.summaries(self._truths, samples, scale)
        found = spectra.errors(real, fake, self.kind.axes)
        scalars = {name: float(values.mean()) for name, values in found.items()}
        for name, values in (
            spectra.errors(real, fake) | {"std_ratio": fake.std / real.std}
        ).items():
            scalars |= {f"{name}_{channel}": float(x) for channel, x in enumerate(values)}
        if self._examples[0] == "held_out":
            others = extraction.ImageStream.of(self.base_cfg.train_ds.dataset, self.num_samples)
            pair = spectra.summaries(self._truths, others.batches, scale)
            floor = spectra.errors(*pair, self.kind.axes)
            scalars |= {f"{name}_real": float(values.mean()) for name, values in floor.items()}
        return Result(scalars, spectra.picture(real, fake, names=self.kind.channel_names))


class PromptScore(SamplingEvaluator):
    """`siglip`: the similarity of samples to the held-out captions that were their prompts.

    Beside it are `siglip_real`, of those captions' real images, and `siglip_shuffled`, of samples
    with other samples' captions.

    Attributes:
        siglip: A hub name or a `transformers` folder. With None it samples and scores nothing.
    """

    num_samples: int = 256
    siglip: str | None = DEFAULT

    def fingerprints(self, step: int) -> dict[str, str]:
        found = super().fingerprints(step)
        # A name stands for the same weights for ever, and to check would download them.
        if self._is_local:
            with contextlib.suppress(UserError):
                found["features"] = self._weights_sha256[:32]
        return found

    def check(self) -> None:
        if not any("prompt" in condition.inputs for condition in self.base_cfg.model.conditions):
            raise UserError(
                f"{self.name} compares samples with their prompts, and this model takes none. "
                "Remove it from cfg.evals, or train with --cfg=text."
            )
        super().check()
        prompts.check_images(self.base_cfg.train_ds.info)
        if self._is_local:
            self._open()

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        examples, rows = self.request.examples, np.arange(self.num_samples)
        captions = [self.request.inputs_at(row)["prompt"][0] for row in rows[:, None]]
        fake = prompts.Pairs(self.images(self.model(state, step)), captions)
        if self.siglip is None:
            return Result({"fake_pairs": sum(map(len, fake.captioned()))}, notes=self.example_notes)
        has_pixels = "image" in examples.info.fields
        real = prompts.Pairs.of(examples, captions[: len(examples)]) if has_pixels else None
        return _result(prompts.score_prompts(real, fake, self._open()), self.example_notes)

    @property
    def _is_local(self) -> bool:
        return self.siglip is not None and files.absolute(self.siglip).exists()

    @functools.cached_property
    def _weights_sha256(self) -> str:
        return self._open().provenance.weights_sha256

    def _open(self) -> Siglip:
        """It is not kept, since training needs the memory that its weights would hold."""
        assert self.siglip is not None
        return Siglip(self.siglip, f"evals.{self.name}.siglip")


def _result(scores: scoring.Comparison, notes: dict[str, str]) -> Result:
    for warning in scores.warnings:
        warn(warning)
    notes = {"features": str(scores.provenance or scores.features)} | notes
    return Result(scores.scalars, scores.plot() if scores.plot else None, notes)


def _options_like(data: Any) -> dict[str, Any]:
    """Returns the options that read other data as the training data is read."""
    return reference.options_like(data.info) | {
        "on_error": data.on_error,
        "floats": data.info.floats,
    }
