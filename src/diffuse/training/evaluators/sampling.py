"""Evaluators that draw samples from a generative model."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np
from kauldron import kd

from diffuse import captioning, pictures, pixels
from diffuse.data import Dataset, MissingSplitError
from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.models import loading, serialising, weights
from diffuse.models.labels import GivenLabels
from diffuse.models.model import Drawn, Model
from diffuse.models.sample_request import SampleRequest, ask, routed
from diffuse.pretrained import download
from diffuse.pretrained.extractors import Extractor, open_extractor
from diffuse.runs import checksums, descriptions, layout
from diffuse.scores import comparability, extraction, neighbours, requirements, scoring
from diffuse.scores.reference import Reading, Reference, open_reference, open_side, optional_split
from diffuse.scores.statistics import Statistics
from diffuse.training import hosts
from diffuse.training.evaluators.base import Evaluator, Result
from diffuse.training.evaluators.examples import DataRequest
from diffuse.utils import files
from diffuse.utils.progress import say, warn
from diffuse.utils.trees import Json


class SamplingEvaluator(Evaluator):
    """Samples with the model's own sampler.

    A model with conditions takes them, and its labels, from the same held-out examples each time.

    Attributes:
        guide: A run folder or model to guide away from (autoguidance). It may be this run.
        guide_step: The guide's checkpoint.
        guide_scale: The guidance away from the guide. It replaces the sampler's own scale.
        most_steps: Takes at most this many solver steps, where the sampler has more.
    """

    num_samples: int
    seed: int = 0
    batch_size: int | None = None
    guide: str | None = None
    guide_step: int | None = None
    guide_scale: float = 2.0
    most_steps: int | None = None

    def settings(self) -> Json:
        sampler = serialising.describe(self.base_cfg.model.sampler)
        unsaid = "batch_size", "most_steps"
        own = {k: v for k, v in super().settings().items() if k not in unsaid}
        return own | {"sampler": sampler | {"steps": self._steps(sampler["steps"])}}

    def fingerprints(self, step: int) -> dict[str, str]:
        found = super().fingerprints(step)
        if self.guide:
            with contextlib.suppress(UserError):
                found |= _guide_fingerprint(self.guide, self.guide_step)
        if self.draws_examples:
            found["examples"] = self._examples[1].info.fingerprint
        return found

    @property
    def draws_examples(self) -> bool:
        """Whether each sample takes the class and the conditions of an example."""
        return bool(self.base_cfg.model.conditions)

    @property
    def example_notes(self) -> dict[str, str]:
        """Says in a row which examples those were."""
        if not self.draws_examples:
            return {}
        split, examples = self._examples
        repeats = ", repeated" * (len(examples) < self.num_samples)
        return {"examples": f"{len(examples)} {split}{repeats}"}

    @functools.cached_property
    def asked(self) -> DataRequest:
        data, (split, examples) = self.base_cfg.train_ds, self._examples
        if split == "train":
            say(
                f"note: {data.source} has no validation split, so {self.name} uses training "
                "examples, which flatters the model. Set train_ds.hold_out to keep some out."
            )
        return DataRequest.of(self.base_cfg.model.description, examples, data.encoding)

    @property
    def scale(self) -> pictures.Scale | None:
        """The statistics of a float model's channels."""
        return self.base_cfg.model.description.scale

    def check(self) -> None:
        super().check()
        if self.num_samples < 2:
            raise UserError(f"{self.name} needs at least 2 samples, not {self.num_samples}.")
        if self.draws_examples:
            _ = self._examples

    def smoke_test(self) -> Self:
        batch_size = 2 * jax.local_device_count()
        return self.replace(
            num_samples=8, batch_size=batch_size, ema=None, guide=None, most_steps=4
        )

    def model(self, state: kd.train.TrainState, step: int) -> Model:
        return self.base_cfg.model.trained(self.params(state, step))

    def images(
        self, model: Model, labels: GivenLabels | SampleRequest = None
    ) -> Iterator[np.ndarray]:
        guide = loading.load(self.guide, step=self.guide_step) if self.guide else None
        steps = self._steps(model.description.sampler.steps)
        sampler = model.sampler(steps=steps, guidance=self.guide_scale if guide else None)
        batches = model.batches(
            self.num_samples,
            self.asked if self.draws_examples else labels,
            self.seed,
            sampler=sampler,
            guide=guide,
            batch_size=self.batch_size,
            share=(jax.process_index(), jax.process_count()),
        )
        for images in hosts.in_turn(_images_or_error(model, batch) for batch in batches):
            if isinstance(images, UserError):
                raise images
            yield images

    def reference(self, spec: str | None) -> Dataset | Statistics:
        """Opens the real images: the training data, unless `spec` names others."""
        return open_side(spec, **self._reading) if spec else self.base_cfg.train_ds.dataset

    def _steps(self, asked: int) -> int:
        return min(asked, self.most_steps or asked)

    @functools.cached_property
    def _examples(self) -> tuple[str, Dataset]:
        data = self.base_cfg.train_ds
        try:
            split, found = "held_out", data.held_out
        except UserError as error:
            if not isinstance(error.__cause__, MissingSplitError):
                raise
            split, found = "train", data.dataset
        return split, found.subset(extraction.choose(len(found), self.num_samples))

    @property
    def _reading(self) -> Reading:
        data = self.base_cfg.train_ds
        height, width, channels = data.info.image_shape
        size, floats = (height, width), data.info.floats
        return Reading(image_size=size, channels=channels, on_error=data.on_error, floats=floats)


