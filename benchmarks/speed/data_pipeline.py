"""Measures how fast training gets its batches, beside peers, and how memory grows with the data.

    python -m benchmarks.speed.data_pipeline [--zip=cifar10.zip] [--quality=90]
    python -m benchmarks.speed.data_pipeline --memory

Rates are examples for each second of CPU time, over all threads, so they hold for one core even
on a busy machine. Each is the median of interleaved rounds. Both sides shuffle, flip and stack, and
files are in the page cache. Memory figures need Linux.
"""

import argparse
import dataclasses
import functools
import io
import itertools
import os
import pathlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from benchmarks.common import commands
from diffuse import data
from diffuse.data import caching

_ROUNDS, _ROUND_SECONDS = 7, 0.2
_PHOTOS = "astronaut", "chelsea", "coffee", "immunohistochemistry", "rocket"


class Case(NamedTuple):
    """`images` are the fields of `training.Images`. A peer maps a batch size to its batches."""

    title: str
    batch_sizes: tuple[int, ...]
    images: dict[str, Any]
    peers: Mapping[str, Callable[[int], Iterator[Any]]] = {}
    is_large: bool = False


@dataclasses.dataclass(frozen=True)
class NoiseCodec:
    """Gives latents of the Stable Diffusion autoencoder's shape, without its cost."""

    def latent_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        return 32, 32, 4

    def encode(self, images: Any) -> tuple[Any, Any]:
        mean, std = np.random.default_rng(0).random((2, len(images), 32, 32, 4), np.float32)
        return mean, std

    def normalise(self, latents: Any) -> Any:
        return 0.18215 * latents


def shuffled(count: int, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the rows of each batch, and which of them to flip."""
    random = np.random.default_rng(0)
    while True:
        rows = random.permutation(count)[: count - count % batch_size].reshape(-1, batch_size)
        yield from zip(rows, random.random(rows.shape) < 0.5, strict=True)


def from_memory_map(path: pathlib.Path, standardises: bool, batch_size: int) -> Iterator[Any]:
    array = np.load(path, mmap_mode="r")
    mean, std = array[:64].mean((0, 1, 2)), array[:64].std((0, 1, 2))
    for rows, flipped in shuffled(len(array), batch_size):
        batch = array[rows]
        batch[flipped] = batch[flipped, :, ::-1]
        yield (batch - mean) / std if standardises else batch


def with_opencv(path: pathlib.Path, size: int, flipped: bool) -> np.ndarray:
    """`INTER_AREA` is the only one of its filters that does not alias."""
    import cv2

    cv2.setNumThreads(1)
    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    assert image is not None
    side = min(image.shape[:2])
    top, left = ((length - side) // 2 for length in image.shape[:2])
    square = image[top : top + side, left : left + side]
    image = cv2.resize(square, (size, size), interpolation=cv2.INTER_AREA)
    return cv2.flip(image, 1) if flipped else image


def with_draft(path: pathlib.Path, size: int, flipped: bool) -> np.ndarray:
    with Image.open(path) as file:
        file.draft("RGB", (size, size))
        image = ImageOps.fit(file, (size, size), Image.Resampling.BICUBIC)
    return np.asarray(ImageOps.mirror(image) if flipped else image)


def from_files(
    read: Callable[..., np.ndarray], folder: pathlib.Path, size: int, batch_size: int
) -> Iterator[np.ndarray]:
    paths = sorted(folder.rglob("*.jpg"))
    for rows, flipped in shuffled(len(paths), batch_size):
        yield np.stack([read(paths[r], size, f) for r, f in zip(rows, flipped, strict=True)])


def write_photos(folder: pathlib.Path, count: int, size: tuple[int, int], quality: int) -> int:
    """Repeats scikit-image's photos, and returns their mean size in bytes."""
    import skimage.data

    encoded = []
    for name in _PHOTOS:
        photo, file = Image.fromarray(getattr(skimage.data, name)()), io.BytesIO()
        ImageOps.fit(photo, size, Image.Resampling.LANCZOS).save(file, "JPEG", quality=quality)
        encoded.append(file.getvalue())
    for index in range(count):
        path = folder / str(index % 10) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded[index % len(encoded)])
    return sum(map(len, encoded)) // len(encoded)


