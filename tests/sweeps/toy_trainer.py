"""A program that leaves what a trainer leaves, in no time, so that scheduling is cheap to test.

Its loss at a step is `floor + early / step + seed`, from the point's overrides. `wait_for` holds
it until a file exists, `exit` fails it, and `signal` kills it. At SIGTERM it saves one more
step, and exits.
"""

import json
import os
import pathlib
import signal
import sys
import time

STEPS = 18


def train(flags):
    folder, point = pathlib.Path(flags["workdir"]), json.loads(flags["sweep_config"])

    def save(step):
        loss = point.get("floor", 0) + point.get("early", 0) / step + point.get("seed", 0)
        with open(folder / "metrics.jsonl", "a") as file:
            row = {"step": step, "collection": "train", "loss": loss}
            print(json.dumps(row | {"settings": point.get("settings")}), file=file)
        (folder / "checkpoints" / f"ckpt_{step}").mkdir(parents=True, exist_ok=True)
        (folder / "checkpoints" / f"ckpt_{step}" / "trained_in").write_text(folder.name)

    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    last = int(flags.get("stop_at", STEPS))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    launch = {
        "stop_at": last,
        "pid": os.getpid(),
        "cores": cores,
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "slurm": {k: v for k, v in os.environ.items() if k.startswith("SLURM_")},
        "array_task": os.environ.get("SLURM_ARRAY_TASK_ID"),
    }
    with open(folder / "launches.jsonl", "a") as file:
        print(json.dumps(launch), file=file)
    deadline = time.monotonic() + 300
    while "wait_for" in point and not os.path.exists(point["wait_for"]):
        if signals and not point.get("is_deaf"):
            time.sleep(point.get("seconds_to_save", 0))
            save(len(list(folder.glob("checkpoints/*"))) + 1)
            sys.exit(143)
        if time.monotonic() > deadline:
            sys.exit("Nothing released this point.")
        time.sleep(0.02)
    if "signal" in point:
        os.kill(os.getpid(), point["signal"])
    if "exit" in point:
        print("error: [bold]It broke.")
        sys.exit(point["exit"])
    if not (folder / "checkpoints" / f"ckpt_{last}").exists():
        save(last)


for stage in json.loads(sys.argv[1]):
    train(dict(word[2:].split("=", 1) for word in stage))
