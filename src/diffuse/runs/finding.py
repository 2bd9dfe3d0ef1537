"""Finds the sweeps and runs in a folder, and tells what state each is in."""

from collections.abc import Iterator

from etils import epath

from diffuse.errors import UserError
from diffuse.runs import failures, layout, metrics, ownership, record, trials
from diffuse.runs.trials import Group, Trial
from diffuse.runs.values import all_keys, experiment_fields, shown
from diffuse.utils import files
from diffuse.utils.trees import Json

_DEEPEST = 4


def groups(folder: epath.Path) -> list[Group]:
    """Returns the runs that belong to no sweep as one group, and then each sweep."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Name a run, a sweep, or a folder of them.")
    places = list(_places(folder, _DEEPEST))
    runs = [_run(place) for place in places if _is_run(place)]
    _keep_differences(runs)
    found = [Group(folder, runs)] if runs else []
    found += [_sweep(place) for place in places if _is_sweep(place)]
    if not found:
        raise UserError(f"There is no run or sweep in {folder}. Name one, such as runs/dit.")
    for group in found:
        trials.settle(group.trials)
    return found


def _places(folder: epath.Path, depth: int) -> Iterator[epath.Path]:
    if _is_run(folder) or _is_sweep(folder):
        yield folder
    elif depth:
        for name in files.names_in(folder):
            if not name.startswith(".") and (folder / name).is_dir():
                yield from _places(folder / name, depth - 1)


def _is_run(folder: epath.Path) -> bool:
    return (folder / record.FILENAME).exists() or (folder / metrics.FILENAME).exists()


def _is_sweep(folder: epath.Path) -> bool:
    return (folder / trials.SWEEP_FILENAME).exists()


def _sweep(folder: epath.Path) -> Group:
    sweep, is_followed = trials.read_sweep(folder), ownership.is_held(folder)
    for trial in sweep.trials:
        trial.refresh()
        # The command that kept these up to date is gone, and Slurm may have gone on without it.
        if trial.status in ("running", "queued") and not is_followed:
            has_started = (trial.folder / record.FILENAME).exists()
            if has_started or trial.status == "running":
                trial.status = _run(trial.folder).status if has_started else "interrupted"
    return sweep


def _run(folder: epath.Path) -> Trial:
    trial = Trial(folder, {}).refresh()
    try:
        config = record.read_config(folder) or {}
        record.read(folder)
        trial.status = _status(trial, config)
    except UserError:  # One damaged run should not hide the others. The page gives the cause.
        trial.status = "unreadable"
        return trial
    trial.fields = experiment_fields(config)
    return trial


def _status(trial: Trial, config: Json) -> str:
    if ownership.is_held(trial.folder):
        return "running"
    if failures.read(trial.folder):
        return "failed"
    # The last step is always logged, and the log outlasts checkpoints that were deleted.
    reached = max(layout.saved_step(trial.folder), trial.step)
    if reached >= (config.get("num_train_steps") or 0):
        return "done"
    return "paused" if reached == config.get("stop_after_steps") else "interrupted"


def _keep_differences(runs: list[Trial]) -> None:
    """Leaves out what is the same, what follows from `aux`, and the insides of unlike objects."""
    known = [run for run in runs if run.fields]
    columns = {
        path: [shown(run.fields[path]) if path in run.fields else None for run in known]
        for path in all_keys(run.fields for run in known)
    }
    sources = {
        path: column
        for path, column in columns.items()
        if path.startswith("aux.") or path == "num_train_steps"
    }

    def is_telling(path: str, column: list[str | None]) -> bool:
        if path not in sources and path != "seed" and column in sources.values():
            return False
        owners = (c for p, c in columns.items() if path.startswith(f"{p}."))
        is_comparable = all(len(set(owner)) == 1 for owner in owners)
        return len(set(column) if is_comparable else set(column) - {None}) > 1

    kept = [path for path, column in columns.items() if is_telling(path, column)]
    for run in runs:
        run.fields = {path: run.fields[path] for path in kept if path in run.fields}
