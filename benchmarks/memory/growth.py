"""Measures the peak memory of `diffuse sample` for every kind of output, by the count.

    python -m benchmarks.memory.growth [--counts 64 50000]

50,000 samples are 154 MB as bytes and 614 MB as floats. It runs on Linux and macOS.
"""

import argparse
import os
import sys
import tempfile

from benchmarks.common import commands
from benchmarks.common.timing import peak_host_bytes

OUTPUTS = ("folder", "grid.png", "images.npz", "floats.npy")
# So small a model that any growth comes from the code around it.
MICRO_DIT = {
    "num_train_steps": 1,
    "aux.data": "synthetic:32x32x3:0",
    "aux.image_size": 32,
    "aux.sample_steps": 1,
    "aux.guidance": 1.0,
    "model.network.width": 16,
    "model.network.depth": 1,
    "model.network.heads": 2,
    "model.network.patch": 8,
    "evals.samples.every": None,
}


def peak_megabytes(model: str, output: str, count: int) -> float:
    """An empty cache makes every command pay the same fixed cost."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        environment = commands.environment() | {"DIFFUSE_CACHE": f"{folder}/cache"}
        held = [(os.POSIX_SPAWN_DUP2, log.fileno(), stream) for stream in (1, 2)]
        arguments = ["sample", model, f"--out={folder}/{output}", f"--num={count}"]
        command = [*commands.DIFFUSE, *arguments]
        child = os.posix_spawn(command[0], command, environment, file_actions=held)
        _, status, usage = os.wait4(child, 0)
        if status:
            log.seek(0)
            sys.exit(f"{log.read()}This failed: diffuse {' '.join(arguments)}")
        return peak_host_bytes(usage) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", type=int, nargs="+", default=[64, 50_000])
    counts = parser.parse_args().counts
    if min(counts) < 1:
        parser.error("--counts must each be at least 1.")
    with tempfile.TemporaryDirectory() as folder:
        # Children make the model, since a child's peak starts from this process's memory.
        commands.train("flow", f"{folder}/run", overrides=MICRO_DIT)
        commands.run("export", f"{folder}/run", model := f"{folder}/model")
        print("| output |", *(f"{count:,} images |" for count in counts))
        print("|---" * (len(counts) + 1) + "|")
        for output in OUTPUTS:
            peaks = [f"{peak_megabytes(model, output, count):.0f} MB |" for count in counts]
            print(f"| {output} |", *peaks, flush=True)


if __name__ == "__main__":
    main()
