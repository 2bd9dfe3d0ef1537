"""What each point still has to do, and running it through a launcher: in full or by halving."""

import collections
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Sequence

from etils import epath

from diffuse.errors import UserError, suggest
from diffuse.reports import ranking, table_files, trials
from diffuse.reports.ranking import Criterion, Entry
from diffuse.reports.trials import Group, Trial
from diffuse.runs import checkpoints, locking
from diffuse.sweeps import sharing
from diffuse.sweeps.display import Display
from diffuse.sweeps.launchers import Job, Launcher, open_log
from diffuse.utils.progress import say
from diffuse.utils.signals import handling

_POLL_SECONDS = 0.5


@dataclasses.dataclass
class Plan:
    """A checked point.

    Attributes:
        arguments: The launcher's, less those that say whether to train or evaluate.
        steps: The length of its training.
        weights: The folder of its checkpoints.
        trains: Whether this command trains it.
        evaluation: The further arguments that evaluate it, if this command does.
        has_pending_work: Whether the trainer has work at the saved step: a config that has changed
            in fields that may, or an evaluation that was cut short.
        is_cleared: Whether it has finished, and its checkpoints have been deleted since.
        is_evaluated: Whether the saved step has every result that was requested.
        family: The folders of all the points that train as it does, if there are others.
    """

    trial: Trial
    arguments: list[str]
    steps: int
    weights: epath.Path
    trains: bool = True
    evaluation: Sequence[str] = ()
    has_pending_work: bool = False
    is_cleared: bool = False
    is_evaluated: bool = False
    family: tuple[epath.Path, ...] = ()

    @property
    def saved_step(self) -> int:
        return self.steps if self.is_cleared else checkpoints.saved_step(self.weights)

    @property
    def idle_status(self) -> str:
        is_borrowed = self.weights != self.trial.folder
        return "done" if is_borrowed or self.saved_step >= self.steps else "paused"

    def last_step(self, stop_at: int | None) -> int:
        return min(stop_at or self.steps, self.steps)

    def stages(self, stop_at: int | None) -> list[list[str]]:
        """Returns the launcher's arguments for each thing left to do up to a step."""
        if self.is_cleared:  # Training it anew would erase its scores.
            return []
        saved, last = self.saved_step, self.last_step(stop_at)
        stages = []
        if self.trains and (saved < last or (saved == last and self.has_pending_work)):
            stages.append(self.arguments + [f"--stop_at={last}"] * (last < self.steps))
        if self.evaluation and (stages or not self.is_evaluated):
            stages.append([*self.arguments, *self.evaluation])
        return stages

    def note_success(self) -> None:
        self.has_pending_work, self.is_evaluated = False, True
        self.trial.status = self.idle_status


class Stopped(Exception):
    """A signal stopped the sweep, and its points have exited."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class Scheduler:
    """`command` turns a point's stages into the command of its process."""

    def __init__(
        self,
        sweep: Group,
        launcher: Launcher,
        command: Callable[[list[list[str]]], list[str]],
    ) -> None:
        self._sweep, self._launcher, self._command = sweep, launcher, command

    def advance(self, plans: Sequence[Plan], stop_at: int | None) -> None:
        """Returns when each point has reached the step, or its end, or has failed."""
        by_name = {plan.trial.folder.name: plan for plan in plans}
        for plan in plans:
            plan.trial.status = "pending" if plan.stages(stop_at) else plan.idle_status
        waiting = [plan for plan in plans if plan.trial.status == "pending"]
        if len(waiting) < len(plans):
            say(f"{len(plans) - len(waiting)} of {len(plans)} points have nothing left to do.")
        self.save()
        signals: list[int] = []
        # `nohup` has set SIGHUP to be ignored.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        with (
            handling(signals.append, signal.SIGINT, signal.SIGTERM, *hangup),
            Display(self._sweep) as display,
        ):
            try:
                while waiting and not signals:
                    ready, waiting = _next_round(waiting, stop_at)
                    self._launcher.submit([self._job(plan, stop_at) for plan in ready])
                    self._follow(by_name, signals, display)
            finally:
                for name, state in self._launcher.leave().items():
                    _record(by_name[name], state, is_stopping=True)
                self.save()
        if signals:
            raise Stopped(signals[0])

    def save(self) -> None:
        trials.choose_measurements(self._sweep.trials)
        trials.write_sweep(self._sweep)
        table_files.write_csv(self._sweep)

    def _job(self, plan: Plan, stop_at: int | None) -> Job:
        return Job(plan.trial.folder.name, self._command(plan.stages(stop_at)), _log_of(plan))

    def _follow(self, plans: dict[str, Plan], signals: list[int], display: Display) -> None:
        answered = 0
        while self._launcher.is_busy and signal.SIGHUP not in signals:
            started = time.monotonic()
            if len(signals) > answered:
                if not answered:
                    say("Stopping. Each point saves first; another Ctrl-C does not wait for that.")
                answered = len(signals)
                self._launcher.stop(force=answered > 1)
            changed = [
                plans[name].trial
                for name, state in self._launcher.poll().items()
                if _record(plans[name], state, is_stopping=bool(signals))
            ]
            if changed:
                self.save()
            display.update(changed)
            # Reading many long runs is slow, and must not take the points' cores.
            spent = time.monotonic() - started
            if self._launcher.is_busy:
                time.sleep(min(max(_POLL_SECONDS, 10 * spent), 5))


