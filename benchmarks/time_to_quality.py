"""How much sooner the default recipe reaches a baseline's quality, in two feature spaces.

    taskset -c 0 python benchmarks/time_to_quality.py fashion_mnist:28 cifar10.zip:32 flowers.zip:32

A run's seconds are its updates times its median step, in processor time, so neither compiling nor
other load counts. A decaying schedule is only at its best at its end, so each point is a run of its
own. It takes hours. The same command again goes on where it stopped, and more --seeds or --rates
add to what is there. It needs the `peers` extra.
"""

import argparse
import math
import pathlib
import sys
from typing import TYPE_CHECKING

from points import SPACES, Point, heading, row, source_and_size

import diffuse
from diffuse.utils import runtime

if TYPE_CHECKING:
    from contest import Contest, Run

TITLES = {"flow": "Flow matching, AdamW", "diffusers": "diffusers' U-Net", "ours": "`dit`"}
_FIRST_RATE, _RATE_FACTOR = 2e-3, 2
# The default's lengths, as fractions of the baselines' time.
_FIRST_LENGTH, _SHORTEST, _LONGEST = 1 / 10, 1 / 40, 4 / 5


def reached(curve: list[Point], space: str, distance: float) -> float | None:
    """The seconds at which a curve falls to `distance`, read between its points on log axes.

    It does not extrapolate: a curve that starts below gives its first point.
    """
    for index, after in enumerate(curve):
        if after.mean(space) <= distance:
            if not index:
                return after.seconds
            before = curve[index - 1]
            high = before.mean(space)
            share = math.log(high / distance, high / after.mean(space))
            return before.seconds * (after.seconds / before.seconds) ** share
    return None


def verdict(ours: list[Point], baseline: Point, space: str) -> str:
    seconds = reached(ours, space, baseline.mean(space))
    if seconds is None:
        return f"not reached in {ours[-1].seconds:.0f} s"
    bound = "at least " if seconds == ours[0].seconds else ""
    return f"reached in {seconds:.0f} s, {bound}{baseline.seconds / seconds:.1f} times sooner"


def next_rate(badness: dict[float, float], most: int) -> float | None:
    """Returns the next rate to try, or None once the best has a worse one on each side."""
    if not badness:
        return _FIRST_RATE
    best = min(badness, key=badness.__getitem__)
    untried = [r for r in (best * _RATE_FACTOR, best / _RATE_FACTOR) if r not in badness]
    return untried[0] if untried and len(badness) < most else None


def point(contest: "Contest", run: "Run", sampling: dict, seeds: int, note: str = "") -> Point:
    scores = [contest.scores(run._replace(seed=run.seed + n), sampling) for n in range(seeds)]
    settings = ", ".join(f"{name} {value}" for name, value in sampling.items())
    return Point(run.steps * contest.step_seconds(run.recipe), scores, settings + note)


def baseline(contest: "Contest", recipe: str, seconds: float, seeds: int, rates: int) -> Point:
    """The example's recipe stays as it is. AdamW's rate is tuned at the full length.

    Each rate has a seed of its own, so the best run is the luckiest too, which helps the baseline.
    """
    run, runs, tried = contest.run_of(recipe, seconds), {}, {}
    if recipe == "diffusers":
        return point(contest, run, contest.tuned_sampling(run), seeds)
    sampling = contest.tuned_sampling(run._replace(rate=_FIRST_RATE))
    while rate := next_rate(tried, rates):
        runs[rate] = run._replace(rate=rate, seed=len(runs))
        tried[rate] = contest.trial(runs[rate], sampling)
    run = runs[min(tried, key=tried.__getitem__)]
    note = f", rate {run.rate} of {sorted(tried)}"
    return point(contest, run, contest.tuned_sampling(run), seeds, note)


def curve(contest: "Contest", goal: Point, seeds: int) -> list[Point]:
    """Doubles and halves the default's length until it lies on both sides of `goal`."""
    sampling = contest.tuned_sampling(contest.run_of("ours", goal.seconds * _FIRST_LENGTH))

    def at(length: float) -> Point:
        run = contest.run_of("ours", goal.seconds * length)
        return point(contest, run, contest.retuned_sampling(run, sampling), seeds)

    def ahead(length: float) -> list[bool]:
        return [at(length).mean(space) <= goal.mean(space) for space in SPACES]

    lengths = [_FIRST_LENGTH]
    while lengths[-1] < _LONGEST and not all(ahead(lengths[-1])):
        lengths.append(2 * lengths[-1])
    while lengths[0] > _SHORTEST and any(ahead(lengths[0])):
        lengths.insert(0, lengths[0] / 2)
    return [at(length) for length in lengths]


def report(source: str, size: int, args: argparse.Namespace) -> str:
    from contest import Contest
    from judging import Judge

    contest = Contest(Judge.within(args.folder, source, size))
    others = {
        recipe: baseline(contest, recipe, 60 * args.minutes, args.baseline_seeds, args.rates)
        for recipe in ("flow", "diffusers")
        if recipe == "flow" or recipe in args.recipes
    }
    ours = curve(contest, others["flow"], args.seeds) if "ours" in args.recipes else []
    rows = [("Real images", Point(0, [contest.floor()]))]
    rows += [(TITLES[recipe], other) for recipe, other in others.items()]
    lines = [f"\n{contest.judge.folder.name}\n", heading()]
    lines += [row(*each) for each in rows + [(TITLES["ours"], each) for each in ours]]
    for recipe, other in others.items() if ours else ():
        lines += [f"{TITLES[recipe]}, in {s}: {verdict(ours, other, s)}" for s in SPACES]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "data", nargs="*", type=source_and_size, default=[("fashion_mnist", 28)], help="SOURCE:SIZE"
    )
    parser.add_argument("--minutes", type=float, default=15, help="The baselines' time.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--baseline_seeds", type=int, help="By default, as many as --seeds.")
    parser.add_argument("--rates", type=int, default=5, help="The most to try for AdamW.")
    parser.add_argument("--recipes", default=",".join(TITLES), help="`flow` always runs.")
    parser.add_argument("--folder", type=pathlib.Path, default="runs/quality")
    args = parser.parse_args()
    args.recipes = args.recipes.split(",")
    args.baseline_seeds = args.seeds if args.baseline_seeds is None else args.baseline_seeds
    if not set(args.recipes) <= set(TITLES):
        parser.error(f"--recipes takes any of {', '.join(TITLES)}.")
    if not min(args.minutes, args.seeds, args.baseline_seeds, args.rates) > 0:
        parser.error("--minutes, --seeds, --baseline_seeds and --rates must be above 0.")
    runtime.configure()
    print(*[report(source, size, args) for source, size in args.data], sep="\n")


if __name__ == "__main__":
    try:
        main()
    except diffuse.UserError as error:
        sys.exit(f"error: {error}")
