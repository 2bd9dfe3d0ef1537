"""Checks every point of a sweep, then runs each in a process of its own."""

import json
import subprocess
import sys
from typing import Any

from etils import epath

from diffuse import files
from diffuse.config import changes
from diffuse.config.sources import Source
from diffuse.errors import UserError
from diffuse.launch import logs, platform, running
from diffuse.launch.request import Request
from diffuse.launch.sweeps import results
from diffuse.launch.sweeps.points import Point, read_points
from diffuse.launch.sweeps.results import Outcome
from diffuse.progress import say
from diffuse.runs import layout, record

_SET_FOR_EACH_POINT = ("sweep", "sweep_config", "workdir", "cfg.workdir", "config.workdir")


def run(request: Request) -> int:
    flags = request.flags
    source = Source.find(flags.sweep, "sweeps")
    points = read_points(source)
    folder = _sweep_folder(request, source)
    outcomes = [Outcome(point, folder / point.name) for point in points]
    configs = _checked_configs(request, outcomes)
    if flags.dry_run:
        print("\n".join(f"{files.shortened(o.workdir)}  {o.point}" for o in outcomes))
        return 0
    if flags.is_test:
        return int(any([_launch(request, outcome) for outcome in outcomes]))

    for outcome, cfg in zip(outcomes, configs, strict=True):
        outcome.update("done" if _is_finished(outcome.workdir, cfg) else "pending")
    try:
        for number, (outcome, cfg) in enumerate(zip(outcomes, configs, strict=True), 1):
            title = f"Point {number} of {len(outcomes)}: {outcome.point}"
            if outcome.status == "done" and not request.evaluates:
                say(f"{title} is done already.")
                continue
            say(f"\n{title}")
            results.write_csv(folder, outcomes)
            if _launch(request, outcome):
                outcome.update("failed")
            else:
                is_whole = (
                    flags.from_run or layout.saved_step(outcome.workdir) >= cfg.num_train_steps
                )
                outcome.update("done" if is_whole else "paused")
    finally:
        results.write_csv(folder, outcomes)
    say("")
    results.print_table(outcomes)
    say(f"Results   {files.shortened(folder / results.FILENAME)}")
    if not request.evaluates and "fid" in (configs[0].get("evals") or ()):
        say(f"Next      {request.hint('--eval_names=fid')}")
    failed = sum(outcome.status == "failed" for outcome in outcomes)
    if failed:
        say(f"error: {failed} of {len(outcomes)} points failed. Their messages are above.")
    return int(failed > 0)


def _sweep_folder(request: Request, source: Source) -> epath.Path:
    workdir = request.config().workdir
    if "workdir" in request.overrides:
        return files.absolute(workdir)
    parts = [source.name.replace("/", "_"), *(source.argument or "").split(",")]
    return files.absolute("-".join([workdir, *filter(None, parts)]))


def _checked_configs(request: Request, outcomes: list[Outcome]) -> list[Any]:
    """Makes the quick checks on all points first, and then those that load the trainer."""
    configs, point = [], Point({})
    try:
        for outcome in outcomes:
            point = outcome.point
            configs.append(request.config(point.overrides | {"workdir": str(outcome.workdir)}))
            request.eval_names(configs[-1])
        if request.evaluates and not (request.flags.dry_run or request.flags.is_test):
            # One point that was never trained fails alone, when its turn comes.
            trained = (cfg for cfg in configs if request.weights_folder(cfg).exists())
            running.check_run_folder(request, next(trained, configs[-1]))
        with logs.quiet_libraries():
            platform.start_for_checks()
            for outcome, cfg in zip(outcomes, configs, strict=True):
                point = outcome.point
                trainer = running.build(cfg)
                trainer.check()
                if not (request.evaluates or request.flags.is_test):
                    trainer.check_resume()
    except UserError as error:
        raise UserError(f"At the sweep point {point}: {error}") from error
    return configs


def _is_finished(workdir: epath.Path, cfg: Any) -> bool:
    if layout.saved_step(workdir) < cfg.num_train_steps:
        return False
    found = changes.differences(record.read_config(workdir), changes.as_json(cfg))
    of_the_command = ("workdir", "accept_changes", "stop_after_steps", "checkpointer.create")
    return all(change.path in of_the_command for change in found)


def _launch(request: Request, outcome: Outcome) -> int:
    overrides = json.loads(request.flags.sweep_config or "{}") | outcome.point.overrides
    arguments = request.arguments(without=_SET_FOR_EACH_POINT)
    arguments += [f"--workdir={outcome.workdir}", f"--sweep_config={json.dumps(overrides)}"]
    with subprocess.Popen([sys.executable, "-m", "diffuse", "train", *arguments]) as process:
        try:
            return process.wait()
        except BaseException:
            process.terminate()
            raise
