"""The released Stable Diffusion autoencoder beside diffusers: `prepare`, and decoding.

    python -m benchmarks.speed.released_vae photos [--sizes=128,256] [--images=16] [--rounds=3]

Both sides read the same images, write their latents to disk, and decode those to pixels, in
float32 on the CPU, in interleaved rounds. diffusers runs eagerly in each of PyTorch's two memory
layouts, on one image and on eight at a time, and the fastest counts. It needs the `peers` extra.
"""

import argparse
import copy
import functools
import itertools
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import diffuse
from benchmarks.common import timing
from diffuse import data

_MOST_APART = 1e-3


class Side(NamedTuple):
    prepare: Callable[[data.Dataset, pathlib.Path], np.ndarray]
    decode: Callable[[np.ndarray], np.ndarray]


def our_side(source: str) -> Side:
    from diffuse.models import autoencoders, batch_runner, serialising

    codec = autoencoders.open_codec(source)

    def prepare(images: data.Dataset, folder: pathlib.Path) -> np.ndarray:
        described = serialising.describe(codec)
        stored = data.prepare(images, folder, flips=False, codec=codec, codec_description=described)
        return stored.read(range(len(stored)), fields=["mean"])["mean"]

    def decode(latents: np.ndarray) -> np.ndarray:
        return batch_runner.in_usual_sizes(codec.decode, np.asarray(codec.normalise(latents)))

    return Side(prepare, decode)


def peer_sides(source: str) -> dict[str, Side]:
    import diffusers
    import torch

    def parts(values: np.ndarray, layout: Any, size: int) -> list[torch.Tensor]:
        planes = torch.tensor(values).movedim(-1, 1).split(size)
        return [each.contiguous(memory_format=layout) for each in planes]

    def side(vae: Any, layout: Any, size: int) -> Side:
        @torch.inference_mode()
        def prepare(images: data.Dataset, folder: pathlib.Path) -> np.ndarray:
            read = images.read(range(len(images)))["image"]
            found = [vae.encode(x / 127.5 - 1).latent_dist for x in parts(read, layout, size)]
            mean, std = torch.cat([x.mean for x in found]), torch.cat([x.std for x in found])
            np.savez(folder, mean=mean, std=std)
            return mean.movedim(1, -1).numpy()

        @torch.inference_mode()
        def decode(latents: np.ndarray) -> np.ndarray:
            found = [vae.decode(x).sample for x in parts(latents, layout, size)]
            return torch.cat(found).movedim(1, -1).numpy()

        return Side(prepare, decode)

    first = diffusers.AutoencoderKL.from_pretrained(source).eval()
    layouts = {"": torch.contiguous_format, ", channels last": torch.channels_last}
    copies = {name: copy.deepcopy(first).to(memory_format=form) for name, form in layouts.items()}
    return {
        f"diffusers{name}, {size} at a time": side(copies[name], layouts[name], size)
        for name, size in itertools.product(layouts, (1, 8))
    }


def compare(
    work: str, jobs: dict[str, Callable[[], np.ndarray]], rounds: int
) -> tuple[np.ndarray, bool]:
    """Prints the figures. Returns our result, and whether diffusers' agrees."""
    ours, theirs = (job() for job in list(jobs.values())[:2])
    apart = np.abs(ours - theirs).max() / np.abs(theirs).max()
    seconds = timing.medians(jobs, rounds)
    ratio = min(list(seconds.values())[1:]) / seconds["diffuse"]
    print(f"\n{work}: {ratio:.2f} times as fast, and at most {apart:.1e} of the range apart")
    for name, taken in seconds.items():
        print(f"  {name:44}{taken / len(ours):7.3f} s an image", flush=True)
    return ours, apart <= _MOST_APART


def measure(sides: dict[str, Side], images: data.Dataset, rounds: int) -> bool:
    def prepare(side: Side) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            return side.prepare(images, pathlib.Path(folder, "latents"))

    size = f"{images.info.image_shape[0]} pixels"
    jobs: Any = {name: functools.partial(prepare, side) for name, side in sides.items()}
    latents, is_encoded = compare(f"prepare at {size}", jobs, rounds)
    jobs = {name: functools.partial(side.decode, latents) for name, side in sides.items()}
    return compare(f"decoding at {size}", jobs, rounds)[1] and is_encoded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--sizes", default="128,256")
    parser.add_argument("--images", type=int, default=16, help="at 128 pixels; fewer if larger")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sizes = args.sizes.split(",")
    if not all(map(str.isdecimal, sizes)) or min(*map(int, sizes), args.images, args.rounds) < 1:
        parser.error("--sizes, --images and --rounds take whole numbers from 1.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    diffuse.configure()
    sides, agree = {"diffuse": our_side(args.model)} | peer_sides(args.model), []
    for size in map(int, sizes):
        images = data.open_dataset(args.data, image_size=size, channels=3)
        count = min(max(args.images * 128**2 // size**2, 1), len(images))
        agree.append(measure(sides, images.subset(np.arange(count)), args.rounds))
    if not all(agree):
        raise SystemExit(f"The results are more than {_MOST_APART:g} of their range apart.")


if __name__ == "__main__":
    main()
