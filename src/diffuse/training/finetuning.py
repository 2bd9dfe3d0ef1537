"""Starts training from the weights of a run, an export or an imported checkpoint."""

import dataclasses
import functools
from typing import Any

import jax
from flax import traverse_util
from kauldron import kd
from kauldron.utils import config_util

from diffuse.diffusion import Objective
from diffuse.errors import UserError, suggest
from diffuse.models import inheriting, weights
from diffuse.models.stored import StoredModel
from diffuse.progress import say
from diffuse.runs import record
from diffuse.tasks import Generation, fitting


def description_of(
    source: str, part: str, allow_imports: bool = False, instead: Any = None, **changes: Any
) -> Any:
    """Returns a part of a stored model, such as `network` or `sampler.grid`, for a config.

    Args:
        instead: Replaces the part, unless it is None.
        changes: Replace its fields, unless they are None.
    """
    if instead is not None:
        return instead
    description = StoredModel(source, allow_imports=allow_imports).description
    return _changed(functools.reduce(getattr, part.split("."), description), changes)


def objective_of(source: str, allow_imports: bool = False, **changes: Any) -> Objective:
    """Returns an objective that fits a stored model, with these fields replaced."""
    description = StoredModel(source, allow_imports=allow_imports).description
    return _changed(fitting.objective_for(description), changes)


def data_of(source: str, instead: str | None = None) -> str:
    """Returns where a run's data is, unless given `instead`. Other models get the embedded data."""
    if instead is not None:
        return instead
    stored = record.read(StoredModel(source).folder) or {}
    return stored.get("data", {}).get("name", "fashion_mnist")


def _changed(part: Any, changes: dict[str, Any]) -> Any:
    if not (given := {name: value for name, value in changes.items() if value is not None}):
        return part
    known = [field.name for field in dataclasses.fields(part)]
    for name in given.keys() - known:
        raise UserError(f"The base's {type(part).__name__} has no {name}. {suggest(name, known)}")
    return dataclasses.replace(part, **given)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromModel(kd.ckpts.InitTransform, config_util.UpdateFromRootCfg):
    """Copies a model's network. Any resolution fits, since no weight depends on it.

    A class keeps its embedding if the model has one of that name. A new class starts from the
    model's null class, or else the mean of its classes. A new condition starts with no effect.

    Attributes:
        keep_conditions: Gives the task the model's conditions, besides its own.
    """

    source: str
    step: int | None = None
    ema: str | float | None = None
    allow_imports: bool = False
    keep_conditions: bool = False
    model: Generation = config_util.ROOT_CFG_REF.model

    def with_conditions(self, task: Generation) -> Generation:
        if not self.keep_conditions:
            return task
        declared = task.declared_conditions()
        return task.clone(conditions=inheriting.conditions_with(self._base.description, declared))

    def transform(self, state: kd.train.TrainState) -> kd.train.TrainState:
        base = self._base.model
        kept = inheriting.inherited(
            base.description, base.params, self.model.description, self.source
        )
        stored, fresh = map(traverse_util.flatten_dict, (kept, state.params[weights.NETWORK]))
        if new := [".".join(path) for path in fresh if path not in stored]:
            say(f"note: {len(new)} tensors are not in {self.source} and start anew, as {new[0]}.")
        stored = jax.device_get(stored)  # Each process has them whole.
        copied = {p: jax.device_put(stored.get(p, v), v.sharding) for p, v in fresh.items()}
        network = traverse_util.unflatten_dict(copied)
        return state.replace(params={**state.params, weights.NETWORK: network})

    @property
    def _base(self) -> StoredModel:
        return StoredModel(self.source, self.step, self.ema, self.allow_imports)
