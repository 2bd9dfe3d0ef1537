"""What throughput.py asks of both sides. It needs only the standard library."""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

CLASSES, SAMPLE_STEPS, GUIDANCE, DECAY, LEARNING_RATE = 10, 4, 2.0, 0.999, 1e-4
Jobs = dict[str, Callable[[], object]]


class Shape(NamedTuple):
    size: int
    channels: int
    patch: int
    width: int
    depth: int
    heads: int
    batch: int

    def images(self, work: str) -> int:
        """Guidance fills half of a sampling batch with the branch that has no label."""
        return self.batch if work == "train" else self.batch // 2

    def operations(self, work: str) -> int:
        """The floating-point operations in the matrix products of one piece of work."""
        tokens, values = (self.size // self.patch) ** 2, self.patch**2 * self.channels
        block = (12 * tokens + 6) * self.width**2 + 2 * tokens**2 * self.width
        forward = 2 * (self.depth * block + 2 * tokens * values * self.width)
        return forward * self.batch * (3 if work == "train" else SAMPLE_STEPS)


SHAPES = {"small": Shape(28, 1, 4, 128, 6, 4, 64), "s2": Shape(32, 4, 2, 384, 12, 6, 8)}


def product_side(platform: str) -> int:
    """The side of the square matrices whose product gives the machine's rate."""
    return 2048 if platform == "cpu" else 8192


def serve(platform: str, jobs: Jobs) -> None:
    """Says what it offers, then gives the seconds of each job that is named on stdin."""
    print(json.dumps({"platform": platform, "jobs": list(jobs)}), flush=True)
    for line in sys.stdin:
        run, repeats = jobs[line.strip()], 0
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < 0.7:
            run()
            repeats += 1
        print(elapsed / repeats, flush=True)
