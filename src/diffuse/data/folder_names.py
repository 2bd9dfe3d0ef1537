"""Tells what the folders of a tree are: splits, classes, shards, or only a wrapper."""

import collections
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Sequence

from diffuse.data import account, splits
from diffuse.data.dataset import Query
from diffuse.errors import UserError
from diffuse.utils.progress import warn

_SHARD = re.compile(r"(shard|part|chunk|batch|vol|images?|imgs?|data)[-_ ]?[0-9]+", re.IGNORECASE)
_AS_CLASSES = f"If they are classes, set {account.option('label_column', 'folders')}"


def shared_depth(paths: Sequence[str], depth: int = 0) -> int:
    """Counts the outer folders that only wrap the data, as the `flowers/` in a zip does."""
    while True:
        counts = collections.Counter(folder_at(path, depth) for path in paths)
        loose = counts.pop(None, 0)
        if len(counts) != 1 or counts.total() <= loose:
            return depth
        depth += 1


def folder_at(path: str, depth: int) -> str | None:
    parts = path.split("/")
    return parts[depth] if len(parts) > depth + 1 else None


def group_by_split(
    paths: Sequence[str], images: list[int], query: Query, *, has_labels: bool
) -> tuple[dict[str, list[int]], dict[str, list[str]]]:
    """Returns the images of each split, and its folders. Those may lie inside the classes'."""
    top = shared_depth([paths[i] for i in images])
    for depth in itertools.count(top):
        folders = {i: folder_at(paths[i], depth) for i in images}
        names = set(filter(None, folders.values()))
        if not names or (depth > top and not all(folders.values())):
            break
        if found := splits.group_folders(names, may_be_classes=depth == top):
            split_of = {name: split for split, members in found.items() for name in members}
            groups: dict[str, list[int]] = {split: [] for split in found}
            for i, folder in folders.items():
                if folder:
                    groups[split_of[folder]].append(i)
            if depth > top or has_labels or not _are_classes(paths, groups, names, top, query):
                return groups, found
            break
    return {"train": images}, {}


def _are_classes(
    paths: Sequence[str], groups: dict[str, list[int]], names: set[str], top: int, query: Query
) -> bool:
    """Beside `bus/` and `test/`, a `train/` with no folders of its own may hold the vehicle."""
    training = [paths[i] for i in splits.training(groups)]
    depth, unclear = shared_depth(training), splits.possible_classes(names)
    if not unclear or query.label_column == "none" or any(folder_at(p, depth) for p in training):
        return False
    inner = {
        folder_at(paths[i], top + 1) for split in splits.HELD_OUT for i in groups.get(split, ())
    }
    if query.label_column == "folders" or not inner.isdisjoint(unclear):
        return True
    raise UserError(
        f"It is unclear whether the folders {account.some(sorted(names))} of {query.name} are "
        f"splits or classes. {_AS_CLASSES}. If they are splits, set it to none."
    )


def class_of(
    training: Sequence[str], split_folders: Collection[str], known: Collection[str], query: Query
) -> Callable[[str], str | None]:
    """Returns the function from an image's path to its class folder.

    Args:
        training: The paths that decide which level of folders holds the classes.
        known: The classes, if they come from a training split that is stored elsewhere.
    """
    depth = shared_depth(training)
    while query.label_column != "folders" and not known and _are_shards(training, depth, query):
        depth = shared_depth(training, depth + 1)
        if not all(folder_at(path, depth) for path in training):
            return lambda _: None
    # Where `trainA` and `trainB` are the classes, `testA` must be one of them.
    renamed = {name: splits.without_split(name) for name in split_folders}

    def at_depth(path: str) -> str | None:
        folder = folder_at(path, depth)
        return folder and renamed.get(folder, folder)

    names = set(known or filter(None, map(at_depth, training)))
    wrappers = {name for name in names if splits.plainly_named(name) in splits.HELD_OUT}
    names -= set() if query.label_column == "folders" else wrappers
    if not names and (wrappers or query.split.lower() in splits.HELD_OUT):
        return lambda _: None

    def find(path: str) -> str | None:
        if (own := at_depth(path)) in names:
            return own
        # Held-out classes may lie at another depth, as `val/cat/` does beside `cat/`.
        folders = path.split("/")[0 if known else 1 : -1]
        return next((name for name in reversed(folders) if name in names), own)

    return find


def _are_shards(paths: Sequence[str], depth: int, query: Query) -> bool:
    """FFHQ's `01000/` and img2dataset's `00001/` are shards. GTSRB's `00001/` is a class."""
    names = sorted(set(filter(None, (folder_at(path, depth) for path in paths))))
    is_padded = all(map(str.isdecimal, names)) and len(set(map(len, names))) == 1
    is_padded = is_padded and len(names[0]) >= 3 and names[0].startswith("0")
    if len(names) < 2 or not (is_padded or all(map(_SHARD.fullmatch, names))):
        return False
    folders = f"The folders {account.some(names, 3)} of {query.name}"
    if is_padded and not (len(names[0]) > 3 and _numbers_run_on(paths)):
        raise UserError(
            f"{folders} may be classes, or only shards. {_AS_CLASSES}. If not, set it to none."
        )
    warn(f"{folders} are read as shards. {_AS_CLASSES}.")
    return True


def _numbers_run_on(paths: Sequence[str]) -> bool:
    """Whether the files have one series of numbers, which each folder takes up from the last."""
    found = [
        re.fullmatch(r"\D*([0-9]+)\D*", posixpath.basename(path).partition(".")[0])
        for path in paths
    ]
    spans: dict[str, list[int]] = {}
    for path, match in zip(paths, found, strict=True):
        spans.setdefault(posixpath.dirname(path), []).append(int(match[1]) if match else -1)
    return all(found) and all(max(a) < min(b) for a, b in itertools.pairwise(spans.values()))
