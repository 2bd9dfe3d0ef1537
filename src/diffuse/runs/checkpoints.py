"""A run's checkpoint folders: their names, their checksums, and which of them must stay.

Under its final name, a checkpoint is either whole or absent. Each of its files has a SHA-256, since
Orbax alone restores a flipped bit in silence.
"""

import collections
import concurrent.futures
import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from etils import epath

from diffuse import migrations
from diffuse.runs import metrics
from diffuse.utils import files
from diffuse.utils.progress import warn

CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
CHECKSUMS = "checksums.json"
FORMAT_VERSION = 3
CONTENTS = "contents/metadata"
"""The file of a checkpoint that holds its format version."""
_THREADS = 8
_CLAIM = ".scoring_"
_KEPT = ".kept_"


def checkpoint_folder(run: epath.Path, step: int) -> epath.Path:
    return run / CHECKPOINTS / f"ckpt_{step}"


def checkpoint_steps(run: epath.Path) -> list[int]:
    """Lists the finished checkpoints, oldest first."""
    names = files.names_in(run / CHECKPOINTS)
    steps = sorted(int(name[5:]) for name in names if re.fullmatch(r"ckpt_\d+", name))
    if files.is_remote(run):
        # An object store cannot rename a folder, so there the last file written marks the end.
        return [step for step in steps if (checkpoint_folder(run, step) / CHECKSUMS).exists()]
    return steps


def snapshot_path(run: epath.Path, step: int, length: float) -> epath.Path:
    return run / SNAPSHOTS / f"{step:09d}_{length!r}.safetensors"


def saved_step(run: epath.Path) -> int:
    """Returns the step of the newest checkpoint, or 0."""
    return max(checkpoint_steps(run), default=0)


def unfinished_folder(run: epath.Path, step: int) -> epath.Path:
    """Returns where a checkpoint is written before `finish`."""
    final = checkpoint_folder(run, step)
    return final if files.is_remote(run) else final.parent / f".{final.name}.partial"


def finish(run: epath.Path, step: int) -> None:
    folder = unfinished_folder(run, step)
    write_checksums(folder)
    if not files.is_remote(run):
        folder.rename(checkpoint_folder(run, step))
        files.flush(folder.parent)


def remove(run: epath.Path, step: int) -> None:
    folder, unfinished = checkpoint_folder(run, step), unfinished_folder(run, step)
    if files.is_remote(run):
        (folder / CHECKSUMS).unlink()
    else:
        folder.rename(unfinished)
    unfinished.rmtree()


def remove_unfinished(run: epath.Path) -> None:
    """Only the trainer that holds the run may call this, and not while it saves."""
    finished = {f"ckpt_{step}" for step in checkpoint_steps(run)}
    for name in files.names_in(run / CHECKPOINTS):
        if name not in finished and re.fullmatch(r"ckpt_\d+|\.ckpt_\d+\.partial.*", name):
            (run / CHECKPOINTS / name).rmtree()


def recover(run: epath.Path) -> int:
    """Sets damaged checkpoints aside until the newest is whole, and returns its step or 0."""
    remove_unfinished(run)
    steps = checkpoint_steps(run)
    while steps and (fault := damage(checkpoint_folder(run, steps[-1]))):
        step = steps.pop()
        place = _set_aside(checkpoint_folder(run, step))
        fallback = f"step {steps[-1]}" if steps else "the start, since there is no earlier one"
        warn(
            f"The checkpoint of step {step} is damaged: {fault}. It is set aside as "
            f"{files.shortened(place)}. Going back to {fallback}."
        )
    return max(steps, default=0)


def remove_snapshots_after(run: epath.Path, step: int) -> None:
    for name in files.names_in(run / SNAPSHOTS):
        if (found := re.fullmatch(r"(\d+)_.*\.safetensors", name)) and int(found[1]) > step:
            (run / SNAPSHOTS / name).unlink()


def contents(checkpoint: epath.Path) -> dict[str, Any]:
    """Returns the averages' names, and the config and data that the checkpoint was trained with."""
    record = files.read_json(checkpoint / CONTENTS)
    files.check_format_version(record, FORMAT_VERSION, checkpoint)
    return migrations.checkpoint(record)


