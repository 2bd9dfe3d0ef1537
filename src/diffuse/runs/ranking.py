"""Which scalar decides, in which direction, and which trials are repeats with another seed."""

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from diffuse.errors import UserError
from diffuse.runs.trials import Group, Trial
from diffuse.runs.values import all_keys

_DISTANCE = re.compile(r"fid|fd_.*(?<!_spread)(?<!_spatial)")
_HIGHER_IS_BETTER = (
    *("is", "precision", "recall", "density", "coverage", "psnr"),
    *("fg_ari", "probe_accuracy", "knn_accuracy"),
)
_OTHER_SCORES = ("kid", *_HIGHER_IS_BETTER, "held_out_loss", "loss")


class Criterion(NamedTuple):
    name: str
    is_higher_better: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, direction = text.partition(":")
        if not name or direction not in ("", "min", "max"):
            raise UserError(f"--rank_by is NAME, NAME:min or NAME:max, not {text!r}.")
        return cls(name, direction == "max" if direction else name in _HIGHER_IS_BETTER)

    def cost(self, value: float | None) -> float:
        """Lower is better, and no value is worst."""
        if value is None:
            return math.inf
        return -value if self.is_higher_better else value


def headline(group: Group) -> list[str]:
    """Returns the scalars worth a column, with the one that ranks the trials first."""
    names = all_keys(trial.scalars for trial in group.trials)
    chosen = [Criterion.parse(group.rank_by).name] if group.rank_by else []
    known = [*chosen, *filter(_DISTANCE.fullmatch, names), *_OTHER_SCORES]
    found = [name for name in dict.fromkeys(known) if name in names]
    return found or [name for name in names if name != "step"][:3]


def criterion(group: Group) -> Criterion:
    name = next(iter(headline(group)), "loss")
    chosen = Criterion.parse(group.rank_by or name)
    return chosen if chosen.name == name else Criterion.parse(name)


def ranked(group: Group) -> list[Trial]:
    """Finished trials come first, then the others by how far they got, and failures last."""
    by = criterion(group)
    return sorted(group.trials, key=lambda t: (*_standing(t), by.cost(t.scalars.get(by.name))))


@dataclasses.dataclass(frozen=True)
class Repeats:
    """Trials that differ only in a seed."""

    fields: dict[str, Any]
    trials: list[Trial]

    @property
    def counted(self) -> list[Trial]:
        """Those that got furthest, since a half-trained seed would skew the mean."""
        best = min(map(_standing, self.trials))
        return [t for t in self.trials if _standing(t) == best and t.status != "failed"]

    @property
    def is_finished(self) -> bool:
        return any(trial.status == "done" for trial in self.trials)

    def summary(self, name: str) -> tuple[float | None, float | None]:
        """Returns a scalar's mean and its sample standard deviation, where they exist."""
        values = [trial.scalars[name] for trial in self.counted if name in trial.scalars]
        return (
            statistics.fmean(values) if values else None,
            statistics.stdev(values) if len(values) > 1 else None,
        )


def repeats(trials: Iterable[Trial]) -> list[Repeats]:
    found: dict[str, Repeats] = {}
    for trial in trials:
        fields = {p: v for p, v in trial.fields.items() if p.rpartition(".")[2] != "seed"}
        # Two runs with the same seed as well are not independent, so they stay apart.
        key = json.dumps(fields, sort_keys=True)
        if key in found and any(other.fields == trial.fields for other in found[key].trials):
            key = str(trial.folder)
        found.setdefault(key, Repeats(fields, [])).trials.append(trial)
    return list(found.values())


def ranked_repeats(group: Group) -> list[Repeats]:
    by = criterion(group)
    return sorted(
        repeats(group.trials),
        key=lambda r: (*min(map(_standing, r.trials)), by.cost(r.summary(by.name)[0])),
    )


def has_seeds(found: Sequence[Repeats]) -> bool:
    return any(len(each.trials) > 1 for each in found)


def _standing(trial: Trial) -> tuple[bool, float]:
    reached = math.inf if trial.status == "done" else trial.scalars.get("step", 0)
    return trial.status == "failed", -reached
