"""The trainer: its fields, and what follows from them. `loop.py` trains it."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import flax.linen as nn
import jax
from etils import epath
from kauldron import kd
from kauldron.train.auxiliaries import AuxiliariesState
from kauldron.utils import config_util

from diffuse.config import changes
from diffuse.errors import Checked, UserError
from diffuse.models import weights
from diffuse.nn.cpu.matmul import has_bfloat16_units
from diffuse.nn.mesh import is_one_cpu
from diffuse.optim.averages import Average
from diffuse.runs import checkpoints, record
from diffuse.tasks import Generation
from diffuse.tasks.protocol import Task
from diffuse.training import continuous_eval, loop, resuming, smoke_test
from diffuse.training.checkpointer import Checkpointer
from diffuse.training.finetuning import FromModel
from diffuse.training.pipeline import Images
from diffuse.training.step import TrainStep
from diffuse.training.writer import Writer
from diffuse.utils import files
from diffuse.utils.trees import Json, Params


class _Setup(kd.train.Setup):
    def run(self, trainer: kd.train.Trainer) -> None:
        """Kauldron's would load TensorFlow, only to hide the GPUs from it."""


class Trainer(kd.train.Trainer):
    """A `kd.train.Trainer` that makes exactly `num_train_steps` updates of a `tasks.Task`.

    Attributes:
        averages: Weight averages by name. The first is the one that is sampled and scored.
        accept_changes: Resumes even if the config, the user's modules or the data have changed.
        log_metrics_seconds: Also logs when the last row is this old.
        fsdp: Splits the weights, the averages and the optimiser's state among the devices.
        microbatches: Computes each update's gradient in this many parts, to save memory.
        bfloat16_products: Rounds the inputs of large float32 matrix products, for a CPU's 16-bit
            units. By default, a new generative run does where there are such units.
    """

    train_ds: Images
    averages: Mapping[str, Average] = dataclasses.field(default_factory=dict)
    accept_changes: bool = False
    log_metrics_seconds: float | None = None
    fsdp: bool = False
    microbatches: int = 1
    bfloat16_products: bool | None = None

    log_metrics_every: int = 50
    train_losses: Mapping[str, kd.losses.Loss] = dataclasses.field(
        default_factory=lambda: {"loss": kd.losses.Value(values="preds.loss")}
    )
    trainstep: TrainStep = dataclasses.field(default_factory=TrainStep, repr=False)
    checkpointer: Checkpointer = dataclasses.field(default_factory=Checkpointer)
    writer: Writer = dataclasses.field(default_factory=Writer)
    profiler: Any = None
    setup: kd.train.Setup = dataclasses.field(default_factory=_Setup)

    def __post_init__(self) -> None:
        if Task not in type(self.model).__mro__:
            raise UserError(
                f"cfg.model is a {type(self.model).__name__}. Make its class a subclass of "
                "tasks.Task too, which has a default for every other method."
            )
        # Orbax fails on a relative path, and Kauldron trains on without saving.
        object.__setattr__(self, "workdir", files.absolute(self.workdir))
        if isinstance(self.init_transform, FromModel):
            object.__setattr__(self, "model", self.init_transform.with_conditions(self.model))
        if conditions := self.task.declared_conditions():
            object.__setattr__(self, "train_ds", self.train_ds.with_conditions(conditions))
        if (then := checkpoints.newest_contents(self._weights_folder)).get("data"):
            data = resuming.as_begun(self.train_ds, then["data"]).with_run(then)
            object.__setattr__(self, "train_ds", data)
        object.__setattr__(self, "model", self.task.for_data(self.train_ds))
        if isinstance(self.init_transform, config_util.UpdateFromRootCfg):
            bound = self.init_transform.update_from_root_cfg(self)
            object.__setattr__(self, "init_transform", bound)
        if self.bfloat16_products is None:
            chosen = _uses_bfloat16_products(self.model, self.workdir)
            object.__setattr__(self, "bfloat16_products", chosen)
        if self.fsdp:
            split = dict.fromkeys(("params", "collections", "opt_state"), _split_matrices)
            object.__setattr__(self, "sharding", dataclasses.replace(self.sharding, **split))
        super().__post_init__()

    def train(
        self,
        *,
        command: Sequence[str] = (),
        show_progress: bool = False,
        on_start: Callable[[int], None] = lambda step: None,
    ) -> tuple[kd.train.TrainState, AuxiliariesState | None]:
        """Trains from the newest checkpoint on, and returns the last state and its logged values.

        At SIGTERM or Ctrl-C it saves, and raises `Interrupted`.

        Args:
            command: Recorded in `run.json`; by default the process's own.
            show_progress: Shows a progress display.
            on_start: Gets the step resumed from, once the run folder is this trainer's.
        """
        return loop.train(self, command, show_progress, on_start)

    def continuous_eval(
        self, names: str | Sequence[str], *, all_checkpoints: bool = False
    ) -> continuous_eval.Results:
        """Evaluates the newest checkpoint, and each later one for as long as a trainer runs."""
        chosen = [names] if isinstance(names, str) else list(names)
        return continuous_eval.watch(self, chosen, all_checkpoints)

    def check(self) -> None:
        """Raises `UserError` for what would fail later. It works from shapes alone."""
        for name in ("num_train_steps", "log_metrics_every", "microbatches", "stop_after_steps"):
            value = getattr(self, name)
            if (value is None and name != "stop_after_steps") or (value is not None and value < 1):
                raise UserError(f"{name} is {value}. It must be at least 1.")
        if not 0 <= self.seed < 2**31:
            raise UserError(f"The seed must be from 0 to {2**31 - 1}, not {self.seed}.")
        if self.log_metrics_seconds is not None and not self.log_metrics_seconds > 0:
            raise UserError("log_metrics_seconds must be above 0, or None.")
        if not isinstance(self.checkpointer, Checkpointer):
            raise UserError("cfg.checkpointer must be a training.Checkpointer.")
        for place in self.frozen_places:
            if os.path.realpath(files.absolute(place)) == os.path.realpath(self.workdir):
                raise UserError(f"{place} is this run's base. Choose another --workdir.")
        if os.path.realpath(files.absolute(self.train_ds.source)) == os.path.realpath(self.workdir):
            raise UserError(f"{self.train_ds.source} is this run's data. Choose another --workdir.")
        if (self.workdir / weights.FILENAME).exists():
            raise UserError(f"{self.workdir} holds an exported model. Choose another --workdir.")
        for part in (self.train_ds, self.task, self.init_transform, *self.evals.values()):
            if isinstance(part, Checked):
                part.check()
        if self.train_ds.batch_size % (parts := self.microbatches * jax.device_count()):
            raise UserError(
                f"The batch size is {self.train_ds.batch_size}, and must be a multiple of the "
                f"microbatches times the devices, {parts}. Change aux.batch_size or microbatches."
            )
        _ = self.state_shapes

    @functools.cached_property
    def state_shapes(self) -> kd.train.TrainState:
        """The state's shapes and shardings. Kauldron's `state_specs` compiles, which is slow."""
        _ = self.train_ds.element_spec
        shapes = jax.eval_shape(lambda: self.init_state(skip_transforms=True))
        shapes = jax.tree.map(lambda leaf: leaf.update(sharding=kd.sharding.REPLICATED), shapes)
        return kd.sharding.with_sharding_constraint(shapes, self.sharding.state)

    def trace_step(self) -> jax.stages.Traced:
        """Traces one update by shape alone."""
        specs = self.train_ds.element_spec.items()
        rows = self.train_ds.batch_size
        batch = {k: jax.ShapeDtypeStruct((rows, *v.shape[1:]), v.dtype) for k, v in specs}
        batch = kd.sharding.with_sharding_constraint(batch, self.sharding.batch)
        return self.trainstep.trace(self.state_shapes, batch, self.checkify_error_categories)

    @property
    def task(self) -> Task:
        return cast(Task, self.model)

    @property
    def config(self) -> Json | None:
        """What `config.json` holds. A trainer that was built by hand has none."""
        return None if self.raw_cfg is None else changes.as_json(self.raw_cfg)

    @property
    def data_record(self) -> Json:
        return self.train_ds.record()

    @property
    def frozen_record(self) -> Json:
        """The `source` and `sha256` of the task's frozen weights, and of the data's encoders."""
        found = {name: part.record() for name, part in self.task.frozen_sources().items()}
        if isinstance(self.init_transform, FromModel) and "base" not in found:
            found |= self._first_weights_record(self.init_transform)
        return found | self.train_ds.frozen_record

    @property
    def last_step(self) -> int:
        """The update after which `train` stops."""
        return min(self.num_train_steps, self.stop_after_steps or self.num_train_steps)

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return checkpoints.saved_step(self.checkpointer.run)

    def check_resume(self, *, has_ended: bool = False) -> str | None:
        """Raises `UserError` if the checkpoint is another experiment's. It may return a notice.

        With `has_ended`, the run counts though its checkpoints have been deleted.
        """
        if (self.saved_step or has_ended) and self.raw_cfg is not None and not self.accept_changes:
            return resuming.check_resume(self.workdir, self._experiment())
        return None

    def check_evaluation(self) -> None:
        """Raises `UserError` if the checkpoints are another model's."""
        if record.read(self.checkpointer.run) is not None:
            resuming.check_evaluation(self.checkpointer.run, self._experiment())

    def _experiment(self) -> resuming.Experiment:
        frozen, model = self.frozen_record, self.task.to_json()
        values, places = self.live_values, self.frozen_places
        return resuming.Experiment(self.raw_cfg, self.train_ds, model, frozen, places, values)

    @functools.cached_property
    def live_values(self) -> Json:
        """It is taken once, since the user's code may change what it reads."""
        return resuming.values_in(self.config, self.train_ds)

    def _first_weights_record(self, start: FromModel) -> Json:
        """Once they have been copied, a base that is gone does no harm."""
        try:
            return {"base": start.base.record()}
        except UserError:
            if not (then := checkpoints.newest_contents(self._weights_folder)):
                raise
            return {name: v for name, v in then.get("frozen", {}).items() if name == "base"}

    @property
    def _weights_folder(self) -> epath.Path:
        """Another run's, when its weights are evaluated here. It works before Kauldron's links."""
        given = vars(self.checkpointer).get("workdir")
        return files.absolute(given if isinstance(given, str | os.PathLike) else self.workdir)

    @property
    def frozen_places(self) -> list[str]:
        start = [self.init_transform] if isinstance(self.init_transform, FromModel) else []
        return [part.source for part in (*self.task.frozen_sources().values(), *start)]

    def evaluators_due(self, step: int) -> list[kd.evals.EvaluatorBase]:
        """Those that run every so many steps also run after the last."""
        return [
            evaluator
            for evaluator in self.evals.values()
            if evaluator.run.should_eval_in_train(step)
            or (step == self.last_step and isinstance(evaluator.run, kd.evals.EveryNSteps))
        ]

    def smoke_test(self, workdir: str) -> Self:
        """Returns a copy that makes one small step, with small evaluators and no downloads."""
        return self.replace(**smoke_test.changes(self, workdir))


def _split_matrices(tree: Params) -> Params:
    """Vectors stay whole: they weigh little, and each would cost a round of communication."""
    split = kd.sharding.FSDPSharding(min_size_to_shard_mb=0)
    return jax.tree.map(lambda x: split(x) if x.ndim > 1 else kd.sharding.REPLICATED, tree)


def _uses_bfloat16_products(task: nn.Module, run: epath.Path) -> bool:
    """A resumed run keeps its precision. A new one uses them where they were measured to pay."""
    if contents := checkpoints.newest_contents(run):
        return contents["bfloat16_products"]
    has_default_dtype = isinstance(task, Generation) and vars(task.network).get("dtype") is None
    return has_default_dtype and is_one_cpu() and has_bfloat16_units()
