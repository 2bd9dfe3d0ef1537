"""`--sweep`: checks every point, works out what each has left to do, and runs them."""

import contextlib
import copy
import dataclasses
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from etils import epath
from kauldron import konfig

from diffuse.cli import devices, logs, single_run, workers
from diffuse.cli.request import Request
from diffuse.config import changes
from diffuse.config.config_files import Script
from diffuse.config.fields import OF_THE_COMMAND
from diffuse.errors import RunFailure, UserError
from diffuse.reports import page, ranking, table_files, trials
from diffuse.reports.trials import Group, Trial
from diffuse.runs import checkpoints, locking, record
from diffuse.sweeps import display, launchers, scheduling, sharing, slurm_options
from diffuse.sweeps.launchers import Launcher, LocalLauncher
from diffuse.sweeps.points import Point, read_points
from diffuse.sweeps.scheduling import Plan, Scheduler, Stopped
from diffuse.utils import files, runtime, signals
from diffuse.utils.progress import Progress, say, warn

if TYPE_CHECKING:
    from diffuse.training import Trainer

# Building a trainer takes about half a second, and a listing should not take minutes.
_MOST_BUILT_IN_A_DRY_RUN = 100
# Flags that the sweep acts on itself, or sets anew for each point.
_OF_THE_SWEEP = (
    *("sweep", "parallel", "launcher", "slurm", "halving", "rank_by"),
    *("sweep_config", "workdir", "cfg.workdir", "config.workdir", "bucket", "prefix"),
)
_OF_THE_STAGE = ("mode", "eval_names", "stop_at", "all_checkpoints")


def run(request: Request) -> int:
    flags = request.flags
    slurm_options.parse(flags.slurm or "")
    by = ranking.Criterion.parse(flags.rank_by or "loss")
    source = Script.find(flags.sweep, "sweeps")
    points = read_points(source)
    folder = _sweep_folder(request, source)
    _check_fields(request, points, folder)
    if flags.dry_run:
        return _list(request, points, folder)
    if flags.is_test:
        return _test(request, points)
    if locking.is_held(folder):
        raise UserError(f"Another sweep is running in {folder}. Stop it, or wait for it.")

    launcher = _launcher(request, points, folder)
    plans = _plans(request, points, folder)
    commands = _commands(request, plans, folder)
    sweep = Group(folder, [plan.trial for plan in plans], commands, flags.rank_by)
    scheduler = Scheduler(sweep, launcher, workers.command)
    say(f"Sweep     {len(points):,} points in {files.shortened(folder)}")
    folder.mkdir(parents=True, exist_ok=True)
    with locking.held(folder):
        try:
            if flags.halving:
                scheduling.successive_halving(
                    plans, scheduler.advance, by, flags.stop_at, flags.halving
                )
            else:
                scheduler.advance(plans, flags.stop_at)
        except Stopped as stopped:
            page.write_at_end(folder)
            say(f"Stopped. To carry on:  {request.hint()}")
            return stopped.exit_status
        finally:
            scheduler.save()
    _conclude(request, sweep)
    _raise_failures(sweep)
    return 0


def _sweep_folder(request: Request, source: Script) -> epath.Path:
    workdir = request.config().workdir
    if "workdir" in request.overrides:
        return files.absolute(request.placed(workdir))
    parts = [source.name.replace("/", "_"), *(source.argument or "").split(",")]
    return files.absolute(request.placed("-".join([workdir, *filter(None, map(str.strip, parts))])))


def _launcher(request: Request, points: list[Point], folder: epath.Path) -> Launcher:
    if request.flags.launcher == "local":
        return _local_launcher(request, points)
    from diffuse.sweeps.slurm import SlurmLauncher

    return SlurmLauncher(folder, request.flags.slurm, request.flags.parallel)


def _local_launcher(request: Request, points: list[Point]) -> Launcher:
    count = min(request.flags.parallel or 1, len(points))
    return LocalLauncher(launchers.allocate(count, request.jax_flags.get("jax_platforms")))


