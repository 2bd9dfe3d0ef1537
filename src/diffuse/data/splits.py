"""Tells training data from held-out data by the names that people give them."""

import collections
import dataclasses
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from diffuse.data import messages
from diffuse.data.query import Query
from diffuse.errors import UserError
from diffuse.utils.progress import warn

ALL = "all"
_TRAINING, _TESTING = ("train", "training"), ("test", "testing")
HELD_OUT = ("val", "valid", "validation", "dev", *_TESTING, "eval", "evaluation", "holdout")
_ALIASES = {"train": _TRAINING, "val": HELD_OUT, "test": _TESTING}
SPLIT_NAMES = frozenset(_TRAINING + HELD_OUT)
READ_ALL = f"To read all as one split, set {messages.option('split', ALL)}"
_EXTRA_WORDS = frozenset({"extra", "unlabeled", "unlabelled", "unsupervised", "pred", "samples"})
MASK_WORDS = frozenset(
    {"mask", "masks", "masklabel", "label", "labels", "annotation", "annotations", "gt", "depth"}
    | {"seg", "segs", "segmap", "segmentation", "segmentations", "trimap", "trimaps"}
    | {"msk", "matte", "mattes", "groundtruth", "truth"}
)
IMAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "photo", "photos", "pic", "pics", "picture", "pictures"}
    | {"rgb", "jpeg", "jpg", "png", "frame", "frames", "original", "originals", "raw"}
)
# Beside these, `test` still means the split. In `test_tube` it does not.
_PLAIN_WORDS = IMAGE_WORDS | {"set", "data", "dataset", "split", "list", "files", "sample"}
_PLAIN_WORDS |= {"public", "private", "hidden", "final", "seen", "unseen", "meta", "metadata"}
_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_A-Za-z]+")
_SPELLINGS = re.compile(r"h[eo]ld[-_ ]?out|(train|test|val|valid|dev)(?:set|data|images)", re.I)
_MAY_BE_HELD_OUT = re.compile(r"val|dev|test|h[eo]ld", re.I)

Member = TypeVar("Member")


class MissingSplitError(UserError):
    """The data has no such split."""


def words(name: str) -> list[str]:
    """Cuts `seg_train`, `val2017`, `testA` and `trainset` into lower-case words."""
    name = _SPELLINGS.sub(lambda match: match[1] or "holdout", name)
    return [word.lower() for word in _WORD.findall(name)]


def named_in(name: str) -> str | None:
    """Returns the last word of a name or path that is a split's."""
    return next((word for word in reversed(words(name)) if word in SPLIT_NAMES), None)


def plainly_named(name: str, beside: Collection[str] = ()) -> str | None:
    """Returns the split in a name that has no other words, but for generic ones and `beside`."""
    rest = [word for word in words(name) if word not in _PLAIN_WORDS and word not in beside]
    return rest[0] if len(rest) == 1 and rest[0] in SPLIT_NAMES else None


def names_masks(name: str) -> bool:
    """Whether a column holds masks. Depths are not ids."""
    return not (MASK_WORDS - {"depth"}).isdisjoint(words(name))


def _rest(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in SPLIT_NAMES)


def without_split(name: str) -> str:
    """Gives `trainA` and `testA` the same name."""
    return re.sub(named_in(name) or "$", "", name, flags=re.IGNORECASE).strip("-_ .") or name


def find(available: Collection[str], split: str, data_name: str) -> str:
    """Returns the one of the available names that means `split`."""
    by_lower_case = {name.lower(): name for name in available}
    for alias in _ALIASES.get(split, (split.lower(),)):
        if alias in by_lower_case:
            return by_lower_case[alias]
    if split == ALL and len(available) == 1:
        return next(iter(available))
    fix = f" Choose one as the split. {READ_ALL}." * (split == "train")
    raise MissingSplitError(
        f"{data_name} has no {split!r} split, only {messages.preview(sorted(available), 10)}.{fix}"
    )


def training(groups: Mapping[str, list[Member]]) -> list[Member]:
    return next((groups[name] for name in _TRAINING if name in groups), [])


def choose(available: Collection[str], query: Query, shown: Mapping[str, str] | None = None) -> str:
    """Finds the requested split, and reports the others by their `shown` names."""
    chosen = find(available, query.split, query.name)
    names = {name: (shown or {}).get(name, name) for name in sorted(available)}
    if len(names) > 1:
        query.report.split = names.pop(chosen)
        query.report.other_splits = [*names.values(), *query.report.other_splits]
        if query.split == "train":
            others = [text for name, text in names.items() if name.lower() not in HELD_OUT]
            messages.warn_unread("other split", others, query.name)
    return chosen


def members(
    groups: Mapping[str, list[Member]], query: Query, shown: Mapping[str, str] | None = None
) -> list[Member]:
    """Returns the members of the requested split, or of all splits."""
    if query.split == ALL:
        return [member for group in groups.values() for member in group]
    return groups[choose(groups, query, shown)]


