"""The scores of shipped.py and time_to_quality.py: kept as they come, and printed as a table."""

import argparse
import json
import pathlib
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

SPACES = "classifier", "dinov2"
Scores = dict[str, float]


class Ledger:
    """Keeps each result, so that a benchmark of hours can be stopped and started again."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self._kept = json.loads(path.read_text()) if path.exists() else {}

    def once(self, name: str, measure: Callable[..., Any], *arguments: object) -> Any:
        if name not in self._kept:
            self._kept[name] = measure(*arguments)
            (partial := self._path.with_suffix(".partial")).write_text(json.dumps(self._kept))
            partial.replace(self._path)
            print(f"{self._path.parent.name}: {name}: {self._kept[name]}", flush=True)
        return self._kept[name]


class Point(NamedTuple):
    """Each seed's scores after that many seconds."""

    seconds: float
    seeds: list[Scores]
    settings: str = ""

    def mean(self, name: str) -> float:
        return statistics.mean(scores[name] for scores in self.seeds)


def source_and_size(text: str) -> tuple[str, int]:
    source, _, size = text.rpartition(":")
    if not (source and size.isdecimal()):
        raise argparse.ArgumentTypeError("give a data set with its size, as in flowers.zip:32.")
    return source, int(size)


def heading() -> str:
    return f"| | seconds | seeds | {' | '.join(SPACES)} | right | copies | with |"


def row(title: str, point: Point) -> str:
    def cell(name: str, form: str) -> str:
        values = [scores[name] for scores in point.seeds]
        spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
        return f"{point.mean(name):{form}}{spread}"

    cells = [*map(cell, SPACES, (".2f", ".0f")), cell("right", ".0%"), cell("copies", ".1%")]
    seconds = f"{point.seconds:.0f}" if point.seconds else ""
    return f"| {' | '.join([title, seconds, str(len(point.seeds)), *cells, point.settings])} |"
