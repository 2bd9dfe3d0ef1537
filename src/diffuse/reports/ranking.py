"""Which scalar ranks trials, which trials are repeats, and which may be compared."""

import collections
import dataclasses
import functools
import json
import math
import re
import statistics
from collections.abc import Iterable
from typing import NamedTuple, Self

from diffuse.config.fields import all_keys
from diffuse.errors import UserError
from diffuse.reports.trials import COUNTS, Group, Measurement, Trial
from diffuse.runs import metrics
from diffuse.utils.trees import Json

_DISTANCE = re.compile(r"fid|fd_.*(?<!_spread)(?<!_spatial)")
_TRAINING_SEED = re.compile(r"(?!evals\.)(.*\.)?seed")
_HIGHER_IS_BETTER = (
    *("is", "precision", "recall", "density", "coverage", "psnr", "psnr_hidden", "ssim"),
    *("siglip", "fg_ari", "probe_accuracy", "knn_accuracy"),
)
_OTHER_SCORES = (
    *("kid", *_HIGHER_IS_BETTER, "spectrum_error", "histogram_error"),
    *("sliced_wasserstein", "c2st", "relative_crps", "crps", "spread_skill"),
    *("held_out_loss", "loss"),
)


class Criterion(NamedTuple):
    name: str
    is_higher_better: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, direction = text.partition(":")
        if not name or direction not in ("", "min", "max"):
            raise UserError(f"--rank_by is NAME, NAME:min or NAME:max, not {text!r}.")
        if metrics.is_baseline(name) and _DISTANCE.fullmatch(score := name.removesuffix("_real")):
            raise UserError(f"{name} is what real images score. Pass --rank_by={score}.")
        return cls(name, direction == "max" if direction else name in _HIGHER_IS_BETTER)

    def cost(self, value: float | None) -> float:
        """Lower is better, and no value is worst."""
        if value is None:
            return math.inf
        return -value if self.is_higher_better else value


def main_scalars(group: Group) -> list[str]:
    """Returns the scalars worth a column, with the one that ranks the trials first."""
    names = all_keys(trial.scalars for trial in group.trials)
    chosen = [Criterion.parse(group.rank_by).name] if group.rank_by else []
    scores = [
        name for name in names if name not in ("step", *COUNTS) and not metrics.is_baseline(name)
    ]
    known = [*chosen, *filter(_DISTANCE.fullmatch, scores), *_OTHER_SCORES]
    return [name for name in dict.fromkeys(known) if name in names] or scores[:3]


def criterion(group: Group) -> Criterion:
    name = next(iter(main_scalars(group)), "loss")
    chosen = Criterion.parse(group.rank_by or name)
    return chosen if chosen.name == name else Criterion.parse(name)


@dataclasses.dataclass(frozen=True)
class Entry:
    """What is ranked: one trial, or several that differ only in a seed.

    Attributes:
        by: The ranking scalar, whose measurements decide which trials count.
    """

    fields: Json
    trials: list[Trial]
    by: str

    @property
    def furthest(self) -> list[Trial]:
        """A half-trained seed would skew the mean."""
        best = min(map(_progress, self.trials))
        return [trial for trial in self.trials if _progress(trial) == best]

    @functools.cached_property
    def counted(self) -> list[Trial]:
        return [trial for trial, _ in _alike(self.furthest, self.by)] or self.furthest

    @property
    def has_failed(self) -> bool:
        return all(trial.status == "failed" for trial in self.trials)

    @property
    def seed_count(self) -> int:
        """How many trials its means are taken over."""
        return sum(bool(trial.scalars) for trial in self.counted)

    def measurements(self, name: str) -> list[Measurement]:
        """Returns the values of a scalar that may be averaged."""
        return [measurement for _, measurement in _alike(self.counted, name)]

    def summary(self, name: str) -> tuple[float | None, float | None]:
        """Returns a scalar's mean and its sample standard deviation, where they exist."""
        values = [m.value for m in self.measurements(name) if m.value is not None]
        return (
            statistics.fmean(values) if values else None,
            statistics.stdev(values) if len(values) > 1 else None,
        )

    @property
    def score(self) -> Measurement | None:
        """A measurement of the ranking scalar, which shows how all of them were made."""
        return next(iter(self.measurements(self.by)), None)

    @property
    def progress(self) -> tuple[bool, float]:
        """Sorts finished entries first, and failures last."""
        return _progress(self.counted[0])


def singles(group: Group) -> list[Entry]:
    by = criterion(group).name
    return [Entry(trial.fields, [trial], by) for trial in group.trials]


def repeats(group: Group) -> list[Entry]:
    """Joins the trials that differ only in a seed of training. An evaluator's is a setting.

    A failed trial's scalars count in no mean.
    """
    found: dict[str, Entry] = {}
    by = criterion(group).name
    for trial in group.trials:
        fields = {p: v for p, v in trial.fields.items() if not _TRAINING_SEED.fullmatch(p)}
        key = json.dumps(fields, sort_keys=True)
        # Two runs with the same seed as well are not independent, so they stay apart.
        is_twin = key in found and any(other.fields == trial.fields for other in found[key].trials)
        if is_twin or trial.status == "unreadable":
            key = str(trial.folder)
        member = dataclasses.replace(trial, measured={}) if trial.status == "failed" else trial
        found.setdefault(key, Entry(fields, [], by)).trials.append(member)
    return list(found.values())


def cohorts(group: Group, entries: Iterable[Entry]) -> list[list[Entry]]:
    """Splits entries into cohorts that were measured alike and so compare, each best first.

    Finished entries come first, then the others by how far they got, and failures last.
    """
    by, found = criterion(group), collections.defaultdict(list)
    # A sweep over the length of training compares which length ends best.
    is_length_swept = group.commands and any("num_train_steps" in t.fields for t in group.trials)
    for entry in entries:
        key = None
        if score := entry.score:
            is_final = is_length_swept and score.step == entry.counted[0].step
            key = math.inf if is_final else score.step, score.sample_count, score.protocol
        found[entry.progress, key].append(entry)
    keys = sorted(
        found, key=lambda k: (k[0], (-len(found[k]), -k[1][0], -k[1][1]) if k[1] else (0,))
    )
    return [sorted(found[key], key=lambda e: by.cost(e.summary(by.name)[0])) for key in keys]


def ranked(group: Group) -> list[Trial]:
    return [entry.trials[0] for cohort in cohorts(group, singles(group)) for entry in cohort]


def _alike(trials: Iterable[Trial], name: str) -> list[tuple[Trial, Measurement]]:
    """Of the newest values, returns the most that were measured in one way."""
    found = collections.defaultdict(list)
    for trial in trials:
        if measurement := trial.measurement(name):
            key = measurement.step, measurement.sample_count, measurement.procedure
            found[key].append((trial, measurement))
    return found[max(found, key=lambda key: (key[0], len(found[key]), key[1]))] if found else []


def _progress(trial: Trial) -> tuple[bool, float]:
    reached = math.inf if trial.status == "done" else trial.step
    return trial.status == "failed", -reached
