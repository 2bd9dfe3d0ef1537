"""Reads a sweep file into points, each with a folder name that depends only on its overrides."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any, Self

from kauldron import konfig

from diffuse.config.sources import Source
from diffuse.errors import UserError, suggest

MOST_POINTS = 100_000


@dataclasses.dataclass(frozen=True)
class Point:
    """Overrides as JSON, in which config objects keep konfig's own form."""

    overrides: dict[str, Any]

    @classmethod
    def of(cls, overrides: Mapping[str, Any]) -> Self:
        return cls({path: _as_json(value) for path, value in overrides.items()})

    @property
    def name(self) -> str:
        """Readable as far as is safe; the hash keeps any two points apart."""
        pairs = sorted(self.overrides.items())
        words = "_".join(f"{path.rpartition('.')[2]}={shown(value)}" for path, value in pairs)
        readable = re.sub(r"[^A-Za-z0-9=._+-]+", "-", words).strip(".-")[:80] or "default"
        digest = hashlib.sha256(json.dumps(self.overrides, sort_keys=True).encode()).hexdigest()
        return f"{readable}_{digest[:8]}"

    def __str__(self) -> str:
        return " ".join(f"{path}={shown(value)}" for path, value in self.overrides.items())


def shown(value: Any) -> str:
    """Returns a value as short text, and a config object as the call that made it."""
    if isinstance(value, dict) and "__qualname__" in value:
        arguments = (f"{k}={shown(v)}" for k, v in value.items() if not k.startswith("__"))
        return f"{re.split('[:.]', value['__qualname__'])[-1]}({', '.join(arguments)})"
    return str(value)


def read_points(source: Source) -> list[Point]:
    """Returns the product of the chosen generators, without repeats."""
    module = source.run()
    known = [name for name in vars(module) if re.fullmatch(r"sweep(_\w+)?", name)]
    wanted = [f"sweep_{n}" for n in source.argument.split(",")] if source.argument else ["sweep"]
    axes = []
    for name in wanted:
        if name not in known:
            choices = [f"{source.path.name}:{k[6:]}" if k[6:] else source.path.name for k in known]
            hint = suggest(f"{source.path.name}:{name[6:]}", choices)
            raise UserError(f"{source.path} defines no {name}(). {hint}")
        with source.blamed():
            given = list(itertools.islice(getattr(module, name)(), MOST_POINTS + 1))
            if not all(
                isinstance(p, Mapping) and all(isinstance(k, str) for k in p) for p in given
            ):
                raise UserError(f'{name}() must yield dicts such as {{"aux.batch_size": 8}}.')
            axes.append([Point.of(overrides).overrides for overrides in given])
    combinations = list(itertools.islice(itertools.product(*axes), MOST_POINTS + 1))
    if not combinations:
        raise UserError(f"The sweep in {source.path} has no points. Make it yield at least one.")
    if len(combinations) > MOST_POINTS:
        raise UserError(f"The sweep has more than {MOST_POINTS:,} points. Make it smaller.")
    points = (Point({k: v for part in parts for k, v in part.items()}) for parts in combinations)
    return list({point.name: point for point in points}.values())


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, Mapping):
        value = value.tolist()  # NumPy's numbers, as from np.logspace.
    if value is None or isinstance(value, int | float | str):
        return value
    return json.loads(konfig.ConfigDict({"value": value}).to_json())["value"]
