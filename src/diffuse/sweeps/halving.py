"""Successive halving (Jamieson and Talwalkar, arXiv 1502.07943): only the best points go on."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

from diffuse.errors import UserError, suggest
from diffuse.runs import ranking, trials
from diffuse.runs.ranking import Criterion, Entry
from diffuse.runs.trials import Group
from diffuse.sweeps.plan import Plan
from diffuse.utils.progress import say


def run(
    plans: Sequence[Plan],
    advance: Callable[[Sequence[Plan], int | None], None],
    by: Criterion,
    first_step: int,
    factor: int,
) -> None:
    """Trains to `first_step`, keeps one in `factor`, trains those `factor` times as far, and so on.

    Each choice is made from the scalars logged at its step, so a second call makes the same ones.
    Points that differ only in a seed go on or stop together, by their mean.
    """
    by_folder = {plan.trial.folder: plan for plan in plans}
    sweep = Group(plans[0].trial.folder.parent, [plan.trial for plan in plans])
    entries = [
        [by_folder[trial.folder] for trial in repeats.trials] for repeats in ranking.repeats(sweep)
    ]
    step = first_step
    while len(entries) > 1 and step < max(plan.steps for plan in _all(entries)):
        say(f"Halving   {len(_all(entries))} points to step {step:,}")
        advance(_all(entries), step)
        whole = [[plan for plan in entry if plan.trial.status != "failed"] for entry in entries]
        entries = _best([entry for entry in whole if entry], factor, by, step)
        kept = {plan.trial.folder for plan in _all(entries)}
        for trial in (plan.trial for plan in _all(whole)):
            if trial.folder not in kept and trial.status != "done":
                trial.status = "dropped"
        step *= factor
    if entries:
        say(f"Halving   {len(_all(entries))} to the end")
        advance(_all(entries), None)


def _best(entries: list[list[Plan]], factor: int, by: Criterion, step: int) -> list[list[Plan]]:
    """Entries compete with those that were scored alike.

    One that another command has trained past the step, unscored there, goes on as well.
    """
    then = [[dataclasses.replace(p.trial).refresh(min(step, p.steps)) for p in e] for e in entries]
    trials.settle([trial for seeds in then for trial in seeds])
    leagues, unscored = collections.defaultdict(list), []
    for index, entry in enumerate(Entry({}, seeds, by.name) for seeds in then):
        if entry.score:
            leagues[entry.score.yardstick].append((by.cost(entry.summary(by.name)[0]), index))
        else:
            unscored.append(index)
    ahead = [i for i in unscored if any(plan.saved_step > step for plan in entries[i])]
    if not leagues and len(ahead) < len(entries):
        known = {name for plan in _all(entries) for name in plan.trial.scalars} - {"step"}
        raise UserError(
            f"No point logged {by.name!r} at step {step}. {suggest(by.name, known)} For an "
            "evaluator's score, add --mode=train_eval. The training so far is kept."
        )
    if len(leagues) > 1:
        say(f"note: {by.name} was measured in {len(leagues)} ways, and the best of each go on.")
    best = [
        i for each in leagues.values() for _, i in sorted(each)[: math.ceil(len(each) / factor)]
    ]
    return [entries[i] for i in sorted(best + ahead)]


def _all(entries: list[list[Plan]]) -> list[Plan]:
    return [plan for entry in entries for plan in entry]