def _list(request: Request, points: list[Point], folder: epath.Path) -> int:
    if len(points) <= _MOST_BUILT_IN_A_DRY_RUN:
        _plans(request, points, folder)
    else:
        say(
            f"note: Of {len(points):,} points, only the fields' names and kinds were checked. "
            "The sweep itself builds every model before it starts."
        )
    shown = files.shortened(folder)
    print("\n".join(f"{shown}/{point.name}  {point}" for point in points))
    return 0


def _test(request: Request, points: list[Point]) -> int:
    """Runs each point's `--is_test`, on this machine."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = epath.Path(temporary)
        # A test trains even with --eval_names, and leaves no weights in its folder.
        plans = [
            dataclasses.replace(plan, trains=not plan.evaluation, weights=folder)
            for plan in _plans(request, points, folder)
        ]
        sweep = Group(folder, [plan.trial for plan in plans])
        try:
            Scheduler(sweep, _local_launcher(request, points), workers.command).advance(plans, None)
        except Stopped as stopped:
            return stopped.exit_status
        _raise_failures(sweep)
    say(f"The test passed at all {len(points)} points.")
    return 0


def _conclude(request: Request, sweep: Group) -> None:
    flags = request.flags
    display.print_results(sweep)
    if flags.rank_by and ranking.criterion(sweep) != ranking.Criterion.parse(flags.rank_by):
        warn(f"No point logged {flags.rank_by}, so they are not ranked by it.")
    say(f"Results   {files.shortened(sweep.folder / table_files.RESULTS_FILENAME)}")
    say(f"Tables    {files.shortened(sweep.folder)}/table.md, table.tex and table.csv")
    page.write_at_end(sweep.folder)
    statuses = {trial.status for trial in sweep.trials}
    is_scored = any(trial.settings for trial in sweep.trials)
    if "paused" in statuses and not request.evaluates:
        say(f"To go on  {request.hint(without=['stop_at'])}")
    elif "done" in statuses and not is_scored and "fid" in (request.config().get("evals") or ()):
        unused = ["stop_at", "halving", "rank_by", "mode"]
        say(f"Next      {request.hint('--eval_names=fid', without=unused)}")


def _raise_failures(sweep: Group) -> None:
    if failed := sum(trial.status == "failed" for trial in sweep.trials):
        display.print_failures(sweep)
        raise RunFailure(
            f"{failed} of {len(sweep.trials)} points failed. The same command tries them again."
        )


def _check_fields(request: Request, points: Sequence[Point], folder: epath.Path) -> None:
    """Checks names and kinds of values, without the trainer. Points alike in both count once."""
    kinds = {_kinds(point.overrides): point for point in reversed(points)}
    for point in reversed(kinds.values()):
        with _blamed(point):
            request.eval_names(_config(request, point, folder))


def _plans(request: Request, points: Sequence[Point], folder: epath.Path) -> list[Plan]:
    """Builds each point's trainer, by shape alone."""
    is_real = not (request.flags.dry_run or request.flags.is_test)
    if is_real and request.evaluates:
        # A point that was never trained fails alone, when it runs.
        trained = (point for point in points if (folder / point.name).exists())
        single_run.check_run_folder(request, _config(request, next(trained, points[0]), folder))
    plans, trainings = [], []
    before = {trial.folder: trial for trial in _stored(folder).trials}
    with logs.quiet_libraries(), Progress("check", len(points), unit="points") as progress:
        with signals.exiting_at_ctrl_c(), runtime.loading_libraries():
            devices.start_for_checks()
            from diffuse.training.building import build

        shares = not (request.evaluates or request.flags.is_test)
        for point in points:
            with _blamed(point):
                cfg = _config(request, point, folder)
                trainer = build(cfg)
                plans.append(_plan(request, point, cfg, trainer, before.get(folder / point.name)))
                trainings.append(sharing.training_of(trainer) if shares else None)
            progress.update(len(plans))
        families = sharing.families(trainings, lambda i: build(_config(request, points[i], folder)))
    for family in families:
        folders = tuple(plans[index].trial.folder for index in family)
        for index in family:
            plans[index].family = folders
    if spared := sum(len(family) - 1 for family in families):
        count = len(plans) - spared
        say(
            f"note: The {len(plans):,} points need {count:,} training{'s' * (count > 1)}: those "
            "that differ only in sampling or scoring share one."
        )
    if request.flags.from_run:
        _check_distinct(points, plans)
    if unscored := sum(plan.is_cleared and not plan.is_evaluated for plan in plans):
        warn(
            f"{unscored} finished points have no checkpoints left, so they are not "
            "scored. To train one again, delete its folder."
        )
    return plans


