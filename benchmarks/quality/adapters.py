"""Adapts the released CIFAR-10 model to flowers, and scores it before and after.

    python -m benchmarks.quality.adapters --data=flowers.zip

A finished run in --folder, and its samples, are only scored again.
"""

import argparse
import json
import pathlib

import numpy as np

import diffuse
from benchmarks.common import commands
from diffuse import diffusion, pixels, training

RELEASED = "google/ddpm-cifar10-32"
HELD_OUT = 1000
# The released model's own grid spends three of ten steps on almost pure noise.
GRID = diffusion.KarrasGrid(0.06, 20.0)
SOLVER_STEPS = {"dpmpp_2m": 10, "dpmpp_2m_sde": 16}


def adapt(args: argparse.Namespace, base: pathlib.Path, run: pathlib.Path) -> None:
    if not base.exists():
        commands.run("import", RELEASED, base)
    overrides = {"aux.base": base, "aux.data": args.data, "num_train_steps": args.steps}
    overrides |= {"train_ds.flip": True, "train_ds.hold_out": HELD_OUT}
    overrides |= {"aux.checkpoint_every": 100, "evals.samples.every": None}
    minutes = commands.train("lora", run, overrides=overrides) / 60
    print(f"Training took {minutes:.1f} processor minutes.")


def scored(
    args: argparse.Namespace, name: str, model: diffuse.Model, sampler: diffusion.Sampler
) -> tuple[float, np.ndarray]:
    """Returns the distance to the held-out images, and the samples, which cycle through classes."""
    file = args.folder / f"{name}_{args.samples}.npz"
    if not file.exists():
        batches = model.batches(args.samples, sampler=sampler, batch_size=20)
        np.savez(file, np.concatenate([model.finished(batch) for batch in batches]))
    real = args.folder / "held_out.npz"
    scores = json.loads(commands.run("score", real, file, "--json", features="dinov2-small@56"))
    print(
        name, *(f"{k} {v}" for k, v in scores.items() if k.startswith("fd")), sep=", ", flush=True
    )
    return scores["fd"], np.load(file)["arr_0"]


def side_by_side(panels: dict[str, np.ndarray]) -> np.ndarray:
    columns = []
    for title, images in panels.items():
        grid = pixels.grid(images[:40], columns=5)
        heading = pixels.lettering([title], grid.shape[1]).repeat(3, axis=-1)
        margins = (0, 0), (4, 4), (0, 0)
        columns.append(
            np.pad(np.vstack([heading, grid]), margins, constant_values=pixels.BACKGROUND)
        )
    return np.hstack(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--folder", type=pathlib.Path, default="runs/adapters")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--samples", type=int, default=400)
    args = parser.parse_args()
    adapt(args, args.folder / "base", args.folder / "lora")
    data = training.Images(source=args.data, batch_size=1, image_size=32, hold_out=HELD_OUT)
    real = data.held_out.read(range(HELD_OUT))
    np.savez(args.folder / "held_out.npz", images=real["image"])

    base, adapted = (diffuse.load(args.folder / name) for name in ("base", "lora"))
    _, before = scored(args, "base_ddim", base, base.sampler(solver="ddim", steps=10))
    results = [
        scored(args, f"lora_{solver}", adapted, diffusion.Sampler(solver, steps, GRID, clip=True))
        for solver, steps in SOLVER_STEPS.items()
    ]
    _, after = min(results, key=lambda result: result[0])
    by_class = [real["image"][real["label"] == label][:8] for label in np.unique(real["label"])]
    held_out = np.stack(by_class, axis=1).reshape(-1, 32, 32, 3)
    panels = {"released model": before, "adapters": after, "held out": held_out}
    pixels.write_png(args.folder / "grids.png", side_by_side(panels))


if __name__ == "__main__":
    main()