class Samples(SamplingEvaluator):
    """A picture grid from fixed noise, with a column for each of up to ten classes.

    With conditions it shows source, sample and truth. Floats get a column for each channel.

    Attributes:
        show_classes: Writes its class below each image, if the model has classes.
        prompts: What a model of text alone draws, in turn. By default, held-out captions.
    """

    num_samples: int = 60
    show_classes: bool = False
    prompts: tuple[str, ...] = ()

    @property
    def draws_examples(self) -> bool:
        return super().draws_examples and not self.prompts

    def check(self) -> None:
        super().check()
        if self.prompts:
            routed(self.base_cfg.model.description, {"prompt": self.prompts})

    def settings(self) -> Json:
        settings = super().settings()
        return {k: v for k, v in settings.items() if v or k not in ("show_classes", "prompts")}

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model = self.model(state, step)
        if self.draws_examples:
            return Result({}, self._beside_examples(model, step), self.example_notes)
        if self.prompts:
            asked = ask(model.description, None, {"prompt": self.prompts})
            images = np.concatenate(list(self.images(model, asked)))
            return Result(
                {}, self._grid(pictures.columns("sample", images, self.scale), asked, step)
            )
        classes = len(model.class_names)
        shown = np.linspace(0, classes - 1, min(classes, 10)).astype(int).tolist()
        images = np.concatenate(list(self.images(model, shown or None)))
        labels = np.resize(shown, len(images))
        columns = len(shown) * math.floor(10 / len(shown)) if shown else 10
        if self.scale:
            cards = self._cards(pictures.columns("sample", images, self.scale), labels)
            return Result({}, cards.grid(columns if shown else None))
        if self.show_classes and shown:
            images = pixels.with_class_names(images, labels, model.class_names)
        return Result({}, pixels.grid(images, columns))

    def _beside_examples(self, model: Model, step: int) -> np.ndarray:
        asked, rows = self.asked, np.arange(self.num_samples)
        given, sources = asked.inputs_at(rows), []
        for condition in model.description.conditions:
            if (picture := condition.picture(given)) is not None:
                is_alike = "image" in condition.fields and picture.shape[-1] == asked.model.channels
                sources += pictures.columns(
                    condition.name, picture, self.scale if is_alike else None
                )
        drawn = [pictures.columns("sample", np.concatenate(list(self.images(model))), self.scale)]
        if "image" in asked.examples.info.fields:
            drawn.append(pictures.columns("truth", asked.truth_at(rows), self.scale))
        return self._grid([*sources, *pictures.by_channel(*drawn)], asked, step)

    def _grid(self, shown: list[pictures.Column], asked: SampleRequest, step: int) -> np.ndarray:
        """A font cannot draw every prompt, so they also go in a text file beside the picture."""
        rows = np.arange(self.num_samples)
        if (prompts := asked.inputs_at(rows).get("prompt")) is None:
            return self._cards(shown, np.asarray(asked.classes_at(rows))).grid()
        lines = [captioning.on_one_line(prompt) for prompt in prompts]
        if hosts.is_first():
            path = self.writer.picture_path(step).with_suffix(".txt")
            files.write_text(path, "".join(f"{line}\n" for line in lines))
        cards = self._cards(shown, np.asarray(asked.classes_at(rows)), captioning.NARROWEST)
        numbered = [f"{number}. {line}" for number, line in enumerate(lines, 1)]
        return cards._replace(images=captioning.with_captions(cards.images, numbered)).grid()

    def _cards(
        self, shown: list[pictures.Column], labels: np.ndarray, narrowest: int = pixels.NAME_WIDTH
    ) -> pictures.Cards:
        cards, names = pictures.cards(shown, narrowest), self.base_cfg.model.class_names
        return cards.named(labels, names) if self.show_classes and names else cards


