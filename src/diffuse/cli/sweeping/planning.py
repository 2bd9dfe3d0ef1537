"""Checks every point before any runs, and works out what each still has to do."""

import contextlib
import copy
import json
import math
from collections.abc import Iterator, Sequence

from etils import epath
from kauldron import konfig

from diffuse.cli import logs, platform, running
from diffuse.cli.request import Request
from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.runs import layout, record, trials
from diffuse.runs.trials import Group, Trial
from diffuse.runs.values import OF_THE_COMMAND
from diffuse.sweeps.plan import Plan
from diffuse.sweeps.points import Point
from diffuse.utils import files
from diffuse.utils.progress import Progress, warn

# Flags that the sweep acts on itself, or sets anew for each point.
_OF_THE_SWEEP = (
    *("sweep", "parallel", "launcher", "slurm", "halving", "rank_by"),
    *("sweep_config", "workdir", "cfg.workdir", "config.workdir", "bucket", "prefix"),
)
_OF_THE_STAGE = ("mode", "eval_names", "stop_at", "all_checkpoints")


def check_fields(request: Request, points: Sequence[Point], folder: epath.Path) -> None:
    """Checks names and kinds of values, without the trainer. Points alike in both count once."""
    kinds = {_kinds(point.overrides): point for point in reversed(points)}
    for point in reversed(kinds.values()):
        with _blamed(point):
            request.eval_names(_config(request, point, folder))


def plans(request: Request, points: Sequence[Point], folder: epath.Path) -> list[Plan]:
    """Builds each point's trainer, by shape alone."""
    is_real = not (request.flags.dry_run or request.flags.is_test)
    if is_real and request.evaluates:
        # A point that was never trained fails alone, when its turn comes.
        trained = (point for point in points if (folder / point.name).exists())
        running.check_run_folder(request, _config(request, next(trained, points[0]), folder))
    made, before = [], {trial.folder: trial for trial in _stored(folder).trials}
    with logs.quiet_libraries(), Progress("check", len(points), unit="points") as progress:
        platform.start_for_checks()
        for point in points:
            with _blamed(point):
                made.append(_plan(request, point, folder, before.get(folder / point.name)))
            progress.update(len(made))
    if request.flags.from_run:
        _check_distinct(points, made)
    if unscored := sum(plan.is_cleared and not plan.is_evaluated for plan in made):
        warn(
            f"{unscored} finished points have no checkpoints left, so they are not "
            "scored. To train one again, delete its folder."
        )
    return made


def commands(request: Request, made: Sequence[Plan], folder: epath.Path) -> list[list[str]]:
    """Returns the commands that repeat the sweep. An evaluation or a plain resume is no other."""
    flags, stored = request.flags, _stored(folder)
    own = request.command(without=() if flags.halving else ["stop_at"])
    if flags.from_run or not (stored.commands and any(plan.saved_step for plan in made)):
        return [own]
    *earlier, last = stored.commands
    end = math.inf if flags.halving else flags.stop_at or math.inf
    trains = any(plan.trains and plan.saved_step < min(plan.steps, end) for plan in made)
    # The first two words only name the program, which has two names.
    if not trains or last[2:] == own[2:]:
        return stored.commands
    pauses = {trial.refresh().step for trial in stored.trials if trial.status == "paused"}
    return [*earlier, last + [f"--stop_at={step}" for step in pauses if len(pauses) == 1], own]


def _stored(folder: epath.Path) -> Group:
    with contextlib.suppress(UserError):  # A damaged file is written anew.
        if (folder / trials.SWEEP_FILENAME).exists():
            return trials.read_sweep(folder)
    return Group(folder, [])


def _plan(request: Request, point: Point, folder: epath.Path, before: Trial | None) -> Plan:
    from diffuse.training import Evaluator
    from diffuse.training.building import build

    flags, cfg = request.flags, _config(request, point, folder)
    trainer, workdir, weights = build(cfg), folder / point.name, request.weights_folder(cfg)
    trainer.check()
    config, saved = changes.as_json(cfg), trainer.saved_step
    is_cleared = _is_cleared(before) and not flags.from_run
    if request.evaluates:
        trainer.check_evaluation()
    elif is_cleared and before:
        # Only a command that asks for another experiment may replace this one's results.
        is_cleared = before.step >= trainer.num_train_steps and not flags.accept_changes
        trainer.check_resume(has_ended=True)
    else:
        trainer.check_resume()
    saved = before.step if is_cleared and before else saved

    # Kauldron's own evaluators keep no record of what they have done.
    own = {name: e for name, e in trainer.evals.items() if isinstance(e, Evaluator)}
    recorded = {name for name, e in own.items() if saved and e.recorded(saved)}
    found = changes.differences(record.read_config(workdir) or config, config)
    is_changed = any(change.path not in OF_THE_COMMAND for change in found)
    names = request.eval_names(cfg) if request.evaluates or flags.mode == "train_eval" else []
    evaluation = [f"--eval_names={','.join(names)}"] + ["--all_checkpoints"] * flags.all_checkpoints

    overrides = json.loads(flags.sweep_config or "{}") | point.overrides
    placed = [f"--workdir={files.shortened(workdir)}", f"--sweep_config={json.dumps(overrides)}"]
    unrepeated = _OF_THE_STAGE if request.evaluates and not flags.from_run else ("stop_at",)
    command = request.command(without=_OF_THE_SWEEP + unrepeated) + placed
    trial = Trial(
        workdir,
        point.overrides,
        command=before.command if before and saved and not flags.from_run else command,
        settings=json.loads(json.dumps({n: own[n].settings() for n in names if n in own})),
    )
    return Plan(
        trial.refresh(),
        request.arguments(without=_OF_THE_SWEEP + _OF_THE_STAGE) + placed,
        trainer.num_train_steps,
        weights,
        trains=not request.evaluates,
        evaluation=evaluation if names else (),
        has_loose_ends=is_changed or any(e.every and n not in recorded for n, e in own.items()),
        is_cleared=is_cleared,
        is_evaluated=recorded.issuperset(names) and not flags.all_checkpoints,
    )


def _is_cleared(before: Trial | None) -> bool:
    if before is None or before.status != "done" or layout.saved_step(before.folder):
        return False
    return before.refresh().step > 0


def _check_distinct(points: Sequence[Point], made: Sequence[Plan]) -> None:
    settings = {json.dumps(plan.trial.settings, sort_keys=True) for plan in made}
    if len(made) > 1 and len(settings) == 1 and made[0].trial.settings:
        raise UserError(
            f"With --from_run nothing is trained, so {points[0]} and {points[1]} would score the "
            "same. Sweep a setting of the sampler or the evaluator, or drop --from_run."
        )


def _config(request: Request, point: Point, folder: epath.Path) -> konfig.ConfigDict:
    # konfig changes the dicts that it is given.
    return request.config(copy.deepcopy(point.overrides) | {"workdir": str(folder / point.name)})


def _kinds(value: object) -> object:
    if isinstance(value, dict):
        return tuple((k, v if k == "__qualname__" else _kinds(v)) for k, v in value.items())
    return type(value)


@contextlib.contextmanager
def _blamed(point: Point) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"At the sweep point {point}: {error}") from error
