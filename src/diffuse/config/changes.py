"""Compares a config with the one that a run was trained with."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kauldron import konfig

from diffuse.config.objects import CONSTRUCTOR, filled
from diffuse.utils.trees import Json

ABSENT = "(not set)"


class Change(NamedTuple):
    path: str
    old: object
    new: object

    def __str__(self) -> str:
        return f"{self.path}: {self.old!r} then, {self.new!r} now"


def as_json(cfg: konfig.ConfigDict) -> Json:
    """Returns a config with every reference replaced by its value."""
    return json.loads(cfg.to_json())


def differences(old: Json, new: Json) -> list[Change]:
    """Of two objects of different classes, it names only the classes."""
    before, after = dict(_leaves(filled(old))), dict(_leaves(filled(new)))
    changes = (Change(p, before.get(p, ABSENT), after.get(p, ABSENT)) for p in before | after)
    found = [change for change in changes if change.old != change.new]
    replaced = [c for c in found if c.path.endswith(f".{CONSTRUCTOR}")]
    owners = [change.path.removesuffix(f".{CONSTRUCTOR}") for change in replaced]
    return [
        change._replace(path=change.path.removesuffix(f".{CONSTRUCTOR}"))
        for change in found
        if not within(change.path.removesuffix(f".{CONSTRUCTOR}").rpartition(".")[0], owners)
    ]


def within(path: str, prefixes: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{prefix}.") for prefix in prefixes)


def _leaves(node: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield path, node
        return
    for key, value in node.items():
        if key != "__id__":
            yield from _leaves(value, f"{path}.{key}" if path else key)
