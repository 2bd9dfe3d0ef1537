"""The training of low-rank adapters on a frozen model."""

import os
from collections.abc import Mapping
from typing import Self, cast

import flax.linen as nn
import jax

from diffuse.conditions import Condition
from diffuse.diffusion.network import Labels, Network, Output
from diffuse.errors import UserError
from diffuse.models import adapters, weight_transfer
from diffuse.models.description import ADAPTERS
from diffuse.models.loading import StoredModel
from diffuse.models.locating import BUNDLED_CODEC
from diffuse.models.model import Model
from diffuse.models.weights import NETWORK
from diffuse.nn import low_rank
from diffuse.nn.protocol import traits_of
from diffuse.tasks.generation import Generation
from diffuse.tasks.protocol import Frozen, TrainingData
from diffuse.utils.trees import Json, Params


class Adaptation(Generation, kw_only=True):
    """A `Generation` whose parameters are only changes to the weights of `base`.

    Attributes:
        base: The frozen model. Its conditions are kept, and `conditions` adds to them.
        rank: Of the change to each matrix and convolution kernel.
    """

    base: StoredModel
    rank: int = 16

    @nn.nowrap
    def frozen_sources(self) -> Mapping[str, Frozen]:
        return {"base": self.base}

    @nn.nowrap
    def bound_network(self) -> Network:
        base, own, source = self.base.description, self.description, self.base.source
        changes = self.param(NETWORK, adapters.initial, base, own, self.rank, source)
        under = weight_transfer.inherited(base, self.frozen_weights("base"), own, source)
        params = low_rank.merged(under, changes, but_kernels=traits_of(own.network).plain_kernels)
        plain = own.bind(params, self.make_rng("dropout"))

        def network(
            x: jax.Array, time: jax.Array, labels: Labels, span: jax.Array | None = None
        ) -> Output:
            with nn.intercept_methods(low_rank.on_the_side):
                return plain(x, time, labels, span)

        return network

    @nn.nowrap
    def declared_conditions(self) -> tuple[Condition, ...]:
        return weight_transfer.conditions_with(self.base.description, super().declared_conditions())

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        base = self.base.description
        fitted = Generation.for_data(self.clone(missing=base.missing), data)
        return cast(Self, fitted.with_null_row_of(base.network))

    @nn.nowrap
    def check(self) -> None:
        self.base.description.refuse_if_distilled("training adapters on it")
        if self.rank < 1:
            raise UserError(f"The rank is {self.rank}. Set aux.rank to at least 1.")
        super().check()

    @nn.nowrap
    def to_json(self) -> Json:
        record: Json = super().to_json()
        if record["codec"].get("source") == os.fspath(self.base.folder / BUNDLED_CODEC):
            record["codec"]["source"] = f"./{BUNDLED_CODEC}"  # It moves with the base.
        return record | {ADAPTERS: {"rank": self.rank, "base": self.base.record()}}

    @nn.nowrap
    def trained(self, params: Params) -> Model:
        return adapters.merged(self.base.model, self.description, params[NETWORK], self.base.source)
