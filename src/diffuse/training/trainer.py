"""The trainer: Kauldron's loop, made to stop at exactly the step asked for and to save it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
from kauldron import kd
from kauldron.utils import config_util

from diffuse import files
from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.models import description
from diffuse.progress import Progress, say
from diffuse.runs import checkpoints, layout, metrics, ownership, record
from diffuse.training import processes, restoring, resuming, watching
from diffuse.training.checkpointer import Checkpointer
from diffuse.training.evaluator import Evaluator
from diffuse.training.step import TrainStep
from diffuse.training.supervisor import Supervisor
from diffuse.training.writer import Writer


class Trainer(kd.train.Trainer):
    """A `kd.train.Trainer` that makes exactly `num_train_steps` updates.

    The model maps a batch to a dict with each example's `loss`; its other entries with one value
    an example are logged. If it has `for_data(train_ds)`, `check()` or `to_json()`, they fit it to
    the data, refuse bad settings, and give `model.json`. With
    `after_update(params, collections, progress)`, it returns its collections after each update.

    Attributes:
        averages: Weight averages by name. The first is the one that is sampled and scored.
        accept_changes: Resumes even if the config or the data differ from the checkpoint's.
        log_metrics_seconds: Also logs when the last row is this old.
        fsdp: Splits the weights, the averages and the optimiser's state among the devices.
        microbatches: Computes each update's gradient in this many parts, to save memory.
    """

    averages: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    accept_changes: bool = False
    log_metrics_seconds: float | None = None
    fsdp: bool = False
    microbatches: int = 1

    log_metrics_every: int = 50
    train_losses: Any = dataclasses.field(
        default_factory=lambda: {"loss": kd.losses.Value(values="preds.loss")}
    )
    trainstep: Any = dataclasses.field(default_factory=TrainStep, repr=False)
    checkpointer: Any = dataclasses.field(default_factory=Checkpointer)
    writer: Any = dataclasses.field(default_factory=Writer)
    profiler: Any = None

    def __post_init__(self) -> None:
        # Orbax fails on a relative path, and Kauldron trains on without saving.
        object.__setattr__(self, "workdir", files.absolute(self.workdir))
        if hasattr(self.model, "for_data"):
            object.__setattr__(self, "model", self.model.for_data(self.train_ds))
        if isinstance(self.init_transform, config_util.UpdateFromRootCfg):
            bound = self.init_transform.update_from_root_cfg(self)
            object.__setattr__(self, "init_transform", bound)
        if self.fsdp:
            split = dict.fromkeys(("params", "collections", "opt_state"), _split_matrices)
            object.__setattr__(self, "sharding", dataclasses.replace(self.sharding, **split))
        super().__post_init__()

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
        for part in (self.train_ds, self.model, self.init_transform, *self.evals.values()):
            if hasattr(part, "check"):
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

    def trace_step(self) -> Any:
        """Traces one update by shape alone."""
        specs = self.train_ds.element_spec.items()
        rows = self.train_ds.batch_size
        batch = {k: jax.ShapeDtypeStruct((rows, *v.shape[1:]), v.dtype) for k, v in specs}
        batch = kd.sharding.with_sharding_constraint(batch, self.sharding.batch)
        return jax.jit(self.trainstep.step, donate_argnums=0).trace(self.state_shapes, batch)

    @property
    def last_step(self) -> int:
        """The update after which `train` stops."""
        return min(self.num_train_steps, self.stop_after_steps or self.num_train_steps)

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return layout.saved_step(self.checkpointer.run)

    def check_resume(self) -> str | None:
        """Raises `UserError` if the checkpoint is another experiment's. It may return a notice."""
        if self.saved_step and self.raw_cfg is not None and not self.accept_changes:
            return resuming.check_resume(self.workdir, self.raw_cfg, self._data_record())
        return None

    def evaluators_due(self, step: int) -> list[Any]:
        """Those that run every so many steps also run after the last."""
        return [
            evaluator
            for evaluator in self.evals.values()
            if evaluator.run.should_eval_in_train(step)
            or (step == self.last_step and isinstance(evaluator.run, kd.evals.EveryNSteps))
        ]

    def train(
        self,
        *,
        command: Sequence[str] = (),
        show_progress: bool = False,
        on_start: Callable[[int], None] = lambda step: None,
    ) -> tuple[Any, Any]:
        """Trains from the newest checkpoint on, and returns the last state and its logged values.

        At SIGTERM or Ctrl-C it saves, and raises `Interrupted`.

        Args:
            command: Recorded in `run.json`; by default the process's own.
            show_progress: Shows diffuse's progress display. Kauldron's goes by `TQDM_DISABLE`.
            on_start: Gets the step resumed from, once the run folder is this trainer's.
        """
        self.check()
        with contextlib.ExitStack() as stack:
            checks: list[Callable[[], None]] = []
            start = processes.on_first(lambda: self._take_folder(stack, checks))
            if start:
                folder = layout.checkpoint_folder(self.workdir, start)
                restoring.check_fit(folder, self.state_shapes)
            processes.on_first(lambda: self._prepare_folder(start, command))
            on_start(start)
            config = None if self.raw_cfg is None else changes.as_json(self.raw_cfg)
            stack.enter_context(self.writer.session(config, "train"))
            if start >= self.last_step:
                return self._finish_only(start), None
            notes = {"config": config, "data": self._data_record()}
            with Progress("train", self.last_step, unit="steps", shown=show_progress) as progress:
                return Supervisor(self, start, notes, progress, checks).run()

    def continuous_eval(
        self, names: str | Sequence[str], *, all_checkpoints: bool = False
    ) -> dict[str, Any]:
        """Evaluates the newest checkpoint, and each later one for as long as a trainer runs."""
        chosen = [names] if isinstance(names, str) else list(names)
        return watching.watch(self, chosen, all_checkpoints)

    def smoke_test(self, workdir: str) -> Self:
        """Returns a copy that makes one small step, with small evaluators and no downloads."""
        evals = {
            k: e.smoke_test() if isinstance(e, Evaluator) else e for k, e in self.evals.items()
        }
        return self.replace(
            workdir=workdir,
            stop_after_steps=1,
            train_ds=self.train_ds.smoke_test(),
            microbatches=min(self.microbatches, 2),
            evals=evals,
        )

    def _take_folder(self, stack: contextlib.ExitStack, checks: list[Callable[[], None]]) -> int:
        """Holds the run folder until `stack` ends, and returns the step to resume from."""
        self.check_resume()
        with files.writing(f"to {self.workdir}"):
            self.workdir.mkdir(parents=True, exist_ok=True)
            checks.append(stack.enter_context(ownership.held(self.workdir)))
        start = checkpoints.recover(self.workdir)
        if (notice := self.check_resume()) and start < self.last_step:
            say(f"note: {notice}")
        return start

    def _prepare_folder(self, start: int, command: Sequence[str]) -> None:
        with files.writing(f"to {self.workdir}"):
            if start <= self.num_train_steps:
                self._describe_run(command)
            if start < self.last_step:
                metrics.forget_after(self.workdir, start)
                checkpoints.remove_snapshots_after(self.workdir, start)

    def _finish_only(self, step: int) -> kd.train.TrainState:
        """The last trainer may have been stopped between its last save and its last pictures."""
        status = "complete" if step >= self.num_train_steps else "already paused"
        say(f"The run is {status}, at step {step}.")
        state = restoring.read(layout.checkpoint_folder(self.workdir, step), self.state_shapes)
        for evaluator in self.evaluators_due(step):
            if isinstance(evaluator, Evaluator):
                evaluator.evaluate(state, step)
        return state

    def _describe_run(self, command: Sequence[str]) -> None:
        if self.raw_cfg is not None:
            files.write_json(self.workdir / record.CONFIG_FILENAME, changes.as_json(self.raw_cfg))
        if hasattr(self.model, "to_json"):
            files.write_json(self.workdir / description.FILENAME, self.model.to_json())
        devices = [device.device_kind for device in jax.devices()]
        record.write(self.workdir, command=command, devices=devices, data=self._data_record())

    def _data_record(self) -> dict[str, Any]:
        info = self.train_ds.info
        return {"name": info.name, "fingerprint": info.fingerprint, "skipped": info.skipped}


def _split_matrices(tree: Any) -> Any:
    """Vectors stay whole: they weigh little, and each would cost a round of communication."""
    split = kd.sharding.FSDPSharding(min_size_to_shard_mb=0)
    return jax.tree.map(lambda x: split(x) if x.ndim > 1 else kd.sharding.REPLICATED, tree)
