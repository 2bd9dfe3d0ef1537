"""Trains, tunes and scores recipes on one data set. Whatever has finished is kept and reused."""

import functools
import json
import math
import pathlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers_baseline
import numpy as np
import step_times
from commands import train
from judging import Judge
from ledger import Ledger
from points import SPACES, Scores

import diffuse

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
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self._once = Ledger(judge.folder / "results.json").once

    def step_seconds(self, recipe: str) -> float:
        """Processor seconds. Each recipe is timed in turns with `flow`, so that load cancels."""

        def timed() -> float:
            seconds = step_times.medians({r: self._stepper(r) for r in {"flow", recipe}})
            is_first = recipe == "flow"
            return seconds[recipe] * (
                1 if is_first else self.step_seconds("flow") / seconds["flow"]
            )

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
            sampling = sampling | {"guidance_interval": None}  # They share one result.

        def measured() -> Scores:
            labels = self.judge.stand_ins(part)[1][: _TUNING_SAMPLES if part == "choose" else None]
            return self.judge.score(self._trained(run)(labels, **sampling), labels, part)

        return self._once(f"{run} on {part} with {json.dumps(sampling, sort_keys=True)}", measured)

    def _stepper(self, recipe: str) -> Callable[[int], float]:
        if recipe == "diffusers":
            return diffusers_baseline.stepper(self.judge.parts["train"])
        cfg = diffuse.load_config(f"{CONFIG}:{recipe}", self.judge.overrides)
        return step_times.stepper(cfg, time.process_time)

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
        train(f"{CONFIG}:{run.recipe}", folder, *(f"--cfg.{k}={v}" for k, v in settings.items()))
        model = diffuse.load(folder)
        return lambda labels, **sampling: model.sample(
            len(labels), labels.tolist(), steps=_SAMPLE_STEPS, **sampling
        )
