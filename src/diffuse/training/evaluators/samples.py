"""The base of the evaluators that sample from a generative model, and the grid of samples."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import numpy as np
from kauldron import kd

from diffuse import kinds, pictures
from diffuse.conditions.protocol import Arrays
from diffuse.data import Dataset, MissingSplitError
from diffuse.data.dataset import digest
from diffuse.errors import UserError
from diffuse.models import loading, serialising, weights
from diffuse.models.model import Model, SampleBatch
from diffuse.models.sample_request import GivenLabels, SampleRequest, make_request, routed
from diffuse.pretrained import pinning
from diffuse.runs import checkpoints, descriptions
from diffuse.scores.extraction import choose
from diffuse.training import hosts
from diffuse.training.encoding import Encoding
from diffuse.training.evaluators.base import Evaluator, Result
from diffuse.training.evaluators.held_out import labels_for
from diffuse.utils import files
from diffuse.utils.progress import say
from diffuse.utils.trees import Json

_COLUMNS = 10


@dataclasses.dataclass(frozen=True, eq=False)
class DataRequest(SampleRequest):
    """The classes and conditions of some examples, which repeat and are read a batch at a time."""

    examples: Dataset
    encoding: Encoding

    def inputs_at(self, rows: np.ndarray) -> Arrays:
        fields = {"label", *(field for c in self.model.conditions for field in c.fields)}
        stored = self.examples.read(rows % len(self.examples), fields=sorted(fields))
        # One at a time, so that a random mask follows from its row, whatever the batch size.
        each = [
            self.encoding.inputs({k: v[place, None] for k, v in stored.items()}, 0, int(row))
            for place, row in enumerate(rows)
        ]
        return {name: np.concatenate([one[name] for one in each]) for name in each[0]}

    def truth_at(self, rows: np.ndarray) -> np.ndarray:
        return self.examples.read(rows % len(self.examples), fields=["image"])["image"]


class SamplingEvaluator(Evaluator):
    """Samples with the model's default sampler.

    A model with conditions takes them, and its labels, from the same held-out examples each time.

    Attributes:
        guide: A run folder or model to guide away from (autoguidance). It may be this run.
        guide_step: The guide's checkpoint.
        guide_scale: The guidance away from the guide. It replaces the sampler's scale.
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
        sampler = serialising.describe(self.base_cfg.model.sampler) | {"steps": self._steps}
        left_out = "batch_size", "most_steps"
        settings = {k: v for k, v in super().settings().items() if k not in left_out}
        return settings | {"sampler": sampler}

    def fingerprints(self, step: int) -> dict[str, str]:
        found = super().fingerprints(step)
        if self.guide:
            with contextlib.suppress(UserError):
                found |= _guide_fingerprint(self.guide, self.guide_step)
        if self.follows_examples:
            found["examples"] = self._examples[1].info.fingerprint
        return found

    def check(self) -> None:
        super().check()
        if self.num_samples < 2:
            raise UserError(f"{self.name} needs at least 2 samples, not {self.num_samples}.")
        if self.follows_examples:
            _ = self._examples

    @property
    def follows_examples(self) -> bool:
        """Whether each sample takes the class and the conditions of an example."""
        return bool(self.base_cfg.model.conditions)

    @property
    def example_notes(self) -> dict[str, str]:
        """Says in a row which examples those were."""
        if not self.follows_examples:
            return {}
        split, examples = self._examples
        repeats = ", repeated" * (len(examples) < self.num_samples)
        return {"examples": f"{len(examples)} {split}{repeats}"}

    @functools.cached_property
    def request(self) -> DataRequest:
        data, (split, examples) = self.base_cfg.train_ds, self._examples
        if split == "train":
            say(
                f"note: {data.source} has no validation split, so {self.name} uses training "
                "examples, which flatters the model. Set train_ds.hold_out to keep some out."
            )
        model = self.base_cfg.model.description
        stored = examples.read(range(len(examples)), fields=["label"])["label"]
        classes = labels_for(model, examples, stored).astype(np.int32)
        return DataRequest(model, classes, {}, examples, data.encoding)

    @property
    def kind(self) -> kinds.Kind:
        return self.base_cfg.model.description.kind

    @property
    def scale(self) -> pictures.Scale | None:
        """The statistics of a float model's channels."""
        return self.base_cfg.model.description.scale

    def model(self, state: kd.train.TrainState, step: int) -> Model:
        return self.base_cfg.model.trained(self.params(state, step))

    def images(
        self, model: Model, labels: GivenLabels | SampleRequest = None
    ) -> Iterator[np.ndarray]:
        """Yields the samples in batches, on every process."""
        guide = loading.load(self.guide, step=self.guide_step) if self.guide else None
        sampler = model.sampler(steps=self._steps, guidance=self.guide_scale if guide else None)
        batches = model.batches(
            self.num_samples,
            self.request if self.follows_examples else labels,
            self.seed,
            sampler=sampler,
            guide=guide,
            batch_size=self.batch_size,
            part=(jax.process_index(), jax.process_count()),
        )
        for images in hosts.in_turn(_images_or_error(model, batch) for batch in batches):
            if isinstance(images, UserError):
                raise images
            yield images

    @property
    def _steps(self) -> int:
        steps = self.base_cfg.model.sampler.steps
        return min(steps, self.most_steps or steps)

    @functools.cached_property
    def _examples(self) -> tuple[str, Dataset]:
        data = self.base_cfg.train_ds
        try:
            split, found = "held_out", data.held_out
        except UserError as error:
            if not isinstance(error.__cause__, MissingSplitError):
                raise
            split, found = "train", data.dataset
        return split, found.subset(choose(len(found), self.num_samples))


