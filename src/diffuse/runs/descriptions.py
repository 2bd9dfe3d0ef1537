"""Keeps each of a run's weights with the `model.json` and the modules that it was trained under.

After a change is accepted at step N, `earlier/N/` holds those of the weights up to that step.
"""

from etils import epath

from diffuse import files
from diffuse.runs import layout, modules
from diffuse.trees import Json

FILENAME = "model.json"
_EARLIER = "earlier"
_GIVE_WEIGHTS_NO_MEANING = {"sampler", "remat", "scan"}
_PLACE = {"source", "step", "saved_step", "ema", "encoder"}


def folder(run: epath.Path, step: int | None = None) -> epath.Path:
    """Returns the folder that describes the weights of that step, or of the newest."""
    if ends := _ends(run):
        wanted = layout.saved_step(run) if step is None else step
        return next((run / _EARLIER / str(end) for end in ends if end >= wanted), run)
    return run


def update(run: epath.Path, start: int, record: Json | None, sources: modules.Sources) -> None:
    """Describes the weights that are trained after step `start`."""
    current, kept = folder(run, start), run / _EARLIER / str(start)
    is_changed = bool(start and record and not agree(current, record, sources))
    if is_changed and current != kept:
        modules.write(kept, modules.read(current))
        files.write_json(kept / FILENAME, files.read_json(current / FILENAME))
    # Until the rest is written, a crash leaves the earlier weights with their own description.
    modules.write(run, sources)
    if record is not None:
        files.write_json(run / FILENAME, record)
    for end in _ends(run):
        if end >= start + is_changed:
            (run / _EARLIER / str(end)).rmtree()


def agree(described: epath.Path, record: Json, sources: modules.Sources) -> bool:
    """Says whether a folder describes this model."""
    if not (described / FILENAME).exists():
        return True
    then = files.read_json(described / FILENAME)
    code = modules.needed(modules.named_in(then), modules.read(described))
    return _includes(record, then) and not modules.edited(code, sources)


def _ends(run: epath.Path) -> list[int]:
    names = filter(str.isdecimal, files.names_in(run / _EARLIER))
    return sorted(int(name) for name in names if (run / _EARLIER / name / FILENAME).exists())


def _includes(now: object, then: object) -> bool:
    """A later release may describe the same model with more fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        keys = then.keys() - _GIVE_WEIGHTS_NO_MEANING
        if then.get("sha256"):  # What is known by its hash may move.
            keys -= _PLACE
        return all(key in now and _includes(now[key], then[key]) for key in keys)
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_includes, now, then))
    return then == now
