"""From the classes that a user asks for, by name or number, to a model's label numbers."""

from collections.abc import Sequence

import jax
import numpy as np

from diffuse.errors import UserError, suggest
from diffuse.progress import say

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
    typed = {
        label: names[n] for label, n in zip(asked, numbers, strict=True) if isinstance(label, str)
    }
    by_place = [label for label, name in typed.items() if label.isdecimal() and label != name]
    if by_place and any(name.isdecimal() for name in names):
        taken = ", ".join(f"{label} is the class named {name!r}" for label, name in typed.items())
        say(
            f"warning: No class is named {by_place[0]!r}, so that counts from the first class, "
            f"while a name means its own class: {taken}."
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
