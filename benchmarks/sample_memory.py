"""Measures the peak memory of `diffuse sample` at two counts, for every kind of output.

    python benchmarks/sample_memory.py [--counts=64,50000]

The model is a micro DiT on 32×32 colour images, so that any growth comes from the outputs:
50,000 of them are 154 MB as bytes and 614 MB as floats. It runs on Linux and macOS.
"""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile

_OUTPUTS = ("folder", "grid.png", "images.npz", "floats.npy")
# Made in a process of its own, because a child's peak starts from its parent's memory.
_MAKE_MODEL = """
import sys, jax
from diffuse.diffusion import Process, Sampler
from diffuse.models import export
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.nn import DiT

network = DiT(width=16, depth=1, heads=2, patch=8)
description = Description(network, Process(), (32, 32, 3), sampler=Sampler(steps=1))
export.write(Model(description, jax.jit(description.init_params)(jax.random.key(0))), sys.argv[1])
"""


def peak_megabytes(model: pathlib.Path, output: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["sample", str(model), f"--out={folder}/{output}", f"--num={count}"]
        # An empty cache makes every run compile, so that they all pay the same fixed cost.
        environment = {**os.environ, "DIFFUSE_CACHE": f"{folder}/cache"}
        child = os.posix_spawn(
            sys.executable, [sys.executable, "-m", "diffuse", *arguments], environment
        )
        _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"diffuse {' '.join(arguments)} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", default="64,50000")
    counts = [int(count) for count in parser.parse_args().counts.split(",")]
    with tempfile.TemporaryDirectory() as folder:
        model = pathlib.Path(folder) / "model"
        subprocess.run([sys.executable, "-c", _MAKE_MODEL, model], check=True)
        print("| output |", " | ".join(f"{count:,} images" for count in counts), "|")
        print("|---" * (len(counts) + 1) + "|")
        for output in _OUTPUTS:
            peaks = [f"{peak_megabytes(model, output, count):.0f} MB" for count in counts]
            print(f"| {output} |", " | ".join(peaks), "|", flush=True)


if __name__ == "__main__":
    main()
