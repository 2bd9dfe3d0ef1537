"""A released DDPM beside diffusers: how far apart their samples are, and how fast each is.

    taskset -c 0 python -m benchmarks.speed.released_unet [--batches=1,8] [--steps=10] [--rounds=3]

Both take DDIM steps from the same noise, in float32 on the CPU, in interleaved rounds.
diffusers runs eagerly in each of PyTorch's two memory layouts, and the faster counts. Times are
processor seconds, so pin the process to one core. It needs the `peers` extra.
"""

import argparse
import copy
import dataclasses
import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import diffuse
from benchmarks.common import commands, timing

_MOST_APART = 1e-3
_Sample = Callable[[np.ndarray, int], np.ndarray]


def our_side(source: str) -> _Sample:
    import jax

    with tempfile.TemporaryDirectory() as folder:
        commands.run("import", source, f"{folder}/model")
        model = diffuse.load(f"{folder}/model")
        model = dataclasses.replace(model, params=jax.device_put(model.params))

    def sample(noise: np.ndarray, steps: int) -> np.ndarray:
        sampler = model.sampler(solver="ddim", steps=steps)
        (batch,) = model.batches(len(noise), sampler=sampler, noise=noise, batch_size=len(noise))
        return np.asarray(batch.x)

    return sample


def peer_sides(source: str) -> tuple[dict[str, _Sample], tuple[int, ...]]:
    """Also returns the shape of an image."""
    import diffusers
    import torch

    pipeline = diffusers.DDIMPipeline.from_pretrained(source)

    @torch.inference_mode()
    def sample(unet: Any, layout: Any, noise: np.ndarray, steps: int) -> np.ndarray:
        x = torch.tensor(noise).movedim(-1, 1).contiguous(memory_format=layout)
        pipeline.scheduler.set_timesteps(steps)
        for t in pipeline.scheduler.timesteps:
            x = pipeline.scheduler.step(unet(x, t).sample, t, x).prev_sample
        return x.movedim(1, -1).numpy()

    layouts = {
        "diffusers": torch.contiguous_format,
        "diffusers, channels last": torch.channels_last,
    }
    sides: dict[str, _Sample] = {
        name: functools.partial(sample, copy.deepcopy(pipeline.unet).to(memory_format=form), form)
        for name, form in layouts.items()
    }
    config = pipeline.unet.config
    return sides, (*np.broadcast_to(config.sample_size, 2), config.in_channels)


def compare(
    ours: _Sample, peers: dict[str, _Sample], noise: np.ndarray, steps: int, rounds: int
) -> bool:
    """Prints the figures of one batch size, and says whether the samples agree."""
    start = time.process_time()
    found = ours(noise, steps)
    first = time.process_time() - start
    apart = np.abs(found - peers["diffusers"](noise, steps)).max()
    jobs = {
        k: functools.partial(side, noise, steps) for k, side in ({"diffuse": ours} | peers).items()
    }
    seconds = timing.medians(jobs, rounds, clock=time.process_time)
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
    diffuse.configure()
    ours, (peers, shape) = our_side(args.model), peer_sides(args.model)
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    agree = [
        compare(ours, peers, normal((int(size), *shape)), args.steps, args.rounds)
        for size in batches
    ]
    if not all(agree):
        raise SystemExit(f"The samples are more than {_MOST_APART:g} apart.")


if __name__ == "__main__":
    main()
