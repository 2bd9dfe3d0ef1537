"""Changes one thing at a time in a small recipe, and prints the table of docs/speed.md.

    python benchmarks/ablations.py [--workdir=runs/ablations] [--parallel=1]

This file is also the config and the two sweeps that it launches. Each point has about as many
updates as fit in the same time, and the table gives the seconds that they take.
"""

import argparse
import csv
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

from kauldron import konfig

import diffuse
from diffuse.launch import cli

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, optim

RECIPE = f"{pathlib.Path(__file__).with_name('recipes.py')}:ours"
STEPS = 800


def network(**fields: Any) -> dict[str, Any]:
    return {f"model.network.{name}": value for name, value in fields.items()}


def adamw(steps: int) -> dict[str, Any]:
    rate = optim.trapezoid(peak=6e-3, steps=steps)
    return {"optimizer": optax.adamw(rate, b2=0.99, weight_decay=0.01), "num_train_steps": steps}


def repa() -> dict[str, Any]:
    main = diffusion.Denoising(times=diffusion.LogitNormalTimes(deviation=1.4))
    aligned = diffusion.Aligned(objective=main, block=2, projector_width=128)
    teacher = {"train_ds.features": "dinov2-small@56", "train_ds.cache": True}
    return {"model.objective": aligned, **teacher}


LIGHTNING = network(rms_norm=True, swiglu=True, rope=True, qk_norm=True)
TRAINING = {
    "None": {"seed": 0},
    "Another seed": {"seed": 1},
    "AdamW in place of Muon": adamw(900),
    "LightningDiT's four options": LIGHTNING | {"num_train_steps": 700},
    "Predicting the image": {"model.process.parameterization": diffusion.Data()},
    "Uniform times": {"model.objective.times": diffusion.UniformTimes()},
    "Batch 16": {"aux.batch_size": 16, "num_train_steps": 1400},
    "Width 96, depth 2": network(width=96, depth=2, heads=3) | {"num_train_steps": 850},
    "Width 48, depth 6": network(width=48, depth=6) | {"num_train_steps": 750},
    "REPA": repa() | {"num_train_steps": 720},
}
SAMPLING = {
    "Euler's solver": {"aux.solver": "euler"},
    "No weight average": {"evals.fid.ema": "none"},
    "An average of length 0.15": {"evals.fid.ema": "long"},
}


def get_config() -> Any:
    cfg = diffuse.load_config(RECIPE, {"num_train_steps": STEPS})
    cfg.aux.update(batch_size=32, learning_rate=8e-3)
    cfg.model.network.update(width=64, depth=4, heads=2)
    cfg.averages["long"] = optim.PowerEMA(length=0.15)
    cfg.evals = {"fid": cfg.evals["fid"]}
    return cfg


def sweep_training() -> Iterator[dict[str, Any]]:
    yield from TRAINING.values()


def sweep_sampling() -> Iterator[dict[str, Any]]:
    yield from SAMPLING.values()


def launch(sweep: str, args: argparse.Namespace, *flags: str) -> list[dict[str, str]]:
    folder = args.workdir / sweep
    command = ["train", f"--cfg={__file__}", f"--sweep={__file__}:{sweep}", f"--workdir={folder}"]
    if status := cli.main([*command, f"--parallel={args.parallel}", *flags]):
        sys.exit(status)
    with open(folder / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


def main() -> None:
    from recipes import DISTANCE
    from step_times import step_seconds

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/ablations")
    parser.add_argument("--parallel", type=int, default=1)
    args = parser.parse_args()

    rows = launch("training", args)
    rows += launch("sampling", args, f"--from_run={rows[0]['workdir']}", "--eval_names=fid")
    seconds = step_seconds({k: diffuse.load_config(__file__, v) for k, v in TRAINING.items()}, 9)
    print("| change | updates | seconds | distance |\n|---|---|---|---|")
    for name, row in zip([*TRAINING, *SAMPLING], rows, strict=True):
        steps = int(row["step"])
        total = steps * seconds.get(name, seconds["None"])
        print(f"| {name} | {steps:,} | {total:.0f} | {float(row[DISTANCE]):.0f} |")


if __name__ == "__main__":
    main()
