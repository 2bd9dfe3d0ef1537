"""`latent` on 128-pixel photos with classes and a `val` split, and the choices behind it.

    python -m benchmarks.quality.latent_photos choices flowers128.zip
    python -m benchmarks.quality.latent_photos recipe flowers128.zip

`choices` trains a small DiT on a few photos, with and without each aid, and scores it on others of
the training split. `recipe` scores `latent` and `photos` on `val`. Both go on where they stopped.
"""

import argparse
import functools
import pathlib
import time
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
from kauldron import konfig
from PIL import Image

import diffuse
from benchmarks.common import commands
from benchmarks.quality.results import Ledger, Scores
from diffuse import data, diffusion, nn, training
from diffuse.pretrained.features.extractors import open_extractor
from diffuse.runs import metrics
from diffuse.scores import manifolds, neighbours
from diffuse.scores.frechet import Frechet, Moments

_SIZE, _CODEC, _TEACHER = 128, "stabilityai/sd-vae-ft-mse", "dinov2-small@112"
_JUDGE, _BATCH, _RIDGE = "dinov2-small@126", 32, 1e-2
_HELD_OUT, _TRAINED_ON, _SHOWN, _STEPS = 400, 700, 8, 2500
_CHOICES = "plain", "dropout", "augmented", "irepa"
# With its own patch of 4, `photos` would get only 400 updates in the time that `latent` takes.
_LARGE_PIXELS = {
    "model.network.patch": 8,
    "model.network.input_skip": True,
    "model.objective.times.shift": 2.0,
    "num_train_steps": 5700,
}


