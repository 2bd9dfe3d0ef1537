"""Measures what the launcher adds: to each step, and to the start of each command.

    python -m benchmarks.speed.whole_run [--rounds=3] [--only=rate|start]

The rate is that of a real `kd_main.py` run with its logging and checkpoints, against the bare step.
The run is stopped and continued by signals, so that the two alternate every few seconds.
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

TRAIN = [sys.executable, str(ROOT / "kd_main.py"), "--cfg=dit"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
ROUND_SECONDS = 2.0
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
    """Covers one whole checkpoint interval, with its save and its picture, after the first."""
    trainer, run = steps.trainer_of("dit"), f"{folder}/rate"
    every, logs = trainer.checkpointer.save_interval_steps, trainer.log_metrics_every
    # By then the sampler has been compiled too.
    first, last = every + logs, 2 * every + logs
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
    parser.add_argument("--only", choices=("rate", "start"))
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "rate":
            for name, (clock, processor) in start_times(folder, args.rounds).items():
                print(f"{name}: {clock:.2f} s, {processor:.2f} s of processor time", flush=True)
        if args.only != "start":
            print(f"A whole run keeps {rate_fraction(folder):.1%} of the bare step's rate.")


if __name__ == "__main__":
    main()
