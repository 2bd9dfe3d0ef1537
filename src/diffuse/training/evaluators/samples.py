"""The base of the evaluators that sample from a generative model, and the grid of samples."""

import contextlib
import dataclasses
import functools
import io
import math
from collections.abc import Iterator

import jax
import numpy as np
from kauldron import kd

from diffuse import kinds, pictures
from diffuse.conditions.protocol import Arrays
from diffuse.data import Dataset, MissingSplitError
from diffuse.data.dataset import digest
from diffuse.diffusion.sampling import Sampler
from diffuse.errors import UserError
from diffuse.models import loading, serialising, weights
from diffuse.models.evaluation_count import network_evaluations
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

    def counts(self) -> Json:
        model = Model(self.base_cfg.model.description, {})
        count = network_evaluations(
            model.description, self._sampler(model), has_guide=bool(self.guide)
        )
        return {} if count is None else {"nfe": count}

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
        batches = model.batches(
            self.num_samples,
            self.request if self.follows_examples else labels,
            self.seed,
            sampler=self._sampler(model),
            guide=guide,
            batch_size=self.batch_size,
            part=(jax.process_index(), jax.process_count()),
        )
        for images in hosts.in_turn(_images_or_error(model, batch) for batch in batches):
            if isinstance(images, UserError):
                raise images
            yield images

    def _sampler(self, model: Model) -> Sampler:
        return model.sampler(steps=self._steps, guidance=self.guide_scale if self.guide else None)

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
    A kind that plots whole sets, as points do, gets its plot beside the data's.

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
        data = self._data_shown() if kinds.plots_whole_sets(self.kind) else None
        classes = len(model.class_names)
        shown = np.linspace(0, classes - 1, min(classes, _COLUMNS)).astype(int).tolist()
        if self.follows_examples:
            request: SampleRequest = self.request
        elif self.prompts:
            request = make_request(model.description, None, {"prompt": self.prompts})
        else:
            # Beside the data, the classes come in the data's proportions.
            wanted = [label for _, label in data.pairs] if data and classes else shown
            request = make_request(model.description, wanted or None, {})
        samples = np.concatenate(list(self.images(model, request)))
        labels = np.asarray(request.classes_at(np.arange(self.num_samples)))
        whole = self._as_set(samples, labels)
        if kinds.plots_whole_sets(self.kind):
            picture = self.kind.plot(whole, data)
        elif model.description.conditions:
            picture = self._beside_conditions(samples, request, step)
        else:
            picture = self._by_class(samples, labels, len(shown))
        previews = {}
        for suffix in self.kind.previews:
            self.kind.write(content := io.BytesIO(), suffix, whole)
            previews[suffix] = content.getvalue()
        return Result({}, picture, self.example_notes, previews)

    def _as_set(self, examples: np.ndarray, labels: np.ndarray) -> kinds.Examples:
        names = self.base_cfg.model.class_names
        pairs = list(zip(examples, labels.tolist(), strict=True))
        return kinds.Examples(pairs, len(pairs), (*names, "no class") if names else (), self.scale)

    def _data_shown(self) -> kinds.Examples | None:
        data = self.request.examples if self.follows_examples else self.base_cfg.train_ds.dataset
        if "image" not in data.info.fields:
            return None
        # In a random order, so that no class of sorted data is drawn over the others.
        rows = np.random.default_rng(0).permutation(len(data))[: self.num_samples]
        stored = data.read(rows, fields=["image", "label"])
        labels = labels_for(self.base_cfg.model.description, data, stored["label"])
        return self._as_set(stored["image"], labels)

    def _by_class(self, samples: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        shown = self.kind.columns("sample", samples, self.scale)
        cards, names = pictures.cards_of(shown), self.base_cfg.model.class_names
        if shown[0].is_wide:  # There is no room for a column for each class.
            return (cards.named(labels, names) if names else cards).grid()
        cards = self._named(cards, labels)
        if classes:
            return cards.grid(classes * math.floor(_COLUMNS / classes))
        return cards.grid(_COLUMNS if cards.heading is None else None)

    def _beside_conditions(
        self, samples: np.ndarray, request: SampleRequest, step: int
    ) -> np.ndarray:
        rows = np.arange(self.num_samples)
        given, groups = request.inputs_at(rows), [self.kind.columns("sample", samples, self.scale)]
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

    def _condition_columns(self, given: Arrays) -> Iterator[pictures.Column]:
        model = self.base_cfg.model.description
        for condition in model.conditions:
            if (values := condition.picture(given)) is None:
                continue
            is_alike = values.shape[1:] == model.image_shape
            scale = self.scale if is_alike and "image" in condition.fields else None
            if is_alike:
                yield from self.kind.columns(condition.name, values, scale)
            else:
                yield from self.kind.input_columns(condition.name, values)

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
