"""Tells training data from held-out data by the names that people give them."""

import re
from collections.abc import Collection, Sequence

from diffuse.errors import UserError

_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "test", "testing"),
    "test": ("test", "testing"),
}
SPLIT_NAMES = frozenset(_ALIASES["train"] + _ALIASES["val"])


class MissingSplitError(UserError):
    """The data has no such split."""


def choose(available: Collection[str], split: str, data_name: str) -> str:
    """Returns the one of the available names that means `split`."""
    by_lower_case = {name.lower(): name for name in available}
    for alias in _ALIASES.get(split, (split.lower(),)):
        if alias in by_lower_case:
            return by_lower_case[alias]
    raise MissingSplitError(
        f"{data_name} has no {split!r} split, only {', '.join(sorted(available))}."
    )


def require_train(split: str, data_name: str) -> None:
    """For data that is all of one piece."""
    choose(["train"], split, data_name)


def group_shards(paths: Sequence[str]) -> dict[str, list[str]]:
    """Groups shards by a word in their paths, as in `val/0.tar` or `data/train-00000.parquet`."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        words = [word for word in re.findall("[a-z]+", path.lower()) if word in SPLIT_NAMES]
        groups.setdefault(words[-1] if words else "train", []).append(path)
    # Someone who points at the test shards alone means to use them.
    return groups if len(groups) > 1 else {"train": list(paths)}


def choose_shards(paths: Sequence[str], split: str, data_name: str) -> list[str]:
    groups = group_shards(paths)
    return groups[choose(groups, split, data_name)]