def newest_contents(run: epath.Path) -> dict[str, Any]:
    """Returns the newest `contents` that are whole, or nothing. It reads no weights."""
    for step in reversed(checkpoint_steps(run)):
        folder = checkpoint_folder(run, step)
        if not damage(folder, only=CONTENTS):
            return contents(folder)
    return {}


def write_checksums(checkpoint: epath.Path) -> None:
    names = files.files_below(checkpoint)
    for name in names:
        files.flush(checkpoint / name)
    files.write_json(checkpoint / CHECKSUMS, _digests(checkpoint, names))


def damage(checkpoint: epath.Path, only: str | None = None) -> str | None:
    """Returns what is wrong with a checkpoint, or with one file of it, or else None.

    Storage that does not answer is not damage, and raises its own error.
    """
    try:
        stored = dict(json.loads((checkpoint / CHECKSUMS).read_bytes()))
    except FileNotFoundError:
        return f"{CHECKSUMS} is missing"
    except (ValueError, TypeError):
        stored = {}
    if CONTENTS not in stored or not all(name.isprintable() for name in stored):
        return f"{CHECKSUMS} cannot be read"
    for name, digest in _digests(checkpoint, [only] if only else list(stored)).items():
        if digest != stored[name]:
            return f"{name} does not match its checksum" if digest else f"{name} is missing"
    return None


def identity(checkpoint: epath.Path) -> bytes:
    """Returns a value that changes when a checkpoint of the same step is written again."""
    try:
        return hashlib.sha256((checkpoint / CHECKSUMS).read_bytes()).digest()
    except FileNotFoundError:
        return b""


def best_step(run: epath.Path, steps: Collection[int], name: str, mode: str) -> int | None:
    """Returns the best by the settings of the latest score."""
    return next(iter(best_steps(run, steps, name, mode)), None)


def best_steps(run: epath.Path, steps: Collection[int], name: str, mode: str) -> list[int]:
    """Returns the best step by a scalar, or an evaluator's first, for each set of settings.

    A quick rescoring on a few samples therefore cannot displace the true best.
    """
    costs = collections.defaultdict(list)
    for row in reversed(metrics.read(run)):
        if (score := _score(row, name)) is not None and row["step"] in steps:
            costs[metrics.key(row)[1:]].append((score if mode == "min" else -score, row["step"]))
    return [min(alike)[1] for alike in costs.values()]


@contextlib.contextmanager
def claimed(run: epath.Path, step: int, owner: str) -> Iterator[None]:
    """Asks the trainer to keep a checkpoint until its score is known.

    A killed process leaves one claim, which the next with the same `owner` replaces.
    """
    path = run / CHECKPOINTS / f"{_CLAIM}{owner}"
    files.write_text(path, str(step))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def keep(run: epath.Path, step: int) -> None:
    """Asks the trainer never to remove a checkpoint, since other runs may be built on it."""
    files.write_text(run / CHECKPOINTS / f"{_KEPT}{step}", str(step))


def claimed_steps(run: epath.Path) -> set[int]:
    steps = set()
    for name in files.names_in(run / CHECKPOINTS):
        if name.startswith((_CLAIM, _KEPT)):
            with contextlib.suppress(FileNotFoundError, ValueError):
                steps.add(int((run / CHECKPOINTS / name).read_bytes()))
    return steps


def _set_aside(folder: epath.Path) -> epath.Path:
    names = (f"{folder.name}.damaged{number or ''}" for number in itertools.count())
    return folder.rename(next(folder.parent / n for n in names if not (folder.parent / n).exists()))


def _digests(checkpoint: epath.Path, names: list[str]) -> dict[str, str | None]:
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(names, pool.map(_digest, (checkpoint / n for n in names)), strict=True))


def _digest(path: epath.Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]
    except FileNotFoundError:
        return None


def _score(row: metrics.Row, name: str) -> float | None:
    scalars = {k: v for k, v in row.items() if k != "step" and isinstance(v, int | float)}
    first = next((v for k, v in scalars.items() if not metrics.is_baseline(k)), None)
    return scalars.get(name, first if row["collection"] == name else None)
