"""The training of a model that samples in a few steps, from one that takes many."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from diffuse.conditions import Condition
from diffuse.diffusion import DDIM, Consistency, FeatureMatching, Pixels, Sampler, Step
from diffuse.diffusion.denoisers import Denoiser, NetworkDenoiser
from diffuse.diffusion.feature_matching import Features
from diffuse.diffusion.network import Labels
from diffuse.diffusion.shapes import Batched
from diffuse.errors import UserError
from diffuse.models import inference
from diffuse.models.description import Description
from diffuse.models.stored import StoredModel
from diffuse.models.weights import NETWORK
from diffuse.tasks.generation import Generation
from diffuse.tasks.protocol import Frozen, TrainingData

_RUNNING = "feature_moments"


class Distillation(Generation, kw_only=True):
    """A `Generation` that learns to draw in a few DDIM steps what `base` draws with guidance.

    It has the base's classes and conditions, and `consistency` takes the place of the objective.

    Attributes:
        base: The teacher.
        teacher_sampler: Its guidance is what the student learns. The rest of it is unused.
        steps: How many steps of its sampler's grid the student is trained to take.
        matching: A second loss, on the student's own samples.
    """

    base: StoredModel
    teacher_sampler: Sampler
    steps: int = 1
    consistency: Consistency = Consistency()
    matching: FeatureMatching = FeatureMatching(weight=0.0)

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        model, process = self.description, self.process
        data, labels, *_ = self.examples(self._with_base_classes(batch))
        # Dropout would part the student's prediction from its own target.
        student = NetworkDenoiser(
            model.bind(self.param(NETWORK, model.init_params)), process, labels
        )
        times, key = self.sampler.grid(process, self.steps), self.make_rng("default")
        loss, error = self.consistency(student, self._teacher(labels), process, times, data, key)
        # The weighted loss stays near 1, so only the raw error shows progress.
        logs = {"mse": error}
        if self.matching.weight:
            distance = self._feature_distance(self._drawn(student, times, data), data, labels)
            loss += self.matching.weight * distance
            logs["feature_distance"] = distance
        return {"loss": loss, **logs}

    @nn.nowrap
    def _drawn(self, student: Denoiser, times: np.ndarray, like: Batched) -> Batched:
        grid = jnp.asarray(times, like.dtype)
        noise = jax.random.normal(self.make_rng("default"), like.shape)
        x = noise * self.process.path.start_deviation(grid[0])
        # Not `sample`: in its scan, a CPU differentiates convolutions many times more slowly.
        for t, end in itertools.pairwise(grid):
            step = Step(t, end, jnp.zeros_like(x), self.steps)
            x, _ = DDIM().step(student, self.process, x, None, step)
        return x

    @nn.nowrap
    def _feature_distance(self, drawn: Batched, data: Batched, labels: Labels) -> jax.Array:
        running: nn.Variable = self.variable(_RUNNING, "layers", dict)
        sides = self._features(drawn, labels), self._features(data, labels)
        distance, moments = self.matching(*sides, running.value)
        if self.is_initializing():
            running.value = jax.tree.map(jnp.zeros_like, moments)
        elif self.is_mutable_collection(_RUNNING):
            running.value = moments
        return distance

    @nn.nowrap
    def _features(self, x: Batched, labels: Labels) -> Features:
        teacher = self.description.bind(self.frozen_weights("base"))
        # What lies beyond black and white is never seen.
        seen = x.clip(-1, 1) if self.codec == Pixels() else x
        if features := self.matching.features(teacher, self.process, seen, labels):
            return features
        raise UserError(
            f"Feature matching reads Output.hidden, and {type(self.network).__name__} gives none. "
            "Return some, or set model.matching.weight=0."
        )

    @nn.nowrap
    def _with_base_classes(self, batch: Mapping[str, jax.Array]) -> Mapping[str, jax.Array]:
        return batch if self.class_names else {**batch, "label": jnp.zeros_like(batch["label"])}

    @nn.nowrap
    def _teacher(self, labels: Labels) -> Denoiser:
        weights = self.frozen_weights("base")
        return inference.guided(self.description, weights, labels, self.teacher_sampler)

    @property
    def description(self) -> Description:
        return dataclasses.replace(super().description, objective=self.consistency)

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
        return self.clone(
            image_shape=data.info.image_shape,
            class_names=names,
            codec=data.model_codec,
            conditions=data.model_conditions,
        )

    @nn.nowrap
    def check(self) -> None:
        self.base.description.refuse_if_distilled("distilling it again")
        inference.check_sampler(self.base.description, self.teacher_sampler)
        super().check()
