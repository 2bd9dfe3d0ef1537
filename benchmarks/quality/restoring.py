"""Measures `Model.restore`: against exact posteriors, beside azula, and from Fourier columns.

    python -m benchmarks.quality.restoring gaussian
    taskset -c 0 python -m benchmarks.quality.restoring cifar cifar10.zip [--picture=cifar.png]
    python kd_main.py --cfg=dit --cfg.train_ds.hold_out=320 --workdir=runs/held_out
    python -m benchmarks.quality.restoring fourier runs/held_out [--picture=fourier.png]

`cifar` needs the `peers` extra, and `pip install --no-deps azula einops`. Its times are processor
seconds, so pin it to one core. It keeps its results in --folder, and goes on where it stopped.
"""

import argparse
import functools
import json
import pathlib
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.ndimage

import diffuse
from benchmarks.quality.results import Ledger
from diffuse import operators, pixels

Settings = dict[str, Any]
_RELEASED, _NOISE_STD, _BATCH, _FEATURES = "google/ddpm-cifar10-32", 0.05, 4, "dinov2-small@112"
# Each operator, and the matrix that does the same along one side.
_TASKS = {
    "upscaling": (operators.Downsample(4), np.kron(np.eye(8), np.full(4, 1 / 4))),
    "deblurring": (operators.Blur(1.5), scipy.ndimage.gaussian_filter1d(np.eye(32), 1.5, axis=0)),
}
# Each setting's first value, and all of its values in order.
_STEPS = 3, [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]
_METHODS = {
    "mmps": {"steps": _STEPS, "iterations": (2, [1, 2, 3, 5])},
    "diffpir": {"strength": (3.0, [0.1, 0.3, 1.0, 3.0, 10.0, 30.0]), "steps": _STEPS},
    "dps": {"strength": (10.0, [1.0, 3.0, 10.0, 30.0, 100.0]), "steps": (12, [12])},
}
_OF_AZULA = {"grid": ("level", ["level", "chain"]), "clip": (False, [False, True])}
_ETA = {"eta": (1.0, [1.0, 0.0])}
_SDE, _MEAN = "dpmpp_2m_sde", "diffuse, mean of two"
_CHOICES = {
    "diffuse": _METHODS | {"mmps": _METHODS["mmps"] | {"solver": ("ddpm", ["ddpm", _SDE])}},
    "azula": {
        name: choices | _OF_AZULA | (_ETA if name != "dps" else {})
        for name, choices in (_METHODS | {"tmpd": {"steps": _STEPS}}).items()
    },
}
_SHARP = {"method": "mmps", "steps": 12, "iterations": 2}


