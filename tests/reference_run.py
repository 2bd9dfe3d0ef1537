"""One uninterrupted run of the tiny model, which runs with faults or more devices must equal."""

import functools
import json
import os
import pathlib
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import tiny

from diffuse.cli.main import main

_FLAGS = (
    "--cfg.log_metrics_every=1",
    "--cfg.aux.checkpoint_every=2",
    "--cfg.evals.samples.every=None",
)


def arguments(workdir, *more):
    return ["train", *tiny.flags(workdir, *_FLAGS, *more)]


def launch(workdir, *more):
    return main(arguments(workdir, *more))


@functools.cache
def folder():
    """It keeps the checkpoints of steps 2, 4 and 6."""
    run = pathlib.Path(os.environ["DIFFUSE_CACHE"]) / "reference_run"
    assert launch(run) == 0
    return run


def copy(target, up_to=6):
    shutil.copytree(folder(), target)
    for step in range(up_to + 2, 7, 2):
        shutil.rmtree(target / f"checkpoints/ckpt_{step}")
    return target


def rows(run, collection="train"):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if row["collection"] == collection]


def losses(run):
    return [(row["step"], row["loss"]) for row in rows(run)]


def checkpoint_names(run):
    return sorted(os.listdir(run / "checkpoints"))


def state(run, step):
    """Returns every array of a checkpoint by name, read by Orbax alone."""
    path, reader = run / f"checkpoints/ckpt_{step}/default", ocp.PyTreeCheckpointer()
    wanted = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray), reader.metadata(path).item_metadata.tree
    )
    tree = reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted))
    return {
        jax.tree_util.keystr(name, simple=True, separator="."): value
        for name, value in jax.tree.leaves_with_path(tree)
    }


def assert_same(run):
    """Losses, weights, averages and the optimiser's state, bit for bit."""
    assert losses(run) == losses(folder())
    found, expected = (
        {name: value.tobytes() for name, value in state(each, 6).items()}
        for each in (run, folder())
    )
    assert any(name.startswith("collections.averages.ema.") for name in expected)
    assert found == expected


def largest_file(run, step):
    paths = (run / f"checkpoints/ckpt_{step}/default").glob("ocdbt.*/d/*")
    return max(paths, key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
