"""`model.json`: all that sampling needs besides the weights."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from diffuse import kinds, migrations
from diffuse.conditions.protocol import Condition, null_of, role_of
from diffuse.conditions.text import BUNDLED_ENCODER
from diffuse.diffusion.codecs import Codec, Fitted, Pixels, Shape, Standardised, is_float, is_latent
from diffuse.diffusion.consistency import Consistency
from diffuse.diffusion.network import (
    AUGMENTATION,
    CLASS,
    MISSING,
    Conditions,
    Labels,
    Network,
    Output,
    Role,
    as_mapping,
    guidance_in,
    missing_in,
)
from diffuse.diffusion.objectives import Objective
from diffuse.diffusion.process import CorruptionProcess
from diffuse.diffusion.sampling import Sampler
from diffuse.errors import UserError, suggest
from diffuse.models import serialising
from diffuse.models.locating import BUNDLED_CODEC, locate
from diffuse.models.missing import MissingValues
from diffuse.nn.protocol import traits_of
from diffuse.pictures import Scale
from diffuse.pretrained import pinning
from diffuse.runs import descriptions, modules
from diffuse.runs.descriptions import FILENAME
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

FORMAT_VERSION = 3
ADAPTERS = "adapters"
"""The key under which a run of adapters records its base."""
_TASK = "generation"
_HEADS = "prediction", "variance", "auxiliary"


@dataclasses.dataclass(frozen=True)
class OwnObjective:
    """Names an objective from outside diffuse, whose code the trained model does not need."""

    name: str


@dataclasses.dataclass(frozen=True)
class Description:
    """A generative model without its weights.

    Attributes:
        image_shape: Of one example of any `kind`. The codec gives the shape that the network sees.
        class_names: Empty if the model is unconditional.
        sampler: The defaults for sampling.
        pixel_margin: How far outside [-1, 1] black and white lay in training.
        conditions: What it is conditioned on besides its class.
        any_size: Whether `image_shape` is only a default, which start noise may overrule. So it is
            for an imported checkpoint that does not record its size.
        objective: What trained it, if that is known.
        missing: Set if its training data had NaN.
    """

    network: nn.Module
    process: CorruptionProcess
    image_shape: Shape
    class_names: tuple[str, ...] = ()
    codec: Codec = Pixels()
    sampler: Sampler = Sampler()
    pixel_margin: float = 0.0
    conditions: tuple[Condition, ...] = ()
    any_size: bool = False
    objective: Objective | OwnObjective | None = dataclasses.field(default=None, compare=False)
    kind: kinds.Kind = kinds.Image()
    missing: MissingValues | None = None

    @property
    def shape(self) -> Shape:
        """The shape of one example in the model's space."""
        return self.codec.latent_shape(self.image_shape)

    @property
    def image_size(self) -> Shape | None:
        """The height and width. Other kinds of example are never resized, and have none."""
        return self.image_shape[:-1] if self.is_image else None

    @property
    def size_for_data(self) -> Shape | None:
        """What other data is resized to, but for floats. The configs of stored runs name it."""
        return None if self.is_float else self.image_size

    @property
    def channels(self) -> int:
        return self.image_shape[-1]

    @property
    def is_float(self) -> bool:
        """Whether its examples are float32 in the data's own units, and not bytes."""
        return is_float(self.codec)

    @property
    def is_latent(self) -> bool:
        return is_latent(self.codec)

    @property
    def is_image(self) -> bool:
        return isinstance(self.kind, kinds.Image)

    @property
    def scale(self) -> Scale | None:
        """The statistics of a float model's channels."""
        if isinstance(codec := self.codec, Fitted):
            return codec.data_scale()
        return Scale(codec.mean, codec.std) if isinstance(codec, Standardised) else None

    @property
    def nulls(self) -> dict[str, Any]:
        """What stands for no label, or for each condition when it is left out."""
        return self.labels(len(self.class_names), {c.name: null_of(c) for c in self.conditions})

    @property
    def droppable(self) -> tuple[str, ...]:
        """The conditions that it was also trained without, by name."""
        has_null_class = bool(self.class_names) and self.network.null_class
        return (CLASS,) * has_null_class + tuple(c.name for c in self.conditions if c.dropout)

    def refuse_if_distilled(self, use: str) -> None:
        """A student predicts where a long step lands, and not the data's mean given the noise."""
        if isinstance(self.objective, Consistency):
            raise UserError(
                f"This model was distilled to jump to a sample, and is no denoiser, so {use} has "
                "no meaning for it. Use its teacher."
            )

    @property
    def roles(self) -> dict[str, Role]:
        """Where the network takes each condition."""
        roles = {c.name: role_of(c, len(self.image_shape)) for c in self.conditions}
        return roles | {MISSING: "input"} if self._is_told_of_gaps else roles

    @property
    def condition_shapes(self) -> dict[str, Shape]:
        """The shape of all that the network takes in one of those roles."""
        shapes = {condition.name: condition.encoded_shape() for condition in self.conditions}
        return shapes | {MISSING: self.shape} if self._is_told_of_gaps else shapes

    @property
    def never_observed(self) -> np.ndarray:
        """Marks the places in an example at which the training data never had a value."""
        return (self.missing or MissingValues()).never_observed(self.image_shape)

    @property
    def _is_told_of_gaps(self) -> bool:
        return bool(self.missing) and traits_of(self.network).takes_conditions

    def sized_for(self, noise_shape: tuple[int, ...]) -> Self:
        """Returns the model at the size of such NHWC noise, if its size is open."""
        if not self.any_size or len(noise_shape) != 4 or 0 in noise_shape:
            return self
        factor, (_, rows, columns, _) = self.image_shape[0] // self.shape[0], noise_shape
        image_shape = rows * factor, columns * factor, self.channels
        return dataclasses.replace(self, image_shape=image_shape)

    def labels(self, classes: Any, encoded: Mapping[str, Any]) -> dict[str, Any]:
        """Joins classes and encoded conditions. With neither, the classes are zeros."""
        return {**encoded, CLASS: classes} if self.class_names or not encoded else dict(encoded)

    def blank_labels(self) -> dict[str, Any]:
        """Returns the labels of one example, for tracing."""
        blank = {c.name: jnp.asarray(null_of(c))[None] for c in self.conditions}
        return self.labels(jnp.zeros(1, jnp.int32), blank)

    def init_params(self, key: jax.Array) -> Params:
        """Returns new weights. Under `jax.eval_shape` it gives their shapes at no cost."""
        x = jnp.zeros((1, *self.shape))
        labels = self._for_network(self.blank_labels(), self._gaps(x, {}))
        return self.network.init(key, x, jnp.zeros(1), labels)["params"]

    def bind(self, params: Params, dropout_key: jax.Array | None = None) -> Network:
        """Returns the network with these weights; in training mode if given a key."""

        def network(
            x: jax.Array, time: jax.Array, labels: Labels, span: jax.Array | None = None
        ) -> Output:
            if span is not None and not traits_of(self.network).few_step:
                raise UserError(
                    "MeanFlow and the flow_map solver ask for the average velocity over a step, "
                    "and this network knows only single times. Choose another solver or "
                    "objective, or train a DiT with few_step=True."
                )
            self._check_inputs(labels, is_training=dropout_key is not None)
            gaps = self._gaps(x, labels)
            x, labels = _emptied(x, gaps), self._for_network(labels, gaps)
            inputs = (x, time, labels) if span is None else (x, time, labels, span)
            rngs = None if dropout_key is None else {"dropout": dropout_key}
            output: Any = self.network.apply(
                {"params": params}, *inputs, train=bool(rngs), rngs=rngs
            )
            shape = self.process.output_shape(x.shape)
            if isinstance(output, jax.Array) or output.prediction.shape != shape:
                raise UserError(
                    f"The network {type(self.network).__name__} must return "
                    f"diffusion.Output(prediction), of shape {shape}."
                )
            # No objective then has a gradient in a gap, even one that knows nothing of them.
            heads = {k: _emptied(getattr(output, k), gaps) for k in _HEADS if gaps is not None}
            return output._replace(**heads) if heads else output

        return network

    def _gaps(self, x: jax.Array, labels: Labels) -> jax.Array | None:
        if not self.missing:
            return None
        given, codec = missing_in(labels), self.codec
        never = codec.unused_latents() if isinstance(codec, Fitted) else self.never_observed
        return jnp.broadcast_to(never | (False if given is None else given), x.shape)

    def _for_network(self, labels: Labels, gaps: jax.Array | None) -> Labels:
        """A network that takes only a class gets a bare array."""
        if gaps is not None:
            labels = {name: x for name, x in as_mapping(labels).items() if name != MISSING}
            labels |= {MISSING: gaps.astype(jnp.float32)} if self._is_told_of_gaps else {}
        if not isinstance(labels, dict):
            return labels
        return labels[CLASS] if labels.keys() == {CLASS} else Conditions(labels, self.roles)

    def _check_inputs(self, labels: Labels, is_training: bool) -> None:
        traits = traits_of(self.network)
        if AUGMENTATION in as_mapping(labels) and not traits.takes_augmentation:
            raise UserError(
                "Augmented tells the network how it warped each example, and this one does not "
                "take that. Set model.network.augmentation_input=True."
            )
        is_given, takes_it = guidance_in(labels) is not None, traits.takes_guidance
        if is_given and not takes_it:
            raise UserError(
                "ImprovedMeanFlow gives the network its guidance, and this one does not take it. "
                "Choose another objective, or train a DiT with guidance_input=True."
            )
        if is_training and takes_it and not is_given:
            raise UserError(
                "This network takes its guidance as an input, and this objective would not train "
                "that. Use ImprovedMeanFlow; to fine-tune, --cfg=finetune:imf."
            )

    def to_json(self) -> Json:
        """It opens any text encoder and autoencoder, for their hashes."""
        pinned = tuple(condition.pinned() for condition in self.conditions)
        codec, objective = pinning.pinned(self.codec, download=False), _storable(self.objective)
        stored = dataclasses.replace(self, codec=codec, conditions=pinned, objective=objective)
        return as_record(stored, _TASK)

    @classmethod
    def read(
        cls, folder: epath.Path, step: int | None = None, *, allow_imports: bool = False
    ) -> Self:
        """Returns what the weights of that step, or the newest, were trained under."""
        record = read_record(folder, _TASK, step)
        home = folder
        if adapters := record.pop(ADAPTERS, None):  # What travels with a model is in its base.
            with contextlib.suppress(UserError):  # Loading says what to do about a lost base.
                home = locate(adapters["base"]["source"], adapters["base"].get("revision"))
        if (
            isinstance(codec := record.get("codec"), dict)
            and codec.get("source") == f"./{BUNDLED_CODEC}"
        ):
            codec["source"] = os.fspath(home / BUNDLED_CODEC)
        for condition in record["conditions"] if (home / BUNDLED_ENCODER).exists() else ():
            if condition.get("type") == "text":
                condition["encoder"] = os.fspath(home / BUNDLED_ENCODER)
        copies = modules.read(descriptions.folder(folder, step)) if allow_imports else {}
        with modules.imported(modules.needed(modules.named_in(record), copies)):
            return cls(**built_fields(cls, record, folder, allow_imports))


