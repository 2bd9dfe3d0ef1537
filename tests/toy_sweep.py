"""A sweep whose points run `sweeps/toy_trainer.py`, and ways to read what any sweep leaves."""

import concurrent.futures
import contextlib
import csv
import json
import pathlib
import sys
import time

from etils import epath

from diffuse.reports.trials import Group, Trial
from diffuse.sweeps.launchers import Allocation, LocalLauncher
from diffuse.sweeps.points import Point
from diffuse.sweeps.scheduling import Plan, Scheduler

STEPS = 18
_TRAINER = pathlib.Path(__file__).parent / "sweeps" / "toy_trainer.py"


class ToySweep:
    def __init__(self, folder, points, launcher=None):
        self.folder = epath.Path(folder)
        self.plans = [self._plan(overrides) for overrides in points]
        self.group = Group(self.folder, [plan.trial for plan in self.plans], [["toy"]])
        self.scheduler = Scheduler(
            self.group,
            launcher or LocalLauncher([Allocation()] * 9),
            lambda stages: [sys.executable, "-S", str(_TRAINER), json.dumps(stages)],
        )

    def _plan(self, overrides):
        folder = self.folder / Point(overrides).name
        arguments = [f"--workdir={folder}", f"--sweep_config={json.dumps(overrides)}"]
        return Plan(Trial(folder, overrides).refresh(), arguments, STEPS, folder)

    def run(self, stop_at=None):
        self.scheduler.advance(self.plans, stop_at)
        return self

    @property
    def statuses(self):
        return [trial.status for trial in self.group.trials]

    def launches(self, index):
        path = self.plans[index].trial.folder / "launches.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def launch_counts(self):
        return [len(self.launches(index)) for index in range(len(self.plans))]


def results(folder, name="results.csv"):
    with open(pathlib.Path(folder) / name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


@contextlib.contextmanager
def meanwhile(action):
    """Runs `action` in a thread while the block runs, and raises what it raised."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(action)
        yield
        future.result()
