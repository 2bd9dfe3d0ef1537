"""From the classes that a user asks for, by name or number, to a model's label numbers."""

from collections.abc import Sequence

import jax
import numpy as np

from diffuse.errors import UserError, suggest

GivenLabels = Sequence[int | str] | None


def label_numbers(labels: GivenLabels | jax.Array, names: tuple[str, ...]) -> np.ndarray:
    """Returns the numbers to repeat in turn. `None` gives every class."""
    if labels is None:
        return np.arange(len(names) or 1, dtype=np.int32)
    if not names:
        raise UserError("This model was trained without classes, so leave out the labels.")
    asked = np.atleast_1d(np.asarray(labels, object)).tolist()
    if not asked:
        raise UserError("The list of labels is empty. Leave it out to get every class.")
    numbers = [_number(label, names) for label in asked]
    # Among classes named by numbers, typed text could mean a name or a position.
    typed = [label for label in asked if isinstance(label, str) and label.isdecimal()]
    places = [label for label in typed if label not in names]
    named = [label for label in typed if label in names and names.index(label) != int(label)]
    if places and named:
        raise UserError(
            f"{named[0]} is the name of a class, and {places[0]} can only be a position among "
            f"them. Give names alone. {suggest('', names)}"
        )
    return np.array(numbers, np.int32)


def _number(label: int | str, names: tuple[str, ...]) -> int:
    """Text is first taken as a name, since class folders are often called `2` or `10`."""
    if isinstance(label, str):
        if label in names:
            return names.index(label)
        folded = [name.casefold() for name in names]
        if folded.count(label.casefold()) == 1:
            return folded.index(label.casefold())
        if not label.removeprefix("-").isdecimal():
            raise UserError(f"This model has no class {label!r}. {suggest(label, names)}")
    if not 0 <= int(label) < len(names):
        raise UserError(f"This model's classes are numbered 0 to {len(names) - 1}, not {label}.")
    return int(label)
