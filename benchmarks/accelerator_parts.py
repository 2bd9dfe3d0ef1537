"""Runs one part of accelerator.py, and appends its rows to a file.

Each part imports what it needs itself. `throughput` must not start JAX, which would claim the GPU.
"""

import argparse
import json
import math
import pathlib
import sys
from collections.abc import Iterator

from throughput import compare, has_torch
from workloads import SHAPES, Row


def machine(order: argparse.Namespace) -> Iterator[Row]:
    import jax

    device = jax.devices()[0]
    yield {"platform": device.platform, "device": device.device_kind, "jax": jax.__version__}


def throughput(order: argparse.Namespace) -> Iterator[Row]:
    peer = order.peer_python if has_torch(order.peer_python) else None
    # Compiling the peer takes longer than all else that is quick.
    rounds, mode = (1, "eager") if order.quick else (3, "compiled")
    for row in compare(order.shape, rounds, peer, [mode]):
        yield row if peer else row | {"peer_skipped": f"{order.peer_python} has no PyTorch."}


def attention(order: argparse.Namespace) -> Iterator[Row]:
    import attention_kernels

    yield from attention_kernels.compare(order.quick)


def blocks(order: argparse.Namespace) -> Iterator[Row]:
    import compile_time

    yield from compile_time.of_each_layout(SHAPES[order.shape])


def training(order: argparse.Namespace) -> Iterator[Row]:
    import photos

    yield from photos.train(order.data, pathlib.Path(order.out), order.end, order.quick)


def main(order: argparse.Namespace, rows: str) -> None:
    parts = {part.__name__: part for part in (machine, throughput, attention, blocks, training)}
    for row in parts[order.part](order):
        # JSON has no NaN.
        if bad := [k for k, v in row.items() if isinstance(v, float) and not math.isfinite(v)]:
            row |= dict.fromkeys(bad) | {"error": f"Not finite: {', '.join(bad)}."}
        with open(rows, "a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main(argparse.Namespace(**json.loads(sys.argv[1])), sys.argv[2])
