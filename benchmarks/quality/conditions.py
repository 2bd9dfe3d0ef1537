"""Trains each conditional config, and measures it on examples that it never saw.

    python -m benchmarks.quality.conditions superres --data=flowers.zip --steps=4000
    python -m benchmarks.quality.conditions masks --data=camvid.zip
    python -m benchmarks.quality.conditions fields
    python -m benchmarks.quality.conditions likelihood

A finished run in runs/conditions/ is only measured again.
"""

import argparse
import pathlib

import numpy as np
from PIL import Image

import diffuse
from benchmarks.common import commands, steps
from diffuse import data, pixels
from diffuse.data.sources import random_fields
from diffuse.models.sample_request import make_request
from diffuse.pretrained.features.extractors import open_extractor
from diffuse.scores.frechet import Frechet, Moments


def trained(
    args: argparse.Namespace, config: str, overrides: dict[str, object]
) -> tuple[diffuse.Model, data.Dataset]:
    """Returns the model and its held-out examples."""
    overrides = overrides | {"seed": args.seed} | ({"aux.data": args.data} if args.data else {})
    overrides |= {"num_train_steps": args.steps} if args.steps else {}
    minutes = commands.train(config, folder(args), overrides=overrides) / 60
    print(f"Training took {minutes:.1f} processor minutes.")
    return diffuse.load(folder(args)), steps.trainer_of(config, overrides).train_ds.held_out


def folder(args: argparse.Namespace) -> pathlib.Path:
    return pathlib.Path(f"runs/conditions/{args.job}-{args.seed}")


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """The mean over images, with a byte's rounding as the least error."""
    errors = np.square(first - second.astype(float)).mean(axis=(1, 2, 3))
    return float(np.mean(10 * np.log10(255**2 / np.maximum(errors, 1 / 12))))


def resized(images: np.ndarray, side: int, method: Image.Resampling) -> np.ndarray:
    return np.stack([Image.fromarray(image).resize((side, side), method) for image in images])


def show(args: argparse.Namespace, *rows: np.ndarray) -> None:
    chosen = np.linspace(0, len(rows[0]) - 1, 10).astype(int)
    grid = pixels.grid(np.concatenate([row[chosen] for row in rows]), columns=10)
    pixels.write_png(folder(args) / "benchmark.png", grid)


def superres(args: argparse.Namespace) -> None:
    model, held_out = trained(args, "superres", {"aux.image_size": 64, "train_ds.flip": True})
    truth = held_out.read(range(len(held_out)))["image"]
    small = resized(truth, 16, Image.Resampling.BOX)
    batches = list(
        model.batches(len(small), make_request(model.description, None, {"source": small}))
    )
    candidates = {
        "bicubic": resized(small, 64, Image.Resampling.BICUBIC),
        "model": np.concatenate([model.finished(batch) for batch in batches]),
        "model, before its block means are imposed": np.concatenate(
            [model.to_images(batch.x) for batch in batches]
        ),
    }
    extractor = open_extractor("dinov2-small@56")
    frechet = Frechet(Moments.of(extractor(truth)["pooled"]))
    print(f"{len(truth)} held-out images")
    for name, images in candidates.items():
        distance = frechet.distance(Moments.of(extractor(images)["pooled"]))
        again = psnr(resized(images, 16, Image.Resampling.BOX), small)
        print(
            f"{name}: distance {distance:.0f}, {psnr(images, truth):.1f} dB from the truth, "
            f"shrunk again {again:.1f} dB"
        )
    show(args, candidates["bicubic"], candidates["model"], truth)


def masks(args: argparse.Namespace) -> None:
    model, held_out = trained(
        args,
        "paired:masks",
        {"aux.image_size": (24, 32), "model.network.patch": 2, "train_ds.flip": True},
    )
    batch = held_out.read(range(len(held_out)))
    # Each photo gets the map of another, chosen at random.
    order = np.random.default_rng(0).permutation(len(held_out))
    others = np.empty_like(order)
    others[order] = np.roll(order, 1)
    rows = []
    for name, options in {
        "as shipped": {},
        "4 Euler steps": {"solver": "euler", "steps": 4},
    }.items():
        maps = batch["mask"], batch["mask"][others]
        matched, other = (model.sample(mask=each, **options) for each in maps)
        scores = psnr(matched, batch["image"]), psnr(other, batch["image"])
        print("{}: {:.2f} dB with its own map, {:.2f} dB with another's".format(name, *scores))
        rows.append(matched)
    show(args, *rows, batch["image"])


def fields(args: argparse.Namespace) -> None:
    model, _ = trained(args, "fields", {})
    waves = np.hypot(*np.meshgrid(*[np.fft.fftfreq(32, 1 / 32)] * 2)).round().astype(int)
    for amplitude in (0.6, 1.2, 1.9):
        samples = model.sample(512, vectors=[amplitude])
        power = np.square(abs(np.fft.fft2(samples, axes=(1, 2), norm="ortho"))).mean(axis=0)
        exact = random_fields.spectrum(amplitude=amplitude)
        rings = [
            power[waves == k].mean(axis=0) / exact[waves == k].mean(axis=0) for k in range(1, 17)
        ]
        errors = np.abs(np.array(rings) - 1)
        stds = np.sqrt(power.mean(axis=(0, 1)) / exact.mean(axis=(0, 1))) - 1
        for channel in range(2):
            print(
                f"amplitude {amplitude}, channel {channel}: std {stds[channel]:+.1%}; spectrum "
                f"off by {errors[:, channel].mean():.1%}, and at worst "
                f"{errors[:, channel].max():.1%} (wavenumber {errors[:, channel].argmax() + 1}); "
                f"the mean's variance {power[0, 0, channel] / exact[0, 0, channel] - 1:+.1%}"
            )


def likelihood(args: argparse.Namespace) -> None:
    model, held_out = trained(args, "fields", {"aux.data": "random_fields:amplitude=1"})
    images, variances = held_out.read(range(64))["image"], random_fields.spectrum()
    power = np.square(abs(np.fft.fft2(images, axes=(1, 2), norm="ortho")))
    exact = (np.log(2 * np.pi * variances) + power / variances).mean(axis=(1, 2, 3)) / 2 / np.log(2)
    gaps = -model.log_likelihood(images) / variances.size / np.log(2) - exact
    error = gaps.std(ddof=1) / np.sqrt(len(gaps))
    print(f"exact {exact.mean():.3f} bits a value; the model's is {gaps.mean():+.3f} ± {error:.3f}")


JOBS = {job.__name__: job for job in (superres, masks, fields, likelihood)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--data")
    parser.add_argument("--steps", type=int, help="By default, the config's own.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    JOBS[args.job](args)


if __name__ == "__main__":
    main()
