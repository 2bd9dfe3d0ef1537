"""Trains and scores each method's small config, and prints the table of docs/methods.md.

    python benchmarks/methods.py --calibrate   # the steps that cost as much as configs/flow.py
    python benchmarks/methods.py [--pictures=docs/images/methods]

Finished runs in the folder are reused, and then show only the time to start. Calibration takes the
least processor time of interleaved rounds of the real training step, so other work on the machine
hardly moves it.
"""

import argparse
import pathlib
import time

from commands import children_seconds, train
from step_times import stepper

import diffuse
from diffuse import diffusion, pixels
from diffuse.nn.protocol import traits_of
from diffuse.runs import metrics
from diffuse.utils import files

CONFIGS = ("flow", "ddpm", "sit", "edm", "edm:unet", "meanflow", "repa", "lightningdit", "ddt")
CONFIGS += ("internal_guidance", "jit", "imf")


def calibrate(configs: list[str]) -> None:
    steppers = {
        config: stepper(diffuse.load_config(config), time.process_time)
        for config in dict.fromkeys(["flow", *configs])
    }
    rounds = [{config: step(1) for config, step in steppers.items()} for _ in range(20)]
    seconds = {config: min(times[config] for times in rounds) for config in steppers}
    budget = seconds["flow"] * diffuse.load_config("flow").num_train_steps
    for config, each in seconds.items():
        print(f"{config:<14}{each * 1000:6.0f} ms a step{budget / each:7.0f} steps")


def evaluations(model: diffuse.Model) -> int:
    """Counts the network's calls for one sample, by running the solver."""
    import jax
    import jax.numpy as jnp

    process, sampler, calls = model.description.process, model.description.sampler, []

    def denoise(x: jax.Array, t: jax.Array, end: jax.Array | None = None) -> diffusion.Prediction:
        calls.append(t)
        return diffusion.Prediction(x, x)

    with jax.disable_jit():
        times, x = sampler.grid(process, sampler.steps), jnp.zeros(1)
        diffusion.sample(denoise, process, sampler.solver, times, x, lambda _: x)
    is_one_pass = sampler.guidance.scale == 1 or traits_of(model.description.network).takes_guidance
    return len(calls) * (1 if is_one_pass else 2)


def table(configs: list[str], folder: pathlib.Path, pictures: pathlib.Path) -> None:
    print("| config | updates | processor minutes | network evaluations | Fréchet distance |")
    for config in configs:
        name = config.replace(":", "-")
        before = children_seconds()
        train(config, folder / name)
        minutes = (children_seconds() - before) / 60
        train(config, folder / name, "--eval_names=fid")
        model = diffuse.load(folder / name)
        pixels.write_png(pictures / f"{name}.png", pixels.grid(model.sample(20), 10))
        found = metrics.last_scalars(files.absolute(folder / name))
        distance = f"{found['fd_dinov2_small_56']:.0f} ± {found['fd_dinov2_small_56_spread']:.0f}"
        cells = f"`{config}`", f"{found['step']:,}", f"{minutes:.1f}", evaluations(model), distance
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
