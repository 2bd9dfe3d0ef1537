"""The training of any generative method."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from etils import epath

from diffuse import kinds, pixels
from diffuse.conditions import Condition
from diffuse.diffusion import (
    Batch,
    Codec,
    CorruptionProcess,
    Denoising,
    Guidance,
    Objective,
    Pixels,
    Process,
    Sampler,
)
from diffuse.diffusion.guidance import InternalGuidance
from diffuse.diffusion.network import CLASS, MISSING, Network, Output
from diffuse.diffusion.objectives import Losses, example_mean
from diffuse.errors import UserError
from diffuse.models import export, loading, serialising
from diffuse.models.description import Description
from diffuse.models.inference import check_by_shape
from diffuse.models.missing import MissingValues
from diffuse.models.model import Model
from diffuse.models.weights import NETWORK
from diffuse.nn.protocol import check_network, for_vocabulary, traits_of
from diffuse.tasks.protocol import Task, TrainingData
from diffuse.utils.progress import say
from diffuse.utils.trees import Json, Params

_IMITATION_WEIGHT = 0.03


def _can_guide_itself(network: nn.Module) -> bool:
    traits = traits_of(network)
    return traits.auxiliary_head and not traits.few_step


class Generation(nn.Module, Task):
    """Maps a batch to each example's `loss`, and other values to log.

    The trainer fills `kind`, `image_shape`, `class_names`, `codec` and `missing` from the data.

    Attributes:
        pixel_margin: Trains with values of 0 and 255 this far outside [-1, 1]. A sample that misses
            them by less is then clipped to exactly black or white. Latents are left as they are.
        conditions: What the network is conditioned on besides the class, such as a paired image.
    """

    network: nn.Module
    process: CorruptionProcess = Process()
    objective: Objective = Denoising()
    sampler: Sampler = Sampler()
    image_shape: tuple[int, ...] = (0, 0, 0)
    class_names: tuple[str, ...] = ()
    codec: Codec = Pixels()
    pixel_margin: float = 0.0
    conditions: tuple[Condition, ...] = ()
    kind: kinds.Kind = kinds.Image()
    missing: MissingValues | None = None

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        network, examples = self.bound_network(), self.examples(batch)
        total, logs = jnp.zeros(()), dict[str, jax.Array]()
        for objective in self.objectives():
            losses = objective(network, self.process, examples, self.make_rng("default"))
            total, logs = total + losses.loss + self.imitation(losses), logs | losses.logs
        return {"loss": total, **logs}

    @nn.nowrap
    def objectives(self) -> tuple[Objective, ...]:
        """Their losses are summed. The first is the one that `model.json` records."""
        return (self.objective,)

    @nn.nowrap
    def imitation(self, losses: Losses) -> jax.Array | float:
        """An auxiliary head that the objective ignores learns to follow the main one."""
        if not _can_guide_itself(self.network) or "auxiliary_mse" in losses.logs:
            return 0.0
        if isinstance(losses.output, Output) and losses.output.auxiliary is not None:
            main = jax.lax.stop_gradient(losses.output.prediction)
            error = example_mean((losses.output.auxiliary - main) ** 2)
            # The logged loss stays the objective's own.
            return _IMITATION_WEIGHT * (error - jax.lax.stop_gradient(error))
        if self.sampler.internal_guidance.scale != 1:
            raise UserError(
                "Internal guidance needs the objective to return the network's own Output in its "
                "Losses. Return that, or set aux.internal_guidance=1."
            )
        return 0.0

    @nn.nowrap
    def bound_network(self) -> Network:
        """The network stays a pure function of its weights, so objectives can differentiate it."""
        description = self.description
        params = self.param(NETWORK, description.init_params)
        return description.bind(params, self.make_rng("dropout"))

    @nn.nowrap
    def examples(self, batch: Mapping[str, jax.Array]) -> Batch:
        if "latent" in batch:
            data = batch["latent"]
        else:
            data = pixels.to_unit_range(batch["image"], self.pixel_margin)
        encoded = {c.name: batch[f"condition_{c.name}"] for c in self.conditions}
        labels, nulls = self.description.labels(batch["label"], encoded), self.description.nulls
        dropout = {condition.name: condition.dropout for condition in self.conditions}
        if self.missing:
            labels[MISSING], nulls[MISSING], dropout[MISSING] = jnp.isnan(data), False, 0.0
            data = jnp.where(labels[MISSING], 0, data)
        if not dropout:  # An objective that takes only a class gets a bare array.
            return Batch(data, labels[CLASS], nulls[CLASS], batch.get("features"))
        return Batch(data, labels, nulls, batch.get("features"), dropout)

    @property
    def description(self) -> Description:
        network = self.network.clone(parent=None, name=None)
        parts = self.process, self.image_shape, self.class_names, self.codec, self.sampler
        return Description(
            network,
            *parts,
            self.pixel_margin,
            self.conditions,
            objective=self.objectives()[0],
            kind=self.kind,
            missing=self.missing,
        )

    @nn.nowrap
    def declared_conditions(self) -> tuple[Condition, ...]:
        taken = [name for c in self.conditions for name in {c.name, *c.inputs}] + [CLASS, MISSING]
        if len(set(taken)) < len(taken):
            raise UserError("Two of model.conditions have the same name or input. Keep one.")
        for condition in self.conditions:
            if not 0 <= condition.dropout <= 1:
                raise UserError(f"A dropout is a fraction from 0 to 1, not {condition.dropout}.")
        return self.conditions

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        check_network(self.network)
        names = data.info.class_names
        null_class = bool(names) and self.objective.label_dropout > 0
        sampler, conditions = self.sampler, data.model_conditions
        if conditions and not traits_of(self.network).takes_conditions:
            raise UserError(
                f"The network {type(self.network).__name__} takes only a class. To give it "
                "conditions, use nn.Conditioning in it, and Traits(takes_conditions=True)."
            )
        if not (names or conditions) and sampler.guidance.scale != 1:
            say("note: The data has no labels, so its samples are not guided.")
            sampler = dataclasses.replace(sampler, guidance=Guidance())
        if sampler.internal_guidance.scale != 1 and not _can_guide_itself(self.network):
            say("note: This network has no early head that can guide it, so none does.")
            sampler = dataclasses.replace(sampler, internal_guidance=InternalGuidance())
        symbols = data.model_kind.vocabulary_size
        fitted = self.clone(
            sampler=sampler,
            process=self.process.for_vocabulary(symbols),
            network=for_vocabulary(self.network, symbols).clone(
                num_classes=len(names), null_class=null_class
            ),
            kind=data.model_kind,
            image_shape=data.info.image_shape,
            class_names=names,
            codec=data.model_codec,
            conditions=conditions,
            missing=self.missing_in(data),
        )
        return fitted.with_null_row_of(self.network) if conditions else fitted

    @nn.nowrap
    def missing_in(self, data: TrainingData) -> MissingValues | None:
        """A base that was told of gaps keeps that input, even on data that has none."""
        if (never_observed := data.never_observed) is None:
            return self.missing and MissingValues()
        return MissingValues.of(never_observed)

    @nn.nowrap
    def with_null_row_of(self, base: nn.Module) -> Self:
        """On data with no classes, keeps one row of a base's table, which every example gets."""
        if self.class_names or not base.num_classes:
            return self
        return self.clone(network=self.network.clone(num_classes=1))

    @nn.nowrap
    def check(self) -> None:
        """Refuses a sampler that cannot work with this model, before it is trained."""
        if not 0 <= self.pixel_margin <= 1:
            raise UserError(f"model.pixel_margin must be from 0 to 1, not {self.pixel_margin}.")
        serialising.describe(dataclasses.replace(self.description, objective=None))
        check_by_shape(self.description)

    @nn.nowrap
    def to_json(self) -> Json:
        return self.description.to_json()

    @nn.nowrap
    def trained(self, params: Params) -> Model:
        return Model(self.description, params[NETWORK])

    @classmethod
    def export(
        cls,
        folder: epath.Path,
        out: epath.PathLike,
        step: int | None,
        ema: str | None,
        allow_imports: bool,
    ) -> None:
        model = loading.load(folder, step=step, ema=ema, allow_imports=allow_imports)
        export.write(model, out, export.modules_of(folder, step))
