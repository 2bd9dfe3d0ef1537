"""What the benchmarks of quality read and print. It imports nothing slow."""

import argparse
import statistics
from typing import NamedTuple

SPACES = "classifier", "dinov2"
Scores = dict[str, float]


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