def require_train(query: Query) -> None:
    """For data that has no splits."""
    find(["train"], query.split, query.name)


def group_folders(names: Collection[str], *, may_be_classes: bool) -> dict[str, list[str]]:
    """Groups sibling folders by split. Returns nothing if they are not splits."""
    aside = _EXTRA_WORDS | MASK_WORDS

    def rests(split: Sequence[str]) -> set[tuple[str, ...]]:
        return {_rest(name) for name in names if named_in(name) in split}

    # `train2017` has its `val2017`. Among other classes, `bullet_train` and `test_tube` are two.
    has_pair = may_be_classes and rests(_TRAINING) & rests(HELD_OUT)
    are_all_splits = all((SPLIT_NAMES | aside).intersection(words(name)) for name in names)
    groups = _group(names, aside) if rests(_TRAINING) and (has_pair or are_all_splits) else {}
    return groups if len(groups) > 1 else {}


def possible_classes(names: Collection[str]) -> list[str]:
    """Of folders that were taken for splits, returns those that may be classes beside a `train`."""
    rests = collections.Counter(_rest(name) for name in names if named_in(name))

    def is_split(name: str) -> bool:
        is_paired = named_in(name) and rests[_rest(name)] > 1
        is_extra = not _EXTRA_WORDS.isdisjoint(words(name))
        return bool(is_paired or is_extra or plainly_named(name, MASK_WORDS))

    may_be_vehicle = any(
        name.lower() == "train" or not is_split(name)
        for name in names
        if named_in(name) in _TRAINING
    )
    return sorted(name for name in names if may_be_vehicle and not is_split(name))


def of_folders(paths: Sequence[str]) -> list[str]:
    """Returns the split of each path with a folder such as `val/`, and is empty for the others."""
    folders = {name for path in paths for name in path.split("/")[:-1]}
    found = {name: split for name in folders if (split := plainly_named(name)) in HELD_OUT}
    if "invalid" in map(str.lower, folders):
        found = {name: split for name, split in found.items() if split != "valid"}
    return [next(filter(None, map(found.get, path.split("/")[:-1])), "") for path in paths]


def of_file_names(paths: Sequence[str], data_name: str) -> list[str]:
    """Returns the split of each held-out name such as `test_001.png`, and is empty for others."""
    if not any(_MAY_BE_HELD_OUT.search(posixpath.basename(path)) for path in paths):
        return [""] * len(paths)

    def pattern(path: str) -> str:
        folder, name = posixpath.split(posixpath.splitext(path)[0])
        name = re.sub(r"(?<![a-z])(?=[a-f]*[0-9])[0-9a-f]{4,}(?![a-z])", "0", name)  # A hash.
        # The files of the class `test_tube` may be named after it, and one `test.png` is no split.
        is_class = named_in(name) in words(posixpath.basename(folder))
        return "" if is_class or name.lower() in SPLIT_NAMES else re.sub("[0-9]+", "0", name)

    patterns = [pattern(path) for path in paths]
    named = {name: named_in(name) for name in set(patterns)}
    rests = {_rest(name) for name, split in named.items() if split in _TRAINING}
    held_out = {name: split for name, split in named.items() if split in HELD_OUT}
    found = {n: split for n, split in held_out.items() if plainly_named(n) or _rest(n) in rests}
    if rests and all(named.values()):  # Every name has such a word.
        if held_out and not found:
            example = paths[patterns.index(min(held_out))]
            raise UserError(
                f"It is unclear whether names such as {example} in {data_name} mark held-out "
                f"images. If so, move those into val/. {READ_ALL}."
            )
        found = held_out
    return [found.get(name) or "" for name in patterns]


def of_column(head: str, cells: Collection[object]) -> dict[object, str] | None:
    """Returns the split that each distinct cell means, or `None` if the column gives no splits."""
    texts = {
        cell: "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip()
        for cell in set(cells)
    }
    given, head_words = set(texts.values()) - {""}, set(words(head))
    if (split := named_in(head)) and given and all(text.lower() in _FLAGS for text in given):
        yes, no = ("train", "test") if split in _TRAINING else (split, "train")
        found = {c: text and (yes if _FLAGS[text.lower()] else no) for c, text in texts.items()}
        # `train` may be one of many attributes, and `is_valid` may mean what it says.
        is_clear = "is" in head_words and split != "valid"
        is_clear |= 2 * sum(found[cell] == "train" for cell in cells) >= len(cells)
        return found if is_clear and plainly_named(head, ("is",)) else None
    plain = [plainly_named(text) for text in given]
    if not (
        head_words - _PLAIN_WORDS == {"partition"}
        or ("split" in head_words and head_words <= _PLAIN_WORDS)
        or (any(plain) and head_words & {"split", "set", "subset", "usage", "phase", "fold"})
        or (plain and all(plain))
    ):
        return None

    def meant(text: str) -> str:
        name = _EXTRA_WORDS.isdisjoint(words(text)) and named_in(text)
        return "train" if name in _TRAINING or text.lower() == "trainval" else name or text

    return {cell: meant(text) for cell, text in texts.items()}


