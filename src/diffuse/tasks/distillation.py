"""The training of a model that samples in a few steps, from one that takes many."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.conditions import Condition
from diffuse.diffusion import (
    Batch,
    Consistency,
    FeatureMatching,
    Losses,
    Objective,
    Sampler,
    codecs,
)
from diffuse.diffusion.network import Network
from diffuse.diffusion.objectives import Teacher
from diffuse.diffusion.process import gaussian
from diffuse.errors import UserError
from diffuse.models import inference
from diffuse.models.loading import StoredModel
from diffuse.models.weights import NETWORK
from diffuse.tasks.generation import Generation
from diffuse.tasks.protocol import Frozen, TrainingData


class Distillation(Generation, kw_only=True):
    """A `Generation` that learns to sample in a few DDIM steps as `base` does with guidance.

    It has the base's classes and conditions, and `consistency` takes the place of the objective.

    Attributes:
        base: The teacher.
        teacher_sampler: Its guidance is what the student learns. The rest of it is unused.
        steps: How many steps of its sampler's grid the student is trained to take.
        matching: A second objective, on the student's own samples.
    """

    base: StoredModel
    teacher_sampler: Sampler
    steps: int = 1
    consistency: Consistency = Consistency()
    matching: FeatureMatching = FeatureMatching(weight=0.0)

    @nn.nowrap
    def objectives(self) -> tuple[Objective, ...]:
        return (self.consistency, self.matching) if self.matching.weight else (self.consistency,)

    @nn.nowrap
    def bound_network(self) -> Network:
        """It has no dropout, which would part the student's prediction from its own target."""
        return self.description.bind(self.param(NETWORK, self.description.init_params))

    @nn.nowrap
    def examples(self, batch: Mapping[str, jax.Array]) -> Batch:
        classes = batch["label"] if self.class_names else jnp.zeros_like(batch["label"])
        examples = super().examples({**batch, "label": classes})
        if self.scope is None:  # An evaluator wants only the data.
            return examples
        model, weights = self.description, self.frozen_weights("base")
        unclipped = dataclasses.replace(self.teacher_sampler, clip=False)
        denoise = inference.guided(model, weights, examples.labels, unclipped)
        times, is_clipped = (
            self.sampler.grid(self.process, self.steps),
            codecs.is_pixels(self.codec),
        )
        return examples._replace(teacher=Teacher(model.bind(weights), denoise, times, is_clipped))

    @nn.nowrap
    def imitation(self, losses: Losses) -> float:
        return 0.0

    @nn.nowrap
    def frozen_sources(self) -> Mapping[str, Frozen]:
        return {"base": self.base}

    @nn.nowrap
    def declared_conditions(self) -> tuple[Condition, ...]:
        return self.base.description.conditions

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        names, found = self.base.description.class_names, data.info.class_names
        # An import may know its classes only by their numbers.
        is_numbered = names == tuple(map(str, range(len(found))))
        if names and names != found and not is_numbered:
            raise UserError(
                f"{self.base.source} has {len(names)} classes, from {names[0]!r} on, and those of "
                f"{data.info.name} are others. Set aux.data to the data that it was trained on."
            )
        if self.missing_in(data) and not self.base.description.missing:
            raise UserError(
                f"{data.info.name} has missing values, and {self.base.source} has never seen any. "
                "Set aux.data to the data that it was trained on."
            )
        return self.clone(
            missing=self.base.description.missing,
            kind=data.model_kind,
            image_shape=data.info.image_shape,
            class_names=names,
            codec=data.model_codec,
            conditions=data.model_conditions,
        )

    @nn.nowrap
    def check(self) -> None:
        self.base.description.refuse_if_distilled("distilling it again")
        gaussian(self.base.description.process, "Distilling")
        inference.check_sampler(self.base.description, self.teacher_sampler)
        super().check()
