"""Exports shipped configs to ONNX, with random weights, and times onnxruntime beside our sampler.

It needs the `onnx` extra. Both sides run in float32, and the times are processor seconds.
"""

import argparse
import dataclasses
import re
import tempfile
import time

import jax
import numpy as np
import onnxruntime

import diffuse
from benchmarks.common import timing
from diffuse.convert.exporting import export
from diffuse.training.building import build


def random_model(config: str, steps: int | None) -> diffuse.Model:
    """A new network gives zeros, on which any export would agree."""
    described, random = (
        build(diffuse.load_config(config)).task.description,
        np.random.default_rng(0),
    )
    sampler = dataclasses.replace(described.sampler, steps=steps or described.sampler.steps)

    def weight(path: tuple[jax.tree_util.DictKey, ...], leaf: jax.Array) -> np.ndarray:
        std = np.prod(leaf.shape[:-1]) ** -0.5 if path[-1].key == "kernel" else 0.2
        return random.normal(path[-1].key == "scale", std / 2, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(described.init_params, jax.random.key(0))
    params = jax.tree.map_with_path(weight, shapes)
    return diffuse.Model(dataclasses.replace(described, sampler=sampler), params)


def measure(config: str, counts: list[int], steps: int | None) -> None:
    model = random_model(config, steps)
    options = onnxruntime.SessionOptions()
    # Threads that spin while they wait would count as work.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory() as folder:
        seconds = timing.seconds_of(lambda: export(model, folder, "onnx"), 1e-3, time.process_time)
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options)
        with open(f"{folder}/README.md", encoding="utf-8") as card:
            (given,) = re.findall(r"^inputs = (\{.*?^\})", card.read(), re.DOTALL | re.MULTILINE)
    for count in counts:
        inputs = eval(given, {"np": np, "random": np.random.default_rng(0), "count": count})
        asked = {"noise": inputs["noise"], "labels": inputs.get("label")}
        asked |= {c.inputs[0]: inputs[c.name] for c in model.description.conditions}
        jobs = {
            "ours": lambda asked=asked: model.sample(**asked),
            "onnxruntime": lambda inputs=inputs: session.run(None, inputs)[0],
        }
        ours, theirs = timing.medians(jobs, 3, 0.1, time.process_time).values()
        difference = np.abs(jobs["ours"]() - jobs["onnxruntime"]()).max()
        print(
            f"| `{config}` | {count} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} | "
            f"{difference:.2g} | {seconds:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["dit", "imf", "edm", "points"])
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 16], help="batch sizes")
    parser.add_argument("--steps", type=int, help="solver steps (default: each config's)")
    args = parser.parse_args()
    diffuse.configure()
    print("| config | batch | ours, s | onnxruntime, s | ratio | largest difference | export, s |")
    for config in args.configs:
        measure(config, args.counts, args.steps)


if __name__ == "__main__":
    main()
