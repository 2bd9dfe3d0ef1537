"""Trains each conditional config, and measures it on examples that it never saw.

    python benchmarks/conditions.py superres --data=flowers.zip
    python benchmarks/conditions.py masks --data=camvid.zip
    python benchmarks/conditions.py fields
    python benchmarks/conditions.py likelihood

A finished run in runs/conditions/ is only measured again.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
from kauldron import konfig
from PIL import Image

import diffuse
from diffuse import data, pixels
from diffuse.models.conditioning import ask
from diffuse.pretrained.extractors import open_extractor
from diffuse.scores.frechet import Frechet
from diffuse.scores.moments import MomentStream

Examples = dict[str, np.ndarray]


def trained(
    args: argparse.Namespace, config: str, overrides: dict[str, object]
) -> tuple[diffuse.Model, data.Dataset]:
    """Returns the model and its held-out examples."""
    overrides = {"seed": args.seed, "workdir": folder(args), "evals": {}} | overrides
    overrides |= {"aux.data": args.data} if args.data else {}
    overrides |= {"num_train_steps": args.steps} if args.steps else {}
    cfg, start = diffuse.load_config(config, overrides), time.process_time()
    model = diffuse.train(cfg)
    print(f"Training took {(time.process_time() - start) / 60:.1f} processor minutes.")
    return model, konfig.resolve(cfg).train_ds.held_out


def folder(args: argparse.Namespace) -> str:
    return f"runs/conditions/{args.job}-{args.seed}"


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """The mean over images, with a byte's rounding as the least error."""
    errors = np.square(first - second.astype(float)).mean(axis=(1, 2, 3))
    return float(np.mean(10 * np.log10(255**2 / np.maximum(errors, 1 / 12))))


def resized(images: np.ndarray, side: int, method: Image.Resampling) -> np.ndarray:
    return np.stack([Image.fromarray(image).resize((side, side), method) for image in images])


def show(args: argparse.Namespace, *rows: np.ndarray) -> None:
    chosen = np.linspace(0, len(rows[0]) - 1, 10).astype(int)
    grid = pixels.grid(np.concatenate([row[chosen] for row in rows]), columns=10)
    pixels.write_png(f"{folder(args)}/benchmark.png", grid)


def superres(args: argparse.Namespace) -> None:
    model, held_out = trained(args, "superres", {"aux.image_size": 64})
    truth = held_out.read(range(len(held_out)))["image"]
    small = resized(truth, 16, Image.Resampling.BOX)
    batches = list(model.batches(len(small), ask(model.description, None, {"source": small})))
    candidates = {
        "bicubic": resized(small, 64, Image.Resampling.BICUBIC),
        "model": np.concatenate([model.finished(batch) for batch in batches]),
        "model, before its block means are imposed": np.concatenate(
            [model.to_images(batch.x) for batch in batches]
        ),
    }
    extractor = open_extractor("dinov2-small@56")
    frechet = Frechet(MomentStream.over(extractor(truth)["pooled"]))
    print(f"{len(truth)} held-out images")
    for name, images in candidates.items():
        distance = frechet.distance(MomentStream.over(extractor(images)["pooled"]))
        again = psnr(resized(images, 16, Image.Resampling.BOX), small)
        print(
            f"{name}: distance {distance:.0f}, {psnr(images, truth):.1f} dB from the truth, shrunk again {again:.1f} dB"
        )
    show(args, candidates["bicubic"], candidates["model"], truth)


def masks(args: argparse.Namespace) -> None:
    model, held_out = trained(
        args, "paired:masks", {"aux.image_size": (36, 48), "train_ds.flip": True}
    )
    batch = held_out.read(range(len(held_out)))
    # Each photo gets the map of another, chosen at random.
    order = np.random.default_rng(0).permutation(len(held_out))
    others = np.empty_like(order)
    others[order] = np.roll(order, 1)
    own, other = (model.sample(mask=maps) for maps in (batch["mask"], batch["mask"][others]))
    scores = [psnr(images, batch["image"]) for images in (own, other)]
    print("{:.2f} dB with its own map, and {:.2f} dB with another's".format(*scores))
    show(args, own, other, batch["image"])


JOBS: dict[str, Callable[[argparse.Namespace], None]] = {"superres": superres, "masks": masks}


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
