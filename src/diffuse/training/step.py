"""The training step: `update` is the pure function, and `TrainStep` compiles it for Kauldron."""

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
from jax.experimental import checkify
from kauldron import kd
from kauldron.train.auxiliaries import AuxiliariesState
from kauldron.train.train_step import TrainState, forward_with_loss
from kauldron.utils import config_util

from diffuse.models.weights import NETWORK
from diffuse.nn import mesh
from diffuse.nn.cpu import matmul
from diffuse.nn.protocol import traits_of
from diffuse.optim import averages, optimizers
from diffuse.optim.averages import Average
from diffuse.tasks.protocol import FROZEN, Task, network_of
from diffuse.training import divergence
from diffuse.training.divergence import SKIPPED
from diffuse.utils.trees import Params

AVERAGES = "averages"
"""The collection of the train state that holds each EMA by name."""
_SMALL_ARRAY = 2**16

Batch = Mapping[str, Any]


@dataclasses.dataclass(kw_only=True, eq=False, frozen=True)
class TrainStep(kd.train.TrainStep):
    """What `update` needs from the config, and the fresh state and frozen weights that it takes.

    The EMAs are kept beside the optimiser's state, where they can be read without it.
    """

    averages: Mapping[str, Average] = config_util.ROOT_CFG_REF.averages
    microbatches: int = config_util.ROOT_CFG_REF.microbatches
    bfloat16_products: bool = config_util.ROOT_CFG_REF.bfloat16_products
    num_train_steps: int = config_util.ROOT_CFG_REF.num_train_steps

    @property
    def task(self) -> Task:
        return cast(Task, self.model)

    def init(self, elem_spec: Any, **options: Any) -> TrainState:
        """Returns a fresh state, of exactly the types that `update` returns.

        Nothing here may donate it. Where a function's outputs differ from its inputs, buffers
        change hands, and on a GPU the optimiser's moments then come back holding weights.
        """
        state = super().init(elem_spec, **options)
        count, collections = _fresh_step_and_collections(self, state)
        return state.replace(step=count, collections=collections)

    def _init_optimizer(self, state: TrainState) -> TrainState:
        """Kauldron's own donates the state."""
        return state.replace(opt_state=_fresh_optimizer_state(self, state))

    def step(
        self,
        state: TrainState,
        batch: Batch,
        *,
        return_summaries: bool = False,
        checkify_error_categories: frozenset[object] = frozenset(),
    ) -> tuple[TrainState, AuxiliariesState]:
        """Runs `update`, compiled. It donates the state, and leaves the logs on the device."""
        summaries = bool(return_summaries and self.aux.summaries)
        return step(self, state, batch, self.frozen, summaries, checkify_error_categories)

    def trace(
        self, state: TrainState, batch: Batch, checks: frozenset[object]
    ) -> jax.stages.Traced:
        """Traces the very program that `step` runs, so that the two share one compilation."""
        return step.trace(self, state, batch, self.frozen_shapes, False, checks)

    @functools.cached_property
    def frozen_shapes(self) -> Params:
        """The task's frozen weights, sharded as the trained ones are."""
        shapes = {name: part.shapes() for name, part in self.task.frozen_sources().items()}
        shapes = kd.sharding.with_sharding_constraint(shapes, kd.sharding.REPLICATED)
        # A rule that names the trained weights says nothing of these.
        rule = None if isinstance(self.sharding.params, Mapping) else self.sharding.params
        return kd.sharding.with_sharding_constraint(shapes, rule)

    @functools.cached_property
    def frozen(self) -> Params:
        """The same weights, read and placed on the devices."""

        def placed(value: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
            whole = np.asarray(value, like.dtype)
            return jax.make_array_from_callback(like.shape, like.sharding, whole.__getitem__)

        weights = {name: part.read() for name, part in self.task.frozen_sources().items()}
        with jax.ensure_compile_time_eval():  # The first step may be called under `jax.jit`.
            return jax.tree.map(placed, weights, self.frozen_shapes)


@functools.partial(
    jax.jit, static_argnames=("setup", "summaries", "checks"), donate_argnames="state"
)
def step(
    setup: TrainStep,
    state: TrainState,
    batch: Batch,
    frozen: Params,
    summaries: bool,
    checks: frozenset[Any],
) -> tuple[TrainState, AuxiliariesState]:
    """`update`, compiled for the config's mesh and sharding, with any `checkify` checks."""
    advance = functools.partial(update, setup, summaries=summaries)
    with setup.sharding.set_global_mesh():
        if checks:
            error, (state, logs) = checkify.checkify(advance, checks)(state, batch, frozen)
            logs = logs.replace(error=error)
        else:
            state, logs = advance(state, batch, frozen)
    layout = setup.sharding.state, setup.sharding.aux
    return kd.sharding.with_sharding_constraint((state, logs), layout)


def update(
    setup: TrainStep, state: TrainState, batch: Batch, frozen: Params, summaries: bool = False
) -> tuple[TrainState, AuxiliariesState]:
    """Makes one update, and returns the next state and the logs. It may be scanned over batches.

    If the loss, the gradient or the update is not finite, only the step and the counts of skipped
    updates change.

    Args:
        frozen: Weights that the loss runs through. They are never differentiated or averaged.
        summaries: Adds the config's `train_summaries` to the logs. The scalars are always there.
    """
    variables = dict(state.collections)
    emas, skipped = variables.pop(AVERAGES), variables.pop(SKIPPED)
    context = gradients(setup, state.replace(collections=variables), batch, frozen)

    with _outer_layers(setup):
        updates, opt_state = setup.optimizer.update(context.grads, state.opt_state, state.params)
    params, count = optax.apply_updates(state.params, updates), state.step + 1
    progress = state.step / setup.num_train_steps
    new_variables = setup.task.after_update(params, context.collections, progress)
    new_emas = {
        name: averages.update(average, emas[name], params, count)
        for name, average in setup.averages.items()
    }

    grad_norm = _norm(context.grads)
    is_kept, skipped = divergence.guard(skipped, context.loss_total, grad_norm, _norm(updates))
    params, opt_state, collections = jax.tree.map(
        functools.partial(jnp.where, is_kept),
        (params, opt_state, {**new_variables, AVERAGES: new_emas}),
        (state.params, state.opt_state, {**variables, AVERAGES: emas}),
    )
    collections[SKIPPED] = skipped

    context = context.replace(updates=updates, collections=new_variables)
    scalars = {"grad_norm": grad_norm, SKIPPED: skipped["total"].astype(jnp.float32)}
    return (
        state.replace(step=count, params=params, opt_state=opt_state, collections=collections),
        _logs(setup, context, scalars, summaries),
    )


def _norm(tree: Params) -> jax.Array:
    """A CPU starts a kernel for each sum, so small arrays are joined first."""
    leaves = jax.tree.leaves(tree)
    small = [leaf.ravel() for leaf in leaves if leaf.size <= _SMALL_ARRAY]
    if small and mesh.is_one_cpu():
        leaves = [jnp.concatenate(small), *(leaf for leaf in leaves if leaf.size > _SMALL_ARRAY)]
    return optax.tree.norm(leaves)


def gradients(
    setup: TrainStep, state: TrainState, batch: Batch, frozen: Params
) -> kd.train.Context:
    """Returns Kauldron's context, with the task's outputs, the losses and their gradient."""
    context = kd.train.Context.from_state_and_batch(state=state, batch=batch)
    if setup.microbatches == 1:
        return _differentiate(setup, context, frozen, state.step)
    return _accumulate(setup, context, frozen)


def _differentiate(
    setup: TrainStep, context: kd.train.Context, frozen: Params, rng_step: jax.Array
) -> kd.train.Context:
    constants = {FROZEN: frozen} if frozen else {}

    def loss(params: Params) -> tuple[jax.Array, kd.train.Context]:
        return forward_with_loss(
            context.replace(params=params, collections=context.collections | constants),
            model=setup.model,
            losses=setup.aux.losses,
            rngs=setup.rng_streams.train_rngs(rng_step),
            is_training=True,
        )

    with matmul.in_bfloat16(setup.bfloat16_products):
        grads, filled = jax.grad(loss, has_aux=True, allow_int=True)(context.params)
    variables = {name: part for name, part in filled.collections.items() if name not in constants}
    return filled.replace(grads=grads, collections=variables)


def _accumulate(setup: TrainStep, context: kd.train.Context, frozen: Params) -> kd.train.Context:
    """Differentiates in microbatches. Each is every n-th row, so no row changes its device."""
    count = setup.microbatches
    rows = len(jax.tree.leaves(context.batch)[0]) // count

    def add(carry: Any, inputs: Any) -> tuple[Any, Any]:
        (total, collections), (index, batch) = carry, inputs
        batch = kd.sharding.with_sharding_constraint(batch, setup.sharding.batch)
        part = context.replace(batch=batch, collections=collections)
        part = _differentiate(setup, part, frozen, context.step * count + index)
        total = jax.tree.map(lambda a, g: a + g / count, total, part.grads)
        total = kd.sharding.with_sharding_constraint(total, setup.sharding.params)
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
        AuxiliariesState.merge, (AuxiliariesState(loss_states=state) for state in each)
    )
    return context.replace(
        grads=grads,
        collections=collections,
        preds=preds,
        interms=interms,
        loss_total=loss_total,
        loss_states=merged.loss_states,
    )


