"""Turns labels, as names or numbers, into class numbers."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from diffuse.data import messages, splits
from diffuse.data.query import Query
from diffuse.errors import UserError
from diffuse.utils.progress import warn

_MAX_CLASSES = 1_000_000
COLUMNS = ("label", "labels", "class", "classname", "labelname", "category", "target", "cls")
"""The names that make a column the labels, by their letters. The first that is there counts."""
NO_LABELS = f"To read the images without labels, set {messages.option('label_column', 'none')}"

Label = str | int | float
Labels = Sequence[Label | None] | np.ndarray


class Labelled(NamedTuple):
    """The rows that can be used, their classes, and a message for each of the others."""

    rows: np.ndarray
    numbers: np.ndarray
    class_names: tuple[str, ...]
    left_out: list[str]


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts without regard to case, and with `2` before `10`."""

    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split("([0-9]+)", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def number_classes(
    labels: Labels,
    query: Query,
    name: Callable[[int], str],
    *,
    names: Sequence[str] = (),
    training_labels: Labels = (),
) -> Labelled:
    """Keeps whole numbers as they are, and numbers text labels in natural order.

    Args:
        labels: One for each example. `None` is no label, and so is the hub's and TFDS's -1.
        name: Names the example in a row.
        names: The class names, if the data states them.
        training_labels: Makes a held-out split agree with the training split, even if it lacks
            some classes.
    """
    given, is_given = _given(labels)
    training, rows = _given(training_labels)[0], np.flatnonzero(is_given)
    if not len(rows):
        if len(training):
            warn(f"The {query.split} split of {query.name} has no labels.")
        return Labelled(np.arange(len(labels)), np.zeros(len(labels), np.int32), (), [])
    problems = dict.fromkeys(np.flatnonzero(~is_given).tolist(), "has no label, though others do")
    if given.dtype == object and any(isinstance(label, str) for label in given):
        texts = [str(label) for label in given.tolist()]
        known = list(names) or natural_order(map(str, training.tolist()))
        new = natural_order(set(texts) - set(known))
        if garbled := [text for text in new if re.search("[\ud800-\udfff]", text)]:
            raise UserError(f"The class {garbled[0]!a} of {query.name} is not UTF-8. Rename it.")
        if not (
            known and query.split.lower() in splits.HELD_OUT
        ):  # A model has no number for them.
            known += new
        numbers = {text: number for number, text in enumerate(known)}
        values = np.array([numbers.get(text, -1) for text in texts])
        for n in np.flatnonzero(values < 0):
            problems[rows[n]] = f"has the class {texts[n]!r}, which the training split lacks"
        rows, values = rows[values >= 0], values[values >= 0]
    else:
        values = _whole_numbers(given, query.name)
        limit = len(names) or _MAX_CLASSES
        if values.min() < 0 or values.max() >= limit:
            bad = values.min() if values.min() < 0 else values.max()
            raise UserError(
                f"{query.name} has the label {bad}. Labels must be from 0 to {limit - 1}. "
                f"{NO_LABELS}."
            )
        count = max(values.max(), _whole_numbers(training, query.name).max(initial=0)) + 1
        known = list(names or map(str, range(count)))
    left_out = [f"{name(row)} {problem}." for row, problem in problems.items()]
    left_out[:1] = [f"{first} {NO_LABELS}." for first in left_out[:1]]
    return Labelled(rows, values.astype(np.int32), tuple(known), left_out)


def _given(labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Returns the labels that are there, and marks their rows. pandas writes NaN for none."""
    if not isinstance(labels, np.ndarray) or labels.ndim != 1 or labels.dtype.kind == "U":
        labels = np.fromiter(labels.tolist() if isinstance(labels, np.ndarray) else labels, object)
    is_given = (labels != None) & (labels != -1) & (labels == labels)  # noqa: E711
    return labels[is_given], is_given


def _whole_numbers(labels: np.ndarray, where: str) -> np.ndarray:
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
