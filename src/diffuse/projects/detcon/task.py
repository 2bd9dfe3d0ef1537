"""DetCon's training: an online network predicts the features of a target network, its EMA."""

from collections.abc import Mapping
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from diffuse import kinds
from diffuse.diffusion.codecs import Pixels
from diffuse.errors import UserError
from diffuse.models.weights import NETWORK
from diffuse.nn.layers import Linear
from diffuse.projects.detcon import loss, resnet
from diffuse.projects.detcon.resnet import STATISTICS, BackboneDescription
from diffuse.projects.detcon.views import View
from diffuse.tasks.protocol import Task, TrainingData
from diffuse.utils.trees import Json, Params

_TARGET = "target"
_ONLINE_PARTS = NETWORK, "projector", "predictor"
_TARGET_PARTS = _ONLINE_PARTS[:2]


class _Head(nn.Module):
    hidden: int
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = Linear(self.hidden, nn.initializers.lecun_normal(), name="up")(x)
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9, name="norm")(x))
        return nn.Dense(self.width, use_bias=False, name="down")(x)


class DetCon(nn.Module, Task):
    """Trains a `ResNet` to give each masked region the same features in two views of an image.

    Attributes:
        view_size: The side of each view. By default, views have the image's size.
        num_masks: Sampled for each view.
        hidden, width: Of the projector and the predictor.
        decay: Of the target's EMA at the first step. It rises to 1 on a cosine.
        image_shape: The trainer fills it from the data.
    """

    network: nn.Module
    views: tuple[View, View] = (View(), View(blur=0.1, solarise=0.2))
    view_size: int | None = None
    num_masks: int = 16
    hidden: int = 4096
    width: int = 256
    temperature: float = 0.1
    decay: float = 0.996
    image_shape: tuple[int, int, int] = (0, 0, 0)

    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        if self.is_initializing():
            self._init_variables()
            return {}
        online = {kind: dict(self.variables[kind]) for kind in ("params", STATISTICS)}
        target = dict(self.variables[_TARGET])
        size, results = self.description.image_shape[:2], []
        keys = jax.random.split(self.make_rng("default"), (2, 2))
        for view, (view_key, id_key) in zip(self.views, keys, strict=True):
            images, masks = view(view_key, batch["image"], batch["mask"], size)
            maps = [self._run(NETWORK, side, resnet.normalise(images)) for side in (online, target)]
            cells = loss.majority_ids(masks, *maps[0].shape[1:3])
            ids = loss.sample_ids(id_key, cells, self.num_masks)
            projection, target_projection = (
                self._run("projector", side, loss.pool(features, cells, ids))
                for side, features in zip((online, target), maps, strict=True)
            )
            results.append((self._run("predictor", online, projection), target_projection, ids))
        for part, statistics in online[STATISTICS].items():
            self.put_variable(STATISTICS, part, statistics)
        self.put_variable(_TARGET, STATISTICS, target[STATISTICS])
        predictions, targets, mask_ids = zip(*results, strict=True)
        losses, accuracy = loss.contrast(predictions, targets, mask_ids, self.temperature)
        return {"loss": losses, "contrastive_accuracy": accuracy}

    @nn.nowrap
    def after_update(self, params: Params, collections: Params, progress: jax.Array) -> Params:
        """Moves the target towards the new weights. `progress` runs from 0 to 1."""
        rate = (1 - self.decay) * (1 + jnp.cos(jnp.pi * progress)) / 2
        target, followed = collections[_TARGET], {part: params[part] for part in _TARGET_PARTS}
        moved = optax.incremental_update(followed, target["params"], rate)
        return {**collections, _TARGET: {**target, "params": moved}}

    def _init_variables(self) -> None:
        """The online and the target network start from different random weights."""
        for kind, parts in self._random_variables(_ONLINE_PARTS).items():
            for part, values in parts.items():
                self.put_variable(kind, part, values)
        for kind, parts in self._random_variables(_TARGET_PARTS).items():
            self.put_variable(_TARGET, kind, parts)

    def _random_variables(self, parts: tuple[str, ...]) -> Params:
        x, variables = jnp.zeros((1, *self.description.image_shape)), {}
        for part in parts:
            x, variables[part] = self._part(part).init_with_output(self.make_rng("params"), x)
        return {kind: {p: variables[p][kind] for p in parts} for kind in ("params", STATISTICS)}

    @nn.nowrap
    def _part(self, name: str) -> nn.Module:
        if name == NETWORK:
            return self.description.network
        return _Head(self.hidden, self.width, parent=None)

    @nn.nowrap
    def _run(self, part: str, side: Params, x: jax.Array) -> jax.Array:
        """Runs a part of the online or the target network, and updates that side's statistics."""
        variables = {kind: parts[part] for kind, parts in side.items()}
        y, updated = self._part(part).apply(variables, x, True, mutable=STATISTICS)
        side[STATISTICS] = {**side[STATISTICS], part: updated[STATISTICS]}
        return y

    @property
    def description(self) -> BackboneDescription:
        height, width, channels = self.image_shape
        shape = self.view_size or height, self.view_size or width, channels
        return BackboneDescription(self.network.clone(parent=None, name=None), shape)

    @nn.nowrap
    def for_data(self, data: TrainingData) -> Self:
        if not isinstance(data.model_kind, kinds.Image):
            raise UserError(f"DetCon trains on images, and train_ds.kind is {data.model_kind}.")
        if data.masks is None:
            raise UserError("DetCon needs masks. Set train_ds.masks, for example to 'auto'.")
        if data.codec not in ("pixels", Pixels()):
            raise UserError("DetCon trains on pixels. Leave train_ds.codec unset.")
        return self.clone(image_shape=data.info.image_shape)

    @nn.nowrap
    def check(self) -> None:
        for name in ("num_masks", "hidden", "width", "temperature"):
            if not getattr(self, name) > 0:
                raise UserError(f"model.{name} is {getattr(self, name)}. It must be above 0.")
        if not 0 <= self.decay <= 1:
            raise UserError(f"model.decay is {self.decay}. It must be from 0 to 1.")
        if len(self.views) != 2:
            raise UserError(f"model.views holds {len(self.views)} views. DetCon compares two.")
        if self.view_size is not None and not 0 < self.view_size <= min(self.image_shape[:2]):
            raise UserError(
                f"model.view_size is {self.view_size}. It must be from 1 to the images' shorter "
                f"side, {min(self.image_shape[:2])}."
            )

    @nn.nowrap
    def to_json(self) -> Json:
        return self.description.to_json()

    exported_weights = staticmethod(resnet.read_weights)
    card = staticmethod(resnet.card)
