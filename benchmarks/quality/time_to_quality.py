"""How much sooner the default recipe reaches a baseline's quality, in two feature spaces.

    taskset -c 0 python -m benchmarks.quality.time_to_quality fashion_mnist:28 flowers.zip:32

A run's seconds are its updates times its median step, in processor time, so neither compiling nor
other load counts. A decaying schedule is only at its best at its end, so each point is a run of its
own. It takes hours. The same command again goes on where it stopped, and more --seeds or --rates
add to what is there. It needs the `peers` extra.
"""

import argparse
import functools
import json
import math
import pathlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import diffuse
from benchmarks.common import commands, steps, timing
from benchmarks.quality import diffusers_baseline
from benchmarks.quality.judge import Judge
from benchmarks.quality.results import SPACES, Ledger, Point, Scores, heading, row, source_and_size

TITLES = {"flow": "Flow matching, AdamW", "diffusers": "diffusers' U-Net", "ours": "`dit`"}
_FIRST_RATE, _RATE_FACTOR = 2e-3, 2
# The default's lengths, as fractions of the baselines' time.
_FIRST_LENGTH, _SHORTEST, _LONGEST = 1 / 10, 1 / 40, 4 / 5
_UPDATES_IN_A_ROUND, _ROUNDS = 4, 15
CONFIG = pathlib.Path(__file__).with_name("recipes.py")
Sampling = dict[str, Any]
_SAMPLE_STEPS, _TUNING_SAMPLES = 16, 500
# The search starts from the first of each, and moves one setting on for as long as that helps.
_GUIDED = {"guidance": [1.0, 1.5, 2.0, 3.0, 4.5], "solver": ["dpmpp_2m", "dpmpp_2m_sde"]}
_INTERNAL_SCALES = [1.15, 1.3, 1.6, 2.0, 2.5]
_CHOICES: dict[str, dict[str, list[Any]]] = {
    "flow": _GUIDED,
    "ours": {"internal_guidance": _INTERNAL_SCALES} | _GUIDED,
    "diffusers": {"eta": [0.0, 1.0]},
}
# The best scale depends on the interval, so each interval has a search of its own.
_INTERVALS = (0.0, 1.0), (0.0, 0.7)


class Run(NamedTuple):
    """With no `rate`, it has the recipe's own."""

    recipe: str
    steps: int
    seed: int = 0
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.recipe}-{self.steps}-seed{self.seed}" + f"-rate{self.rate}" * bool(self.rate)


def badness(scores: Scores) -> float:
    """What tuning lowers. Each feature space has an equal say."""
    return math.prod(scores[space] for space in SPACES)


def climbed(trial: Callable[[Sampling], float], choices: dict[str, list[Any]]) -> Sampling:
    best = {name: values[0] for name, values in choices.items()}
    for name, values in choices.items():
        for value in values[1:]:
            if trial(other := best | {name: value}) >= trial(best):
                break
            best = other
    return best


class Contest:
    """Trains, tunes and scores recipes on one data set. Whatever has finished is reused."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self._once = Ledger(judge.folder / "results.json").once

    def step_seconds(self, recipe: str) -> float:
        """Processor seconds. Each recipe's rounds alternate with `flow`'s, so that load cancels."""

        def timed() -> float:
            jobs = {name: self._updates(name) for name in {"flow", recipe}}
            seconds = timing.medians(jobs, _ROUNDS, clock=time.process_time)
            if recipe == "flow":
                return seconds["flow"] / _UPDATES_IN_A_ROUND
            return self.step_seconds("flow") * seconds[recipe] / seconds["flow"]

        return self._once(f"step seconds of {recipe}", timed)

    def run_of(self, recipe: str, seconds: float) -> Run:
        return Run(recipe, max(round(seconds / self.step_seconds(recipe)), 1))

    def floor(self) -> Scores:
        return self._once("floor", lambda: self.judge.floor("report"))

    def tuned_sampling(self, run: Run) -> Sampling:
        trial, choices = functools.partial(self.trial, run), _CHOICES[run.recipe]
        if "guidance" not in choices:
            return climbed(trial, choices)
        found = [climbed(trial, choices | {"guidance_interval": [each]}) for each in _INTERVALS]
        return min(found, key=trial)

    def retuned_sampling(self, run: Run, sampling: Sampling) -> Sampling:
        """The longer a run, the less internal guidance it wants. The rest stays as it is."""
        choices = {name: [value] for name, value in sampling.items()}
        choices["internal_guidance"] = _INTERNAL_SCALES
        return climbed(functools.partial(self.trial, run), choices)

    def trial(self, run: Run, sampling: Sampling) -> float:
        return badness(self.scores(run, sampling, "choose"))

    def scores(self, run: Run, sampling: Sampling, part: str = "report") -> Scores:
        if sampling.get("guidance") == 1:
            sampling = sampling | {"guidance_interval": None}  # They fraction one result.

        def measured() -> Scores:
            labels = self.judge.stand_ins(part)[1][: _TUNING_SAMPLES if part == "choose" else None]
            return self.judge.score(self._trained(run)(labels, **sampling), labels, part)

        return self._once(f"{run} on {part} with {json.dumps(sampling, sort_keys=True)}", measured)

    def _updates(self, recipe: str) -> timing.Job:
        if recipe == "diffusers":
            data, rate = self.judge.parts["train"], diffusers_baseline.RATE
            training = diffusers_baseline.Training(data, 10**6, rate, seed=0)
            return lambda: [training.update() for _ in range(_UPDATES_IN_A_ROUND)]
        trainer = steps.trainer_of(f"{CONFIG}:{recipe}", self.judge.overrides)
        return steps.updates(trainer, _UPDATES_IN_A_ROUND)

    @functools.lru_cache(1)  # noqa: B019
    def _trained(self, run: Run) -> Callable[..., np.ndarray]:
        """Returns a function from labels and settings to images."""
        folder = self.judge.folder / str(run)
        if run.recipe == "diffusers":
            rate, data = run.rate or diffusers_baseline.RATE, self.judge.parts["train"]
            training = diffusers_baseline.Training(data, run.steps, rate, run.seed)
            training.finish(self.judge.folder / f"{run}.pt")
            return functools.partial(training.sample, steps=_SAMPLE_STEPS)
        settings = self.judge.overrides | {"num_train_steps": run.steps, "seed": run.seed}
        settings |= {"aux.learning_rate": run.rate} if run.rate else {}
        commands.train(f"{CONFIG}:{run.recipe}", folder, overrides=settings)
        model = diffuse.load(folder)
        return lambda labels, **sampling: model.sample(
            len(labels), labels.tolist(), steps=_SAMPLE_STEPS, **sampling
        )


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
            fraction = math.log(high / distance, high / after.mean(space))
            return before.seconds * (after.seconds / before.seconds) ** fraction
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


def point(contest: Contest, run: Run, sampling: dict, seeds: int, note: str = "") -> Point:
    scores = [contest.scores(run._replace(seed=run.seed + n), sampling) for n in range(seeds)]
    settings = ", ".join(f"{name} {value}" for name, value in sampling.items())
    return Point(run.steps * contest.step_seconds(run.recipe), scores, settings + note)


def baseline(contest: Contest, recipe: str, seconds: float, seeds: int, rates: int) -> Point:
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


def curve(contest: Contest, goal: Point, seeds: int) -> list[Point]:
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
    print(*[report(source, size, args) for source, size in args.data], sep="\n")


if __name__ == "__main__":
    try:
        main()
    except diffuse.UserError as error:
        sys.exit(f"error: {error}")
