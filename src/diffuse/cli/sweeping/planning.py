"""Checks every point before any runs, and works out what each still has to do."""

import contextlib
import copy
import json
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from diffuse import files
from diffuse.cli import logs, platform, running
from diffuse.cli.request import Request
from diffuse.config import changes
from diffuse.errors import UserError
from diffuse.progress import Progress
from diffuse.runs import record
from diffuse.runs.trials import Trial
from diffuse.runs.values import OF_THE_COMMAND
from diffuse.sweeps.plan import Plan
from diffuse.sweeps.points import Point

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
    from diffuse.training.building import build

    flags, cfg = request.flags, _config(request, point, folder)
    trainer, workdir, weights = build(cfg), folder / point.name, request.weights_folder(cfg)
    trainer.check()
    config, saved = changes.as_json(cfg), trainer.saved_step
    if request.evaluates:
        resuming.check_evaluation(weights, config)
    else:
        trainer.check_resume()

    # Kauldron's own evaluators keep no record of what they have done.
    own = {name: e for name, e in trainer.evals.items() if isinstance(e, Evaluator)}
    recorded = {name for name, e in own.items() if saved and e.recorded(saved)}
    found = changes.differences(record.read_config(workdir) or config, config)
    is_changed = any(change.path not in OF_THE_COMMAND for change in found)
    names = request.eval_names(cfg) if request.evaluates or flags.mode == "train_eval" else []
    evaluation = [f"--eval_names={','.join(names)}"] + ["--all_checkpoints"] * flags.all_checkpoints

    overrides = json.loads(flags.sweep_config or "{}") | point.overrides
    placed = [f"--workdir={files.shortened(workdir)}", f"--sweep_config={json.dumps(overrides)}"]
    unrepeated = _OF_THE_SWEEP + (("stop_at",) if flags.halving else ())
    trial = Trial(
        workdir,
        point.overrides,
        command=request.command(without=unrepeated) + placed,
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
        is_evaluated=recorded.issuperset(names) and not flags.all_checkpoints,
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
