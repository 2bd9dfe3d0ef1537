"""Measures what the launcher adds: to each step, and to the start of each command.

    python -m benchmarks.speed.whole_run [--rounds=3] [--only=start|loop|rate]

The rate is that of a real `kd_main.py` run with its logging and checkpoints, against the bare step.
The run is stopped and continued by signals, so that the two alternate every few seconds.
`loop` trains the same config with a step that does nothing, which leaves the host's own work.
"""

import argparse
import functools
import json
import os
import pathlib
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.common import steps, timing
from benchmarks.common.commands import DIFFUSE, ROOT
from diffuse.runs import metrics

TRAIN = [sys.executable, str(ROOT / "kd_main.py"), "--cfg=dit"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
ROUND_SECONDS = 2.0
EMPTY_STEPS = 10_000
QUEUED = 32
"""The bare step waits for the device only after this many updates."""


def logged_step(process: "subprocess.Popen[bytes]", run: str) -> int:
    log = pathlib.Path(run, "metrics.jsonl")
    step = last_step(log, log.stat().st_size) if log.exists() else 0
    if not step and process.poll() is not None:
        sys.exit(f"This failed: {' '.join(process.args)}")
    return step


@functools.cache
def last_step(log: pathlib.Path, size: int) -> int:
    """Reads the log only when it has grown, so that watching takes no time from the run."""
    rows = map(json.loads, log.read_text().split("\n")[:-1])  # The last may be half written.
    return max((row["step"] for row in rows if row["collection"] == "train"), default=0)


def rate_fraction(folder: str) -> float:
    """Covers two checkpoint intervals, each with its save and its picture, after the first."""
    trainer, run = steps.trainer_of("dit"), f"{folder}/rate"
    every, logs = trainer.checkpointer.save_interval_steps, trainer.log_metrics_every
    # By then the sampler has been compiled too.
    first, last = every + logs, 3 * every + logs
    bare = steps.updates(trainer, QUEUED)
    bare()
    spent, bare_seconds = 0.0, []
    with subprocess.Popen([*TRAIN, f"--workdir={run}"], **QUIET) as process:
        try:
            while logged_step(process, run) < first:
                time.sleep(0.05)
            done = False
            while not done:
                start = time.perf_counter()
                while not done and time.perf_counter() - start < ROUND_SECONDS:
                    time.sleep(0.1)
                    done = logged_step(process, run) >= last or process.poll() is not None
                process.send_signal(signal.SIGSTOP)
                spent += time.perf_counter() - start
                bare_seconds.append(timing.seconds_of(bare, ROUND_SECONDS / 2) / QUEUED)
                process.send_signal(signal.SIGCONT)
            if logged_step(process, run) < last:
                sys.exit(f"The run ended before step {last}.")
        finally:
            process.kill()
    return (last - first) / spent / statistics.mean(1 / each for each in bare_seconds)


def empty_step_rate(run: str, saves: bool) -> float:
    """Returns the steps a second of the median checkpoint interval, with its batches and logs."""
    fields = {"workdir": run, "num_train_steps": EMPTY_STEPS, "evals.samples.every": None}
    every = steps.trainer_of("dit").checkpointer.save_interval_steps
    trainer = steps.trainer_of("dit", fields | {"aux.checkpoint_every": every if saves else 10**9})
    trainer.replace(trainstep=steps.EmptyStep()).train(show_progress=True)
    hours = [row["hours"] for row in metrics.read(trainer.workdir) if not row["step"] % every]
    return every / (3600 * np.median(np.diff(hours)))


def seconds(*command: str) -> tuple[float, float]:
    """Returns the time by the clock, and the processor's, which other programs disturb less."""
    before = os.times()
    if subprocess.call(command, **QUIET):
        sys.exit(f"This failed: {' '.join(command)}")
    spent = [now - then for now, then in zip(os.times(), before, strict=True)]
    _, _, user, system, elapsed = spent
    return elapsed, user + system


def start_times(folder: str, rounds: int) -> dict[str, np.ndarray]:
    results = []
    for index in range(rounds + 1):  # The first round fills the caches.
        run = f"{folder}/{index}"
        commands = {
            "--stop_at=1": [*TRAIN, f"--workdir={run}", "--stop_at=1"],
            "import kauldron.train": [sys.executable, "-c", "import kauldron.train"],
            "diffuse --help": [*DIFFUSE, "--help"],
            "diffuse sample": [*DIFFUSE, "sample", run, f"--out={run}.png"],
        }
        results.append({name: seconds(*command) for name, command in commands.items()})
    return {name: np.median([each[name] for each in results[1:]], axis=0) for name in commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="For the start times.")
    parser.add_argument("--only", choices=("start", "loop", "rate"))
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        if args.only in (None, "start"):
            for name, (clock, processor) in start_times(folder, args.rounds).items():
                rows[f"`{name}`"] = f"{clock:.2f} s; {processor:.2f} s of processor time"
        if args.only in (None, "loop"):
            for name, saves in (("batches and logs", False), ("checkpoints too", True)):
                rate = empty_step_rate(f"{folder}/{name}", saves)
                rows[f"A step that does nothing, with {name}"] = f"{rate:,.0f} steps a second"
        if args.only in (None, "rate"):
            name = "The rate with logs, saves and grids, as a fraction of the bare step's"
            rows[name] = f"{rate_fraction(folder):.1%}"
    print("| | figure |\n|---|---|")
    for name, figure in rows.items():
        print(f"| {name} | {figure} |")


if __name__ == "__main__":
    main()
