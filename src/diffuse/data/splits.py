"""Tells training data from held-out data by the names that people give them."""

import collections
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from diffuse.data import account
from diffuse.data.dataset import Query
from diffuse.errors import UserError

_TRAINING, _TESTING = ("train", "training"), ("test", "testing")
_HELD_OUT = ("val", "valid", "validation", "dev", *_TESTING, "eval", "evaluation", "holdout")
_ALIASES = {"train": _TRAINING, "val": _HELD_OUT, "test": _TESTING}
SPLIT_NAMES = frozenset(_TRAINING + _HELD_OUT)
COLUMN_NAMES = ("split", "set", "subset", "partition", "usage", "phase")
_EXTRA_WORDS = frozenset({"extra", "unlabeled", "unlabelled", "unsupervised"})
MASK_WORDS = frozenset(
    {"mask", "masks", "label", "labels", "annotation", "annotations", "gt", "depth"}
    | {"seg", "segmentation", "segmentations", "trimap", "trimaps"}
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SPELLINGS = re.compile(r"h[eo]ld[-_ ]?out|(train|test|val|valid|dev)(?:set|data|images)", re.I)


class MissingSplitError(UserError):
    """The data has no such split."""


def words(name: str) -> list[str]:
    """Cuts `seg_train`, `val2017`, `testA` and `trainset` into lower-case words."""
    name = _SPELLINGS.sub(lambda match: match[1] or "holdout", name)
    return [word.lower() for word in _WORD.findall(name)]


def named_in(name: str) -> str | None:
    """Returns the last word of a name or path that is a split's."""
    return next((word for word in reversed(words(name)) if word in SPLIT_NAMES), None)


def without_split(name: str) -> str:
    """Gives `trainA` and `testA` the same name."""
    return re.sub(named_in(name) or "$", "", name, flags=re.IGNORECASE).strip("-_ .") or name


def find(available: Collection[str], split: str, data_name: str) -> str:
    """Returns the one of the available names that means `split`."""
    by_lower_case = {name.lower(): name for name in available}
    for alias in _ALIASES.get(split, (split.lower(),)):
        if alias in by_lower_case:
            return by_lower_case[alias]
    raise MissingSplitError(
        f"{data_name} has no {split!r} split, only {', '.join(sorted(available))}."
    )


def choose(available: Collection[str], query: Query, shown: Mapping[str, str] | None = None) -> str:
    """Finds the split that was asked for, and accounts for the others by their `shown` names."""
    chosen = find(available, query.split, query.name)
    names = {name: (shown or {}).get(name, name) for name in sorted(available)}
    if len(names) > 1:
        query.account.split = names.pop(chosen)
        query.account.other_splits = list(names.values())
        if query.split == "train":
            others = [text for name, text in names.items() if name.lower() not in _HELD_OUT]
            account.warn_of_unread("other split", others, query.name)
    return chosen


def require_train(query: Query) -> None:
    """For data that is all of one piece."""
    find(["train"], query.split, query.name)


def group_folders(names: Collection[str], *, may_be_classes: bool) -> dict[str, list[str]]:
    """Groups sibling folders by split. Returns nothing if they are not splits."""
    aside = _EXTRA_WORDS | MASK_WORDS

    def rests(split: Sequence[str]) -> set[tuple[str, ...]]:
        found = (words(name) for name in names if named_in(name) in split)
        return {tuple(word for word in parts if word not in split) for parts in found}

    # `train2017` has its `val2017`. Among other classes, `bullet_train` and `test_tube` are two.
    has_pair = may_be_classes and rests(_TRAINING) & rests(_HELD_OUT)
    are_all_splits = all((SPLIT_NAMES | aside).intersection(words(name)) for name in names)
    groups = _group(names, aside) if rests(_TRAINING) and (has_pair or are_all_splits) else {}
    return groups if len(groups) > 1 else {}


def group_shards(paths: Sequence[str]) -> dict[str, list[str]]:
    """Groups shards by a word in their paths, as in `val/0.tar` or `data/train-00000.parquet`."""
    groups = _group(paths, _EXTRA_WORDS) if any(map(named_in, paths)) else {}
    # Someone who points at the test shards alone means to use them.
    return groups if len(groups) > 1 else {"train": list(paths)}


def _group(names: Iterable[str], aside: frozenset[str]) -> dict[str, list[str]]:
    """What is neither plainly for training nor held out becomes a split of its own."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        groups.setdefault(named_in(name) or "", []).append(name)
    others = groups.pop("", [])
    if others and groups.keys().isdisjoint(_TRAINING):
        groups["train"], others = others, []
    for split, members in groups.items():
        exact = [name for name in members if name.lower() == split]
        plain = [name for name in members if aside.isdisjoint(words(name))]
        groups[split] = exact or plain or members
        others += sorted(set(members) - set(groups[split]))
    for name in others:
        stems = (re.sub(r"[-_]?[0-9].*|\..*", "", part) for part in reversed(name.split("/")))
        stem = next(filter(None, stems), name)
        groups.setdefault(name if stem.lower() in SPLIT_NAMES else stem, []).append(name)
    return groups


def training_shards(paths: Sequence[str], data_name: str) -> list[str]:
    groups = group_shards(paths)
    return groups[find(groups, "train", data_name)]


def choose_shards(paths: Sequence[str], query: Query) -> list[str]:
    groups = group_shards(paths)
    query.account.split = named_in(paths[0]) or ""
    chosen = groups[choose(groups, query)]
    numbered = (re.fullmatch(r"(.*)-[0-9]+-of-([0-9]+)\b.*", path) for path in chosen)
    series = collections.Counter((match[1], int(match[2])) for match in numbered if match)
    for (name, total), count in series.items():
        if count < total:
            account.warn(f"{query.name} has only {count} of the {total} shards of {name}.")
    if len(series) > 1:
        account.warn(
            f"{query.name} has several sets of shards, which are read as one: "
            f"{account.some([name for name, _ in series])}. To read one, give a pattern."
        )
    return chosen


def warn_of_held_out(marks: Iterable[str], where: object) -> None:
    """The last guard: examples whose paths or cells say `test` are about to join the others."""
    by_split: dict[str | None, list[str]] = {}
    for mark in marks:
        split = named_in(posixpath.splitext(mark)[0])
        by_split.setdefault(split if split in _HELD_OUT else None, []).append(mark)
    held_out = [mark for split, found in by_split.items() if split for mark in found]
    if len(by_split) > 1:
        account.warn(
            f"{where} marks {account.counted(len(held_out), 'image')} as held out "
            f"({account.some(held_out[:1])}), but all are read as one split. To keep them from "
            "training, store the splits apart, as train/ and val/."
        )
