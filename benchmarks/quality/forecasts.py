"""Forecasts by the shipped config: of ERA5, of a linear system, and of the default chaotic one.

Each result is kept in the folder's ledger, so the same command goes on where it stopped.
"""

import argparse
import math
import pathlib
import time
from typing import Any

import numpy as np
import scipy.stats

import diffuse
from benchmarks.quality.results import Ledger
from diffuse.models import forecasting

MEMBERS = 8
_ERA5_LEADS, _ERA5_HELD_OUT, _LINEAR_LEADS, _LONG = 6, 96, 10, 500
# Wavenumbers are compared one by one, wherever they have this fraction of the peak's power.
_LEAST_POWER = 1e-3


class LinearSystem:
    """A field on a ring or a torus that drifts, spreads and decays, driven by smooth noise."""

    def __init__(self, *sides: int) -> None:
        self.sides, cells = sides, np.eye(math.prod(sides)).reshape(-1, *sides)

        def moved(axis: int, by: int) -> np.ndarray:
            return np.roll(cells, by, axis).reshape(len(cells), -1)

        self.step = 0.5 * moved(1, 0) + 0.3 * moved(-1, 1) + 0.12 * moved(1, -1)
        self.forcing = moved(1, 0) + 0.5 * (moved(1, 1) + moved(-1, -1))

    def recording(self, frames: int, seed: int) -> np.ndarray:
        states = np.random.default_rng(seed).normal(size=(100 + frames, len(self.step)))
        states = states @ self.forcing
        for index in range(1, len(states)):
            states[index] += states[index - 1] @ self.step
        return states[100:].reshape(frames, *self.sides, 1).astype(np.float32)

    def exact_crps(self, recording: np.ndarray, starts: np.ndarray, leads: int) -> np.ndarray:
        """Of the true forecast distribution, on the same outcomes, by lead."""
        states = recording.reshape(len(recording), -1)
        mean, kick, variance, found = states[starts], self.forcing, 0.0, []
        for lead in range(1, leads + 1):
            mean, variance = mean @ self.step, variance + np.square(kick).sum(axis=0)
            found.append(gaussian_crps(states[starts + lead] - mean, np.sqrt(variance)).mean())
            kick = kick @ self.step
        return np.array(found)


def gaussian_crps(error: np.ndarray, std: np.ndarray) -> np.ndarray:
    z, normal = error / std, scipy.stats.norm
    return std * (z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - np.pi**-0.5)


def scores(model: diffuse.Model, data: Any, starts: np.ndarray, leads: int) -> dict[str, Any]:
    frames = forecasting.frames_for(model.description, data)
    job = forecasting.RollOut(model, frames, starts, leads, MEMBERS, 0, model.sampler())
    sums = job.new_scores()
    for _ in job.forecasts(sums):
        pass
    return sums.to_json()


def trained(folder: pathlib.Path, data: Any, overrides: dict[str, Any]) -> diffuse.Model:
    start = time.process_time()
    model = diffuse.train("forecast", data, folder, overrides | {"evals": {}})
    print(f"{folder}: {time.process_time() - start:.0f} processor seconds of training", flush=True)
    assert model
    return model


def era5_starts(frames: int, every: int) -> np.ndarray:
    return np.arange(frames - _ERA5_HELD_OUT - 1, frames - _ERA5_LEADS, every)


def era5(folder: pathlib.Path, overrides: dict[str, Any], args: argparse.Namespace) -> Any:
    model = trained(folder, args.era5, overrides | {"train_ds.hold_out": _ERA5_HELD_OUT})
    count = len(forecasting.frames_for(model.description, args.era5))
    return scores(model, args.era5, era5_starts(count, args.every), _ERA5_LEADS)


