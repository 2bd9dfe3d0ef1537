"""Writes scalars to `metrics.jsonl` and TensorBoard. Only the first process writes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np
import tensorflow as tf
from clu import metric_writers
from etils import epath
from kauldron.train import metric_writer

from diffuse import files, pixels
from diffuse.runs import metrics, record, staging
from diffuse.training import hyperparameters, processes
from diffuse.training.step import SKIPPED

_RENAMED = {
    "losses/total": "loss",
    "perf_stats/steps_per_sec": "steps_per_second",
    "perf_stats/data_points_per_sec_global": "images_per_second",
    "perf_stats/total_training_time_hours": "hours",
}


class Listener(Protocol):
    def after_update(self, step: int, aux: Any) -> bool:
        """Says whether the update is logged."""

    def note_loss(self, loss: float) -> None: ...


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Writer(metric_writer.KDMetricWriter):
    """Here `step` counts finished updates. Kauldron's training loop counts from 0."""

    listener: Listener | None = dataclasses.field(default=None, compare=False, repr=False)

    @contextlib.contextmanager
    def session(self, config: dict[str, Any] | None, job: str) -> Iterator[None]:
        """Surrounds all that one command writes. `job` is `train` or `eval`."""
        run = files.absolute(self.workdir)
        if config and processes.is_first() and (job == "train" or record.read(run) is None):
            with self._writing():
                hyperparameters.write(run, config)
        yield

    def write_step_metrics(self, *, step: int, **values: Any) -> None:
        if self.listener is None or self.collection != metrics.TRAIN:
            super().write_step_metrics(step=step, **values)
            return
        aux = values["aux"]
        if self.listener.after_update(step + 1, aux) or (
            values["log_summaries"] and aux.summary_states
        ):
            # Waiting first keeps the queued steps within the time that the speed is taken over.
            with jax.transfer_guard("allow"):
                jax.block_until_ready(aux)
                lag = 1 + int(aux.metric_states[SKIPPED].compute())
            # A rate is logged with the update that used it. The optimiser counts no skipped one.
            schedules = {k: _lagged(schedule, lag) for k, schedule in values["schedules"].items()}
            with self._writing():
                super().write_step_metrics(step=step + 1, **values | {"schedules": schedules})

    def write_scalars(self, step: int, scalars: Mapping[str, Any], **notes: Any) -> None:
        """Writes one row. `notes` are for `metrics.jsonl` alone, and need not be numbers."""
        if not processes.is_first():
            return
        with jax.transfer_guard("allow"):
            named = {_short(name): np.asarray(value).item() for name, value in scalars.items()}
        named = {name: value for name, value in named.items() if not name.startswith("perf_stats/")}
        if SKIPPED in named:
            named[SKIPPED] = int(named[SKIPPED])
        run = files.absolute(self.workdir)
        with self._writing():
            metrics.append(run, {"step": step, "collection": self.collection, **named, **notes})
            self._show_scalars(step, named)
            if self.listener and self.collection == metrics.TRAIN:
                self.listener.note_loss(named["loss"])
                metrics.publish_in_background(run)
            else:
                self.flush()
                metrics.publish(run)

    def picture_path(self, step: int) -> epath.Path:
        return files.absolute(self.workdir) / self.collection / f"{step:09d}.png"

    def write_picture(self, step: int, picture: np.ndarray) -> epath.Path:
        """Writes a uint8 HWC picture to `<collection>/<step>.png` and to TensorBoard."""
        if processes.is_first():
            with self._writing():
                pixels.write_png(self.picture_path(step), picture)
                self.write_images(step, {self.collection: pixels.displayable(picture[None])})
        return self.picture_path(step)

    def write_element_spec(self, step: int, element_spec: Any) -> None:
        with self._writing():
            super().write_element_spec(step, element_spec)

    def write_config(self, config: Any) -> None:
        # The trainer writes config.json itself, since Kauldron would not update it on resume.
        with self._writing():
            self.write_texts(0, {"config": f"```python\n{config!r}\n```"})

    # Each of these traces or compiles the model once more, which costs seconds at every start.
    def write_param_overview(self, step: int, params: Any) -> None:
        pass

    def write_context_structure(self, step: int, trainer: Any) -> None:
        pass

    @functools.cached_property
    def _tf_summary_writer(self) -> metric_writers.MetricWriter:
        if not processes.is_first():
            return metric_writers.MultiWriter([])
        folder = staging.folder(files.absolute(self.workdir)) / self.collection
        return metric_writers.SummaryWriter(str(folder))

    def _show_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        super().write_scalars(step, scalars)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return files.writing(f"the logs of {self.workdir}", (OSError, tf.errors.OpError))


def _lagged(schedule: Callable[[int], Any], lag: int) -> Callable[[int], Any]:
    return lambda step: schedule(max(step - lag, 0))


def _short(name: str) -> str:
    if name == "losses/loss":
        return "loss"
    return _RENAMED.get(name) or name.removeprefix("metrics/").removeprefix("schedules/")