def divided(
    groups: Mapping[str, list[int]], marks: Mapping[int, str], query: Query
) -> tuple[dict[str, list[int]], list[int]]:
    """Divides the training split by its rows' marks. Also returns the rows that lack one.

    Where only held-out rows are marked, the rest are for training.
    """
    rows = training(groups)
    names = {marks.get(row, "") for row in rows}
    has_splits = len(groups) > 1  # Then numbers in a `split` column are the folds of training.
    if query.split == ALL or len(names) < 2 or (has_splits and names.isdisjoint(HELD_OUT)):
        return dict(groups), []
    unmarked = "train" if names <= {"", *HELD_OUT} else ""
    found = {name: list(group) for name, group in groups.items() if group is not rows}
    for row in rows:
        found.setdefault(marks.get(row) or unmarked, []).append(row)
    lost = found.pop("", [])
    return found, lost if query.split == "train" else []


def by_names(
    marks: Mapping[int, str], name: Callable[[int], str], query: Query
) -> dict[str, list[int]]:
    """Divides rows by what `of_folders` or `of_file_names` found, which the user may not expect."""
    groups, _ = divided({"train": list(marks)}, marks, query)
    if "train" not in groups:  # Someone who points at held-out images alone means to use them.
        return {"train": list(marks)}
    if (
        query.split == "train"
        and (held_out := [row for row in marks if marks[row]])
        and len(groups) > 1
    ):
        warn(
            f"Held out {messages.counted(len(held_out), 'image')} of {query.name} by name, such "
            f"as {name(held_out[0])}. {READ_ALL}."
        )
    return groups


def lacks_split(name: str) -> str:
    return f"{name} has no split, though other images do. {READ_ALL}."


def group_shards(paths: Sequence[str]) -> dict[str, list[str]]:
    """Groups shards by a word in their paths, as in `val/0.tar` or `data/train-00000.parquet`."""
    groups = _group(paths, _EXTRA_WORDS) if any(map(named_in, paths)) else {}
    # Someone who points at the test shards alone means to use them.
    return groups if len(groups) > 1 else {"train": list(paths)}


def _group(names: Iterable[str], aside: frozenset[str]) -> dict[str, list[str]]:
    """What is neither plainly for training nor held out becomes a separate split."""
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


def choose_shards(paths: Sequence[str], query: Query) -> tuple[list[str], list[str]]:
    """Returns the shards to read, and the training shards if those are others."""
    groups = group_shards(paths)
    if query.split == ALL:
        return list(paths), []
    query.report.split = named_in(paths[0]) or ""
    chosen = groups[choose(groups, dataclasses.replace(query, split=_shard_split(groups, query)))]
    return chosen, [] if chosen is training(groups) else training(groups)


def check_shards(paths: Sequence[str], query: Query) -> None:
    """Refuses a folder whose split has lost shards, or is made of several data sets."""
    groups = group_shards(paths)
    for name in groups if query.split == ALL else [_shard_split(groups, query)]:
        numbered = (re.fullmatch(r"(.*)-[0-9]+-of-([0-9]+)\b.*", path) for path in groups[name])
        series = collections.Counter((match[1], int(match[2])) for match in numbered if match)
        # The hub gives each config a folder. Those of one table are numbers, or as in `year=2020`.
        tables = (path for path in groups[name] if path.lower().endswith(".parquet"))
        folders = {re.sub(r"(^|/)([0-9]+|[^/]*=[^/]*)(?=/)", "", path) for path in tables}
        folders = {f"{posixpath.dirname(path.lstrip('/')) or '.'}/" for path in folders}
        sets = sorted(folders) if len(folders) > 1 else [prefix for prefix, _ in series]
        if len(sets) > 1:
            raise UserError(
                f"{query.name} holds several data sets or configs: {messages.preview(sets)}. "
                "Point at one, or give a pattern of the files to read, as in "
                f"'{posixpath.join(query.name, sets[0])}*'."
            )
        for (prefix, total), count in series.items():
            lack = f"{query.name} has only {count} of the {total} shards of {prefix}."
            if count < total and not query.skip_errors:
                fix = messages.option("on_error", "skip")
                raise UserError(f"{lack} Download the rest, or read these alone with {fix}.")
            if count < total:
                warn(lack)


def _shard_split(groups: Collection[str], query: Query) -> str:
    """A split that no shard is named after may lie inside the training shards."""
    try:
        return find(groups, query.split, query.name)
    except MissingSplitError:
        if set(groups).isdisjoint(_TRAINING):
            raise
        return find(groups, "train", query.name)
