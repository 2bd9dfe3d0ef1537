"""Kauldron's training step, with weight averages and the gradient norm added."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import optax
from kauldron import kd
from kauldron.utils import config_util

from diffuse.optim import averages

AVERAGES = "averages"
"""The collection of the train state that holds each average by name."""


@dataclasses.dataclass(kw_only=True, eq=False, frozen=True)
class TrainStep(kd.train.TrainStep):
    """Keeps the averages beside the optimiser's state, where they can be read without it."""

    averages: Mapping[str, Any] = config_util.ROOT_CFG_REF.averages

    def init(self, elem_spec: Any, **options: Any) -> kd.train.TrainState:
        state = super().init(elem_spec, **options)
        started = {name: _start_average(state.params) for name in self.averages}
        return state.replace(collections={**state.collections, AVERAGES: started})

    def step(self, state: kd.train.TrainState, batch: Any, **options: Any) -> tuple[Any, Any]:
        # Kauldron compiles the step again for each choice of outputs. The scalars cost nothing,
        # so one compilation returns them always, and they stay on the device until logged.
        return super().step(
            state,
            batch,
            return_losses=True,
            return_metrics=True,
            return_summaries=bool(options.get("return_summaries") and self.aux.summaries),
            checkify_error_categories=options.get("checkify_error_categories", frozenset()),
        )

    def _step(self, state: kd.train.TrainState, batch: Any) -> tuple[Any, Any]:
        collections = dict(state.collections)
        before = collections.pop(AVERAGES)
        state, context = super()._step(state.replace(collections=collections), batch)
        after = {
            name: averages.update(average, before[name], state.params, state.step)
            for name, average in self.averages.items()
        }
        logs = {"grad_norm": optax.tree.norm(context.grads)}
        if isinstance(context.preds, Mapping):
            logs |= {k: v for k, v in context.preds.items() if k != "loss" and v.ndim <= 1}
        means = {name: kd.metrics.AverageState.from_values(v) for name, v in logs.items()}
        return (
            state.replace(collections={**state.collections, AVERAGES: after}),
            context.replace(metric_states={**context.metric_states, **means}),
        )


_start_average = jax.jit(averages.start)