class Samples(SamplingEvaluator):
    """A grid of samples from fixed noise, with a column for each of up to ten classes.

    With conditions it shows source, sample and truth. Float images get a column for each channel.

    Attributes:
        show_classes: Writes its class below each sample, if the model has classes.
        prompts: For a model of text alone; they repeat. By default, held-out captions.
    """

    num_samples: int = 60
    show_classes: bool = False
    prompts: tuple[str, ...] = ()

    @property
    def follows_examples(self) -> bool:
        return super().follows_examples and not self.prompts

    def check(self) -> None:
        super().check()
        if self.prompts:
            routed(self.base_cfg.model.description, {"prompt": self.prompts})

    def settings(self) -> Json:
        settings = super().settings()
        return {k: v for k, v in settings.items() if v or k not in ("show_classes", "prompts")}

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        model = self.model(state, step)
        if model.description.conditions:
            return Result({}, self._beside_conditions(model, step), self.example_notes)
        classes = len(model.class_names)
        labels = np.linspace(0, classes - 1, min(classes, _COLUMNS)).astype(int).tolist()
        cards = pictures.cards_of(self._sample_columns(model, labels or None))
        cards = self._named(cards, np.resize(labels, self.num_samples))
        if labels:
            return Result({}, cards.grid(len(labels) * math.floor(_COLUMNS / len(labels))))
        return Result({}, cards.grid(_COLUMNS if cards.heading is None else None))

    def _beside_conditions(self, model: Model, step: int) -> np.ndarray:
        if self.prompts:
            request = make_request(model.description, None, {"prompt": self.prompts})
        else:
            request = self.request
        rows = np.arange(self.num_samples)
        given, groups = request.inputs_at(rows), [self._sample_columns(model, request)]
        if isinstance(request, DataRequest) and "image" in request.examples.info.fields:
            groups.append(self.kind.columns("truth", request.truth_at(rows), self.scale))
        shown = [*self._condition_columns(given), *pictures.by_channel(*groups)]
        cards = pictures.cards(shown, for_captions="prompt" in given)
        cards = self._named(cards, np.asarray(request.classes_at(rows)))
        if "prompt" not in given:
            return cards.grid()
        # A font cannot show every prompt, so they also go in a text file beside the picture.
        lines = [pictures.on_one_line(prompt) for prompt in given["prompt"]]
        if hosts.is_first():
            path = self.writer.picture_path(step).with_suffix(".txt")
            files.write_text(path, "".join(f"{line}\n" for line in lines))
        return cards.captioned([f"{n}. {line}" for n, line in enumerate(lines, 1)]).grid()

    def _sample_columns(
        self, model: Model, labels: GivenLabels | SampleRequest
    ) -> list[pictures.Column]:
        samples = np.concatenate(list(self.images(model, labels)))
        return self.kind.columns("sample", samples, self.scale)

    def _condition_columns(self, given: Arrays) -> Iterator[pictures.Column]:
        model = self.base_cfg.model.description
        for condition in model.conditions:
            if (values := condition.picture(given)) is None:
                continue
            is_alike = values.shape[1:] == model.image_shape
            scale = self.scale if is_alike and "image" in condition.fields else None
            if is_alike:
                yield from self.kind.columns(condition.name, values, scale)
            elif values.ndim == 4 and (model.is_image or values.dtype == np.uint8):
                yield from pictures.columns(condition.name, values)
            else:
                yield pictures.heat_map(condition.name, values)

    def _named(self, cards: pictures.Cards, labels: np.ndarray) -> pictures.Cards:
        names = self.base_cfg.model.class_names
        return cards.named(labels, names) if self.show_classes and names else cards


def _images_or_error(model: Model, batch: SampleBatch) -> np.ndarray | UserError:
    """If only one process raised it, the others would wait for that one."""
    try:
        return model.finished(batch)
    except UserError as error:
        return error


def _guide_fingerprint(guide: str, step: int | None) -> dict[str, str]:
    folder = loading.locate(guide)
    if (folder / weights.FILENAME).exists():
        hashes = (
            pinning.digest_file(folder / n) for n in (weights.FILENAME, descriptions.FILENAME)
        )
        return {"guide": digest(*hashes)}
    step = checkpoints.saved_step(folder) if step is None else step
    if step not in checkpoints.checkpoint_steps(folder):
        return {}
    return {
        "guide": digest(
            step, checkpoints.identity(checkpoints.checkpoint_folder(folder, step)).hex()
        )
    }
