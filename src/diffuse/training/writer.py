"""Writes scalars to `metrics.jsonl` and TensorBoard, and moves the progress display."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from kauldron.train import metric_writer

from diffuse import pixels
from diffuse.errors import RunFailure
from diffuse.runs import metrics
from diffuse.training.checkpointer import diverged

_RENAMED = {
    "losses/total": "loss",
    "perf_stats/steps_per_sec": "steps_per_second",
    "perf_stats/data_points_per_sec_global": "images_per_second",
    "perf_stats/total_training_time_hours": "hours",
}


@dataclasses.dataclass
class Cadence:
    """Says which updates are logged, and tells a listener of each update and the latest loss."""

    every: int
    last: int
    listener: Callable[[int, float], None]
    loss: float = math.nan

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step in (1, self.last)


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Writer(metric_writer.KDMetricWriter):
    """Here `step` counts finished updates. Kauldron's training loop counts from 0."""

    cadence: Cadence | None = dataclasses.field(default=None, compare=False, repr=False)

    def write_step_metrics(self, *, step: int, **values: Any) -> None:
        cadence = self.cadence if self.collection == metrics.TRAIN else None
        if cadence is None:
            super().write_step_metrics(step=step, **values)
            return
        if cadence.is_due(step + 1) or (values["log_summaries"] and values["aux"].summary_states):
            # Waiting first keeps the queued steps within the time that the speed is taken over.
            with jax.transfer_guard("allow"):
                jax.block_until_ready(values["aux"])
            # A rate is logged with the update that used it.
            schedules = {k: _lagged(schedule) for k, schedule in values["schedules"].items()}
            super().write_step_metrics(step=step + 1, **values | {"schedules": schedules})
        cadence.listener(step + 1, cadence.loss)

    def write_scalars(self, step: int, scalars: Mapping[str, Any], **notes: Any) -> None:
        """Writes one row. `notes` are for `metrics.jsonl` alone, and need not be numbers."""
        with jax.transfer_guard("allow"):
            named = {_short(name): np.asarray(value).item() for name, value in scalars.items()}
        named = {name: value for name, value in named.items() if not name.startswith("perf_stats/")}
        row = {"step": step, "collection": self.collection, **named, **notes}
        metrics.append(epath.Path(self.workdir), row)
        super().write_scalars(step, named)
        if self.cadence and self.collection == metrics.TRAIN:
            self.cadence.loss = named["loss"]
            if not math.isfinite(named["loss"]):
                raise RunFailure(diverged(step))

    def write_picture(self, step: int, picture: np.ndarray) -> epath.Path:
        """Writes a uint8 HWC picture to `<collection>/<step>.png` and to TensorBoard."""
        path = epath.Path(self.workdir) / self.collection / f"{step:09d}.png"
        pixels.write_png(path, picture)
        self.write_images(step, {self.collection: pixels.displayable(picture[None])})
        return path

    def write_config(self, config: Any) -> None:
        # The trainer writes config.json itself, since Kauldron would not update it on resume.
        self.write_texts(0, {"config": f"```python\n{config!r}\n```"})

    # Each of these traces or compiles the model once more, which costs seconds at every start.
    def write_param_overview(self, step: int, params: Any) -> None:
        pass

    def write_context_structure(self, step: int, trainer: Any) -> None:
        pass


def _lagged(schedule: Callable[[int], Any]) -> Callable[[int], Any]:
    return lambda step: schedule(step - 1)


def _short(name: str) -> str:
    if name == "losses/loss":
        return "loss"
    return _RENAMED.get(name) or name.removeprefix("metrics/").removeprefix("schedules/")
