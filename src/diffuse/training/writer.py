"""Writes scalars, images and hyper-parameters, from the first process only."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import time
import uuid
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
from diffuse.config.fields import experiment_fields, shown
from diffuse.errors import RunFailure, UserError, how_to_install
from diffuse.runs import metrics, record
from diffuse.training import hosts
from diffuse.training.events import EventWriter, as_bytes
from diffuse.training.step import SKIPPED
from diffuse.utils import files
from diffuse.utils.progress import say
from diffuse.utils.trees import Json

_HPARAMS_SUFFIX = ".hparams"
_WANDB_FORMAT_VERSION = 1
# Kauldron gives each evaluator a copy of the writer, and all copies log to one run.
_WANDB_RUNS: dict[epath.Path, Any] = {}


class Timer:
    """Gives the speed of the updates since it was last read, and the run's whole time."""

    def __init__(self, batch_size: int, seconds: float = 0.0) -> None:
        self._batch_size, self._origin = batch_size, time.perf_counter() - seconds
        self.restart()

    def restart(self) -> None:
        self._since, self._steps = time.perf_counter(), 0

    def count_step(self) -> None:
        self._steps += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What happens within it does not count against the speed."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def notes(self) -> dict[str, float]:
        """Returns what a checkpoint keeps of it."""
        return {"seconds": time.perf_counter() - self._origin}

    def flush_metrics(self) -> dict[str, float]:
        """Kauldron's writer calls this."""
        rate = self._steps / (time.perf_counter() - self._since)
        self.restart()
        speeds = {"steps_per_second": rate, "images_per_second": rate * self._batch_size}
        return speeds | {"hours": self.notes()["seconds"] / 3600}


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class Writer(metric_writer.KDMetricWriter):
    """Writes `metrics.jsonl` and TensorBoard's files. `step` counts finished updates."""

    @contextlib.contextmanager
    def session(self, config: Json | None, job: str) -> Iterator[None]:
        """Surrounds all that one command writes. `job` is `train` or `eval`."""
        run = files.absolute(self.workdir)
        if config and hosts.is_first() and (job == "train" or record.read(run) is None):
            with self._writing():
                _write_hyperparameters(run, config)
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

    def write_picture(
        self, step: int, picture: np.ndarray, previews: Mapping[str, bytes] | None = None
    ) -> epath.Path:
        """Writes a uint8 HWC picture to `<collection>/<step>.png` and to TensorBoard.

        Each preview goes to `<collection>/<step>.samples<suffix>`.
        """
        if hosts.is_first():
            with self._writing():
                for suffix, content in (previews or {}).items():
                    path = self.picture_path(step).with_suffix(f".samples{suffix}")
                    with files.replacing(path) as partial:
                        partial.write_bytes(content)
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
        folder = metrics.local_folder(files.absolute(self.workdir)) / self.collection
        return EventWriter(folder)

    def _show_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        super().write_scalars(step, scalars)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return files.writing(f"the logs of {self.workdir}")


@dataclasses.dataclass(frozen=True, eq=True, kw_only=True)
class WandbWriter(Writer):
    """Also logs to Weights & Biases, whose variables, such as `WANDB_MODE`, apply.

    Training and evaluation may go on at once, so each has its own W&B run.
    """

    project: str = "diffuse"
    entity: str | None = None

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("wandb"):
            raise UserError(f"To log to Weights & Biases, {how_to_install('wandb')}")

    @contextlib.contextmanager
    def session(self, config: Json | None, job: str) -> Iterator[None]:
        folder = files.absolute(self.workdir)
        with super().session(config, job), contextlib.ExitStack() as stack:
            hosts.on_first(lambda: self._open(folder, config, job, stack))
            yield

    def _show_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        super()._show_scalars(step, scalars)
        self._log(step, {f"{self.collection}/{name}": value for name, value in scalars.items()})

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        import wandb

        super().write_images(step, images)
        self._log(step, {name: wandb.Image(_as_grid(each)) for name, each in images.items()})

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if values and (run := _WANDB_RUNS.get(files.absolute(self.workdir))):
            run.log({"step": step, **values})

    def _open(
        self, folder: epath.Path, config: Json | None, job: str, stack: contextlib.ExitStack
    ) -> None:
        import wandb

        name = folder.name if job == "train" else f"{folder.name} ({job})"
        try:
            run = wandb.init(
                project=self.project,
                entity=self.entity,
                id=_wandb_id(folder / "wandb" / f"{job}.json"),
                name=name,
                job_type=job,
                config=_hyperparameters(config or {}),
                dir=os.fspath(files.cache_dir("wandb") if files.is_remote(folder) else folder),
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            kind = UserError if isinstance(error, wandb.errors.UsageError) else RunFailure
            raise kind(
                f"Weights & Biases did not start: {error}\nTo log without an account or a "
                "network, set WANDB_MODE=offline."
            ) from error
        _WANDB_RUNS[folder] = stack.enter_context(run)
        stack.callback(_WANDB_RUNS.pop, folder)
        # W&B's counter may only rise, and neither resumed steps nor evaluations do.
        run.define_metric("*", step_metric="step")
        place = files.shortened(os.path.dirname(run.dir)) if run.offline else run.url
        say(f"W&B       {place}")


def _lagged(schedule: optax.Schedule, lag: int) -> optax.Schedule:
    return lambda step: schedule(max(step - lag, 0))


def _short(name: str) -> str:
    if name in ("losses/loss", "losses/total"):
        return "loss"
    return re.sub("^(metrics|schedules|perf_stats)/", "", name)


def _hyperparameters(config: Json) -> dict[str, bool | int | float | str]:
    return {
        path: value if isinstance(value, int | float) else shown(value)
        for path, value in experiment_fields(config).items()
    }


def _write_hyperparameters(run: epath.Path, config: Json) -> None:
    """TensorBoard joins them to the scalars in every folder below theirs, so they go at the top."""
    # Of several such files it would read the oldest.
    for name in files.names_in(run):
        if "tfevents" in name and name.endswith(_HPARAMS_SUFFIX):
            (run / name).unlink(missing_ok=True)
    EventWriter(metrics.local_folder(run), _HPARAMS_SUFFIX).write_hparams(
        _hyperparameters(config), files.shortened(run)
    )


def _wandb_id(path: epath.Path) -> str:
    """It is kept in the run folder, so that a resumed or moved run goes on in the same place."""
    if not path.exists():
        files.write_json(
            path, {"format_version": _WANDB_FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}
        )
    return files.read_record(path, _WANDB_FORMAT_VERSION)["id"]


def _as_grid(images: Any) -> np.ndarray:
    images = as_bytes(np.asarray(images))
    return images[0] if len(images) == 1 else pixels.grid(images)
