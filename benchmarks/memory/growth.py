"""Measures how the time and peak memory of commands grow with the amount of work.

    python -m benchmarks.memory.growth commands [--images=2000] [--steps=16] [--rounds=3]
    python -m benchmarks.memory.growth outputs [--counts 64 50000]

`commands` runs `sample`, `prepare` and `score` on up to ten times the images or steps. If time
grows in line, one more image costs the same from 1 to 4 times the count as from 4 to 10, whatever
the start-up takes. `outputs` runs `sample` for every kind of output. 50,000 samples are 154 MB as
bytes and 614 MB as floats. It runs on Linux and macOS.
"""

import argparse
import collections
import os
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks.common import commands
from benchmarks.common.timing import peak_host_bytes

FACTORS = (1, 4, 10)
OUTPUTS = ("folder", "grid.png", "images.npz", "floats.npy")
# So small a model that any growth comes from the code around it.
MICRO_DIT = {
    "num_train_steps": 1,
    "aux.data": "synthetic:32x32x3:0",
    "aux.image_size": 32,
    "aux.sample_steps": 1,
    "aux.guidance": 1.0,
    "model.network.width": 16,
    "model.network.depth": 1,
    "model.network.heads": 2,
    "model.network.patch": 8,
    "evals.samples.every": None,
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cost(*arguments: str) -> Cost:
    """Runs a `diffuse` command, and shows its output only if it fails.

    An empty cache makes every command pay the same fixed cost, and reuse no statistics.
    """
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        environment = commands.environment() | {"DIFFUSE_CACHE": cache}
        held = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
        command, start = [*commands.DIFFUSE, *arguments], time.perf_counter()
        child = os.posix_spawn(command[0], command, environment, file_actions=held)
        _, status, usage = os.wait4(child, 0)
        if status:
            output.seek(0)
            sys.exit(f"{output.read()}This failed: diffuse {' '.join(arguments)}")
        return Cost(time.perf_counter() - start, peak_host_bytes(usage) / 1e6)


def costs_at(args: argparse.Namespace, model: str, factor: int) -> dict[str, Cost]:
    """`prepare` and `score` read the PNGs that `sample` wrote."""
    with tempfile.TemporaryDirectory() as out:
        images, pngs = args.images, f"{out}/pngs"
        more_steps = f"--num={images}", f"--steps={args.steps * factor}", f"--out={out}/steps.npz"
        return {
            "sample, by images": cost("sample", model, f"--num={images * factor}", f"--out={pngs}"),
            "sample, by steps": cost("sample", model, *more_steps),
            "prepare": cost("prepare", pngs, f"{out}/shards", "--image_size=32"),
            "score": cost("score", pngs, pngs, f"--features={args.features}", "--metrics=fd"),
        }


def of_commands(args: argparse.Namespace, model: str) -> None:
    costs: dict[str, dict[int, list[Cost]]] = collections.defaultdict(
        lambda: {factor: [] for factor in FACTORS}
    )
    for factor in FACTORS * args.rounds:
        for name, each in costs_at(args, model, factor).items():
            costs[name][factor].append(each)

    print("| command |", *(f"{factor}× |" for factor in FACTORS), "later slope over earlier |")
    print("|---" * (len(FACTORS) + 2) + "|")
    for name, found in costs.items():
        medians = [Cost(*map(statistics.median, zip(*found[f], strict=True))) for f in FACTORS]
        earlier, later = (
            (medians[i + 1].seconds - medians[i].seconds) / (FACTORS[i + 1] - FACTORS[i])
            for i in range(2)
        )
        cells = (f"{seconds:.1f} s, {megabytes:.0f} MB |" for seconds, megabytes in medians)
        print(f"| {name} |", *cells, f"{later / earlier:.2f} |")


def of_outputs(args: argparse.Namespace, model: str) -> None:
    def peak(output: str, count: int) -> float:
        with tempfile.TemporaryDirectory() as out:
            return cost("sample", model, f"--out={out}/{output}", f"--num={count}").megabytes

    print("| output |", *(f"{count:,} images |" for count in args.counts))
    print("|---" * (len(args.counts) + 1) + "|")
    for output in OUTPUTS:
        print(f"| {output} |", *(f"{peak(output, n):.0f} MB |" for n in args.counts), flush=True)


JOBS = {"commands": of_commands, "outputs": of_outputs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--features", default="pixels", help="For `score`.")
    parser.add_argument("--counts", type=int, nargs="+", default=[64, 50_000], help="Of `outputs`.")
    args = parser.parse_args()
    if min(args.images, args.steps, args.rounds, *args.counts) < 1:
        parser.error("--images, --steps, --rounds and --counts must each be at least 1.")
    with tempfile.TemporaryDirectory() as folder:
        # Children make the model, since a child's peak starts from this process's memory.
        commands.train("flow", f"{folder}/run", overrides=MICRO_DIT)
        commands.run("export", f"{folder}/run", f"{folder}/model")
        JOBS[args.job](args, f"{folder}/model")


if __name__ == "__main__":
    main()
