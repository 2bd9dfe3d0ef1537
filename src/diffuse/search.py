"""Random search, for sweep files.

```python
def sweep():
    return search.draw(8, {"aux.learning_rate": search.log_uniform(1e-4, 1e-2), "seed": [0, 1]})
```
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from diffuse.errors import UserError

__all__ = ["draw", "log_uniform", "uniform"]

# Maps a uniform number in [0, 1) to a value.
Distribution = Callable[[float], Any]


def draw(
    count: int, space: Mapping[str, Distribution | Sequence[Any]], *, seed: int = 0
) -> Iterator[dict[str, Any]]:
    """Yields `count` points. The same seed gives the same ones on every machine.

    Each field has its own stream, so a larger count or another field leaves earlier values as
    they were.

    Args:
        space: By path, a distribution, or a list or range of equally likely values.
    """
    distributions = {path: _distribution(path, given) for path, given in space.items()}
    # Of the generator's methods, Python promises only `random()` never to change.
    streams = {path: random.Random(f"{seed}/{path}") for path in space}
    for _ in range(count):
        yield {path: distributions[path](streams[path].random()) for path in space}


def uniform(low: float, high: float) -> Distribution:
    """Floats from `low` to `high`. For whole numbers, give `draw` a range."""
    _check_range(low, high)
    return lambda quantile: _rounded(low + quantile * (high - low), high - low, low, high)


def log_uniform(low: float, high: float) -> Distribution:
    """Floats from `low` to `high`, with each decade equally likely."""
    _check_range(low, high)
    if low <= 0:
        raise UserError(f"log_uniform needs a range above 0, and this one starts at {low}.")

    def value(quantile: float) -> float:
        exact = low * (high / low) ** quantile
        return _rounded(exact, min(exact, high - low), low, high)

    return value


def _rounded(value: float, scale: float, low: float, high: float) -> float:
    """Four digits keep names short, and hide the last bits, in which machines differ."""
    return float(min(max(round(value, 3 - math.floor(math.log10(scale))), low), high))


def _check_range(low: float, high: float) -> None:
    if not -math.inf < low < high < math.inf:
        raise UserError(f"A range goes from a number to a higher one, not from {low} to {high}.")


def _distribution(path: str, given: Any) -> Distribution:
    if callable(given) and not isinstance(given, Mapping):
        return given
    if isinstance(given, str | Mapping | set) or not (hasattr(given, "__len__") and len(given)):
        raise UserError(f"{path} needs a distribution or a list of values, not {given!r}.")
    return lambda quantile: given[int(quantile * len(given))]
