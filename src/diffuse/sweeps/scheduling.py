"""Hands points to a launcher, follows them, and keeps the sweep's files up to date."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from diffuse.reports import spreadsheets
from diffuse.runs import trials
from diffuse.runs.trials import Group
from diffuse.sweeps.display import Display
from diffuse.sweeps.jobs import Job, Launcher, open_log
from diffuse.sweeps.plan import Plan
from diffuse.utils.progress import say

_SECONDS_BETWEEN_LOOKS = 0.5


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
        by_name, jobs = {plan.trial.folder.name: plan for plan in plans}, []
        for name, plan in by_name.items():
            stages = plan.stages(stop_at)
            plan.trial.status = "pending" if stages else plan.resting_status
            if stages:
                log = plan.trial.folder / trials.OUTPUT_FILENAME
                jobs.append(Job(name, self._command(stages), str(log)))
        if len(jobs) < len(plans):
            say(f"{len(plans) - len(jobs)} of {len(plans)} points have nothing left to do.")
        self.save()
        with _caught_signals() as signals, Display(self._sweep) as display:
            try:
                self._launcher.submit(jobs)
                self._follow(by_name, signals, display)
            finally:
                for name, state in self._launcher.leave().items():
                    _record(by_name[name], state, is_stopping=True)
                self.save()
        if signals:
            raise Stopped(signals[0])

    def save(self) -> None:
        trials.settle(self._sweep.trials)
        trials.write_sweep(self._sweep)
        spreadsheets.write(self._sweep)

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
                time.sleep(min(max(_SECONDS_BETWEEN_LOOKS, 10 * spent), 5))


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
            with open_log(str(trial.folder / trials.OUTPUT_FILENAME)) as log:
                cause = ", as when memory runs out" if -state == signal.SIGKILL else ""
                log.write(f"error: Ended by signal {-state}{cause}.\n".encode())
    if trial.status != "queued":
        trial.refresh()
    return trial.status != before


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collects the signals that would end this process, except those that `nohup` has ignored."""
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    before = signal.signal(number, lambda got, _: caught.append(got))
                    stack.callback(signal.signal, number, before)
        yield caught
