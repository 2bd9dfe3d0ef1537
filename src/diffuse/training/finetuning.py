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
from diffuse.progress import say

_LABEL_TABLE = ("label", "embedding")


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
    model: Any = config_util.ROOT_CFG_REF.model

    def transform(self, state: Any) -> Any:
        base = loading.load(
            self.source, step=self.step, ema=self.ema, allow_imports=self.allow_imports
        )
        fresh = traverse_util.flatten_dict(state.params[weights.NETWORK])
        stored = traverse_util.flatten_dict(base.params)
        table = stored.pop(_LABEL_TABLE, None)
        if table is not None and _LABEL_TABLE in fresh:
            rows = len(fresh[_LABEL_TABLE])
            stored[_LABEL_TABLE] = _relabelled(
                table, base.class_names, self.model.class_names, rows
            )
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


def _relabelled(
    table: np.ndarray, old: tuple[str, ...], new: tuple[str, ...], rows: int
) -> np.ndarray:
    neutral = table[len(old)] if len(table) > len(old) else table.mean(axis=0)
    known = dict(zip(old, table, strict=False))
    return np.stack([known.get(name, neutral) for name in new] + [neutral] * (rows - len(new)))
