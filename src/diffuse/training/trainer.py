"""The trainer: Kauldron's loop, made to stop at exactly the step asked for and to save it."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
from kauldron import kd
from kauldron.utils import config_util

from diffuse import files
from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.models import description
from diffuse.progress import Progress, say
from diffuse.runs import layout, metrics, ownership, record
from diffuse.training import resuming, watching
from diffuse.training.checkpointer import Checkpointer
from diffuse.training.evaluator import Evaluator
from diffuse.training.step import TrainStep
from diffuse.training.writer import Cadence, Writer


class Trainer(kd.train.Trainer):
    """A `kd.train.Trainer` that makes exactly `num_train_steps` updates.

    The model maps a batch to a dict with each example's `loss`; its other entries with one value
    an example are logged. If it has `for_data(train_ds)`, `check()` or `to_json()`, they fit it to
    the data, refuse bad settings, and give `model.json`.

    Attributes:
        averages: Weight averages by name. The first is the one that is sampled and scored.
        accept_changes: Resumes even if the config or the data differ from the checkpoint's.
    """

    averages: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    accept_changes: bool = False

    log_metrics_every: int = 50
    train_losses: Any = dataclasses.field(
        default_factory=lambda: {"loss": kd.losses.Value(values="preds.loss")}
    )
    trainstep: Any = dataclasses.field(default_factory=TrainStep, repr=False)
    checkpointer: Any = dataclasses.field(
        default_factory=lambda: Checkpointer(save_interval_steps=1000)
    )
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
        super().__post_init__()

    def check(self) -> None:
        """Raises `UserError` for what would fail later. It works from shapes alone."""
        for name in ("num_train_steps", "log_metrics_every", "stop_after_steps"):
            value = getattr(self, name)
            if (value is None and name != "stop_after_steps") or (value is not None and value < 1):
                raise UserError(f"{name} is {value}. It must be at least 1.")
        if not 0 <= self.seed < 2**31:
            raise UserError(f"The seed must be from 0 to {2**31 - 1}, not {self.seed}.")
        for part in (self.train_ds, self.model, self.init_transform, *self.evals.values()):
            if hasattr(part, "check"):
                part.check()
        _ = self.state_shapes

    @functools.cached_property
    def state_shapes(self) -> kd.train.TrainState:
        """The state's shapes, replicated. Kauldron's `state_specs` compiles, which is slow."""
        _ = self.train_ds.element_spec
        shapes = jax.eval_shape(lambda: self.init_state(skip_transforms=True))
        return jax.tree.map(lambda leaf: leaf.update(sharding=kd.sharding.REPLICATED), shapes)

    def trace_step(self) -> Any:
        """Traces one update by shape alone."""
        specs = self.train_ds.element_spec.items()
        rows = self.train_ds.batch_size
        batch = {k: jax.ShapeDtypeStruct((rows, *v.shape[1:]), v.dtype) for k, v in specs}
        return jax.jit(self.trainstep.step).trace(self.state_shapes, batch)

    @property
    def last_step(self) -> int:
        """The update after which `train` stops."""
        return min(self.num_train_steps, self.stop_after_steps or self.num_train_steps)

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, or 0."""
        return layout.saved_step(self.checkpointer.run)

    def check_resume(self) -> None:
        """Raises `UserError` if the run folder holds a checkpoint of another experiment."""
        if self.saved_step and self.raw_cfg is not None and not self.accept_changes:
            resuming.check_resume(self.workdir, changes.as_json(self.raw_cfg), self._data_record())

    def train(self, *, command: Sequence[str] = (), show_progress: bool = False) -> tuple[Any, Any]:
        """Trains from the newest checkpoint on, and returns the last state and its logged values.

        Args:
            command: Recorded in `run.json`; by default the process's own.
            show_progress: Shows diffuse's progress display. Kauldron's goes by `TQDM_DISABLE`.
        """
        self.check()
        self.check_resume()
        self.workdir.mkdir(parents=True, exist_ok=True)
        with ownership.held(self.workdir):
            start = self.saved_step
            if start <= self.num_train_steps:
                self._describe_run(command)
            if start >= self.last_step:
                state = "complete" if start >= self.num_train_steps else "already paused"
                say(f"The run is {state}, at step {start}.")
                return self.checkpointer.read(self.state_shapes, start), None
            metrics.forget_after(self.workdir, start)
            with Progress("train", self.last_step, unit="steps", shown=show_progress) as progress:
                return self._run_loop(progress)

    def continuous_eval(self, names: str | Sequence[str]) -> dict[str, Any]:
        """Evaluates the newest checkpoint, and each later one for as long as a trainer runs."""
        return watching.watch(self, [names] if isinstance(names, str) else list(names))

    def smoke_test(self, workdir: str) -> Self:
        """Returns a copy that makes one small step, with small evaluators and no downloads."""
        evals = {
            k: e.smoke_test() if isinstance(e, Evaluator) else e for k, e in self.evals.items()
        }
        return self.replace(
            workdir=workdir, stop_after_steps=1, train_ds=self.train_ds.smoke_test(), evals=evals
        )

    def _run_loop(self, progress: Progress) -> tuple[Any, Any]:
        def show(step: int, loss: float) -> None:
            progress.update(step, f"loss {loss:.4f}" if math.isfinite(loss) else "")

        # Kauldron's loop offers every step to the writer, which knows which ones to log.
        loop = self.replace(
            stop_after_steps=self.last_step,
            log_metrics_every=1,
            writer=self.writer.replace(
                cadence=Cadence(self.log_metrics_every, self.last_step, show)
            ),
        )
        try:
            state, logged = kd.train.Trainer.train(loop)
            loop.checkpointer.save((state, loop._chrono, None), step=self.last_step)
        finally:
            loop.checkpointer.close()
        (self.workdir / "train_complete.txt").unlink(missing_ok=True)  # It would go stale.
        for evaluator in loop.evals.values():
            if isinstance(evaluator.run, kd.evals.EveryNSteps):
                evaluator.evaluate(state, self.last_step)
            else:
                evaluator.maybe_eval(step=self.last_step, state=state)
        return state, logged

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
