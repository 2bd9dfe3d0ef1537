"""Reads a sweep file into points, each with a folder name that depends only on its overrides."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from kauldron import konfig

from diffuse.config.config_files import Script
from diffuse.config.fields import printable, shown
from diffuse.errors import UserError, suggest
from diffuse.utils.trees import Json

MOST_POINTS = 100_000
_EXAMPLE = '{"aux.batch_size": 8}'


@dataclasses.dataclass(frozen=True)
class Point:
    """Overrides as JSON, in which config objects keep konfig's own form."""

    overrides: Json

    @functools.cached_property
    def name(self) -> str:
        """Readable as far as is safe; the hash keeps any two points apart."""
        plain = {path: _canonical(self.overrides[path]) for path in sorted(self.overrides)}
        words = "_".join(f"{path.rpartition('.')[2]}={shown(v)}" for path, v in plain.items())
        readable = re.sub(r"[^A-Za-z0-9=._+-]+", "-", words)[:80].strip(".-") or "default"
        return f"{readable}_{hashlib.sha256(json.dumps(plain).encode()).hexdigest()[:12]}"

    def __str__(self) -> str:
        words = " ".join(f"{path}={shown(value)}" for path, value in self.overrides.items())
        return printable(words) or "(no overrides)"


def read_points(source: Script) -> list[Point]:
    """Returns the product of the chosen generators, without repeats."""
    generators = _generators(source)
    with source.blamed():
        axes = {name: _yielded(name, generator) for name, generator in generators.items()}
    for name in (name for name, axis in axes.items() if not axis):
        raise UserError(f"{name}() in {source.path} has no points. Make it yield at least one.")
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        raise UserError(
            f"The sweep has more than {MOST_POINTS:,} points. Make it smaller, or sample some at "
            "random with diffuse.search."
        )
    converted = [[_overrides(given, source) for given in axis] for axis in axes.values()]
    points: dict[str, Point] = {}
    for parts in itertools.product(*converted):
        point = Point({path: value for part in parts for path, value in part.items()})
        points.setdefault(point.name, point)
    return list(points.values())


def _generators(source: Script) -> dict[str, Callable[[], Iterable[object] | None]]:
    known = {
        name: value
        for name, value in vars(source.run()).items()
        if re.fullmatch(r"sweep(_\w+)?", name) and callable(value)
    }
    chosen = [word.strip() for word in (source.argument or "").split(",") if word.strip()]
    wanted = [f"sweep_{word}" for word in chosen] or ["sweep"]
    for name in (name for name in wanted if name not in known):
        choices = [f"{source.path.name}:{k[6:]}".rstrip(":") for k in known]
        hint = suggest(f"{source.path.name}:{name[6:]}", choices)
        fix = hint if known else f"Define one that yields dicts such as {_EXAMPLE}."
        raise UserError(f"{source.path} defines no {name}(). {fix}")
    return {name: known[name] for name in wanted}


def _yielded(name: str, generator: Callable[[], Iterable[object] | None]) -> list[Json]:
    # A copy of each, since a generator may change one dict and yield it again.
    found: list[Json] = []
    for given in itertools.islice(generator() or (), MOST_POINTS + 1):
        if not (isinstance(given, Mapping) and all(isinstance(path, str) for path in given)):
            raise UserError(f"{name}() must yield dicts such as {_EXAMPLE}, not {given!r}.")
        found.append(dict(given))
    return found


def _overrides(given: Json, source: Script) -> Json:
    overrides = {}
    for path, value in given.items():
        try:
            overrides[path.removeprefix("cfg.")] = _as_json(value)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{source.path} gives {path} a {type(value).__name__} that a config cannot hold. "
                "Use numbers, text, lists, or objects imported under konfig.imports()."
            ) from error
    if "workdir" in overrides:
        raise UserError(f"{source.path} sets workdir. Remove it: the sweep names each folder.")
    return overrides


def _as_json(value: object) -> object:
    if hasattr(type(value), "__array__"):  # NumPy's numbers, as from np.logspace.
        value = np.asarray(value).tolist()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return json.loads(konfig.ConfigDict({"value": value}).to_json())["value"]


def _canonical(value: object) -> object:
    """Gives one form to what means the same: keys in any order, and 2.0 for 2."""
    if isinstance(value, dict):
        return {key: _canonical(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
