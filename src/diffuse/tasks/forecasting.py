"""The training of a forecast model."""

from collections.abc import Mapping
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.conditions import Calendar, Condition, History, StaticFields
from diffuse.diffusion import Batch
from diffuse.diffusion.network import AREAS, as_mapping
from diffuse.models.forecasting import parts_of
from diffuse.tasks.generation import Generation
from diffuse.tasks.protocol import TrainingData
from diffuse.utils.progress import warn


class Forecasting(Generation):
    """Generates the change to the next frame, from `training.Transitions`.

    It tells a network with a field `periodic` which axes wrap round, and on a global grid it
    weights the loss by the area of each cell.
    """

    conditions: tuple[Condition, ...] = (History(), Calendar(), StaticFields())

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        fitted = super().for_data(data)
        periodic = parts_of(fitted.description)[0].periodic
        if hasattr(self.network, "periodic"):
            return fitted.clone(network=fitted.network.clone(periodic=periodic))
        if periodic:
            warn(f"The grid is periodic, and a {type(self.network).__name__} does not wrap round.")
        return fitted

    @nn.nowrap
    def examples(self, batch: Mapping[str, jax.Array]) -> Batch:
        examples, weights = super().examples(batch), parts_of(self.description)[0].weights
        if weights.size == 1:
            return examples
        areas = jnp.broadcast_to(weights, (len(examples.data), *weights.shape))
        return examples._replace(
            labels=as_mapping(examples.labels) | {AREAS: areas},
            null_label=examples.null_label | {AREAS: 1.0},  # type: ignore[operator]
            dropout=(examples.dropout or {}) | {AREAS: 0.0},
        )
