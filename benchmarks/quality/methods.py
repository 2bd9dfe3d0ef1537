"""Trains and scores each method's small config, and prints the table of docs/methods.md.

    python -m benchmarks.quality.methods --calibrate   # the steps that cost as much as `flow`
    python -m benchmarks.quality.methods [--pictures=docs/images/methods]

Finished runs in the folder are reused, and then show only the time to start. Calibration takes the
processor time of interleaved rounds of the trainer's step, so other load hardly moves it.
"""

import argparse
import json
import pathlib
import time

import jax
import jax.numpy as jnp

import diffuse
from benchmarks.common import commands, steps, timing
from diffuse import diffusion, pixels
from diffuse.nn.protocol import traits_of

CONFIGS = ("flow", "ddpm", "sit", "edm", "edm:unet", "meanflow", "repa", "lightningdit", "ddt")
CONFIGS += ("internal_guidance", "jit", "imf")


def calibrate(configs: list[str]) -> None:
    jobs = {name: steps.updates(steps.trainer_of(name), 1) for name in ("flow", *configs)}
    seconds = timing.medians(jobs, 20, clock=time.process_time)
    budget = seconds["flow"] * diffuse.load_config("flow").num_train_steps
    for config, each in seconds.items():
        print(f"{config:<14}{each * 1000:6.0f} ms a step{budget / each:7.0f} steps")


def nfe(model: diffuse.Model) -> int:
    """Counts the network's evaluations for one sample, by running the solver."""
    process, sampler, calls = model.description.process, model.description.sampler, []

    def denoise(x: jax.Array, t: jax.Array, end: jax.Array | None = None) -> diffusion.Prediction:
        calls.append(t)
        return diffusion.Prediction(x, x)

    with jax.disable_jit():
        times, x = sampler.grid(process, sampler.steps), jnp.zeros(1)
        diffusion.sample(denoise, process, sampler.solver, times, x, lambda _: x)
    is_one_pass = sampler.guidance.scale == 1 or traits_of(model.description.network).takes_guidance
    return len(calls) * (1 if is_one_pass else 2)


def last_score(run: pathlib.Path) -> dict[str, float]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return max((row for row in rows if row["collection"] == "fid"), key=lambda row: row["step"])


def table(configs: list[str], folder: pathlib.Path, pictures: pathlib.Path) -> None:
    print("| config | updates | processor minutes | NFE | Fréchet distance |")
    for config in configs:
        name = config.replace(":", "-")
        minutes = commands.train(config, folder / name) / 60
        commands.train(config, folder / name, "--eval_names=fid")
        model = diffuse.load(folder / name)
        pixels.write_png(pictures / f"{name}.png", pixels.grid(model.sample(20), 10))
        found = last_score(folder / name)
        distance = f"{found['fd_dinov2_small_56']:.0f} ± {found['fd_dinov2_small_56_spread']:.0f}"
        cells = f"`{config}`", f"{found['step']:,}", f"{minutes:.1f}", nfe(model), distance
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--calibrate", action="store_true")
    parser.add_argument("--folder", type=pathlib.Path, default="runs/methods")
    parser.add_argument("--pictures", type=pathlib.Path, default="runs/methods/pictures")
    args = parser.parse_args()
    if args.calibrate:
        calibrate(args.configs)
    else:
        table(args.configs, args.folder, args.pictures)


if __name__ == "__main__":
    main()
