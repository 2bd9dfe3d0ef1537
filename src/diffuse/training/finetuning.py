"""Starts training from the weights of a run, an export or an imported checkpoint."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from kauldron import kd
from kauldron.utils import config_util

from diffuse.errors import UserError
from diffuse.models import loading, weights
from diffuse.models.description import Description
from diffuse.nn.protocol import traits_of
from diffuse.progress import say
from diffuse.tasks import Generation


def description_of(source: str, part: str, allow_imports: bool = False) -> Any:
    """Returns a part of a stored model, such as `network` or `sampler.grid`, for a config."""
    found: Any = Description.read(loading.locate(source), allow_imports=allow_imports)
    for name in part.split("."):
        found = getattr(found, name)
    return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class FromModel(kd.ckpts.InitTransform, config_util.UpdateFromRootCfg):
    """Copies a model's network. Any resolution fits, since no weight depends on it.

    A class keeps its embedding if the model has one of that name. A new class starts from the
    model's null class, or else the mean of its classes.
    """

    source: str
    step: int | None = None
    ema: str | float | None = None
    allow_imports: bool = False
    model: Generation = config_util.ROOT_CFG_REF.model

    def transform(self, state: kd.train.TrainState) -> kd.train.TrainState:
        base = loading.load(
            self.source, step=self.step, ema=self.ema, allow_imports=self.allow_imports
        )
        fresh = traverse_util.flatten_dict(state.params[weights.NETWORK])
        stored = traverse_util.flatten_dict(base.params)
        path = traits_of(base.description.network).class_table
        if (table := stored.pop(path, None)) is None:
            self._check_same_classes(base.class_names)
        elif path in fresh:
            stored[path] = _relabelled(
                table, base.description, self.model.description, len(fresh[path])
            )
        else:  # The data has no classes.
            stored = {p: v for p, v in stored.items() if p in fresh or p[:-1] != path[:-1]}
        for path, value in stored.items():
            if path in fresh and fresh[path].shape != value.shape:
                raise UserError(
                    f"{'.'.join(path)} has shape {value.shape} in {self.source}, and "
                    f"{fresh[path].shape} here. Use that model's network and number of channels."
                )
        if unused := [path for path in stored if path not in fresh]:
            raise UserError(
                f"This network has no place for {'.'.join(unused[0])} of {self.source}. "
                "Use that model's network."
            )
        if new := [".".join(path) for path in fresh if path not in stored]:
            say(f"note: {len(new)} tensors are not in {self.source} and start anew, as {new[0]}.")
        copied = {p: jax.device_put(stored.get(p, v), v.sharding) for p, v in fresh.items()}
        network = traverse_util.unflatten_dict(copied)
        return state.replace(params={**state.params, weights.NETWORK: network})

    def _check_same_classes(self, names: tuple[str, ...]) -> None:
        if names and self.model.class_names not in (names, ()):
            say(
                f"warning: The network of {self.source} does not say where its classes are, so "
                "they are matched by position and not by name. Give it `traits()` with a "
                "`class_table`."
            )


def _relabelled(table: np.ndarray, old: Description, new: Description, rows: int) -> np.ndarray:
    count = len(old.class_names)
    if len(table) > count:
        neutral = table[count]
    else:  # A null class with no row adds nothing.
        neutral = np.zeros_like(table[0]) if old.network.null_class else table.mean(axis=0)
    known = dict(zip(old.class_names, table, strict=False))
    chosen = [known.get(name, neutral) for name in new.class_names]
    gain = traits_of(old.network).class_gain / traits_of(new.network).class_gain
    return gain * np.stack(chosen + [neutral] * (rows - len(chosen)))