def psnr(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Of each image, for values from 0 to 255."""
    return 10 * np.log10(255**2 / np.mean((found - truth.astype(float)) ** 2, axis=(1, 2, 3)))


def with_error(values: np.ndarray, form: str = ".2f") -> str:
    return f"{values.mean():{form}} ± {values.std(ddof=1) / len(values) ** 0.5:{form.lstrip('+')}}"


def gaussian_errors() -> None:
    """The exact denoiser is the tests', and so is the way to its moments without sampling."""
    sys.path.insert(0, str(pathlib.Path(__file__).parents[2] / "tests"))
    import gaussian

    print("| process | steering | mean | covariance |\n|---|---|---|---|")
    for name in gaussian.PROCESSES:
        for steering, errors in gaussian.steering_errors(name).items():
            print(f"| {name} | {steering} | {errors[0]:.2%} | {errors[1]:.2%} |")


def climbed(score: Callable[[Settings], float], choices: dict[str, Any], **fixed: Any) -> Settings:
    """Moves one setting at a time to a neighbouring value, until no such move helps."""
    best = fixed | {name: first for name, (first, _) in choices.items()}
    while True:
        start = best
        for name, (_, values) in choices.items():
            while True:
                place = values.index(best[name])
                near = [best | {name: value} for value in values[max(place - 1, 0) : place + 2]]
                if score(other := max(near, key=score)) <= score(best):
                    break
                best = other
        if best == start:
            return best


class Contest:
    """One task on CIFAR-10's test images. The first few tune both sides, and are not reported."""

    def __init__(self, task: str, images: np.ndarray, folder: pathlib.Path, tuning: int) -> None:
        self.task, self.images, self.folder, self.tuning = task, images, folder, tuning
        self.operator, self.matrix = _TASKS[task]
        clean = np.asarray(self.operator(images))
        theirs = np.einsum(
            "ij,njkc,lk->nilc", self.matrix, images / 255, self.matrix, optimize=True
        )
        np.testing.assert_allclose(clean, theirs, atol=1e-5)
        self.measured = clean + _NOISE_STD * np.random.default_rng(1).normal(size=clean.shape)
        self.once = Ledger(folder / f"{task}.json").once

    def restored(self, side: str, settings: Settings, first: int) -> np.ndarray:
        """Returns the batch that starts at this image, as bytes."""
        measured = self.measured[first : first + _BATCH]
        model = _model(side == "azula", self.folder)
        if side != "azula":
            draws = 2 if side == _MEAN else 1
            given = measured, self.operator, _NOISE_STD, draws * _BATCH
            found = model.restore(*given, seed=first, batch_size=_BATCH, **settings)
            return np.uint8(found.reshape(draws, _BATCH, *found.shape[1:]).mean(axis=0).round())
        from benchmarks.quality import azula_baseline

        found = azula_baseline.restore(model, measured, self.matrix, _NOISE_STD, first, **settings)
        return pixels.to_bytes(2 * np.nan_to_num(found) - 1)

    def score(self, side: str, settings: Settings) -> float:
        def measure() -> float:
            found = [self.restored(side, settings, n) for n in range(0, self.tuning, _BATCH)]
            return psnr(np.concatenate(found), self.images[: self.tuning]).mean()

        return self.once(f"{self.tuning} images, {side} {json.dumps(settings)}", measure)

    def tuned(self, side: str, methods: list[str]) -> dict[str, Settings]:
        """Returns the best settings of each method, with the best method first."""
        score, own = functools.partial(self.score, side), _CHOICES[side]
        found = [climbed(score, own[name], method=name) for name in methods if name in own]
        for settings in found:
            print(f"Tuned {side} for {self.task}: {score(settings):.2f} dB with {settings}")
        return {each["method"]: each for each in sorted(found, key=score, reverse=True)}

    def race(self, name: str, entrants: dict[str, Settings], count: int) -> dict[str, np.ndarray]:
        """Prints how the sides do, taking turns on each batch, and returns their images."""
        key = f"{count} images after {self.tuning}, {json.dumps(entrants)}"
        file = self.folder / f"{self.task}_{zlib.crc32(key.encode())}.npz"
        rows = self.tuning + np.arange(count)

        def measure() -> dict[str, float]:
            found, seconds = {side: [] for side in entrants}, dict.fromkeys(entrants, 0.0)
            for side, settings in entrants.items():  # Compiling is not timed.
                self.restored(side, settings | {"steps": 1}, 0)
            for first in rows[::_BATCH].tolist():
                for side, settings in entrants.items():
                    start = time.process_time()
                    found[side].append(self.restored(side, settings, first))
                    seconds[side] += (time.process_time() - start) / count
            np.savez(file, **{side: np.concatenate(images) for side, images in found.items()})
            return seconds

        seconds = self.once(key, measure)
        found, truth = dict(np.load(file)), self.images[rows]
        scores = {k: (psnr(x, truth), _perceptual(x, truth)) for k, x in found.items()}
        print(f"\n{self.task}, {name}, {count} images. Differences from azula's are paired.")
        print("| | PSNR | DINOv2 | seconds | more PSNR | more DINOv2 | times the time | with |")
        for side, (decibels, distances) in scores.items():
            gain, change = np.subtract(scores[side], scores["azula"])
            cells = [f"{decibels.mean():.2f}", f"{distances.mean():.3f}", f"{seconds[side]:.2f}"]
            cells += [with_error(gain, "+.2f"), with_error(change, "+.3f")]
            cells += [f"{seconds[side] / seconds['azula']:.2f}", str(entrants[side])]
            print(f"| {side} | {' | '.join(cells)} |")
        return found


@functools.cache
def _model(is_azulas: bool, folder: pathlib.Path) -> Any:
    if not is_azulas:
        if not (folder / "model").exists():
            diffuse.import_model(_RELEASED, folder / "model")
        return diffuse.load(folder / "model")
    from benchmarks.quality import azula_baseline

    return azula_baseline.Released(_RELEASED)


def _perceptual(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """One minus the cosine between the DINOv2 features of each image and of its truth."""
    from diffuse.pretrained.features.extractors import open_extractor

    extractor = open_extractor(_FEATURES)
    first, second = (
        np.concatenate([extractor(x[n : n + _BATCH])["pooled"] for n in range(0, len(x), _BATCH)])
        for x in (found, truth)
    )
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return 1 - (first * second).sum(axis=1) / norms


def cifar(args: argparse.Namespace) -> list[np.ndarray]:
    """PSNR favours a few steps, which blur. So the sides also meet at 12, which give detail."""
    counts = args.tuning, args.count, args.sharp_count
    if any(n % _BATCH or n < 1 for n in counts) or args.sharp_count > args.count:
        raise SystemExit(f"Give counts that are multiples of {_BATCH}, with --count the largest.")
    args.methods = list(dict.fromkeys(["mmps", *args.methods]))
    test = diffuse.data.open_dataset(args.source, split="test")
    order = np.random.default_rng(0).permutation(len(test))[: args.tuning + args.count]
    images, shown = test.read(order.tolist(), fields=["image"])["image"], []
    args.folder.mkdir(parents=True, exist_ok=True)
    for task in args.tasks:
        contest = Contest(task, images, args.folder, args.tuning)
        ours, theirs = (contest.tuned(side, args.methods) for side in _CHOICES)
        if args.only_tune:
            continue
        entrants = {"azula": next(iter(theirs.values())), "diffuse": next(iter(ours.values()))}
        best = contest.race("tuned", entrants | {_MEAN: entrants["diffuse"]}, args.count)
        entrants = {"azula": theirs["mmps"] | _SHARP, "diffuse": _SHARP}
        sharp = contest.race("sharp", entrants, args.sharp_count)
        seen = pixels.to_bytes(2 * contest.measured[args.tuning :] - 1)
        factor = images.shape[1] // seen.shape[1]
        shown += [seen.repeat(factor, 1).repeat(factor, 2), *best.values(), *sharp.values()]
    return [images[args.tuning :], *shown]


def fourier(args: argparse.Namespace) -> list[np.ndarray]:
    """From a quarter of the columns, with no noise, no label and every setting at its default."""
    from kauldron import konfig

    from diffuse.config.run_config import stored_config

    held_out = konfig.resolve(stored_config(args.source, {})).train_ds.held_out
    images = held_out.read(range(min(len(held_out), args.count)))["image"]
    model, scores = diffuse.load(args.source), {}
    for seed, truth in enumerate(np.array_split(images, 4)):  # Each part has other columns.
        operator = operators.Fourier.columns(images.shape[2], 1 / 4, seed)
        measured = operator(truth)
        samples = model.restore(measured, operator, num=4 * len(truth), seed=seed)
        samples = samples.reshape(4, *truth.shape)
        zero_filled = 255 * np.asarray(operator.zero_filled(measured))
        # An image is real, so each column that was measured also gives its mirror image.
        mirrored = np.roll(np.asarray(operator.mask)[::-1], 1 - images.shape[2] % 2)
        both = operators.Fourier(operator.mask | mirrored)
        found = {
            "Zero filling": zero_filled.real.clip(0, 255),
            "Zero filling, as a magnitude": np.abs(zero_filled).clip(0, 255),
            "Zero filling, with the mirrored columns": (
                255 * np.asarray(both.zero_filled(both(truth))).real.clip(0, 1)
            ),
            "One sample": samples[0],
            "The mean of four": samples.mean(axis=0),
        }
        for name, x in found.items():
            scores[name] = np.append(scores.get(name, []), psnr(x, truth))
    print(f"{len(images)} images\n| | PSNR | above zero filling |\n|---|---|---|")
    for name, values in scores.items():
        gain = with_error(values - scores["Zero filling"], ".1f")
        print(f"| {name} | {values.mean():.1f} | {gain} |")
    spread = (4 * samples.std(axis=0, ddof=1)).clip(0, 255)
    return [truth, found["Zero filling"], samples[0], found["The mean of four"], spread]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("gaussian", help="Errors of the moments, for data with an exact denoiser.")
    for function, source, count in (cifar, "CIFAR-10", 24), (fourier, "A run's folder", 256):
        add = (part := parts.add_parser(function.__name__, help=function.__doc__)).add_argument
        part.set_defaults(function=function)
        add("source", help=f"{source}, with held-out images.")
        add("--count", type=int, default=count, help="The images to report on.")
        add("--picture", help="Also shows some of them in this PNG file.")
        if function is cifar:
            add("--tasks", nargs="+", choices=_TASKS, default=list(_TASKS))
            add("--tuning", type=int, default=_BATCH, help="The images to tune on.")
            add("--sharp_count", type=int, default=8, help="The images to report on at 12 steps.")
            add("--methods", nargs="+", choices=_CHOICES["azula"], default=list(_CHOICES["azula"]))
            add("--only_tune", action="store_true")
            add("--folder", type=pathlib.Path, default="runs/restoring")
    args = parser.parse_args()
    diffuse.configure()
    if args.part == "gaussian":
        return gaussian_errors()
    rows = args.function(args)
    if args.picture:
        columns = min(16, *map(len, rows))
        grid = pixels.grid(np.concatenate([np.uint8(row[:columns]) for row in rows]), columns)
        pixels.write_png(args.picture, grid.repeat(2, axis=0).repeat(2, axis=1))


if __name__ == "__main__":
    main()
