"""`--sweep`: checks the points, runs them, and shows the results."""

import dataclasses
import tempfile

from etils import epath

from diffuse.cli.request import Request
from diffuse.cli.sweeping import planning, worker
from diffuse.config.scripts import Script
from diffuse.errors import RunFailure, UserError
from diffuse.reports import ending, spreadsheets
from diffuse.runs import ownership, ranking
from diffuse.runs.trials import Group
from diffuse.sweeps import display, halving, resources
from diffuse.sweeps.jobs import Launcher
from diffuse.sweeps.local import LocalLauncher
from diffuse.sweeps.points import Point, read_points
from diffuse.sweeps.scheduling import Scheduler, Stopped
from diffuse.utils import files
from diffuse.utils.progress import say, warn

# Building a trainer takes about half a second, and a listing should not take minutes.
_MOST_BUILT_IN_A_DRY_RUN = 100


def run(request: Request) -> int:
    flags = request.flags
    by = ranking.Criterion.parse(flags.rank_by or "loss")
    source = Script.find(flags.sweep, "sweeps")
    points = read_points(source)
    folder = _sweep_folder(request, source)
    planning.check_fields(request, points, folder)
    if flags.dry_run:
        return _list(request, points, folder)
    if flags.is_test:
        return _test(request, points)
    if ownership.is_held(folder):
        raise UserError(f"Another sweep is running in {folder}. Stop it, or wait for it.")

    launcher = _launcher(request, points, folder)
    plans = planning.plans(request, points, folder)
    commands = planning.commands(request, plans, folder)
    sweep = Group(folder, [plan.trial for plan in plans], commands, flags.rank_by)
    scheduler = Scheduler(sweep, launcher, worker.command)
    say(f"Sweep     {len(points):,} points in {files.shortened(folder)}")
    folder.mkdir(parents=True, exist_ok=True)
    with ownership.held(folder):
        try:
            if flags.halving:
                halving.run(plans, scheduler.advance, by, flags.stop_at, flags.halving)
            else:
                scheduler.advance(plans, flags.stop_at)
        except Stopped as stopped:
            ending.report(folder)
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
    return LocalLauncher(resources.of_this_machine(count, request.jax_flags.get("jax_platforms")))


def _list(request: Request, points: list[Point], folder: epath.Path) -> int:
    if len(points) <= _MOST_BUILT_IN_A_DRY_RUN:
        planning.plans(request, points, folder)
    else:
        say(
            f"note: Of {len(points):,} points, only the fields' names and kinds were checked. "
            "The sweep itself builds every model before it starts."
        )
    shown = files.shortened(folder)
    print("\n".join(f"{shown}/{point.name}  {point}" for point in points))
    return 0


def _test(request: Request, points: list[Point]) -> int:
    """Runs each point's own `--is_test`, on this machine."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = epath.Path(temporary)
        # A test trains even when it is asked to evaluate, and leaves no weights in its folder.
        plans = [
            dataclasses.replace(plan, trains=not plan.evaluation, weights=folder)
            for plan in planning.plans(request, points, folder)
        ]
        sweep = Group(folder, [plan.trial for plan in plans])
        try:
            Scheduler(sweep, _local_launcher(request, points), worker.command).advance(plans, None)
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
    say(f"Results   {files.shortened(sweep.folder / spreadsheets.RESULTS_FILENAME)}")
    say(f"Tables    {files.shortened(sweep.folder)}/table.md and table.tex")
    ending.report(sweep.folder)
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
