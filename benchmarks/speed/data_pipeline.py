"""Measures how fast batches are read, and how memory grows with the data.

    python -m benchmarks.speed.data_pipeline [--images=2000]

Rates are examples for each second of CPU time, over all threads, so they hold for one core even
on a busy machine. Files are in the page cache. Memory figures need Linux.
"""

import argparse
import contextlib
import io
import os
import pathlib
import subprocess
import tempfile
import time
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import commands
from diffuse import data


class NoiseCodec:
    """Gives latents of the Stable Diffusion autoencoder's shape, without its cost."""

    def latent_shape(self, image_shape: tuple[int, int, int]) -> tuple[int, int, int]:
        return 32, 32, 4

    def encode(self, images: Any) -> tuple[Any, Any]:
        mean, std = np.random.default_rng(0).random((2, len(images), 32, 32, 4), np.float32)
        return mean, std


def examples_per_second(dataset: data.Dataset, batch_size: int, steps: int) -> float:
    rates = []
    with contextlib.closing(data.batches(dataset, batch_size=batch_size, seed=0, flip=True)) as it:
        next(it)
        for _ in range(3):
            start = time.process_time()
            for _ in range(steps):
                next(it)
            rates.append(steps * batch_size / (time.process_time() - start))
    return float(np.median(rates))


def write_photos(folder: pathlib.Path, count: int) -> None:
    coarse = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((128, 96)).save(file, "JPEG")
    for index in range(count):
        path = folder / str(index % 10) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.getvalue())


def use_everything(source: str, out: str) -> None:
    """Prepares the source and reads the result, then prints CPU seconds and peak megabytes."""
    prepared = data.prepare(data.open_dataset(source, image_size=64), out)
    for first in range(0, len(prepared), 100):
        prepared.read(range(first, min(first + 100, len(prepared))))
    print(commands.own_cost())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=2000, help="the smaller of the two counts")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        os.environ["DIFFUSE_CACHE"] = str(folder / "cache")
        for count in (args.images, 10 * args.images):
            write_photos(folder / f"photos{count}", count)
            print(f"check, prepare and read {count:7,} JPEGs", end="", flush=True)
            paths = f"{name}/photos{count}", f"{name}/shards{count}"
            command = commands.call(__spec__.name, use_everything, *paths)
            subprocess.run(command, check=True, env=commands.environment())

        latents = data.prepare(
            data.open_dataset("synthetic:8x8x3:10").subset(np.arange(4096) % 1024),
            folder / "latents",
            codec=NoiseCodec(),
            codec_description={"type": "noise"},
        )
        photos = data.open_dataset(f"{name}/photos{args.images}", image_size=64)
        shards = data.open_dataset(f"{name}/shards{args.images}")
        for title, dataset, batch_size, steps in [
            ("Fashion-MNIST", data.open_dataset("fashion_mnist"), 64, 500),
            ("prepared 32x32x4 latents", latents, 256, 30),
            ("prepared 64x64x3 pixels", shards, 256, 30),
            ("128x96 JPEGs, cropped to 64", photos, 64, 20),
        ]:
            rate = examples_per_second(dataset, batch_size, steps)
            print(f"{title:<28} batch {batch_size:3} {rate:9,.0f} examples/s")


if __name__ == "__main__":
    main()
