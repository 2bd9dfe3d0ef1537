"""Changes one thing at a time in configs/dit_v1.py, and prints the table of docs/quality.md.

    python benchmarks/ablations.py [--workdir=runs/ablations] [--parallel=1]

This file is also the config and the two sweeps that it launches. Each point has about as many
updates as fit in the same time, and the table gives the seconds that they take.
"""

import argparse
import pathlib
from collections.abc import Iterator
from typing import Any

from kauldron import konfig

import diffuse

with konfig.imports(lazy=True):
    import optax

    from diffuse import diffusion, optim

DISTANCE = "fd_dinov2_small_56"
STEPS = 900


def network(**fields: Any) -> dict[str, Any]:
    return {f"model.network.{name}": value for name, value in fields.items()}


def adamw(steps: int) -> dict[str, Any]:
    rate = optim.trapezoid(peak=6e-3, steps=steps, cool_down=0.9)
    return {"optimizer": optax.adamw(rate, b2=0.99, weight_decay=0.01), "num_train_steps": steps}


def repa() -> dict[str, Any]:
    main = diffusion.Denoising(times=diffusion.LogitNormalTimes(deviation=1.4))
    aligned = diffusion.Aligned(objective=main, block=2, projector_width=128)
    teacher = {"train_ds.features": "dinov2-small@56", "train_ds.cache": True}
    return {"model.objective": aligned, **teacher}


PLAIN_BLOCKS = network(rms_norm=False, swiglu=False, rope=False)
PLAIN_MUON = {"optimizer.turbo": False, "optimizer.weight_decay": 0.0}
TRAINING = {
    "None": {"seed": 0},
    "Another seed": {"seed": 1},
    "No pixel margin": {"model.pixel_margin": 0.0},
    "AdamW in place of Muon": adamw(1040),
    "Muon without `turbo` and decay": PLAIN_MUON | {"num_train_steps": 830},
    "Without RMSNorm, SwiGLU and RoPE": PLAIN_BLOCKS | {"num_train_steps": 930},
    "Predicting the image": {"model.process.parameterization": diffusion.Data()},
    "Uniform times": {"model.objective.times": diffusion.UniformTimes()},
    "Batch 32": {"aux.batch_size": 32, "num_train_steps": 520},
    "Width 64, depth 5": network(width=64, depth=5, heads=2) | {"num_train_steps": 850},
    "REPA": repa() | {"num_train_steps": 800},
}
SAMPLING = {
    "Euler's solver": {"aux.solver": "euler"},
    "The `ddpm` solver": {"aux.solver": "ddpm"},
    "No weight average": {"evals.fid.ema": "none"},
    "An average of length 0.15": {"evals.fid.ema": "long"},
}


def get_config() -> Any:
    """Scores 1,000 unguided samples against as many held-out images."""
    cfg = diffuse.load_config("dit_v1", {"num_train_steps": STEPS, "bfloat16_products": False})
    cfg.aux.update(guidance=1.0, checkpoint_every=10**6)
    cfg.train_ds.hold_out = 1000
    cfg.evals.fid.update(num_real=None, held_out=True, every=cfg.ref.aux.checkpoint_every)
    cfg.averages["long"] = optim.PowerEMA(length=0.15)
    cfg.evals = {"fid": cfg.evals["fid"]}
    return cfg


def sweep_training() -> Iterator[dict[str, Any]]:
    yield from TRAINING.values()


def sweep_sampling() -> Iterator[dict[str, Any]]:
    yield from SAMPLING.values()


def main() -> None:
    from commands import sweep_rows
    from step_times import medians, stepper

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workdir", type=pathlib.Path, default="runs/ablations")
    parser.add_argument("--parallel", type=int, default=1)
    args = parser.parse_args()

    def launch(sweep: str, *flags: str) -> list[dict[str, str]]:
        chosen = f"--sweep={__file__}:{sweep}", f"--parallel={args.parallel}"
        return sweep_rows(__file__, args.workdir / sweep, *chosen, *flags)

    rows = launch("training")
    rows += launch("sampling", f"--from_run={rows[0]['workdir']}", "--eval_names=fid")
    seconds = medians(
        {k: stepper(diffuse.load_config(__file__, v)) for k, v in TRAINING.items()}, 9
    )
    print("| change | updates | seconds | distance |\n|---|---|---|---|")
    for name, row in zip([*TRAINING, *SAMPLING], rows, strict=True):
        steps = int(row["step"])
        total = steps * seconds.get(name, seconds["None"])
        print(f"| {name} | {steps:,} | {total:.0f} | {float(row[DISTANCE]):.0f} |")


if __name__ == "__main__":
    main()
