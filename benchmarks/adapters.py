"""Adapts the released CIFAR-10 model to flowers, and compares it with training from scratch.

    python benchmarks/adapters.py --data=flowers.zip
    python benchmarks/adapters.py --data=flowers.zip --models=lora --train_only

Finished runs and their samples, in --folder, are only scored again.
"""

import argparse
import pathlib
import subprocess

import commands
import numpy as np

import diffuse
from diffuse import diffusion, pixels, training
from diffuse.pretrained.extractors import open_extractor
from diffuse.runs import layout
from diffuse.scores import neighbours, scoring
from diffuse.scores.extraction import ImageStream
from diffuse.scores.reference import Reference

RELEASED = "google/ddpm-cifar10-32"
HELD_OUT = 1000
TITLES = {"base": "released model", "lora": "adapters", "dit": "small DiT", "wide": "wide DiT"}
# By name: the config, its length, and its other fields. `dit` takes about as long as `lora`, and
# `wide` 30 minutes on two cores.
RUNS: dict[str, tuple[str, int, dict[str, object]]] = {
    "lora": ("lora", 300, {"aux.checkpoint_every": 100, "evals.samples.every": None}),
    "dit": ("dit_v1", 12_000, {"aux.image_size": 32, "aux.checkpoint_every": 4000}),
    "wide": (
        "dit_v1",
        8500,
        {"aux.image_size": 32, "aux.learning_rate": 4e-3, "aux.checkpoint_every": 2125}
        | {"model.network.width": 192, "model.network.depth": 6, "model.network.heads": 6},
    ),
}
# The released model's own grid spends three of ten steps on almost pure noise.
GRID = diffusion.KarrasGrid(0.06, 20.0)


def samplers(name: str, model: diffuse.Model) -> dict[str, diffusion.Sampler]:
    if name == "base":
        return {"ddim": model.sampler(solver="ddim", steps=10)}
    if name == "lora":
        steps = {"dpmpp_2m": 10, "dpmpp_2m_sde": 16}  # The second is the DiTs' own.
        return {s: diffusion.Sampler(s, count, GRID, clip=True) for s, count in steps.items()}
    return {f"guidance_{scale}": model.sampler(guidance=scale) for scale in (1, 2, 3, 4, 6)}


def drawn(
    model: diffuse.Model, sampler: diffusion.Sampler, count: int, file: pathlib.Path
) -> np.ndarray:
    """Each class comes in turn."""
    if not file.exists():
        batches = model.batches(count, sampler=sampler, batch_size=20)
        np.savez(file, np.concatenate([model.finished(batch) for batch in batches]))
    return np.load(file)["arr_0"]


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


def made(name: str, args: argparse.Namespace) -> pathlib.Path:
    """Returns a model's folder, after importing or training it if need be."""
    folder: pathlib.Path = args.folder / name
    if name == "base":
        if not folder.exists():
            subprocess.run([*commands.DIFFUSE, "import", RELEASED, folder], check=True)
        return folder
    config, steps, fields = RUNS[name]
    if layout.saved_step(folder) < steps:
        fields = fields | {"aux.data": args.data, "num_train_steps": steps}
        fields |= {"train_ds.flip": True, "train_ds.hold_out": HELD_OUT}
        fields |= {"aux.base": made("base", args)} if config == "lora" else {}
        before = commands.children_seconds()
        commands.train(config, folder, *(f"--cfg.{k}={v}" for k, v in fields.items()))
        minutes = (commands.children_seconds() - before) / 60
        print(f"{name}: trained in {minutes:.1f} processor minutes")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--folder", type=pathlib.Path, default="runs/adapters")
    parser.add_argument("--models", default=",".join(TITLES))
    parser.add_argument("--train_only", action="store_true")
    parser.add_argument("--samples", type=int, default=400)
    args = parser.parse_args()
    folders = {name: made(name, args) for name in args.models.split(",")}
    if args.train_only:
        return

    data = training.Images(source=args.data, batch_size=1, image_size=32, hold_out=HELD_OUT)
    reference = Reference(data.held_out, "held_out", {"train": data.dataset})
    extractor, panels = open_extractor("dinov2-small@56"), {}
    for name, folder in folders.items():
        model, by_distance = diffuse.load(folder), {}
        for label, sampler in samplers(name, model).items():
            file = args.folder / f"{name}_{label}_{args.samples}.npz"
            images = drawn(model, sampler, args.samples, file)
            scores = scoring.score(reference, ImageStream([images], len(images)), extractor)
            copies = neighbours.memorisation(images, data.dataset).share
            values = ", ".join(f"{key} {value:.0f}" for key, value in scores.scalars.items())
            print(f"{name}, {label}: {values}, near copies {copies:.1%}", flush=True)
            by_distance[scores.scalars["fd_dinov2_small_56"]] = images
        panels[TITLES[name]] = by_distance[min(by_distance)]
    real = data.held_out.read(range(HELD_OUT))
    by_class = [real["image"][real["label"] == label][:8] for label in np.unique(real["label"])]
    panels["held out"] = np.stack(by_class, axis=1).reshape(-1, 32, 32, 3)
    pixels.write_png(args.folder / "grids.png", side_by_side(panels))


if __name__ == "__main__":
    main()
