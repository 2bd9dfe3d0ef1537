"""Turns labels, as names or numbers, into class numbers."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from diffuse.data import account
from diffuse.errors import UserError

_MAX_CLASSES = 1_000_000

Label = str | int | float
Classes = tuple[np.ndarray, tuple[str, ...]]
"""An int32 label for each example, and the name of each class."""


def unlabelled(count: int) -> Classes:
    return np.zeros(count, np.int32), ()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts without regard to case, and with `2` before `10`."""

    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split("([0-9]+)", name.casefold())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

    return sorted(set(names), key=key)


def number_classes(
    labels: Sequence[Label] | np.ndarray,
    where: str,
    *,
    names: Sequence[str] = (),
    training_labels: Sequence[Label] | np.ndarray = (),
) -> Classes:
    """Keeps whole numbers as they are, and numbers text labels in natural order.

    Args:
        labels: One for each example.
        where: For messages.
        names: The class names, if the data states them.
        training_labels: Makes a held-out split agree with the training split, even if it lacks
            some classes.
    """
    if any(isinstance(label, str) for label in labels):
        texts = [str(label) for label in labels]
        known = list(names) or natural_order(map(str, training_labels))
        new = natural_order(set(texts) - set(known))
        if garbled := [name for name in new if re.search("[\ud800-\udfff]", name)]:
            raise UserError(f"The class {garbled[0]!a} of {where} is not UTF-8. Rename it.")
        if known and new:
            account.warn(f"{where} has classes that its training split lacks: {account.some(new)}.")
        known += new
        numbers = {name: number for number, name in enumerate(known)}
        return np.array([numbers[text] for text in texts], np.int32), tuple(known)
    values = _whole_numbers(labels, where)
    if (values == -1).all():  # How the Hugging Face hub and TFDS mark hidden labels.
        return unlabelled(len(values))
    limit = len(names) or _MAX_CLASSES
    if values.min() < 0 or values.max() >= limit:
        bad = values.min() if values.min() < 0 else values.max()
        raise UserError(f"{where} has the label {bad}. Labels must be from 0 to {limit - 1}.")
    count = max(values.max(), _whole_numbers(training_labels, where).max(initial=0)) + 1
    return values.astype(np.int32), tuple(names or map(str, range(count)))


def _whole_numbers(labels: Sequence[Label] | np.ndarray, where: str) -> np.ndarray:
    problem = f"The labels of {where} must be one whole number or one name for each image."
    try:
        values = np.asarray(labels, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(problem) from error
    if values.ndim != 1 or not np.isfinite(values).all() or (values % 1).any():
        raise UserError(problem)
    return values.astype(np.int64)
