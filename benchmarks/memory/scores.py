"""Measures the peak memory of the nearest-neighbour scores on random float32 features.

python -m benchmarks.memory.scores --count=50000 --width=16
"""

import argparse
import time

import numpy as np

from benchmarks.common.timing import peak_host_bytes
from diffuse.scores.manifolds import manifold_scores

INCEPTION_WIDTH = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50_000, help="rows on each side")
    parser.add_argument("--width", type=int, default=INCEPTION_WIDTH)
    args = parser.parse_args()

    shape = (2, args.count, args.width)
    features = np.random.default_rng(0).standard_normal(shape, np.float32)
    before, start = peak_host_bytes(), time.process_time()
    print(manifold_scores(features[0], features[1], k=3))
    print(f"{args.count} against {args.count}, {args.width} wide")
    print(f"processor time: {time.process_time() - start:.0f} s")
    print(f"features: {features.nbytes / 1e6:.0f} MB")
    print(f"working memory: {(peak_host_bytes() - before) / 1e6:.0f} MB")
    print(f"peak of the process: {peak_host_bytes() / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
