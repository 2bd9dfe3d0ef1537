"""Trains on a table, an ECG, MRI volumes and video, and scores each beside a fitted Gaussian.

    python -m benchmarks.quality.kinds penguins ../shared/data/penguins.csv --seeds 0 1 2
    python -m benchmarks.quality.kinds ecg ../shared/data/ecg.npy
    python -m benchmarks.quality.kinds hippocampus ../shared/data/hippocampus.zip
    python -m benchmarks.quality.kinds video bouncing_shapes

It goes on with the runs that it finds in `--out`.
"""

import argparse
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import signal

import diffuse
from benchmarks.common import commands
from benchmarks.common.steps import trainer_of
from benchmarks.quality import clip_reading
from benchmarks.quality.results import Ledger, Scores
from diffuse import data, training
from diffuse.scores import neighbours, spectra, two_sample

Rows = dict[str, Scores]
_ECG_HERTZ, _HIDDEN_STEPS = 360, 64


def gaussian_like(examples: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Samples with the examples' mean and whole covariance, which it never forms."""
    masked = np.ma.masked_invalid(examples.reshape(len(examples), -1).astype(np.float32))
    mean = masked.mean(axis=0)
    weights = np.random.default_rng(seed).standard_normal((count, len(masked)), np.float32)
    flat = mean.filled(np.nan) + weights @ (masked - mean).filled(0) / (len(masked) - 1) ** 0.5
    return flat.reshape(count, *examples.shape[1:]).astype(np.float32)


def _read(dataset: data.Dataset, field: str = "image", most: int | None = None) -> np.ndarray:
    return dataset.read(range(len(dataset))[:most], fields=[field])[field]


def penguins(model: diffuse.Model, source: training.Images) -> Rows:
    """The held-out rows are few, so each accuracy is a mean over 20 sets of samples."""
    real, trained_on = _read(source.held_out), _read(source.dataset)
    labels, their_labels = (
        np.tile(_read(source.held_out, "label"), 20),
        _read(source.dataset, "label"),
    )
    fitted = np.empty((len(labels), real.shape[1]), np.float32)
    for label in np.unique(labels):
        chosen = labels == label
        fitted[chosen] = gaussian_like(trained_on[their_labels == label], chosen.sum(), label)
    sides = {
        "diffuse": model.sample(len(labels), labels.tolist(), batch_size=len(labels)),
        "a Gaussian for each species": fitted,
        "one Gaussian": gaussian_like(trained_on, len(labels)),
    }
    return {
        name: {"c2st": float(np.mean([two_sample.c2st(real, each) for each in np.split(rows, 20)]))}
        | neighbours.memorisation(rows, source.dataset, unseen=source.held_out).scalars
        for name, rows in sides.items()
    }


def ecg(model: diffuse.Model, source: training.Images) -> Rows:
    real, trained_on = _read(source.held_out), _read(source.dataset)
    sides = {"diffuse": model.sample(512), "Gaussian": gaussian_like(trained_on, 512)}
    sides |= {"training windows": trained_on, "held-out windows": real}
    rows = {name: _ecg_scores(windows, real, trained_on) for name, windows in sides.items()}

    hidden, linear, random = np.zeros(real.shape, bool), real.copy(), np.random.default_rng(0)
    for index, window in enumerate(linear):
        lead, first = index % real.shape[-1], random.integers(1, len(window) - _HIDDEN_STEPS)
        ends, gap = (
            window[[first - 1, first + _HIDDEN_STEPS], lead],
            slice(first, first + _HIDDEN_STEPS),
        )
        window[gap, lead] = np.linspace(*ends, _HIDDEN_STEPS + 2)[1:-1]
        hidden[index, gap, lead] = True
    imputed = {
        "diffuse": model.edit(np.where(hidden, 0, real), mask=hidden),
        "Gaussian": _conditional_means(trained_on, real, hidden),
        "linear interpolation": linear,
    }
    for name, filled in imputed.items():
        error = float(np.sqrt(np.mean((filled - real)[hidden] ** 2)))
        rows.setdefault(name, {})["imputation RMSE, mV"] = error
    return rows


def _ecg_scores(windows: np.ndarray, real: np.ndarray, trained_on: np.ndarray) -> Scores:
    """A beat rises 0.6 mV over the first lead's median. Within 0.2 s, only the highest counts."""
    leads = windows[..., 0] - np.median(windows[..., 0], axis=1, keepdims=True)
    beats = [signal.find_peaks(x, height=0.6, distance=_ECG_HERTZ // 5)[0] for x in leads]
    low, high = np.percentile(np.concatenate([np.diff(each) for each in beats]), [25, 75])
    return {
        "spectrum_error": spectra.distances(real, windows)["spectrum_error"],
        "from training's": spectra.distances(trained_on, windows)["spectrum_error"],
        "beats a minute": sum(map(len, beats)) * 60 * _ECG_HERTZ / leads.size,
        "intervals' IQR, s": float(high - low) / _ECG_HERTZ,
    }


def _conditional_means(examples: np.ndarray, real: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    flat = examples.reshape(len(examples), -1)
    mean, covariance, filled = flat.mean(axis=0), np.cov(flat.T), real.reshape(len(real), -1).copy()
    precision = np.linalg.inv(covariance + 1e-3 * np.diag(covariance.diagonal()))
    for row, gap in zip(filled, hidden.reshape(filled.shape), strict=True):
        pull = precision[gap][:, ~gap] @ (row - mean)[~gap]
        row[gap] = mean[gap] - np.linalg.solve(precision[gap][:, gap], pull)
    return filled.reshape(real.shape)


def hippocampus(model: diffuse.Model, source: training.Images) -> Rows:
    """PSNR is over the voxels that both have, and its peak is the true scan's range."""
    real, masks = _read(source.held_out), _read(source.held_out, "mask")

    def psnr(found: np.ndarray) -> np.ndarray:
        pairs = zip(found, real, strict=True)
        return -10 * np.log10(
            [np.nanmean((a - b) ** 2) / (np.nanmax(b) - np.nanmin(b)) ** 2 for a, b in pairs]
        )

    own = model.sample(mask=masks, batch_size=6)
    other = psnr(model.sample(mask=np.roll(masks, 1, axis=0), batch_size=6))
    sides = {"diffuse": own, "Gaussian": gaussian_like(_read(source.dataset), len(real))}
    rows = {"diffuse, another scan's mask": {"PSNR": float(other.mean())}}
    for name, volumes in sides.items():
        gains = psnr(volumes) - other
        rows[name] = {
            "PSNR": float(psnr(volumes).mean()),
            "gain": float(gains.mean()),
            "its standard error": float(gains.std(ddof=1) / len(gains) ** 0.5),
            "spectrum_error": spectra.distances(real, volumes)["spectrum_error"],
        } | neighbours.memorisation(volumes, source.dataset, unseen=source.held_out).scalars
    return rows


def video(model: diffuse.Model, source: training.Images) -> Rows:
    real = _read(source.held_out, most=300)
    fitted = gaussian_like(_read(source.dataset, most=2000), len(real)).clip(0, 255)
    sides = {"diffuse": model.sample(len(real), seed=1), "Gaussian": fitted, "held-out clips": real}
    return {name: clip_reading.fractions(clips) for name, clips in sides.items()}


class Work(NamedTuple):
    config: str
    overrides: dict[str, object]
    score: Callable[[diffuse.Model, training.Images], Rows]


_MEASUREMENTS = "bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g"
_BY_SPECIES = {"train_ds.columns": _MEASUREMENTS, "train_ds.label_column": "species"}
_FRAME_TOKENS = {"model.network.patch": (1, 32, 32), "model.network.depth": 12}
_LONG = {"aux.batch_size": 32, "aux.learning_rate": 0.0025, "num_train_steps": 22_000}
_PRECISE = {"model.objective.times.shift": 2.3, "aux.sample_steps": 128}
WORKS = {
    "penguins": Work("points", _BY_SPECIES | {"train_ds.hold_out": 100}, penguins),
    "ecg": Work("series", {"aux.length": 512}, ecg),
    "hippocampus": Work(
        "volumes:masks", {"train_ds.hold_out": 30, "aux.image_size": (32, 48, 32)}, hippocampus
    ),
    "video": Work("video", _FRAME_TOKENS | _LONG | _PRECISE, video),
}


def measure(work: Work, overrides: dict[str, object], run: pathlib.Path) -> Rows:
    return work.score(diffuse.load(run), trainer_of(work.config, overrides).train_ds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("runs/kinds"))
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    work, ledger = WORKS[flags.work], Ledger(flags.out / f"{flags.work}.json")
    for seed in flags.seeds:
        run = flags.out / f"{flags.work}-{seed}"
        overrides = work.overrides | {"aux.data": flags.data, "seed": seed}
        fields = [f"--cfg.{path}={value}" for path, value in overrides.items()]
        seconds = ledger.once(f"{seed}: seconds", commands.train, work.config, run, *fields)
        rows = ledger.once(f"{seed}: scores", measure, work, overrides, run)
        print(f"\nSeed {seed}, trained in {seconds:.0f} processor seconds")
        for name, scores in rows.items():
            print(f"  {name}: " + ", ".join(f"{key} {value:.4g}" for key, value in scores.items()))


if __name__ == "__main__":
    main()