def successive_halving(
    plans: Sequence[Plan],
    advance: Callable[[Sequence[Plan], int | None], None],
    by: Criterion,
    first_step: int,
    factor: int,
) -> None:
    """Trains to `first_step`, keeps one in `factor`, trains those `factor` times as far, and so on.

    Each choice is made from the scalars logged at its step, so a second call makes the same ones.
    Points that differ only in a seed go on or stop together, by their mean. See Jamieson and
    Talwalkar, arXiv 1502.07943.
    """
    by_folder = {plan.trial.folder: plan for plan in plans}
    sweep = Group(plans[0].trial.folder.parent, [plan.trial for plan in plans])
    entries = [
        [by_folder[trial.folder] for trial in repeats.trials] for repeats in ranking.repeats(sweep)
    ]
    step = first_step
    while len(entries) > 1 and step < max(plan.steps for plan in _plans_in(entries)):
        say(f"Halving   {len(_plans_in(entries))} points to step {step:,}")
        advance(_plans_in(entries), step)
        whole = [[plan for plan in entry if plan.trial.status != "failed"] for entry in entries]
        entries = _best([entry for entry in whole if entry], factor, by, step)
        kept = {plan.trial.folder for plan in _plans_in(entries)}
        for trial in (plan.trial for plan in _plans_in(whole)):
            if trial.folder not in kept and trial.status != "done":
                trial.status = "dropped"
        step *= factor
    if entries:
        say(f"Halving   {len(_plans_in(entries))} to the end")
        advance(_plans_in(entries), None)


def _next_round(waiting: Sequence[Plan], stop_at: int | None) -> tuple[list[Plan], list[Plan]]:
    """Returns the points that can run now, and those that wait for one of them to train.

    If that one fails, perhaps by its own sampler, the next goes on from its last checkpoint.
    """
    furthest, training, later = functools.cache(sharing.furthest), set(), set()
    members = (plan for plan in waiting if plan.family)
    # The one that is furthest may still be in a cluster's queue, from an earlier command.
    for plan in sorted(members, key=lambda plan: -plan.saved_step):
        run, last = plan.trial.folder, plan.last_step(stop_at)
        if plan.family[0] in training:
            later.add(run)
            continue
        source, step = furthest(plan.family, last)
        if step > plan.saved_step and not locking.is_held(run):
            with open_log(_log_of(plan)) as log, locking.held(run):
                sharing.take_over(source, step, run, plan.arguments)
                log.write(f"Its training to step {step} is that of {source.name}.\n".encode())
            plan.has_pending_work = True
        if plan.saved_step < last:
            training.add(plan.family[0])
    ready = [plan for plan in waiting if plan.trial.folder not in later]
    return ready, [plan for plan in waiting if plan.trial.folder in later]


def _log_of(plan: Plan) -> str:
    return str(plan.trial.folder / trials.OUTPUT_FILENAME)


def _record(plan: Plan, state: int | str, *, is_stopping: bool) -> bool:
    """Returns whether the point's status has changed."""
    trial, before = plan.trial, plan.trial.status
    if isinstance(state, str):
        trial.status = state
    elif state == 0:
        plan.note_success()
    else:
        trial.status = "interrupted" if is_stopping else "failed"
        if state < 0 and not is_stopping:
            # Such a process could not say so itself.
            with open_log(_log_of(plan)) as log:
                cause = ", as when memory runs out" if -state == signal.SIGKILL else ""
                log.write(f"error: Ended by signal {-state}{cause}.\n".encode())
    if trial.status != "queued":
        trial.refresh()
    return trial.status != before


def _best(entries: list[list[Plan]], factor: int, by: Criterion, step: int) -> list[list[Plan]]:
    """Entries compete with those that were scored alike.

    One that another command has trained past the step, unscored there, goes on as well.
    """
    then = [[dataclasses.replace(p.trial).refresh(min(step, p.steps)) for p in e] for e in entries]
    trials.choose_measurements([trial for seeds in then for trial in seeds])
    cohorts, unscored = collections.defaultdict(list), []
    for index, entry in enumerate(Entry({}, seeds, by.name) for seeds in then):
        if entry.score:
            cohorts[entry.score.protocol].append((by.cost(entry.summary(by.name)[0]), index))
        else:
            unscored.append(index)
    ahead = [i for i in unscored if any(plan.saved_step > step for plan in entries[i])]
    if not cohorts and len(ahead) < len(entries):
        known = {name for plan in _plans_in(entries) for name in plan.trial.scalars} - {"step"}
        raise UserError(
            f"No point logged {by.name!r} at step {step}. {suggest(by.name, known)} For an "
            "evaluator's score, add --mode=train_eval. The training so far is kept."
        )
    if len(cohorts) > 1:
        say(f"note: {by.name} was measured in {len(cohorts)} ways, and the best of each go on.")
    best = [
        i for each in cohorts.values() for _, i in sorted(each)[: math.ceil(len(each) / factor)]
    ]
    return [entries[i] for i in sorted(best + ahead)]


def _plans_in(entries: list[list[Plan]]) -> list[Plan]:
    return [plan for entry in entries for plan in entry]
