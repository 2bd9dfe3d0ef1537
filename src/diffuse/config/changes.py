"""Compares a config with the one that a run was trained with."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

ABSENT = "(not set)"


class Change(NamedTuple):
    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.path}: {self.old!r} then, {self.new!r} now"


def as_json(cfg: Any) -> dict[str, Any]:
    """Returns a config with every reference replaced by its value."""
    return json.loads(cfg.to_json())


def differences(old: Any, new: Any) -> list[Change]:
    before, after = dict(_leaves(old)), dict(_leaves(new))
    changes = (Change(p, before.get(p, ABSENT), after.get(p, ABSENT)) for p in before | after)
    return [change for change in changes if change.old != change.new]


def within(path: str, prefixes: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{prefix}.") for prefix in prefixes)


def _leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        yield path, node
        return
    for key, value in node.items():
        if key != "__id__":
            yield from _leaves(value, f"{path}.{key}" if path else key)
