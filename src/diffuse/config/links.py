"""Which fields follow each `aux` field and the run's length. `config.json` holds only values."""

import contextlib
import difflib
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from kauldron import konfig
from ml_collections import FieldReference

from diffuse.config.overrides import Place, nodes
from diffuse.errors import UserError
from diffuse.utils.progress import warn

Links = Mapping[str, Sequence[Sequence[str | int]]]
"""By field, the places that hold a copy of its value. A field that enters a formula is left out."""
_LENGTH = "num_train_steps"
_MARK = "\0"


def find(cfg: konfig.ConfigDict) -> Links:
    """Sets each field in turn to a value that nothing else has, and sees where that shows.

    Reading the references would not do, since a `ref_fn` may read any field as it runs.
    """
    before, found = _leaves(cfg), {}
    sources: list[tuple[str, ...]] = [(_LENGTH,)] if _LENGTH in cfg else []
    for source in sources + [("aux", name) for name in cfg.get("aux") or ()]:
        with _marked(_at(cfg, source[:-1]), source[-1]):
            after = _leaves(cfg)
        changed = [p for p, value in after.items() if p != source and value != before.get(p)]
        if all(after[place] == _MARK for place in changed):
            found[".".join(source)] = changed
    return found


def check_all_are_read(cfg: konfig.ConfigDict, overridden: Iterable[str]) -> None:
    """Refuses an `aux` field that nothing reads, if it is overridden or looks like a typo.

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
            same = [p for p, v in leaves.items() if p[0] != "aux" and v == cfg.aux[path[4:]]]
            raise UserError(
                f"The run does not record which fields follow {path}. Set them yourself"
                + (f", as in --cfg.{'.'.join(map(str, same[0]))}" if same else "")
                + ", or use --cfg and --workdir in place of --resume."
            )
    for source, places in {_LENGTH: scheduled, **links}.items():
        value = leaves.get(tuple(source.split(".")), ...)
        for place in map(tuple, places):
            is_linked = place in leaves and leaves[place] == value
            if is_linked and isinstance(owner := _at(cfg, place[:-1]), konfig.ConfigDict):
                owner[place[-1]] = functools.reduce(getattr, source.split("."), cfg.ref)


@contextlib.contextmanager
def _marked(owner: konfig.ConfigDict, name: str) -> Iterator[None]:
    fields = vars(owner)["_fields"]
    # Setting a field that holds a reference changes that reference itself.
    state = vars(fields[name]) if isinstance(fields[name], FieldReference) else fields
    earlier = dict(state)
    try:
        with owner.ignore_type():
            owner[name] = _MARK
        yield
    finally:
        state.update(earlier)


def _leaves(cfg: konfig.ConfigDict) -> dict[Place, object]:
    containers = konfig.ConfigDict | list | tuple
    return {place: node for place, node in nodes(cfg) if not isinstance(node, containers)}


def _at(cfg: konfig.ConfigDict, place: Sequence[str | int]) -> konfig.ConfigDict:
    return functools.reduce(operator.getitem, place, cfg)


def _meant(name: str, known: list[str]) -> str | None:
    short = {"".join(word[:1] for word in other.split("_")): other for other in known}
    short |= {other.partition("_")[0]: other for other in known}
    return short.get(name) or next(iter(difflib.get_close_matches(name, known, 1, 0.8)), None)
