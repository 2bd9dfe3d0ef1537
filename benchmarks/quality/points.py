"""Races `points` against `flow_matching` to samples that a classifier gets 55% right or less.

    python -m benchmarks.quality.points --seeds 0 1 2

Each side trains for twice as many steps as before, in a fresh process, until it gets there or has
taken a minute. Times are processor seconds, with imports and compiling.
"""

import argparse
import functools
import json
import os
import pathlib
import subprocess
import tempfile
from collections.abc import Callable

import numpy as np

import diffuse
from benchmarks.common import commands
from benchmarks.quality import flow_matching_baseline as baseline
from benchmarks.quality.kinds import gaussian_like
from diffuse import data
from diffuse.scores.two_sample import c2st

SETS = "two_moons", "eight_gaussians"
TARGET, COUNT = 0.55, 5000
Trained = tuple[float, np.ndarray]


def ours(folder: pathlib.Path, name: str, seed: int, steps: int) -> Trained:
    run = tempfile.mkdtemp(dir=folder)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{run}.compiled"
    overrides = {"aux.data": name, "seed": seed, "num_train_steps": steps, "evals": {}}
    seconds = commands.train("points", run, overrides=overrides)
    return seconds, diffuse.load(run).sample(COUNT, batch_size=COUNT)


def theirs(recipe: str, folder: pathlib.Path, name: str, seed: int, steps: int) -> Trained:
    arguments = recipe, folder / f"{name}.npy", steps, seed, COUNT, folder / "samples.npy"
    command = commands.call(baseline.__name__, baseline.train, *map(str, arguments))
    printed = subprocess.check_output(command, env=commands.environment())
    return json.loads(printed)["seconds"], np.load(folder / "samples.npy")


def race(train: Callable[[int], Trained], real: np.ndarray, steps: int, limit: float) -> str:
    while True:
        seconds, samples = train(steps)
        if (accuracy := c2st(real, samples)) <= TARGET or 2 * seconds > limit:
            outcome = "reached" if accuracy <= TARGET else "not reached"
            return f"{outcome}: {accuracy:.1%} after {steps:,} steps, {seconds:.1f} s"
        steps *= 2


def main() -> None:
    sides = {"diffuse": ours} | {name: functools.partial(theirs, name) for name in baseline.RECIPES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    parser.add_argument("--limit", type=float, default=60, help="Seconds for one training.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        for name in SETS:
            train, held_out = (
                data.open_dataset(name, kind="points", split=s) for s in ("train", "val")
            )
            points, real = (
                train.read(range(len(train)))["image"],
                held_out.read(range(COUNT))["image"],
            )
            np.save(folder / f"{name}.npy", points)
            print(f"{name}, a Gaussian: {c2st(real, gaussian_like(points[:COUNT], COUNT)):.1%}")
            for seed in flags.seeds:
                for side in flags.sides:
                    once = functools.partial(sides[side], folder, name, seed)
                    first = baseline.RECIPES[side].first_steps if side in baseline.RECIPES else 500
                    outcome = race(once, real, first, flags.limit)
                    print(f"{name}, seed {seed}, {side}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
