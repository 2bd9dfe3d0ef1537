"""Keeps each of a run's weights with the `model.json` and the modules that it was trained under.

After a change is accepted at step N, `earlier/N/` holds those of the weights up to that step.
"""

import math
from collections.abc import Iterator

from etils import epath

from diffuse.runs import checkpoints, modules
from diffuse.utils import files
from diffuse.utils.trees import Json

FILENAME = "model.json"
_EARLIER = "earlier"
_NO_EFFECT_ON_WEIGHTS = {"format_version", "objective", "sampler", "remat", "scan"}
# Where frozen weights are does not count once their hash is known.
_LOCATION = {"source", "step", "saved_step", "ema", "encoder", "revision", "encoder_revision"}


def folder(run: epath.Path, step: int | None = None) -> epath.Path:
    """Returns the folder that describes the weights of that step, or of the newest."""
    if ends := _ends(run):
        wanted = checkpoints.saved_step(run) if step is None else step
        return next((run / _EARLIER / str(end) for end in ends if end >= wanted), run)
    return run


def update(run: epath.Path, start: int, record: Json | None, sources: modules.Sources) -> None:
    """Describes the weights that are trained after step `start`."""
    current, kept = folder(run, start), run / _EARLIER / str(start)
    is_changed = bool(start and record and not agree(current, record, sources))
    if is_changed and current != kept:
        modules.write(kept, modules.read(current))
        files.write_json(kept / FILENAME, files.read_json(current / FILENAME))
    # Until the rest is written, a crash leaves the earlier weights with the right description.
    modules.write(run, sources)
    if record is not None:
        files.write_json(run / FILENAME, record)
    for end in _ends(run):
        if end >= start + is_changed:
            (run / _EARLIER / str(end)).rmtree()


def agree(described: epath.Path, record: Json, sources: modules.Sources) -> bool:
    """Returns whether a folder describes this model."""
    if not (described / FILENAME).exists():
        return True
    then = files.read_json(described / FILENAME)
    code = modules.needed(modules.named_in(then), modules.read(described))
    return not differences(described, record) and not modules.edited(code, sources)


def differences(described: epath.Path, record: Json) -> list[str]:
    """Names the fields in which this model is not the one that a folder describes."""
    return list(_differences(record, files.read_json(described / FILENAME), ""))


def _ends(run: epath.Path) -> list[int]:
    names = filter(str.isdecimal, files.names_in(run / _EARLIER))
    return sorted(int(name) for name in names if (run / _EARLIER / name / FILENAME).exists())


def _differences(now: object, then: object, path: str) -> Iterator[str]:
    """A later release may describe the same model with more fields."""
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        now, then = dict(enumerate(now)), dict(enumerate(then))
    if isinstance(then, dict) and isinstance(now, dict):
        ignored = _NO_EFFECT_ON_WEIGHTS | (_LOCATION if now.get("sha256") else set())
        for key in (key for key in then if key not in ignored):
            yield from _differences(now.get(key, ...), then[key], f"{path}.{key}".lstrip("."))
    elif isinstance(then, float) and isinstance(now, float):
        # The data's statistics are summed anew at each start.
        yield from [] if math.isclose(now, then, rel_tol=1e-6, abs_tol=1e-12) else [path]
    elif then != now:
        yield path
