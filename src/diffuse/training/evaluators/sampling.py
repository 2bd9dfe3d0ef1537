"""Evaluators that draw samples from a generative model."""

import math
import os
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from kauldron import kd

from diffuse import files, pixels
from diffuse.data import Dataset
from diffuse.errors import UserError
from diffuse.models import loading, serialising
from diffuse.models.labels import Labels
from diffuse.models.model import Model
from diffuse.pretrained.extractors import open_extractor
from diffuse.progress import say
from diffuse.scores import extraction, neighbours, reference, requirements, scoring
from diffuse.scores.statistics import Statistics
from diffuse.training import hosts
from diffuse.training.evaluators.base import Evaluator, Result


class SamplingEvaluator(Evaluator):
    """Samples with the model's own sampler.

    Attributes:
        guide: A run folder or model to guide away from (autoguidance). It may be this run.
        guide_step: The guide's checkpoint.
        guide_scale: The guidance away from the guide. It replaces the sampler's own scale.
    """

    num_samples: int
    seed: int = 0
    batch_size: int | None = None
    guide: str | None = None
    guide_step: int | None = None
    guide_scale: float = 2.0

    def settings(self) -> dict[str, Any]:
        sampler = serialising.describe(self.base_cfg.model.sampler)
        return {k: v for k, v in super().settings().items() if k != "batch_size"} | {
            "sampler": sampler
        }

    def check(self) -> None:
        super().check()
        if self.num_samples < 2:
            raise UserError(f"{self.name} needs at least 2 samples, not {self.num_samples}.")

    def smoke_test(self) -> Self:
        batch_size = 2 * jax.local_device_count()
        return self.replace(num_samples=8, batch_size=batch_size, ema=None, guide=None)

    def model(self, state: kd.train.TrainState, step: int) -> Model:
        return self.base_cfg.model.trained(self.params(state, step))

    def images(self, model: Model, labels: Labels = None) -> Iterator[np.ndarray]:
        guide = loading.load(self.guide, step=self.guide_step) if self.guide else None
        sampler = model.sampler(guidance=self.guide_scale if guide else None)
        batches = model.batches(
            self.num_samples,
            labels,
            self.seed,
            sampler=sampler,
            guide=guide,
            batch_size=self.batch_size,
            share=(jax.process_index(), jax.process_count()),
        )
        yield from hosts.in_turn(model.to_images(batch.x) for batch in batches)

    def reference(self, spec: str | None) -> Dataset | Statistics:
        """Opens the real images: the training data, unless `spec` names others."""
        if spec is None:
            return self._own_images()
        data = self.base_cfg.train_ds
        height, width, channels = data.info.image_shape
        return reference.open_reference(
            spec, image_size=(height, width), channels=channels, on_error=data.on_error
        )

    def _own_images(self) -> Dataset:
        return self.base_cfg.train_ds.dataset


class Samples(SamplingEvaluator):
    """A picture grid from fixed noise, with a column for each of up to ten classes."""

    num_samples: int = 60

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model = self.model(state, step)
        classes = len(model.class_names)
        shown = np.linspace(0, classes - 1, min(classes, 10)).astype(int).tolist()
        images = np.concatenate(list(self.images(model, shown or None)))
        columns = len(shown) * math.floor(10 / len(shown)) if shown else 10
        return Result({}, pixels.grid(images, columns))


class Scores(SamplingEvaluator):
    """Compares samples with real images.

    Attributes:
        features: `inception`, `dinov2`, `dinov2-small@56`, `pixels`, or a local file or folder.
        metrics: Any of fd, sfid, kid, is, precision, recall, density and coverage.
        real: Images or saved statistics to compare with. By default, the training data.
        held_out: Compares with the data's `val` split, or what `train_ds.hold_out` keeps.
        num_real: Uses at most this many real images.
        labels: `balanced` gives each class in turn, and `random` draws them.
        k: The neighbour that sets the radii of precision, recall, density and coverage.
    """

    num_samples: int = 50_000
    features: str = "inception"
    metrics: tuple[str, ...] = ("fd",)
    real: str | None = None
    num_real: int | None = None
    labels: str = "balanced"
    k: int = 3
    held_out: bool = False

    def settings(self) -> dict[str, Any]:
        data = None if self.real else self._own_images().info.fingerprint
        return super().settings() | {"data": data}

    def check(self) -> None:
        super().check()
        requirements.check_request(self.metrics, self.k)
        if self.labels not in ("balanced", "random"):
            raise UserError(f"labels is {self.labels!r}. It must be 'balanced' or 'random'.")
        if self.held_out:
            if self.real:
                raise UserError(f"{self.name} has both `real` and `held_out`. Set only one.")
            self._own_images()
        # Weights at a path need be there only when a score is asked for.
        if os.sep not in self.features or files.absolute(self.features).exists():
            open_extractor(self.features)

    def smoke_test(self) -> Self:
        offline = tuple(name for name in self.metrics if name not in ("sfid", "is")) or ("fd",)
        small = super().smoke_test()
        has_pixels = "image" in self.base_cfg.train_ds.info.fields
        real = None if has_pixels else _synthetic(self.base_cfg.train_ds.info.image_shape)
        return small.replace(
            features="pixels", metrics=offline, real=real, held_out=False, num_real=8, k=3
        )

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model, labels = self.model(state, step), None
        if self.labels == "random" and model.class_names:
            random = np.random.default_rng(self.seed)
            labels = random.integers(len(model.class_names), size=self.num_samples).tolist()
        scores = scoring.score(
            self.reference(self.real or None),
            extraction.ImageStream(self.images(model, labels), self.num_samples),
            open_extractor(self.features),
            metrics=self.metrics,
            k=self.k,
            real_count=self.num_real,
        )
        for warning in scores.warnings:
            say(f"warning: {warning}")
        chosen = self.labels if model.class_names else "none"
        return Result(scores.scalars, notes={"features": str(scores.provenance), "labels": chosen})

    def _own_images(self) -> Dataset:
        return self.base_cfg.train_ds.held_out if self.held_out else super()._own_images()


class Memorisation(SamplingEvaluator):
    """Shows samples beside their nearest training images, and gives the share of near copies.

    Attributes:
        real: The training images, if the training data holds only their latents.
    """

    num_samples: int = 256
    real: str | None = None

    def smoke_test(self) -> Self:
        # A search through all of a large data set would not be small.
        real = _synthetic(self.base_cfg.train_ds.info.image_shape)
        return super().smoke_test().replace(real=real)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        training = self.reference(self.real)
        if not isinstance(training, Dataset):
            raise UserError(f"{self.real} holds statistics. Memorisation needs the images.")
        extraction.check_has_pixels(training)
        images = np.concatenate(list(self.images(self.model(state, step))))
        found = neighbours.memorisation(images, training)
        return Result({"near_copy_share": found.share}, found.picture)


def _synthetic(shape: tuple[int, int, int]) -> str:
    return "synthetic:{}x{}x{}:0".format(*shape)