class Judge:
    """DINOv2's features of the real photos, and a logistic regression on those of `train`."""

    def __init__(self, train: data.Dataset, real: data.Dataset, path: pathlib.Path) -> None:
        self.train, self.real = train, real
        parts = [each.read(range(len(each))) for each in (train, real)]
        if not path.exists():
            np.savez(path, *(self.features(part["image"]) for part in parts))
        (self.known, self.unseen), self.labels = np.load(path).values(), parts[1]["label"]
        self._probe = _logistic_regression(self.known, parts[0]["label"])

    def features(self, images: np.ndarray) -> np.ndarray:
        batches = np.resize(images, (-(-len(images) // _BATCH), _BATCH, *images.shape[1:]))
        return np.concatenate([_extractor()(each)["pooled"] for each in batches])[: len(images)]

    def score(self, images: np.ndarray, labels: np.ndarray) -> Scores:
        features = self.features(images)
        return {
            "right": float(np.mean(self._probe(features) == labels)),
            "fd": Frechet(Moments.of(self.unseen)).distance(Moments.of(features)),
            "kid": manifolds.kernel_distance(self.unseen, features),
        }

    def score_model(self, run: pathlib.Path, count: int) -> Scores:
        """Samples have the classes of the real photos. The first of each are saved as a grid."""
        labels = self.labels[np.linspace(0, len(self.labels) - 1, count).astype(int)]
        images = diffuse.load(run).sample(count, labels.tolist(), seed=1)
        rows = [np.hstack(images[labels == label][:_SHOWN]) for label in np.unique(labels)]
        Image.fromarray(np.vstack(rows)).save(run.with_suffix(".jpg"), quality=90)
        return self.score(images, labels) | neighbours.memorisation(images, self.train).scalars


@functools.cache
def _extractor() -> Any:
    return open_extractor(_JUDGE)


def _logistic_regression(features: np.ndarray, labels: np.ndarray) -> Any:
    mean, std, wanted = features.mean(0), features.std(0), np.eye(labels.max() + 1)[labels]

    def inputs(rows: np.ndarray) -> np.ndarray:
        return np.c_[(rows - mean) / std, np.ones(len(rows))]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = scipy.special.log_softmax(known @ flat.reshape(known.shape[1], -1), axis=1)
        gradient = (known.T @ (np.exp(logs) - wanted)).ravel() / len(known) + _RIDGE * flat
        return _RIDGE / 2 * flat @ flat - (wanted * logs).sum(1).mean(), gradient

    known = inputs(features)
    start = np.zeros(known.shape[1] * wanted.shape[1])
    found = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x
    return lambda rows: (inputs(rows) @ found.reshape(known.shape[1], -1)).argmax(1)


def small_run(choice: str, seed: int, shards: pathlib.Path, run: pathlib.Path) -> Scores:
    network = nn.DiT(
        **{"patch": 2, "width": 96, "depth": 4, "heads": 3, "mlp_ratio": 3.0, "class_std": 0.5},
        **dict.fromkeys(("rms_norm", "swiglu", "rope"), True),
        dropout=0.1 if choice == "dropout" else 0.0,
        augmentation_input=choice == "augmented",
    )
    objective: Any = diffusion.Denoising(diffusion.LogitNormalTimes(mean=0.2, deviation=1.3))
    if choice == "augmented":
        objective = diffusion.Augmented(objective)
    if choice == "irepa":
        objective = diffusion.Aligned(objective, block=2, spatial=True)
    overrides = {"model.network": network, "model.objective": objective, "seed": seed}
    overrides |= {"aux.image_size": _SIZE, "aux.internal_guidance": 1.0, "train_ds.codec": _CODEC}
    overrides |= {"train_ds.features": _TEACHER if choice == "irepa" else None}
    overrides |= {"train_ds.hold_out": _HELD_OUT, "train_ds.limit": _TRAINED_ON}
    loss = {"__qualname__": "diffuse.training:HeldOutLoss", "every": _STEPS}
    overrides |= {"num_train_steps": _STEPS, "evals": {"loss": konfig.ConfigDict(loss)}}
    start = time.process_time()
    diffuse.train("photos", shards, run, overrides)
    losses = [row["held_out_loss"] for row in metrics.read(run) if "held_out_loss" in row]
    return {"seconds": time.process_time() - start, "held_out_loss": losses[-1]}


def choices(args: argparse.Namespace, shards: pathlib.Path, ledger: Ledger) -> None:
    split = training.Images(
        source=args.data, image_size=_SIZE, batch_size=1, hold_out=_HELD_OUT, limit=_TRAINED_ON
    )
    judge = Judge(split.dataset, split.held_out, args.out / "choices.npz")
    for seed in args.seeds:
        for choice in args.only or _CHOICES:
            run = args.out / f"{choice}-{seed}"
            ledger.once(f"{run.name}: training", small_run, choice, seed, shards, run)
            ledger.once(f"{run.name}: scores", judge.score_model, run, args.samples or 150)


def recipe(args: argparse.Namespace, shards: pathlib.Path, ledger: Ledger) -> None:
    train, val = (data.open_dataset(args.data, split=s, image_size=_SIZE) for s in ("train", "val"))
    judge, count = Judge(train, val, args.out / "recipe.npz"), args.samples or len(val)
    real = train.read(np.linspace(0, len(train) - 1, count).astype(int))
    ledger.once(f"{count} training photos", judge.score, real["image"], real["label"])
    unseen = val.read(range(len(val)))
    ledger.once("val, right", lambda: judge.score(unseen["image"], unseen["label"])["right"])
    sides = {
        "latent": {"aux.data": shards, "evals.fid.real": args.data},
        "photos": {"aux.data": args.data, "aux.image_size": _SIZE} | _LARGE_PIXELS,
    }
    for config in args.only or sides:
        for seed in args.seeds:
            run = args.out / f"{config}-{seed}"
            trained = functools.partial(commands.train, overrides=sides[config] | {"seed": seed})
            ledger.once(f"{run.name}: seconds", trained, config, run)
            ledger.once(f"{run.name}: scores", judge.score_model, run, count)


def main() -> None:
    parts = {"choices": choices, "recipe": recipe}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("part", choices=parts)
    add("data")
    add("--only", nargs="+", help=f"of {', '.join(_CHOICES)}, or of latent and photos")
    add("--seeds", type=int, nargs="+", default=[0, 1])
    add("--samples", type=int, help="scored (default: 150, or as many as val has)")
    add("--out", type=pathlib.Path, default=pathlib.Path("runs/latent_photos"))
    args = parser.parse_args()
    diffuse.configure()
    args.out.mkdir(parents=True, exist_ok=True)
    if not (shards := args.out / "shards").exists():
        commands.run(
            "prepare", args.data, shards, image_size=_SIZE, codec=_CODEC, features=_TEACHER
        )
    parts[args.part](args, shards, Ledger(args.out / f"{args.part}.json"))


if __name__ == "__main__":
    main()
