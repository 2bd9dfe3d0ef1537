"""Writes scalars to `metrics.jsonl` and TensorBoard. Only the first process writes."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
from clu import metric_writers
from etils import epath
from kauldron.train import metric_writer
from kauldron.train.auxiliaries import AuxiliariesState

from diffuse import pixels
from diffuse.runs import metrics, record, staging
from diffuse.training import hosts, hyperparameters
from diffuse.training.events import EventWriter
from diffuse.training.step import SKIPPED
from diffuse.training.timing import Timer
from diffuse.utils import files
from diffuse.utils.trees import Json


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Writer(metric_writer.KDMetricWriter):
    """Here `step` counts finished updates."""

    @contextlib.contextmanager
    def session(self, config: Json | None, job: str) -> Iterator[None]:
        """Surrounds all that one command writes. `job` is `train` or `eval`."""
        run = files.absolute(self.workdir)
        if config and hosts.is_first() and (job == "train" or record.read(run) is None):
            with self._writing():
                hyperparameters.write(run, config)
        yield

    def write_update(
        self,
        step: int,
        aux: AuxiliariesState,
        schedules: Mapping[str, optax.Schedule],
        timer: Timer,
        has_summaries: bool,
    ) -> float:
        """Logs an update, and returns its loss."""
        # Waiting first keeps the queued steps within the time that the speed is taken over.
        jax.block_until_ready(aux)
        # A rate is logged with the update that used it. The optimiser counts no skipped one.
        lag = 1 + int(aux.metric_states[SKIPPED].compute())
        lagged = {name: _lagged(schedule, lag) for name, schedule in schedules.items()}
        with self._writing():
            self.write_step_metrics(
                step=step, aux=aux, schedules=lagged, timer=timer, log_summaries=has_summaries
            )
        return float(sum(state.compute() for state in aux.loss_states.values()))

    def write_scalars(self, step: int, scalars: Mapping[str, Any], **notes: Any) -> None:
        """Writes one row. `notes` are for `metrics.jsonl` alone, and need not be numbers."""
        if not hosts.is_first():
            return
        named = {_short(name): np.asarray(value).item() for name, value in scalars.items()}
        if SKIPPED in named:
            named[SKIPPED] = int(named[SKIPPED])
        run = files.absolute(self.workdir)
        with self._writing():
            metrics.append(run, {"step": step, "collection": self.collection, **named, **notes})
            self._show_scalars(step, named)
            if self.collection == metrics.TRAIN:
                metrics.publish_in_background(run)
            else:
                self.flush()
                metrics.publish(run)

    def picture_path(self, step: int) -> epath.Path:
        return files.absolute(self.workdir) / self.collection / f"{step:09d}.png"

    def write_picture(self, step: int, picture: np.ndarray) -> epath.Path:
        """Writes a uint8 HWC picture to `<collection>/<step>.png` and to TensorBoard."""
        if hosts.is_first():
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

    @functools.cached_property
    def _tf_summary_writer(self) -> metric_writers.MetricWriter:
        if not hosts.is_first():
            return metric_writers.MultiWriter([])
        folder = staging.folder(files.absolute(self.workdir)) / self.collection
        return EventWriter(folder)

    def _show_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        super().write_scalars(step, scalars)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return files.writing(f"the logs of {self.workdir}")


def _lagged(schedule: optax.Schedule, lag: int) -> optax.Schedule:
    return lambda step: schedule(max(step - lag, 0))


def _short(name: str) -> str:
    if name in ("losses/loss", "losses/total"):
        return "loss"
    return re.sub("^(metrics|schedules|perf_stats)/", "", name)