def _emptied(values: Any, gaps: jax.Array | None) -> Any:
    return values if values is None or gaps is None else jnp.where(gaps, 0, values)


def _storable(objective: Any) -> Any:
    with contextlib.suppress(UserError):
        if not modules.named_in(serialising.describe(objective)):
            return objective
    return OwnObjective(type(objective).__qualname__)


def as_record(described: Any, task: str) -> Json:
    """Returns the `model.json` that holds a dataclass's fields."""
    fields = serialising.describe(described)
    del fields["type"]
    return {"format_version": FORMAT_VERSION, "task": task, **fields}


def built_fields(
    kind: type, record: Json, folder: epath.Path, allow_imports: bool = False
) -> dict[str, Any]:
    """Undoes `as_record`, for a dataclass of that kind."""
    names = [field.name for field in dataclasses.fields(kind)]
    if missing := [name for name in names if name not in record]:
        raise UserError(f"{folder / FILENAME} lacks {missing[0]!r}. Repair or restore it.")
    for key in sorted(record.keys() - {"format_version", "task", *names}):
        raise UserError(f"Nothing reads {key!r} in {folder / FILENAME}. {suggest(key, names)}")
    return {name: serialising.build(record[name], allow_imports=allow_imports) for name in names}


def read_record(folder: epath.Path, task: str | None = None, step: int | None = None) -> Json:
    """Reads the `model.json` of a folder, which must describe a model for any `task` given."""
    path = descriptions.folder(folder, step) / FILENAME
    if not path.exists():
        raise UserError(
            f"{folder} has no {FILENAME}. Give a run folder, or a folder made by "
            "`diffuse export` or `diffuse import`."
        )
    record = files.read_json(path)
    files.check_format_version(record, FORMAT_VERSION, path)
    if task not in (None, record.get("task")):
        raise UserError(f"{folder} holds a model for {record.get('task')}, not for {task}.")
    return migrations.model(record)
