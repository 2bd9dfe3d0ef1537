"""Successive halving (Jamieson and Talwalkar, arXiv 1502.07943): only the best points go on."""

import math
import statistics
from collections.abc import Callable, Sequence

from diffuse.errors import UserError, suggest
from diffuse.progress import say
from diffuse.runs import ranking
from diffuse.runs.ranking import Criterion
from diffuse.sweeps.plan import Plan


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
    entries = [
        [by_folder[trial.folder] for trial in repeats.trials]
        for repeats in ranking.repeats(plan.trial for plan in plans)
    ]
    step = first_step
    while len(entries) > 1 and step < max(plan.steps for plan in _all(entries)):
        say(f"Halving   {len(_all(entries))} points to step {step:,}")
        advance(_all(entries), step)
        places = math.ceil(len(entries) / factor)
        whole = [[plan for plan in entry if plan.trial.status != "failed"] for entry in entries]
        entries = _best([entry for entry in whole if entry], places, by, step)
        kept = {plan.trial.folder for plan in _all(entries)}
        for trial in (plan.trial for plan in _all(whole)):
            if trial.folder not in kept and trial.status != "done":
                trial.status = "dropped"
        step *= factor
    if entries:
        say(f"Halving   {len(_all(entries))} to the end")
        advance(_all(entries), None)


def _best(entries: list[list[Plan]], places: int, by: Criterion, step: int) -> list[list[Plan]]:
    """An entry that another command has trained past the step, unscored there, goes on as well."""
    costs, unscored = {}, []
    for index, entry in enumerate(entries):
        logged = [plan.trial.scalars_at(min(step, plan.steps)) for plan in entry]
        if values := [scalars[by.name] for scalars in logged if by.name in scalars]:
            costs[index] = by.cost(statistics.fmean(values))
        else:
            unscored.append(index)
    ahead = [i for i in unscored if any(plan.saved_step > step for plan in entries[i])]
    if not costs and len(ahead) < len(entries):
        known = {name for plan in _all(entries) for name in plan.trial.scalars} - {"step"}
        raise UserError(
            f"No point logged {by.name!r} at step {step}. {suggest(by.name, known)} For an "
            "evaluator's score, add --mode=train_eval. The training so far is kept."
        )
    return [entries[i] for i in sorted(sorted(costs, key=costs.__getitem__)[:places] + ahead)]


def _all(entries: list[list[Plan]]) -> list[Plan]:
    return [plan for entry in entries for plan in entry]
