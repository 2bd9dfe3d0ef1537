"""Compares successive halving with the full grid, on nine points of a small DiT.

    python -m benchmarks.quality.halving [--workdir=runs/halving] [--parallel=2]

This file is also the config and the sweep that it launches. The noise is the spread of the full
grid's best point over three seeds.
"""

import argparse
import csv
import json
import pathlib
import statistics
from collections.abc import Iterator
from typing import Any

from kauldron import konfig

import diffuse

with konfig.imports(lazy=True):
    import optax

    from diffuse import training

STEPS, FIRST_STEP, FACTOR = 900, 100, 3
SCALAR = "held_out_loss"
FIELDS = ("aux.learning_rate", "model.network.width", "model.network.depth")


def get_config() -> Any:
    small = {"aux.image_size": 16, "model.network.heads": 2, "train_ds.hold_out": 256}
    cfg = diffuse.load_config("flow", small | {"num_train_steps": STEPS})
    cfg.optimizer = optax.adam(learning_rate=cfg.ref.schedules["learning_rate"])
    cfg.evals = {"held_out": training.HeldOutLoss(every=STEPS)}
    return cfg


def sweep() -> Iterator[dict[str, Any]]:
    """The shapes cost about the same, so that neither axis has an obvious winner."""
    for rate in (2e-3, 8e-3, 3.2e-2):
        for width, depth in ((56, 1), (40, 2), (32, 3)):
            yield dict(zip(FIELDS, (rate, width, depth), strict=True))


def sweep_seeds() -> Iterator[dict[str, Any]]:
    for seed in (1, 2):
        yield {"seed": seed}


def winner(rows: list[dict[str, str]]) -> dict[str, str]:
    return min((row for row in rows if row["status"] == "done"), key=lambda row: float(row[SCALAR]))


def main() -> None:
    from benchmarks.common import commands  # The runs that load this file have no need of it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/halving")
    parser.add_argument("--parallel", type=int, default=2)
    args = parser.parse_args()

    def launch(name: str, *flags: str) -> list[dict[str, str]]:
        commands.train(__file__, args.workdir / name, f"--parallel={args.parallel}", *flags)
        with open(args.workdir / name / "results.csv", newline="") as file:
            return list(csv.DictReader(file))

    halving = f"--halving={FACTOR}", f"--stop_at={FIRST_STEP}", f"--rank_by={SCALAR}"
    halved = launch("halved", f"--sweep={__file__}", *halving)
    full = launch("full", f"--sweep={__file__}")
    best = json.dumps({field: json.loads(winner(full)[field]) for field in FIELDS})
    seeds = launch("seeds", f"--sweep={__file__}:seeds", f"--sweep_config={best}")

    for name, rows in (("full grid", full), ("halving", halved)):
        found, steps = winner(rows), sum(int(row["step"]) for row in rows)
        point = " ".join(f"{field}={found[field]}" for field in FIELDS)
        print(f"{name:<10} {steps:>5} steps  {SCALAR} {float(found[SCALAR]):.4f}  {point}")
    noise = statistics.stdev(float(row[SCALAR]) for row in (winner(full), *seeds))
    print(f"standard deviation of the best point over 3 seeds: {noise:.4f}")


if __name__ == "__main__":
    main()
