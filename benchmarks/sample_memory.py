"""Measures the peak memory of `diffuse sample` at two counts, for every kind of output.

    python benchmarks/sample_memory.py [--counts=64,50000]

The model is a micro DiT on 32×32 colour images, so that any growth comes from the outputs:
50,000 of them are 154 MB as bytes and 614 MB as floats. It runs on Linux and macOS.
"""

import argparse
import pathlib
import tempfile

from commands import cost, write_micro_model

_OUTPUTS = ("folder", "grid.png", "images.npz", "floats.npy")


def peak_megabytes(model: pathlib.Path, output: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["sample", str(model), f"--out={folder}/{output}", f"--num={count}"]
        # An empty cache makes every run compile, so that they all pay the same fixed cost.
        return cost(arguments, pathlib.Path(folder) / "cache").megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", default="64,50000")
    counts = [int(count) for count in parser.parse_args().counts.split(",")]
    with tempfile.TemporaryDirectory() as folder:
        model = pathlib.Path(folder) / "model"
        write_micro_model(model)
        print("| output |", " | ".join(f"{count:,} images" for count in counts), "|")
        print("|---" * (len(counts) + 1) + "|")
        for output in _OUTPUTS:
            peaks = [f"{peak_megabytes(model, output, count):.0f} MB" for count in counts]
            print(f"| {output} |", " | ".join(peaks), "|", flush=True)


if __name__ == "__main__":
    main()
