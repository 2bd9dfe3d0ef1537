"""Kauldron's training step, with weight averages, accumulation, and a guard against NaN."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, cast

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from kauldron import kd
from kauldron.train import auxiliaries, train_step
from kauldron.utils import config_util

from diffuse.models.weights import NETWORK
from diffuse.nn import matmul
from diffuse.nn.protocol import traits_of
from diffuse.optim import averages, optimizers
from diffuse.optim.averages import Average
from diffuse.tasks.protocol import FROZEN, Task, network_of
from diffuse.training.encoding import Examples
from diffuse.utils.trees import Params

AVERAGES = "averages"
"""The collection of the train state that holds each average by name."""
SKIPPED = "skipped_updates"
"""The collection that counts skipped updates: `total`, `in_a_row`, and by `causes`."""
CAUSES = ("loss", "gradient", "update")
"""What may not be finite. A skipped update counts for the first."""
MOST_SKIPPED_IN_A_ROW = 5
_FROZEN_INPUT = "_frozen_weights"


@flax.struct.dataclass
class _Mean(kd.metrics.AverageState):
    """Kauldron's own branches with `lax.cond`, which is compiled anew for each value logged."""

    def compute(self) -> Any:
        return np.asarray(self.total) / (np.asarray(self.count) or 1)


