"""Checks every point before any runs, and works out what each still has to do."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from diffuse import files
from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.launch import logs, platform, running
from diffuse.launch.request import Request
from diffuse.launch.sweeps.points import Point
from diffuse.progress import Progress
from diffuse.reports.trials import Trial
from diffuse.runs import layout, metrics, record

# Flags that the sweep acts on itself, or sets anew for each point.
_OF_THE_SWEEP = (
    *("sweep", "parallel", "launcher", "slurm", "halving", "rank_by"),
    *("sweep_config", "workdir", "cfg.workdir", "config.workdir", "bucket", "prefix"),
)
_OF_THE_STAGE = ("mode", "eval_names", "stop_at")
# Fields that differ between two commands on the same experiment.
_OF_THE_COMMAND = ("workdir", "accept_changes", "stop_after_steps", "checkpointer.create")


@dataclasses.dataclass
class Plan:
    """A checked point.

    Attributes:
        arguments: The launcher's, less those that say whether to train or evaluate.
        steps: The length of its training.
        weights: The folder of its checkpoints.
        trains: Whether this command trains it.
        is_changed: Whether the folder holds another config, in fields that may change.
    """

    trial: Trial
    arguments: list[str]
    steps: int
    weights: epath.Path
    trains: bool
    eval_names: list[str]
    is_changed: bool = False

    @property
    def saved_step(self) -> int:
        return layout.saved_step(self.weights)

    @property
    def resting_status(self) -> str:
        is_borrowed = self.weights != self.trial.folder
        return "done" if is_borrowed or self.saved_step >= self.steps else "paused"

    def stages(self, stop_at: int | None) -> list[list[str]]:
        """Returns the launcher's arguments for each thing left to do up to a step."""
        saved, last = self.saved_step, min(stop_at or self.steps, self.steps)
        stages = []
        if self.trains and (saved < last or (self.is_changed and last == self.steps)):
            stages.append(self.arguments + [f"--stop_at={last}"] * (last < self.steps))
        if self.eval_names and (stages or not self._is_evaluated(saved)):
            stages.append([*self.arguments, f"--eval_names={','.join(self.eval_names)}"])
        return stages

    def _is_evaluated(self, step: int) -> bool:
        """An evaluator that only draws leaves no record of its settings, so it follows the rest."""
        rows = [row for row in metrics.read(self.trial.folder) if row["step"] == step]
        scored = {row["collection"] for row in rows}.intersection(self.eval_names)
        found = [(row["collection"], row.get("settings")) for row in rows]
        return bool(scored) and all(
            (name, self.trial.settings.get(name)) in found
            if name in scored
            else (self.trial.folder / name / f"{step:09d}.png").exists()
            for name in self.eval_names
        )


def trains(request: Request) -> bool:
    return request.flags.mode == "train_eval" or not request.evaluates


def check_fields(request: Request, points: Sequence[Point], folder: epath.Path) -> None:
    """Checks names and kinds of values, without the trainer. Points alike in both count once."""
    kinds = {_kinds(point.overrides): point for point in reversed(points)}
    for point in reversed(kinds.values()):
        with _blamed(point):
            request.eval_names(_config(request, point, folder))


def plans(request: Request, points: Sequence[Point], folder: epath.Path) -> list[Plan]:
    """Builds each point's trainer, by shape alone."""
    is_real = not (request.flags.dry_run or request.flags.is_test)
    if is_real and not trains(request):
        # A point that was never trained fails alone, when its turn comes.
        trained = (point for point in points if (folder / point.name).exists())
        running.check_run_folder(request, _config(request, next(trained, points[0]), folder))
    made = []
    with logs.quiet_libraries(), Progress("check", len(points), unit="points") as progress:
        platform.start_for_checks()
        for point in points:
            with _blamed(point):
                made.append(_plan(request, point, folder))
            progress.update(len(made))
    if request.flags.from_run:
        _check_distinct(points, made)
    return made


def _plan(request: Request, point: Point, folder: epath.Path) -> Plan:
    from diffuse.training import Evaluator, resuming

    cfg = _config(request, point, folder)
    trainer, workdir, weights = running.build(cfg), folder / point.name, request.weights_folder(cfg)
    trainer.check()
    config = changes.as_json(cfg)
    if trains(request):
        trainer.check_resume()
    else:
        resuming.check_evaluation(weights, config)

    evaluates = request.evaluates or request.flags.mode == "train_eval"
    names = request.eval_names(cfg) if evaluates else []
    settings = {n: e.settings() for n in names if isinstance(e := trainer.evals[n], Evaluator)}
    overrides = json.loads(request.flags.sweep_config or "{}") | point.overrides
    own = [f"--workdir={files.shortened(workdir)}", f"--sweep_config={json.dumps(overrides)}"]
    unrepeated = _OF_THE_SWEEP + (("stop_at",) if request.flags.halving else ())
    trial = Trial(
        workdir,
        point.overrides,
        command=request.command(without=unrepeated) + own,
        settings=json.loads(json.dumps(settings)),
    )
    found = changes.differences(record.read_config(workdir) or config, config)
    return Plan(
        trial.refresh(),
        request.arguments(without=_OF_THE_SWEEP + _OF_THE_STAGE) + own,
        trainer.num_train_steps,
        weights,
        trains(request),
        names,
        is_changed=any(change.path not in _OF_THE_COMMAND for change in found),
    )


def _check_distinct(points: Sequence[Point], made: Sequence[Plan]) -> None:
    settings = {json.dumps(plan.trial.settings, sort_keys=True) for plan in made}
    if len(made) > 1 and len(settings) == 1 and made[0].trial.settings:
        raise UserError(
            f"With --from_run nothing is trained, so {points[0]} and {points[1]} would score the "
            "same. Sweep a setting of the sampler or the evaluator, or drop --from_run."
        )


def _config(request: Request, point: Point, folder: epath.Path) -> Any:
    # konfig changes the dicts that it is given.
    return request.config(copy.deepcopy(point.overrides) | {"workdir": str(folder / point.name)})


def _kinds(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((k, v if k == "__qualname__" else _kinds(v)) for k, v in value.items())
    return type(value)


@contextlib.contextmanager
def _blamed(point: Point) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"At the sweep point {point}: {error}") from error
