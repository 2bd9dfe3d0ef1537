"""Which fields follow each `aux` field and the run's length. `config.json` holds only values."""

import copy
import difflib
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kauldron import konfig

from diffuse.config.overrides import Place, nodes
from diffuse.errors import UserError
from diffuse.utils.progress import warn

Links = Mapping[str, Sequence[Sequence[str | int]]]
"""By field, the places that hold its very value. A field that enters a formula is left out."""
_LENGTH = "num_train_steps"
_MARK = "\0"


def find(cfg: konfig.ConfigDict) -> Links:
    """Gives each field in turn a value that nothing else has, and sees where that shows."""
    before, found = _leaves(cfg), {}
    for source in [(_LENGTH,), *(("aux", name) for name in cfg.get("aux") or ())]:
        after = dict(before)
        for trial in _marked(cfg, source):
            after |= {place: v for place, v in _leaves(trial).items() if v != before.get(place)}
        changed = [
            place
            for place, value in after.items()
            if place != source and value != before.get(place)
        ]
        if all(after[place] == _MARK for place in changed):
            found[".".join(source)] = changed
    return found


def check_all_are_read(cfg: konfig.ConfigDict, overridden: Iterable[str]) -> None:
    """Refuses an `aux` field that nothing reads, if it is overridden or looks like a slip.

    It takes the config as its file gives it, before any override.
    """
    links, given = find(cfg), {path.removeprefix("cfg.") for path in overridden}
    unread = [name[4:] for name, places in links.items() if name != _LENGTH and not places]
    read = [name for name in cfg.get("aux") or () if name not in unread]
    for name in unread:
        if meant := _meant(name, read):
            raise UserError(f"Nothing reads aux.{name}. Did you mean {meant!r}?")
        if f"aux.{name}" in given:
            raise UserError(
                f"Nothing reads aux.{name}, so setting it would change nothing. Drop it."
            )
        warn(f"Nothing reads aux.{name}.")


def restore(cfg: konfig.ConfigDict, links: Links, overridden: Iterable[str]) -> None:
    """Makes the fields of a stored config follow each other again."""
    leaves = _leaves(cfg)
    scheduled = [p for p in leaves if p[0] == "schedules" and "steps" in str(p[-1])]
    length = cfg.get(_LENGTH)
    enters_formula = _LENGTH not in links and (links or any(leaves[p] != length for p in scheduled))
    for path in overridden:
        if path == _LENGTH and enters_formula and not cfg.get("accept_changes"):
            raise UserError(
                "Some fields were computed from the run's length, such as a warm-up, and the "
                "run holds only their values. To compute them anew, use --cfg and --workdir in "
                "place of --resume. To keep them, add --accept_changes."
            )
        if path.startswith("aux.") and path[4:] in cfg.get("aux", ()) and not links.get(path):
            same = [p for p, v in _leaves(cfg).items() if p[0] != "aux" and v == cfg.aux[path[4:]]]
            raise UserError(
                f"The run does not record which fields follow {path}. Set them yourself"
                + (f", as in --cfg.{'.'.join(map(str, same[0]))}" if same else "")
                + ", or use --cfg and --workdir in place of --resume."
            )
    for source, places in {_LENGTH: scheduled, **links}.items():
        for place in map(tuple, places):
            is_linked = place in leaves and leaves[place] == leaves.get(
                tuple(source.split(".")), ...
            )
            if is_linked and isinstance(owner := _at(cfg, place[:-1]), konfig.ConfigDict):
                owner[place[-1]] = functools.reduce(getattr, source.split("."), cfg.ref)


def _marked(cfg: konfig.ConfigDict, source: Place) -> Iterator[konfig.ConfigDict]:
    """Yields the config with `_MARK` in one field, first as a copy and then for a moment itself."""
    trial = copy.deepcopy(cfg)
    with (owner := _at(trial, source[:-1])).ignore_type():
        owner[source[-1]] = _MARK
    yield trial
    if source[0] == "aux":  # The formulas of a copy still read the original.
        aux, cfg.aux = cfg.aux, trial.aux
        try:
            yield cfg
        finally:
            cfg.aux = aux


def _leaves(cfg: konfig.ConfigDict) -> dict[Place, object]:
    containers = konfig.ConfigDict | list | tuple
    return {place: node for place, node in nodes(cfg) if not isinstance(node, containers)}


def _at(cfg: konfig.ConfigDict, place: Sequence[str | int]) -> konfig.ConfigDict:
    return functools.reduce(operator.getitem, place, cfg)


def _meant(name: str, known: list[str]) -> str | None:
    short = {"".join(word[:1] for word in other.split("_")): other for other in known}
    short |= {other.partition("_")[0]: other for other in known}
    return short.get(name) or next(iter(difflib.get_close_matches(name, known, 1, 0.8)), None)
