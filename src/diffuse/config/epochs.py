"""Lets a config give its length in passes over the data."""

import math
from typing import Any

from kauldron import konfig

from diffuse.errors import UserError


def in_steps(epochs: Any, train_ds: Any, *, otherwise: int) -> Any:
    """Returns a reference for `num_train_steps`, which opens the data when it is first read.

    Args:
        epochs: A reference to the number of passes over the examples that are trained on.
        train_ds: `cfg.ref.train_ds`.
        otherwise: The number of steps while `epochs` is `None`.
    """
    sizes: dict[str, int] = {}

    def steps(epochs: Any, data: konfig.ConfigDict) -> int:
        if epochs is None:
            return otherwise
        if not isinstance(epochs, int | float) or not 0 < epochs < math.inf:
            raise UserError(f"The number of epochs is {epochs!r}. Give a number above 0.")
        if repr(data) not in sizes:
            sizes[repr(data)] = len(konfig.resolve(data, freeze=False).dataset)
        # A batch size below 1 is refused later, under its own name.
        return math.ceil(epochs * sizes[repr(data)] / max(data.batch_size, 1))

    return konfig.ref_fn(steps, epochs, train_ds)
