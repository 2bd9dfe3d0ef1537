"""Points that differ only in sampling or scoring train once. The others take that one's weights.

Each still gets a whole run folder, so it samples, resumes and is reported as any other.
"""

import collections
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from etils import epath

from diffuse.config import changes
from diffuse.runs import checkpoints, descriptions, metrics, record
from diffuse.utils import files

if TYPE_CHECKING:
    from diffuse.training import Trainer

# `aux` counts where it is used.
_NOT_OF_TRAINING = ("aux", "evals", "workdir")
_OF_THE_POINT = ("--workdir=", "--sweep_config=")


class Training(NamedTuple):
    """Hashes of what a point's weights depend on.

    Attributes:
        config: Of all of it but the sampler and the evaluators.
        sampler: Of the sampler, if the task may read it, as distillation reads its grid.
    """

    config: str
    sampler: str = ""


def training_of(trainer: "Trainer") -> Training | None:
    """Returns None for a point that must train by itself."""
    from diffuse.tasks import Generation
    from diffuse.training import Evaluator

    run, due = trainer.workdir, trainer.evaluators_due(trainer.num_train_steps)
    # Its scores choose its checkpoints, or only its own training would run an evaluator.
    if trainer.checkpointer.keep_best or not all(isinstance(each, Evaluator) for each in due):
        return None
    # Its weights may be those of another config.
    if trainer.accept_changes or descriptions.folder(run, 0) != run:
        return None
    config = changes.filled(trainer.config)
    sampler = config["model"].pop("sampler", None)
    kept = {name: part for name, part in config.items() if name not in _NOT_OF_TRAINING}
    return Training(_digest(kept), "" if type(trainer.task) is Generation else _digest(sampler))


def families(
    trainings: Sequence[Training | None], build: Callable[[int], "Trainer"]
) -> list[list[int]]:
    """Returns the indices of the points that train alike, for each training of two or more.

    Where the task may read the sampler, the programs of their steps must be the same.
    """
    samplers = collections.defaultdict(set)
    for config, sampler in filter(None, trainings):
        samplers[config].add(sampler)
    programs, found = dict[Training, str](), collections.defaultdict(list)
    for index, training in enumerate(trainings):
        if training is None:
            continue
        if len(samplers[training.config]) > 1 and training not in programs:
            programs[training] = _digest(build(index).trace_step().lower().as_text())
        found[training.config, programs.get(training)].append(index)
    return [family for family in found.values() if len(family) > 1]


def furthest(runs: Sequence[epath.Path], last: int) -> tuple[epath.Path, int]:
    """Returns the run with the latest checkpoint up to that step, and the checkpoint's step."""
    saved = (
        (run, max((step for step in checkpoints.checkpoint_steps(run) if step <= last), default=0))
        for run in runs
    )
    return max(saved, key=lambda pair: pair[1])


def take_over(source: epath.Path, step: int, run: epath.Path, arguments: Sequence[str]) -> None:
    """Leaves `run` as if it had trained on to that step, but for its evaluators' results.

    The checkpoints come last, so that an attempt that is cut short is made again.
    """
    start = checkpoints.saved_step(run)
    metrics.forget_after(run, start)
    trained = (row for row in metrics.read(source) if row["collection"] == metrics.TRAIN)
    for row in (row for row in trained if start < row["step"] <= step):
        metrics.append(run, row)
    metrics.publish(run)
    if ran := record.read(source):
        own = {flag: word for flag in _OF_THE_POINT for word in arguments if word.startswith(flag)}
        for stage in (ran, *ran.get("earlier_commands", ())):
            stage["command"] = [own.get(f"{w.partition('=')[0]}=", w) for w in stage["command"]]
        files.write_json(run / record.FILENAME, ran)
    checkpoints.remove_snapshots_after(run, start)
    for name in files.names_in(source / checkpoints.SNAPSHOTS):
        if (number := name.partition("_")[0]).isdecimal() and start < int(number) <= step:
            _link(source / checkpoints.SNAPSHOTS / name, run / checkpoints.SNAPSHOTS / name)

    checkpoints.remove_unfinished(run)
    theirs = checkpoints.checkpoint_steps(source)
    for each in (each for each in theirs if start < each <= step):
        _link_checkpoint(source, run, each)
    for old in {*checkpoints.checkpoint_steps(run)} - {*theirs} - checkpoints.claimed_steps(run):
        checkpoints.remove(run, old)


def _link_checkpoint(source: epath.Path, run: epath.Path, step: int) -> None:
    folder, unfinished = (
        checkpoints.checkpoint_folder(source, step),
        checkpoints.unfinished_folder(run, step),
    )
    # On an object store, the checksums mark it as whole.
    for name in sorted(files.files_below(folder), key=lambda name: name == checkpoints.CHECKSUMS):
        _link(folder / name, unfinished / name)
    if not files.is_remote(run):
        unfinished.rename(checkpoints.checkpoint_folder(run, step))


def _link(file: epath.Path, new: epath.Path) -> None:
    """These files are never written to again, so two runs can hold one."""
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, new)
    except OSError:  # Object stores and some file systems have no hard links.
        file.copy(new, overwrite=True)


def _digest(value: object) -> str:
    """konfig numbers the objects of a config, by their addresses."""
    text = json.dumps(value)
    plain = json.loads(text, object_hook=lambda node: node | {"__id__": None})
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
