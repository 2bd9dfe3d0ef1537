"""A released DDPM beside diffusers: how far apart their pictures are, and how fast each draws.

    taskset -c 0 python benchmarks/released_unet.py [--batches=1,8] [--steps=10] [--rounds=3]

Both take DDIM steps from the same noise, in float32 on the CPU, in one process, and take turns.
diffusers runs eagerly in each of PyTorch's two memory layouts, and the faster counts. Times are
processor seconds, so pin the process to one core. It needs the `peers` extra.
"""

import argparse
import copy
import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from diffuse.utils import runtime

_MOST_APART = 1e-3
_Draw = Callable[[np.ndarray, int], np.ndarray]


def our_side(source: str) -> _Draw:
    import jax

    from diffuse.convert.diffusers_import import import_pipeline

    model = import_pipeline(source)
    model = dataclasses.replace(model, params=jax.device_put(model.params))

    def draw(noise: np.ndarray, steps: int) -> np.ndarray:
        sampler = model.sampler(solver="ddim", steps=steps)
        (batch,) = model.batches(len(noise), sampler=sampler, noise=noise, batch_size=len(noise))
        return np.asarray(batch.x)

    return draw


def peer_sides(source: str) -> tuple[dict[str, _Draw], tuple[int, ...]]:
    """Also returns the shape of an image."""
    import diffusers
    import torch

    pipeline = diffusers.DDIMPipeline.from_pretrained(source)

    @torch.inference_mode()
    def draw(unet: Any, layout: Any, noise: np.ndarray, steps: int) -> np.ndarray:
        x = torch.tensor(noise).movedim(-1, 1).contiguous(memory_format=layout)
        pipeline.scheduler.set_timesteps(steps)
        for t in pipeline.scheduler.timesteps:
            x = pipeline.scheduler.step(unet(x, t).sample, t, x).prev_sample
        return x.movedim(1, -1).numpy()

    layouts = {
        "diffusers": torch.contiguous_format,
        "diffusers, channels last": torch.channels_last,
    }
    sides: dict[str, _Draw] = {
        name: functools.partial(draw, copy.deepcopy(pipeline.unet).to(memory_format=form), form)
        for name, form in layouts.items()
    }
    config = pipeline.unet.config
    return sides, (*np.broadcast_to(config.sample_size, 2), config.in_channels)


def timed(draw: _Draw, noise: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
    start = time.process_time()
    images = draw(noise, steps)
    return time.process_time() - start, images


def compare(
    ours: _Draw, peers: dict[str, _Draw], noise: np.ndarray, steps: int, rounds: int
) -> bool:
    """Prints the figures of one batch size, and says whether the pictures agree."""
    first, _ = timed(ours, noise, steps)
    for draw in peers.values():
        draw(noise, 1)
    sides = {"diffuse": ours, **peers}
    turns = [
        {name: timed(draw, noise, steps) for name, draw in sides.items()} for _ in range(rounds)
    ]
    seconds = {name: statistics.median(turn[name][0] for turn in turns) for name in sides}
    apart = np.abs(turns[0]["diffuse"][1] - turns[0]["diffusers"][1]).max()
    ratio = min(seconds[name] for name in peers) / seconds["diffuse"]
    print(f"\nbatch {len(noise)}: {ratio:.2f} times as fast, and at most {apart:.1e} apart")
    for name, taken in seconds.items():
        print(f"  {name:28}{taken / len(noise):7.2f} s an image")
    print(f"  diffuse's first call took {first - seconds['diffuse']:.0f} s more, to compile")
    return apart <= _MOST_APART


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--batches", default="1,8")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    batches = args.batches.split(",")
    if not all(map(str.isdecimal, batches)) or min(*map(int, batches), args.steps, args.rounds) < 1:
        parser.error("--batches, --steps and --rounds take whole numbers from 1.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    runtime.configure()
    ours, (peers, shape) = our_side(args.model), peer_sides(args.model)
    draw_noise = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    agree = [
        compare(ours, peers, draw_noise((int(size), *shape)), args.steps, args.rounds)
        for size in batches
    ]
    if not all(agree):
        raise SystemExit(f"The pictures are more than {_MOST_APART:g} apart.")


if __name__ == "__main__":
    main()
