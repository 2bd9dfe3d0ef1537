"""Turns labels, as names or numbers, into class numbers."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from diffuse.data import account, splits
from diffuse.data.dataset import Query
from diffuse.errors import UserError

_MAX_CLASSES = 1_000_000
COLUMNS = ("label", "labels", "class", "classname", "labelname", "category", "target", "cls")
"""The names that make a column the labels, by their letters. The first that is there counts."""
NO_LABELS = f"To read the images without labels, set {account.option('label_column', 'none')}"

Label = str | int | float
Classes = tuple[np.ndarray, tuple[str, ...]]
"""An int32 label for each example, and the name of each class."""


class Labelled(NamedTuple):
    """The rows that can be used, their classes, and a message for each of the others."""

    rows: np.ndarray
    numbers: np.ndarray
    class_names: tuple[str, ...]
    left_out: list[str]


def unlabelled(count: int) -> Classes:
    return np.zeros(count, np.int32), ()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts without regard to case, and with `2` before `10`."""

    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split("([0-9]+)", name.casefold())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def number_classes(
    labels: Sequence[Label | None],
    query: Query,
    name: Callable[[int], str],
    *,
    names: Sequence[str] = (),
    training_labels: Sequence[Label | None] = (),
) -> Labelled:
    """Keeps whole numbers as they are, and numbers text labels in natural order.

    Args:
        labels: One for each example. `None` is no label, and so is the hub's and TFDS's -1.
        name: Says which image a row is.
        names: The class names, if the data states them.
        training_labels: Makes a held-out split agree with the training split, even if it lacks
            some classes.
    """
    training = [label for label in training_labels if not _is_missing(label)]
    given = {row: label for row, label in enumerate(labels) if not _is_missing(label)}
    if not given:
        if training:
            account.warn(f"The {query.split} split of {query.name} has no labels.")
        return Labelled(np.arange(len(labels)), *unlabelled(len(labels)), [])
    faults = {
        n: "has no label, though other images do" for n in range(len(labels)) if n not in given
    }
    if any(isinstance(label, str) for label in given.values()):
        known = list(names) or natural_order(map(str, training))
        new = set(map(str, given.values())) - set(known)
        if garbled := [text for text in new if re.search("[\ud800-\udfff]", text)]:
            raise UserError(f"The class {min(garbled)!a} of {query.name} is not UTF-8. Rename it.")
        if known and query.split.lower() in splits.HELD_OUT:  # A model has no place for them.
            for row in [row for row, label in given.items() if str(label) in new]:
                faults[row] = f"has the class {given.pop(row)!r}, which the training split lacks"
        else:
            known += natural_order(new)
        numbers = {text: number for number, text in enumerate(known)}
        values = np.array([numbers[str(label)] for label in given.values()])
    else:
        values = _whole_numbers(list(given.values()), query.name)
        limit = len(names) or _MAX_CLASSES
        if values.min() < 0 or values.max() >= limit:
            bad = values.min() if values.min() < 0 else values.max()
            raise UserError(
                f"{query.name} has the label {bad}. Labels must be from 0 to {limit - 1}. "
                f"{NO_LABELS}."
            )
        count = max(values.max(), _whole_numbers(training, query.name).max(initial=0)) + 1
        known = list(names or map(str, range(count)))
    left_out = [f"{name(row)} {fault}." for row, fault in faults.items()]
    left_out[:1] = [f"{first} {NO_LABELS}." for first in left_out[:1]]
    return Labelled(np.array(list(given), int), values.astype(np.int32), tuple(known), left_out)


def _is_missing(label: object) -> bool:
    return label is None or label == -1 or label != label


def _whole_numbers(labels: Sequence[Label | None], where: str) -> np.ndarray:
    problem = (
        f"The labels of {where} must be one whole number or one name for each image. {NO_LABELS}."
    )
    try:
        values = np.asarray(labels, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(problem) from error
    if values.ndim != 1 or not np.isfinite(values).all() or (values % 1).any():
        raise UserError(problem)
    return values.astype(np.int64)
