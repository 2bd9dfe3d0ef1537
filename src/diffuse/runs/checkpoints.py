"""The life of a checkpoint's folder: under its final name it is either whole or absent."""

import itertools
import re
from typing import Any

from etils import epath

from diffuse import migrations
from diffuse.runs import checksums, layout
from diffuse.utils import files
from diffuse.utils.progress import warn

FORMAT_VERSION = 3


def unfinished_folder(run: epath.Path, step: int) -> epath.Path:
    """Returns where a checkpoint is written before `finish`."""
    final = layout.checkpoint_folder(run, step)
    return final if files.is_remote(run) else final.parent / f".{final.name}.partial"


def finish(run: epath.Path, step: int) -> None:
    folder = unfinished_folder(run, step)
    checksums.write(folder)
    if not files.is_remote(run):
        folder.rename(layout.checkpoint_folder(run, step))
        files.flush(folder.parent)


def remove(run: epath.Path, step: int) -> None:
    folder, unfinished = layout.checkpoint_folder(run, step), unfinished_folder(run, step)
    if files.is_remote(run):
        (folder / layout.CHECKSUMS).unlink()
    else:
        folder.rename(unfinished)
    unfinished.rmtree()


def remove_unfinished(run: epath.Path) -> None:
    """Only the trainer that holds the run may call this, and not while it saves."""
    finished = {f"ckpt_{step}" for step in layout.checkpoint_steps(run)}
    for name in files.names_in(run / layout.CHECKPOINTS):
        if name not in finished and re.fullmatch(r"ckpt_\d+|\.ckpt_\d+\.partial.*", name):
            (run / layout.CHECKPOINTS / name).rmtree()


def recover(run: epath.Path) -> int:
    """Sets damaged checkpoints aside until the newest is whole, and returns its step or 0."""
    remove_unfinished(run)
    steps = layout.checkpoint_steps(run)
    while steps and (damage := checksums.damage(layout.checkpoint_folder(run, steps[-1]))):
        step = steps.pop()
        place = _set_aside(layout.checkpoint_folder(run, step))
        fallback = f"step {steps[-1]}" if steps else "the start, since there is no earlier one"
        warn(
            f"The checkpoint of step {step} is damaged: {damage}. It is set aside as "
            f"{files.shortened(place)}. Going back to {fallback}."
        )
    return max(steps, default=0)


def remove_snapshots_after(run: epath.Path, step: int) -> None:
    for name in files.names_in(run / layout.SNAPSHOTS):
        if (found := re.fullmatch(r"(\d+)_.*\.safetensors", name)) and int(found[1]) > step:
            (run / layout.SNAPSHOTS / name).unlink()


def contents(checkpoint: epath.Path) -> dict[str, Any]:
    """Returns the averages' names, and the config and data that the checkpoint was trained with."""
    record = files.read_json(checkpoint / checksums.CONTENTS)
    files.check_format_version(record, FORMAT_VERSION, checkpoint)
    return migrations.checkpoint(record)


def newest_contents(run: epath.Path) -> dict[str, Any]:
    """Returns the newest `contents` that are whole, or nothing. It reads no weights."""
    for step in reversed(layout.checkpoint_steps(run)):
        folder = layout.checkpoint_folder(run, step)
        if not checksums.damage(folder, only=checksums.CONTENTS):
            return contents(folder)
    return {}


def _set_aside(folder: epath.Path) -> epath.Path:
    names = (f"{folder.name}.damaged{number or ''}" for number in itertools.count())
    return folder.rename(next(folder.parent / n for n in names if not (folder.parent / n).exists()))