def pixel_regression(path: str, every: int) -> list[float]:
    """A Gaussian for each pixel and lead, from three frames and four harmonics of the day."""
    data = diffuse.data.open_dataset(path, floats=True)
    values = data.read(range(len(data)))["image"].reshape(len(data), -1).astype(np.float64)
    values, starts, found = values - values.mean(), era5_starts(len(data), every), []

    def inputs(steps: np.ndarray) -> np.ndarray:
        angles = 2 * np.pi * np.outer(steps, range(1, 5)) / 24
        shared = np.c_[np.sin(angles), np.cos(angles), np.ones(len(steps))]
        own = values.T[:, steps[:, None] - np.arange(3)]
        return np.concatenate([own, np.broadcast_to(shared, (len(own), *shared.shape))], axis=-1)

    for lead in range(1, _ERA5_LEADS + 1):
        steps = np.arange(2, starts[0] + 1 - lead)
        known, outcomes = inputs(steps), values.T[:, steps + lead, None]
        weights = np.linalg.solve(known.mT @ known, known.mT @ outcomes)
        std = (outcomes - known @ weights).std(axis=1, keepdims=True, ddof=known.shape[-1])
        errors = values.T[:, starts + lead, None] - inputs(starts) @ weights
        found.append(float(gaussian_crps(errors, std).mean()))
    return found


def linear(folder: pathlib.Path, overrides: dict[str, Any], args: argparse.Namespace) -> Any:
    system = LinearSystem(12, 12)
    model = trained(folder, system.recording(4000, 0), overrides | {"aux.periodic": (0, 1)})
    unseen, starts = system.recording(1000, 1), np.arange(10, 1000 - _LINEAR_LEADS, 20)
    found = scores(model, unseen, starts, _LINEAR_LEADS)
    ratios = found["crps"] / system.exact_crps(unseen, starts, _LINEAR_LEADS)
    return {"crps_over_exact": ratios.tolist(), "spread_skill": found["spread_skill"]}


def chaos(folder: pathlib.Path, overrides: dict[str, Any], args: argparse.Namespace) -> Any:
    """A roll-out that is not finite raises an error. Its second half is compared."""
    model = trained(folder, None, overrides)
    frames = forecasting.frames_for(model.description, "kuramoto_sivashinsky:seed=1")
    unseen = frames.read(np.arange(len(frames)))
    # The spectrum of one ensemble alone has a sampling error of over a tenth.
    starts = np.arange(100, len(frames), len(frames) // 8)
    job = forecasting.RollOut(model, frames, starts, _LONG, MEMBERS, 0, model.sampler())
    drawn = np.concatenate(list(job.forecasts()))[:, _LONG // 2 :]
    power, real = (
        np.square(np.abs(np.fft.rfft(x.reshape(-1, x.shape[-2]))))[:, 1:].mean(axis=0)
        for x in (drawn, unseen)
    )
    errors = np.abs(power / real - 1)
    found = scores(model, "kuramoto_sivashinsky:seed=1", np.arange(100, len(frames), 400), 10)
    return {
        "spectrum_error_worst": [errors[real > _LEAST_POWER * real.max()].max().item()],
        "spectrum_error_mean": [errors.mean().item()],
        "variance_ratio": [(drawn.var() / unseen.var()).item()],
        **found,
    }


def main() -> None:
    works = {"era5": era5, "linear": linear, "chaos": chaos}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("works", nargs="*", default=list(works), help=", ".join(works))
    add("--era5", default="../shared/data/era5_uk.nc", help="hourly; its last 4 days are scored")
    add("--every", type=int, default=1, help="hours between the starts of ERA5")
    add("--steps", type=int, help="of training (default: the config's)")
    add("--seeds", type=int, default=3)
    add("--out", type=pathlib.Path, default=pathlib.Path("runs/forecasts"))
    args = parser.parse_args()
    diffuse.configure()
    args.out.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(args.out / "ledger.json")
    steps = args.steps or diffuse.load_config("forecast").num_train_steps
    for work in args.works:
        name = f"{work}_{pathlib.Path(args.era5).stem}" if work == "era5" else work
        seeds = []
        for seed in range(args.seeds):
            folder = args.out / f"{name}_{steps}_{seed}"
            key = folder.name + f" every {args.every}" * (work == "era5")
            overrides = {"seed": seed, "num_train_steps": steps}
            seeds.append(ledger.once(key, works[work], folder, overrides, args))
        print(f"{name}, {steps} steps; the mean of {args.seeds} seeds ± half their range, by lead")
        for score in seeds[0]:
            values = np.array([each[score] for each in seeds], float).T
            print(f"  {score:22}", *(f"{v.mean():.3f}±{np.ptp(v) / 2:.3f}" for v in values))
        if work == "era5":
            baseline = pixel_regression(args.era5, args.every)
            print(f"  {'regression_crps':22}", *(f"{value:<11.3f}" for value in baseline))


if __name__ == "__main__":
    main()
