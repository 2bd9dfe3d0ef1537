"""Measures what the launcher adds: to each step, and to the start of each command.

    python benchmarks/whole_run.py [--rounds=3] [--only=rate|start]

The rate is that of a real `kd_main.py` run with its logging and checkpoints, against the bare step.
The run is stopped and continued by signals, so that the two take turns every few seconds.
"""

import argparse
import functools
import os
import pathlib
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from commands import DIFFUSE
from step_times import stepper

import diffuse
from diffuse.runs import metrics
from diffuse.utils import files

TRAIN = [sys.executable, str(pathlib.Path(__file__).parents[1] / "kd_main.py"), "--cfg=dit"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
TURN_SECONDS = 2.0


def logged_step(process: "subprocess.Popen[bytes]", run: str) -> int:
    log = pathlib.Path(run, metrics.FILENAME)
    step = last_step(run, log.stat().st_size if log.exists() else 0)
    if not step and process.poll() is not None:
        sys.exit(f"This failed: {' '.join(process.args)}")
    return step


@functools.cache
def last_step(run: str, log_size: int) -> int:
    """Reads the log only when it has grown, so that watching takes no time from the run."""
    rows = metrics.read(files.absolute(run))
    return max((row["step"] for row in rows if row["collection"] == metrics.TRAIN), default=0)


def rate_share(folder: str) -> float:
    """Covers one whole checkpoint interval, with its save and its picture, after the first."""
    cfg, run = diffuse.load_config("dit"), f"{folder}/rate"
    every, logs = cfg.aux.checkpoint_every, 50
    # By then the sampler has been compiled too.
    first, last = every + logs, 2 * every + logs
    bare = stepper(cfg)
    steps_in_a_turn = max(round(TURN_SECONDS / 2 / bare(5)), 1)
    spent, bare_seconds = 0.0, []
    with subprocess.Popen([*TRAIN, f"--workdir={run}"], **QUIET) as process:
        try:
            while logged_step(process, run) < first:
                time.sleep(0.05)
            done = False
            while not done:
                start = time.perf_counter()
                while not done and time.perf_counter() - start < TURN_SECONDS:
                    time.sleep(0.1)
                    done = logged_step(process, run) >= last or process.poll() is not None
                process.send_signal(signal.SIGSTOP)
                spent += time.perf_counter() - start
                bare_seconds.append(bare(steps_in_a_turn))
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
    turns = []
    for index in range(rounds + 1):  # The first round fills the caches.
        run = f"{folder}/{index}"
        commands = {
            "--stop_at=1": [*TRAIN, f"--workdir={run}", "--stop_at=1"],
            "import kauldron.train": [sys.executable, "-c", "import kauldron.train"],
            "diffuse --help": [*DIFFUSE, "--help"],
            "diffuse sample": [*DIFFUSE, "sample", run, f"--out={run}.png"],
        }
        turns.append({name: seconds(*command) for name, command in commands.items()})
    return {name: np.median([turn[name] for turn in turns[1:]], axis=0) for name in turns[0]}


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
            print(f"A whole run keeps {rate_share(folder):.1%} of the bare step's rate.")


if __name__ == "__main__":
    main()