@flax.struct.dataclass
class _Mean(kd.metrics.AverageState):
    """Kauldron's own branches with `lax.cond`, which is compiled anew for each value logged."""

    def compute(self) -> Any:
        return np.asarray(self.total) / (np.asarray(self.count) or 1)


def _logs(
    setup: TrainStep, context: kd.train.Context, scalars: Params, summaries: bool
) -> AuxiliariesState:
    """The config's losses and metrics, the scalars, and the mean of each of the task's values."""
    context = setup.aux.update_context(context)
    if isinstance(context.preds, Mapping):
        scalars = scalars | {k: v for k, v in context.preds.items() if k != "loss" and v.ndim <= 1}
    means = {name: _Mean.from_values(values) for name, values in scalars.items()}
    return AuxiliariesState(
        loss_states=context.loss_states,
        metric_states={**context.metric_states, **means},
        summary_states=context.summary_states if summaries else None,
        error=None,
    )


# Zeros use no input, and without one they would be made on one device and not on the mesh.
@functools.partial(jax.jit, static_argnames="setup", keep_unused=True)
def _fresh_optimizer_state(setup: TrainStep, state: TrainState) -> optax.OptState:
    with _outer_layers(setup):
        state = state.replace(opt_state=setup.optimizer.init(state.params))
    return kd.sharding.with_sharding_constraint(state, setup.sharding.state).opt_state


@functools.partial(jax.jit, static_argnames="setup")
def _fresh_step_and_collections(setup: TrainStep, state: TrainState) -> tuple[jax.Array, Params]:
    added = {
        AVERAGES: {name: averages.start(state.params) for name in setup.averages},
        SKIPPED: divergence.none_skipped(),
    }
    # A restored step is not weakly typed, and should need no compilation of its own.
    state = state.replace(step=jnp.int32(state.step), collections=state.collections | added)
    state = kd.sharding.with_sharding_constraint(state, setup.sharding.state)
    return state.step, state.collections


def _outer_layers(setup: TrainStep) -> contextlib.AbstractContextManager[None]:
    return optimizers.with_outer_layers({NETWORK: traits_of(network_of(setup.model)).outer_layers})
