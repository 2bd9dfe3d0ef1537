"""A model small enough to train inside a test, and ways to launch it."""

import pathlib
import subprocess
import sys

from kauldron import konfig

import diffuse
from diffuse.cli.main import main
from diffuse.runs import metrics

ROOT = pathlib.Path(__file__).parent.parent
# Tests that keep these shapes share their compiled steps through the session's cache.
OVERRIDES = {
    "num_train_steps": 6,
    "log_metrics_every": 2,
    "aux.image_size": 8,
    "aux.batch_size": 8,
    "aux.checkpoint_every": 4,
    "aux.sample_steps": 2,
    "aux.features": "pixels@2",
    "aux.eval_samples": 32,
    "model.network.width": 8,
    "model.network.depth": 1,
    "model.network.heads": 1,
}


def flags(workdir, *more):
    overrides = [f"--cfg.{path}={value}" for path, value in OVERRIDES.items()]
    return ["--cfg=configs/dit.py", *overrides, f"--workdir={workdir}", *more]


def launch(workdir, *more):
    """Runs the launcher in this process, and returns its exit status."""
    return main(["train", *flags(workdir, *more)])


def command(workdir, *more):
    return [sys.executable, str(ROOT / "kd_main.py"), *flags(workdir, *more)]


def run(workdir, *more, **options):
    """Runs the launcher in a process of its own."""
    return subprocess.run(command(workdir, *more), capture_output=True, text=True, **options)


def trainer(workdir, overrides=None, config="dit"):
    chosen = OVERRIDES | {"workdir": str(workdir)} | (overrides or {})
    return konfig.resolve(diffuse.load_config(config, chosen))


def last_scalars(run):
    """Each scalar's newest value. Of the same name, the trainer's wins."""
    rows = sorted(metrics.read(run), key=lambda r: (r["collection"] == metrics.TRAIN, r["step"]))
    return {k: v for row in rows for k, v in row.items() if isinstance(v, int | float)}
