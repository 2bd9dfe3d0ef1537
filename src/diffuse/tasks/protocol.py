"""What the trainer trains."""

from collections.abc import Mapping
from typing import Protocol, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from diffuse.conditions import Condition
from diffuse.data import DatasetInfo
from diffuse.diffusion.codecs import Codec
from diffuse.kinds import Kind
from diffuse.models import cards, export, weights
from diffuse.models.description import read_record
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

FROZEN = "frozen"
"""The Flax collection in which the step gives a task its frozen weights, by name."""


class Frozen(Protocol):
    """Weights that a task uses and does not train. `StoredModel` is one.

    They are arguments of the compiled step, and are never differentiated, averaged or saved.
    """

    @property
    def source(self) -> str:
        """Where they are, as the config gives it. A resumed run may give another place."""

    def shapes(self) -> Params:
        """Returns a `jax.ShapeDtypeStruct` for each, without reading them."""

    def read(self) -> Params: ...

    def record(self) -> Json:
        """Returns at least `source` and `sha256`. A run does not resume under another hash."""


class TrainingData(Protocol):
    """What a task may ask of `training.Images`."""

    @property
    def info(self) -> DatasetInfo: ...
    @property
    def codec(self) -> Codec | str: ...
    @property
    def model_kind(self) -> Kind: ...
    @property
    def model_codec(self) -> Codec: ...
    @property
    def model_conditions(self) -> tuple[Condition, ...]: ...
    @property
    def never_observed(self) -> np.ndarray | None: ...
    @property
    def masks(self) -> str | None: ...
    @property
    def features(self) -> PatchTokens | str | None: ...


def network_of(task: object) -> nn.Module:
    """A task with no `network` is its own."""
    return cast(nn.Module, getattr(task, "network", task))


class Task(Protocol):
    """A Flax module that maps a batch to a loss. Subclass both, to inherit the defaults.

    ```python
    class Classification(nn.Module, Task):
        network: nn.Module

        @nn.compact
        def __call__(self, batch):
            logits = self.network.copy(name="net")(batch["image"] / 255)
            return {"loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])}

        def to_json(self):
            return {"format_version": 1, "task": "my_tasks:Classification"}
    ```

    Attributes:
        network: What is exported. Its weights are the parameters named `net`.
    """

    network: nn.Module

    def __call__(self, batch: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Returns each example's `loss`. Other entries with one value an example are logged."""

    def declared_conditions(self) -> tuple[Condition, ...]:
        """Returns what the data must encode. Each joins the batch, as `condition_<name>`."""
        return ()

    def frozen_sources(self) -> Mapping[str, Frozen]:
        """Returns the weights that it uses and does not train, by name."""
        return {}

    def frozen_weights(self, name: str) -> Params:
        """Gives `__call__` one of those. There is no need to override it."""
        module = cast(nn.Module, self)
        if module.has_variable(FROZEN, name):
            return module.get_variable(FROZEN, name)
        if module.is_initializing():
            return jax.tree.map(jnp.zeros_like, self.frozen_sources()[name].shapes())
        # Outside the step, as in Kauldron's own evaluators.
        return self.frozen_sources()[name].read()

    def for_data(self, data: TrainingData) -> Self:
        """Returns a copy that fits the data's shape and classes."""
        return self

    def check(self) -> None:
        """Raises `UserError` for settings that would fail later."""
        return None

    def after_update(self, params: Params, collections: Params, progress: jax.Array) -> Params:
        """Returns the other Flax collections after an update. `progress` runs from 0 to 1."""
        return collections

    def to_json(self) -> Json | None:
        """Returns `model.json`. A task from outside gives its import path as `task`."""
        return None

    @classmethod
    def export(
        cls,
        folder: epath.Path,
        out: epath.PathLike,
        step: int | None,
        ema: str | None,
        allow_imports: bool,
    ) -> None:
        """Does `diffuse export` for a run of this task, or an earlier export."""
        record, tree = read_record(folder, step=step), cls.exported_weights(folder, step, ema)
        card = cls.card(record, tree).text(files.absolute(out).name)
        with files.filling(out) as partial:
            export.store(partial, record, tree, card, export.modules_of(folder, step))

    @staticmethod
    def exported_weights(folder: epath.Path, step: int | None, ema: str | None) -> Params:
        return weights.read(folder, step, ema)

    @staticmethod
    def card(record: Json, tree: Params) -> cards.Card:
        """Says what an export with this `model.json` and these weights is."""
        use = "`model.safetensors` holds its parameters under dotted names."
        return cards.Card("flax", "A trained network.", {"Task": record["task"]}, use)