def cases(folder: pathlib.Path, archive: str | None, quality: int) -> Iterator[Case]:
    floats, photos, shards = folder / "floats.npy", folder / "photos", folder / "shards"
    np.save(floats, np.random.default_rng(0).random((8192, 32, 32, 8), np.float32))
    peers = {
        "NumPy memory map, standardised": functools.partial(from_memory_map, floats, True),
        "NumPy memory map alone": functools.partial(from_memory_map, floats, False),
    }
    yield Case("32×32×8 floats", (16, 32, 256), {"source": str(floats), "floats": True}, peers)

    kilobytes = write_photos(photos, 320, (500, 375), quality) // 1000
    for size, name, read in (256, "OpenCV", with_opencv), (64, "Pillow's `draft`", with_draft):
        title, fields = f"500×375 JPEGs of {kilobytes} kB, to {size}", {"source": str(photos)}
        peer = {name: functools.partial(from_files, read, photos, size)}
        for resizing, compared in ("fast", peer), ("exact", {}):
            given = fields | {"image_size": size, "resizing": resizing}
            yield Case(f"{title}, `{resizing}`", (32,), given, compared, is_large=True)

    if archive:
        title = f"`{os.path.basename(archive)}`, after the first epoch"
        yield Case(title, (16, 32, 512), {"source": archive, "image_size": 32})
    yield Case("Fashion-MNIST", (16,), {"source": "fashion_mnist"})
    data.prepare(data.open_dataset(str(photos), image_size=64), shards)
    yield Case("Prepared 64×64×3 pixels", (32,), {"source": str(shards)})
    codec: Any = NoiseCodec()
    noise = data.open_dataset("synthetic:8x8x3:10")
    data.prepare(noise, folder / "latents", codec=codec, codec_description={"type": "noise"})
    fields = {"source": str(folder / "latents"), "codec": codec}
    yield Case("Prepared 32×32×4 latents, with their noise", (256,), fields)


def examples_per_second(batches: Iterator[Any], batch_size: int) -> float:
    """The clock stops only when the threads have read as far ahead as they had at its start."""
    import jax

    start, count = time.process_time(), 0
    while time.process_time() - start < _ROUND_SECONDS:
        for batch in itertools.islice(batches, steps := 1 + count // 8):
            last = batch
        jax.block_until_ready(last)
        count += steps
    wait_until_idle()
    return count * batch_size / (time.process_time() - start)


def wait_until_idle() -> None:
    while True:
        start = time.process_time()
        time.sleep(0.05)
        if time.process_time() - start < 0.002:
            return


def print_rates(all_cases: Iterator[Case]) -> None:
    from diffuse import training

    limit, rows = caching.MAX_BYTES, []
    for case in all_cases:
        # These few files stand for more than memory holds, so none may be kept.
        caching.MAX_BYTES = 0 if case.is_large else limit
        images = training.Images(**case.images, batch_size=1, flip=True, seed=0)
        for size in case.batch_sizes:
            sides = [dataclasses.replace(images, batch_size=size).batches(0)]
            sides += [peer(size) for peer in case.peers.values()]
            for _ in range(1 if case.is_large else len(images.dataset) // size + 1):
                for side in sides:
                    next(side)
            wait_until_idle()
            rounds = [[examples_per_second(side, size) for side in sides] for _ in range(_ROUNDS)]
            ours, *peers = map(statistics.median, zip(*rounds, strict=True))
            named = zip(case.peers, peers, strict=True)
            for cells in [f"{r:,.0f}, {name} | {ours / r:.2f}" for name, r in named] or ["|"]:
                rows.append(f"| {case.title} | {size} | {ours:,.0f} | {cells} |")
    print("| data | batch | diffuse | peer | ratio |", "|---|---|---|---|---|", *rows, sep="\n")


def use_everything(source: str, out: str) -> None:
    """Prepares the source and reads the result, then prints CPU seconds and peak megabytes."""
    prepared = data.prepare(data.open_dataset(source, image_size=64), out)
    for first in range(0, len(prepared), 100):
        prepared.read(range(first, min(first + 100, len(prepared))))
    print(commands.own_cost())


def print_memory(folder: pathlib.Path) -> None:
    for count in 2000, 20_000:
        write_photos(folder / f"photos{count}", count, (128, 96), quality=75)
        print(f"check, prepare and read {count:7,} JPEGs", end="", flush=True)
        paths = f"{folder}/photos{count}", f"{folder}/shards{count}"
        command = commands.call(__spec__.name, use_everything, *paths)
        subprocess.run(command, check=True, env=commands.environment())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--zip", help="small images to time as well, such as CIFAR-10's")
    parser.add_argument("--quality", type=int, default=90, help="of the JPEGs that are timed")
    parser.add_argument("--memory", action="store_true", help="measure memory, and not rates")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        os.environ["DIFFUSE_CACHE"] = str(folder / "cache")
        if args.memory:
            print_memory(folder)
        else:
            print_rates(cases(folder, args.zip, args.quality))


if __name__ == "__main__":
    main()
