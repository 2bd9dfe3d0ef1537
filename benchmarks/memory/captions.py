"""Measures how peak memory grows with the number of captions.

    python -m benchmarks.memory.captions [--counts 10000 1000000] [--table_rows=100000]

Each caption is distinct and has 80 letters, and each image is one pixel. A stand-in for the text
encoder gives one token at no cost. Each figure is from a process of its own, and needs Linux.
"""

import argparse
import contextlib
import io
import os
import subprocess
import tempfile
import types
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import commands
from diffuse import data


def caption(index: int) -> str:
    return f"picture {index} of a small red boat on a lake, at dawn".ljust(80, ".")


def read(source: str, fields: Sequence[str]) -> None:
    """Opens the data and reads 10,000 shuffled examples, with their tokens if it has them."""
    dataset = data.open_dataset(source, extra_fields=fields)
    for rows in np.random.default_rng(0).integers(len(dataset), size=(100, 100)):
        batch = dataset.read(rows)
        for store in dataset.captions.token_stores if dataset.captions else ():
            assert len(store.read([text for (text,) in batch["text"]])) == len(set(rows))


def prepare(source: str) -> None:
    from diffuse.conditions import Text

    class FreeText(Text):
        def opened(self) -> Any:
            return types.SimpleNamespace(sha256="", config={"d_model": 8})

        def review(self, data: object) -> None:
            pass

        def tokens(self, texts: Sequence[str], *, cache: bool = True) -> list[np.ndarray]:
            return [np.zeros((1, 8), np.float16)] * len(texts)

    dataset = data.open_dataset(source, extra_fields=["text"])
    data.prepare(dataset, f"{source}.shards", text=FreeText(), batch_size=1024)


def write_table(path: str, count: int) -> None:
    Image.new("L", (1, 1), 255).save(pixel := io.BytesIO(), "PNG")
    with zipfile.ZipFile(path, "w") as archive:
        rows = "".join(f'{index}.png,"{caption(index)}"\n' for index in range(count))
        archive.writestr("metadata.csv", f"file_name,text\n{rows}")
        for index in range(count):
            archive.writestr(f"{index}.png", pixel.getvalue())


def measure(title: str, job: str, source: str) -> None:
    print(f"{title:<40}{job:<10}", end="", flush=True)
    command = commands.call(__spec__.name, child, job, source)
    subprocess.run(command, check=True, env=commands.environment())


def child(job: str, source: str) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        prepare(source) if job == "prepare" else read(source, ["text"] * (job == "captions"))
    print(commands.own_cost())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--counts", type=int, nargs="*", default=[10_000, 1_000_000])
    parser.add_argument("--table_rows", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DIFFUSE_CACHE"] = f"{folder}/cache"
        for count in args.counts:
            images, path = np.full((count, 1, 1, 1), 255, np.uint8), f"{folder}/{count}.npz"
            np.savez(path, images=images, texts=list(map(caption, range(count))), layout="NHWC")
            for job in ("images", "captions", "prepare"):
                measure(f"{count:,} in a .npz", job, path)
            for job in ("images", "captions"):
                measure(f"{count:,} in shards, with tokens", job, f"{path}.shards")
        write_table(path := f"{folder}/table.zip", args.table_rows)
        for job in ("images", "captions"):
            measure(f"{args.table_rows:,} in a zip's metadata.csv", job, path)


if __name__ == "__main__":
    main()
