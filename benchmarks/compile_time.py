"""Times the tracing and compiling of a DiT's training step, with and without the scan over blocks.

python benchmarks/compile_time.py [--model=XL/2]
"""

import argparse
import time

import jax
from kauldron import konfig

import diffuse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="XL/2")
    config = f"imagenet/dit:{parser.parse_args().model}"
    jax.config.update("jax_enable_compilation_cache", False)
    for scan in (True, False):
        overrides = {"aux.data": "synthetic:256x256x3:1000", "model.network.scan": scan}
        trainer = konfig.resolve(diffuse.load_config(config, overrides))
        start = time.perf_counter()
        lowered = trainer.trace_step().lower()
        traced = time.perf_counter()
        lowered.compile()
        compiling = time.perf_counter() - traced
        print(f"scan={scan}: traced in {traced - start:.0f} s, compiled in {compiling:.0f} s")


if __name__ == "__main__":
    main()
