"""Plots the Fréchet distance to held-out images against training seconds, for three recipes.

    python benchmarks/time_to_quality.py [--minutes=15] [--data=PATH --image_size=32]

The recipes are in recipes.py. A run's seconds are its updates times its median step time, from
interleaved rounds, so neither compiling nor other load counts. A decaying schedule is only at its
best at its end, so each of those points is a run of its own. The same command again reuses the step
times and all that has finished.
"""

import argparse
import math
import pathlib
import sys
from typing import Any, NamedTuple

from commands import train
from recipes import DISTANCE, RECIPES
from step_times import step_seconds

import diffuse
from diffuse import files
from diffuse.runs import metrics

CONFIG = pathlib.Path(__file__).with_name("recipes.py")
TARGETS = {"paper": 10, "flow": 3}
# The length of each run, as a share of the baselines' budget.
SHARES = {"paper": (1,), "flow": (1 / 10, 1), "ours": (1 / 30, 1 / 10, 1 / 3)}
# The paper's rate is constant, so the checkpoints of one run give its curve.
PAPER_POINTS = 3


class Point(NamedTuple):
    seconds: float
    steps: int
    distance: float
    spread: float


def timed(recipes: list[str], folder: pathlib.Path, overrides: dict[str, Any]) -> dict[str, float]:
    """Returns stored step times. A recipe that is new to the folder is timed beside `flow`."""
    path = files.absolute(folder / "step_seconds.json")
    stored = files.read_json(path) if path.exists() else {}
    if missing := [recipe for recipe in recipes if recipe not in stored]:
        configs = {r: diffuse.load_config(f"{CONFIG}:{r}", overrides) for r in ["flow", *missing]}
        now = step_seconds(configs)
        scale = stored.get("flow", now["flow"]) / now["flow"]
        stored |= {recipe: scale * seconds for recipe, seconds in now.items()}
        folder.mkdir(parents=True, exist_ok=True)
        files.write_json(path, stored)
    return stored


def run(recipe: str, steps: int, folder: pathlib.Path, overrides: dict[str, Any]) -> list[Any]:
    """Trains and scores, and returns the rows of the run's metrics."""
    every = -(-steps // PAPER_POINTS) if recipe == "paper" else steps
    settings = overrides | {"num_train_steps": steps, "aux.checkpoint_every": every}
    settings["evals.memorisation.every"] = steps
    workdir = files.absolute(folder / f"{recipe}-{steps}")
    if not any("near_copy_share" in row for row in metrics.read(workdir)):
        flags = [f"--cfg.{path}={value}" for path, value in settings.items()]
        train(f"{CONFIG}:{recipe}", workdir, *flags)
    return metrics.read(workdir)


def reached(curve: list[Point], distance: float) -> float | None:
    """The seconds at which a curve falls to `distance`, read between its points on log axes.

    It does not extrapolate: a curve that starts below gives its first point.
    """
    for index, after in enumerate(curve):
        if after.distance <= distance:
            if not index:
                return after.seconds
            before = curve[index - 1]
            share = math.log(before.distance / distance, before.distance / after.distance)
            return before.seconds * (after.seconds / before.seconds) ** share
    return None


def verdict(ours: list[Point], baseline: Point) -> str:
    seconds = reached(ours, baseline.distance)
    if seconds is None:
        return f"not reached in {ours[-1].seconds:.0f} s"
    bound = "at least " if seconds == ours[0].seconds else ""
    return f"reached in {seconds:.0f} s, {bound}{baseline.seconds / seconds:.1f} times sooner"


def plot(curves: dict[str, list[Point]], title: str, path: pathlib.Path) -> None:
    from matplotlib import figure, ticker

    picture = figure.Figure(figsize=(5.5, 3.8), layout="constrained")
    axes = picture.add_subplot(
        xscale="log", yscale="log", xlabel="training seconds", ylabel=DISTANCE
    )
    for recipe, curve in curves.items():
        seconds, _, distances, spreads = zip(*curve, strict=True)
        bars = axes.errorbar(seconds, distances, spreads, marker="o", label=RECIPES[recipe])
        if recipe in TARGETS:
            axes.axhline(distances[-1], color=bars[0].get_color(), linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.set_title(title, parse_math=False)
    picture.legend(loc="outside lower center", ncols=3, frameon=False, columnspacing=1)
    picture.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=15, help="The baselines' budget.")
    parser.add_argument("--data", default="fashion_mnist")
    parser.add_argument("--image_size", type=int, default=28)
    parser.add_argument("--recipes", default=",".join(RECIPES), help="Runs only these.")
    parser.add_argument("--folder", type=pathlib.Path, default="runs/time_to_quality")
    args = parser.parse_args()
    chosen = args.recipes.split(",")
    if not set(chosen) <= set(RECIPES) or not args.minutes > 0:
        parser.error(f"--recipes takes any of {', '.join(RECIPES)}, and --minutes more than 0.")

    name = f"{pathlib.Path(args.data).stem}-{args.image_size}"
    folder, overrides = args.folder / name, {"aux.data": args.data}
    overrides["aux.image_size"] = args.image_size
    seconds = timed(chosen, folder, overrides)

    curves: dict[str, list[Point]] = {recipe: [] for recipe in chosen}
    copies = {}
    for recipe, curve in curves.items():
        for share in SHARES[recipe]:
            steps = max(round(60 * args.minutes * share / seconds[recipe]), 1)
            for row in run(recipe, steps, folder, overrides):
                if DISTANCE in row:
                    scores = row[DISTANCE], row[f"{DISTANCE}_spread"]
                    curve.append(Point(row["step"] * seconds[recipe], row["step"], *scores))
                copies[recipe] = row.get("near_copy_share", copies.get(recipe))

    for recipe, curve in curves.items():
        print(f"{RECIPES[recipe]}: {1000 * seconds[recipe]:.0f} ms a step")
        for point in curve:
            print("  {:5.0f} s {:7,} steps {:6.0f} ± {:.0f}".format(*point))
        print(f"  near copies of training images at the end: {copies[recipe]:.1%}")
        if recipe in TARGETS and "ours" in curves:
            print(f"  ours: {verdict(curves['ours'], curve[-1])} (target: {TARGETS[recipe]})")
    plot(curves, name, folder / "time_to_quality.png")
    print(f"Plot: {folder / 'time_to_quality.png'}")


if __name__ == "__main__":
    try:
        main()
    except diffuse.UserError as error:
        sys.exit(f"error: {error}")