class Scores(SamplingEvaluator):
    """Compares samples with real images, and scores other real images in their place.

    Attributes:
        features: `inception`, `dinov2`, `dinov2-small@56`, `pixels`, or a local file or folder.
        metrics: Any of fd, sfid, kid, is, precision, recall, density and coverage.
        real: Images or saved statistics to compare with. By default, the training data.
        held_out: Compares with the data's `val` split, or what `train_ds.hold_out` keeps.
        num_real: Uses at most this many real images.
        labels: `balanced` gives each class in turn, and `random` draws them. Beside other
            conditions, they are the examples' own.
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

    def settings(self) -> Json:
        data = None if self.real else self._own_images().info.fingerprint
        return super().settings() | {"data": data}

    def fingerprints(self, step: int) -> dict[str, str]:
        found = super().fingerprints(step)
        with contextlib.suppress(UserError):
            others = self._reference.other_splits.values()
            found["other_splits"] = digest(*(other.info.fingerprint for other in others))
            found |= {"real": self._reference.fingerprint} if self.real else {}
        with contextlib.suppress(UserError):
            # A name stands for the same weights for ever, and to check would download them.
            if any(files.absolute(p).exists() for p in self.features.rpartition("@")[::2] if p):
                found["features"] = self._extractor.provenance.weights_sha256[:32]
        return found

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
            extractor = open_extractor(self.features)
            if self.scale:
                comparability.check_reads_floats(extractor)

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
            dataclasses.replace(self._reference, count=self.num_real),
            extraction.ImageStream(self.images(model, labels), self.num_samples),
            self._extractor,
            metrics=self.metrics,
            k=self.k,
        )
        for warning in scores.warnings:
            warn(f"{warning}")
        chosen = "examples" if self.draws_examples else self.labels
        notes = {
            "features": str(scores.provenance),
            "labels": chosen if model.class_names else "none",
        }
        return Result(scores.scalars, notes=notes | scores.notes | self.example_notes)

    @functools.cached_property
    def _extractor(self) -> Extractor:
        return open_extractor(self.features)

    @functools.cached_property
    def _reference(self) -> Reference:
        data = self.base_cfg.train_ds
        if self.real:
            return open_reference(self.real, **self._reading)
        if self.held_out:
            return Reference(data.held_out, "held_out", {"train": data.dataset})
        others = optional_split("held_out", lambda: data.held_out)
        return Reference(data.dataset, "train", others or {})

    def _own_images(self) -> Dataset:
        data = self.base_cfg.train_ds
        return data.held_out if self.held_out else data.dataset


class Memorisation(SamplingEvaluator):
    """Shows samples beside their nearest training images, and gives the fraction of near copies.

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

    def smoke_test(self) -> Self:
        # A search through all of a large data set would not be small.
        real = _synthetic(self.base_cfg.train_ds.info.image_shape)
        return super().smoke_test().replace(real=real)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        training = self._training
        images = np.concatenate(list(self.images(self.model(state, step))))
        found = neighbours.memorisation(images, training)
        return Result({"near_copy_share": found.share}, found.picture, self.example_notes)

    @functools.cached_property
    def _training(self) -> Dataset:
        training = self.reference(self.real)
        if not isinstance(training, Dataset):
            raise UserError(f"{self.real} holds statistics. Memorisation needs the images.")
        extraction.check_has_pixels(training)
        return training


def _images_or_error(model: Model, batch: Drawn) -> np.ndarray | UserError:
    """If only one process raised it, the others would wait for that one."""
    try:
        return model.finished(batch)
    except UserError as error:
        return error


def _guide_fingerprint(guide: str, step: int | None) -> dict[str, str]:
    folder = loading.locate(guide)
    if (folder / weights.FILENAME).exists():
        hashes = (download.sha256(folder / n) for n in (weights.FILENAME, descriptions.FILENAME))
        return {"guide": digest(*hashes)}
    step = layout.saved_step(folder) if step is None else step
    if step not in layout.checkpoint_steps(folder):
        return {}
    return {"guide": digest(step, checksums.identity(layout.checkpoint_folder(folder, step)).hex())}


def _synthetic(shape: tuple[int, int, int]) -> str:
    return "synthetic:{}x{}x{}:0".format(*shape)