def _commands(request: Request, plans: Sequence[Plan], folder: epath.Path) -> list[list[str]]:
    """Returns the commands that repeat the sweep. An evaluation or a plain resume is no other."""
    flags, stored = request.flags, _stored(folder)
    current = request.command(without=() if flags.halving else ["stop_at"])
    if flags.from_run or not (stored.commands and any(plan.saved_step for plan in plans)):
        return [current]
    *earlier, last = stored.commands
    end = math.inf if flags.halving else flags.stop_at or math.inf
    trains = any(plan.trains and plan.saved_step < min(plan.steps, end) for plan in plans)
    # The first two words only name the program, which has two names.
    if not trains or last[2:] == current[2:]:
        return stored.commands
    pauses = {trial.refresh().step for trial in stored.trials if trial.status == "paused"}
    return [*earlier, last + [f"--stop_at={step}" for step in pauses if len(pauses) == 1], current]


def _stored(folder: epath.Path) -> Group:
    with contextlib.suppress(UserError):  # A damaged file is written anew.
        if (folder / trials.SWEEP_FILENAME).exists():
            return trials.read_sweep(folder)
    return Group(folder, [])


def _plan(
    request: Request, point: Point, cfg: konfig.ConfigDict, trainer: "Trainer", before: Trial | None
) -> Plan:
    from diffuse.training import Evaluator

    flags, workdir, weights = request.flags, trainer.workdir, request.weights_folder(cfg)
    trainer.check()
    config, saved = changes.as_json(cfg), trainer.saved_step
    is_cleared = _is_cleared(before) and not flags.from_run
    if request.evaluates:
        trainer.check_evaluation()
    elif is_cleared and before:
        # Only a command that describes another experiment may replace this one's results.
        is_cleared = before.step >= trainer.num_train_steps and not flags.accept_changes
        trainer.check_resume(has_ended=True)
    else:
        trainer.check_resume()
    saved = before.step if is_cleared and before else saved

    # Kauldron's evaluators keep no record of what they have done.
    ours = {name: e for name, e in trainer.evals.items() if isinstance(e, Evaluator)}
    recorded = {name for name, e in ours.items() if saved and e.recorded(saved)}
    # A point that has only just taken another's weights has no config yet.
    found = changes.differences(record.read_config(workdir) or {}, config)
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
        settings=json.loads(json.dumps({n: ours[n].settings() for n in names if n in ours})),
    )
    return Plan(
        trial.refresh(),
        request.arguments(without=_OF_THE_SWEEP + _OF_THE_STAGE) + placed,
        trainer.num_train_steps,
        weights,
        trains=not request.evaluates,
        evaluation=evaluation if names else (),
        has_pending_work=is_changed or any(e.every and n not in recorded for n, e in ours.items()),
        is_cleared=is_cleared,
        is_evaluated=recorded.issuperset(names) and not flags.all_checkpoints,
    )


def _is_cleared(before: Trial | None) -> bool:
    if before is None or before.status != "done" or checkpoints.saved_step(before.folder):
        return False
    return before.refresh().step > 0


def _check_distinct(points: Sequence[Point], plans: Sequence[Plan]) -> None:
    settings = {json.dumps(plan.trial.settings, sort_keys=True) for plan in plans}
    if len(plans) > 1 and len(settings) == 1 and plans[0].trial.settings:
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