@dataclasses.dataclass(kw_only=True, eq=False, frozen=True)
class TrainStep(kd.train.TrainStep):
    """Keeps the averages beside the optimiser's state, where they can be read without it."""

    averages: Mapping[str, Average] = config_util.ROOT_CFG_REF.averages
    microbatches: int = config_util.ROOT_CFG_REF.microbatches
    bfloat16_products: bool = config_util.ROOT_CFG_REF.bfloat16_products
    num_train_steps: int = config_util.ROOT_CFG_REF.num_train_steps

    def init(self, elem_spec: Any, **options: Any) -> kd.train.TrainState:
        with self._telling_the_optimiser():
            state = super().init(elem_spec, **options)
            step, collections = self._step_and_collections(state)
        return state.replace(step=step, collections=collections)

    @property
    def _task(self) -> Task:
        return cast(Task, self.model)

    def _telling_the_optimiser(self) -> contextlib.AbstractContextManager[None]:
        return optimizers.told_of({NETWORK: traits_of(network_of(self.model)).outer_layers})

    # It must not donate the state. The outputs differ from the inputs, so buffers would change
    # hands, and on a GPU the optimiser's moments then come back holding weights.
    @functools.partial(jax.jit, static_argnames="self")
    def _step_and_collections(self, state: kd.train.TrainState) -> tuple[jax.Array, Params]:
        zero = jnp.int32(0)
        added = {
            AVERAGES: {name: averages.start(state.params) for name in self.averages},
            SKIPPED: {"total": zero, "in_a_row": zero, "causes": jnp.zeros(len(CAUSES), int)},
        }
        # A restored step is not weakly typed, and should need no compilation of its own.
        state = state.replace(step=jnp.int32(state.step), collections=state.collections | added)
        state = kd.sharding.with_sharding_constraint(state, self.sharding.state)
        return state.step, state.collections

    @functools.cached_property
    def frozen_shapes(self) -> Params:
        """The task's frozen weights, sharded as the trained ones are."""
        shapes = {name: part.shapes() for name, part in self._task.frozen_sources().items()}
        shapes = kd.sharding.with_sharding_constraint(shapes, kd.sharding.REPLICATED)
        # A rule that names the trained weights says nothing of these.
        rule = None if isinstance(self.sharding.params, Mapping) else self.sharding.params
        return kd.sharding.with_sharding_constraint(shapes, rule)

    @functools.cached_property
    def _frozen(self) -> Params:
        def placed(value: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            whole = np.asarray(value, like.dtype)
            return jax.make_array_from_callback(like.shape, like.sharding, whole.__getitem__)

        weights = {name: part.read() for name, part in self._task.frozen_sources().items()}
        with jax.ensure_compile_time_eval():  # The first step may be called under `jax.jit`.
            return jax.tree.map(placed, weights, self.frozen_shapes)

    def step(
        self, state: kd.train.TrainState, batch: Examples, **options: Any
    ) -> tuple[kd.train.TrainState, auxiliaries.AuxiliariesState]:
        # Kauldron compiles the step again for each choice of outputs. The scalars cost nothing,
        # so one compilation returns them always, and they stay on the device until logged.
        return super().step(
            state,
            _with_frozen(batch, self._frozen),
            return_losses=True,
            return_metrics=True,
            return_summaries=bool(options.get("return_summaries") and self.aux.summaries),
            checkify_error_categories=options.get("checkify_error_categories", frozenset()),
        )

    def trace(
        self, state: kd.train.TrainState, batch: Examples, checks: frozenset[object]
    ) -> jax.stages.Traced:
        """Traces the very program that `step` runs, so that the two share one compilation."""
        outputs = {"return_losses": True, "return_metrics": True, "return_summaries": False}
        inputs = _with_frozen(batch, self.frozen_shapes)
        return kd.train.TrainStep.step.trace(
            self, state, inputs, **outputs, checkify_error_categories=checks
        )

    def _step(
        self, state: kd.train.TrainState, batch: Examples
    ) -> tuple[kd.train.TrainState, kd.train.Context]:
        collections, batch = dict(state.collections), dict(batch)
        frozen: Any = {FROZEN: batch.pop(_FROZEN_INPUT)} if _FROZEN_INPUT in batch else {}
        averaged, skipped = collections.pop(AVERAGES), collections.pop(SKIPPED)
        context = kd.train.Context.from_state_and_batch(
            state=state.replace(collections=collections), batch=batch
        )
        if self.microbatches == 1:
            context = self._differentiate(context, frozen, state.step)
        else:
            context = self._accumulate(context, frozen)
        with self._telling_the_optimiser():
            updates, opt_state = self.optimizer.update(context.grads, state.opt_state, state.params)
        params, step = optax.apply_updates(state.params, updates), state.step + 1
        progress = state.step / self.num_train_steps
        followed = self._task.after_update(params, context.collections, progress)
        context = context.replace(collections=followed)
        moved = {
            name: averages.update(average, averaged[name], params, step)
            for name, average in self.averages.items()
        }

        # The host looks only when it logs or saves. Until then, a run that has diverged stays so.
        grad_norm = optax.tree.norm(context.grads)
        is_bad = ~jnp.isfinite(jnp.stack([context.loss_total, grad_norm, optax.tree.norm(updates)]))
        is_sound = ~is_bad.any() & (skipped["in_a_row"] < MOST_SKIPPED_IN_A_ROW)
        params, opt_state, collections = jax.tree.map(
            functools.partial(jnp.where, is_sound),
            (params, opt_state, {**context.collections, AVERAGES: moved}),
            (state.params, state.opt_state, {**collections, AVERAGES: averaged}),
        )
        collections[SKIPPED] = {
            "total": skipped["total"] + ~is_sound,
            "in_a_row": jnp.where(is_sound, 0, skipped["in_a_row"] + 1),
            "causes": skipped["causes"] + (is_bad & (is_bad.cumsum() == 1)),
        }

        context = self.aux.update_context(context.replace(updates=updates))
        logs = {"grad_norm": grad_norm, SKIPPED: collections[SKIPPED]["total"].astype(jnp.float32)}
        if isinstance(context.preds, Mapping):
            logs |= {k: v for k, v in context.preds.items() if k != "loss" and v.ndim <= 1}
        means = {name: _Mean.from_values(v) for name, v in logs.items()}
        return (
            state.replace(step=step, params=params, opt_state=opt_state, collections=collections),
            context.replace(metric_states={**context.metric_states, **means}),
        )

    def _differentiate(
        self, context: kd.train.Context, frozen: Params, draw: jax.Array
    ) -> kd.train.Context:
        """Adds the model's outputs and the gradients. `draw` chooses the random numbers."""

        def loss(params: Params) -> tuple[jax.Array, kd.train.Context]:
            return train_step.forward_with_loss(
                context.replace(params=params, collections=context.collections | frozen),
                model=self.model,
                losses=self.aux.losses,
                rngs=self.rng_streams.train_rngs(draw),
                is_training=True,
            )

        with matmul.in_bfloat16(self.bfloat16_products):
            grads, filled = jax.grad(loss, has_aux=True, allow_int=True)(context.params)
        kept = {name: part for name, part in filled.collections.items() if name not in frozen}
        return filled.replace(grads=grads, collections=kept)

    def _accumulate(self, context: kd.train.Context, frozen: Params) -> kd.train.Context:
        """Does the same in microbatches. Each is every n-th row, so no row changes its device."""
        count = self.microbatches
        rows = len(jax.tree.leaves(context.batch)[0]) // count

        def add(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (total, collections), (index, batch) = carry, inputs
            batch = kd.sharding.with_sharding_constraint(batch, self.sharding.batch)
            part = context.replace(batch=batch, collections=collections)
            part = self._differentiate(part, frozen, context.step * count + index)
            total = jax.tree.map(lambda a, g: a + g / count, total, part.grads)
            total = kd.sharding.with_sharding_constraint(total, self.sharding.params)
            outputs = part.preds, part.interms, part.loss_total
            return (total, part.collections), (outputs, part.loss_states)

        def joined(stacked: jax.Array) -> jax.Array:
            if stacked.shape[1:2] == (rows,):
                return stacked.swapaxes(0, 1).reshape(-1, *stacked.shape[2:])
            return stacked.mean(axis=0)

        parts = jax.tree.map(
            lambda x: x.reshape(rows, count, *x.shape[1:]).swapaxes(0, 1), context.batch
        )
        (grads, collections), (outputs, states) = jax.lax.scan(
            add,
            (optax.tree.zeros_like(context.params), context.collections),
            (jnp.arange(count), parts),
        )
        preds, interms, loss_total = jax.tree.map(joined, outputs)
        each = (jax.tree.map(lambda x, i=index: x[i], states) for index in range(count))
        merged = functools.reduce(
            lambda a, b: a | b, (auxiliaries.AuxiliariesState(loss_states=s) for s in each)
        )
        return context.replace(
            grads=grads,
            collections=collections,
            preds=preds,
            interms=interms,
            loss_total=loss_total,
            loss_states=merged.loss_states,
        )


def _with_frozen(batch: Examples, frozen: Params) -> Params:
    """Frozen weights enter beside the batch, so nothing that handles the state ever meets them."""
    return {**batch, _FROZEN_INPUT: frozen} if frozen else batch
