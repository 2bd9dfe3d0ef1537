"""Times `sample`, `prepare` and `score` up to ten times the images or steps, with peak memory.

    python benchmarks/growth.py [--images=2000] [--steps=16] [--rounds=3] [--features=pixels]

If time grows in line, one more image costs the same from 1 to 4 times the count as from 4 to 10,
whatever the start-up takes. `prepare` and `score` read the PNGs that `sample` wrote.
"""

import argparse
import collections
import pathlib
import statistics
import tempfile

from commands import Cost, cost, write_micro_model

FACTORS = (1, 4, 10)


def commands(args: argparse.Namespace, model: str, out: str, factor: int) -> dict[str, list[str]]:
    images, pngs, sample = args.images, f"{out}/pngs", ["sample", model]
    more_steps = [f"--num={images}", f"--steps={args.steps * factor}", f"--out={out}/steps.npz"]
    score = ["score", pngs, pngs, f"--features={args.features}", "--metrics=fd"]
    return {
        "sample, by images": [*sample, f"--num={images * factor}", f"--out={pngs}"],
        "sample, by steps": [*sample, *more_steps],
        "prepare": ["prepare", pngs, f"{out}/shards", "--image_size=32"],
        "score": score,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--features", default="pixels", help="For `score`.")
    args = parser.parse_args()
    if min(args.images, args.steps, args.rounds) < 1:
        parser.error("--images, --steps and --rounds must each be at least 1.")

    costs: dict[str, dict[int, list[Cost]]] = collections.defaultdict(
        lambda: {factor: [] for factor in FACTORS}
    )
    with tempfile.TemporaryDirectory() as folder:
        write_micro_model(pathlib.Path(folder, "model"))
        for factor in FACTORS * args.rounds:
            # An empty cache makes every command pay the same fixed cost, and reuse no statistics.
            with tempfile.TemporaryDirectory() as out:
                for name, arguments in commands(args, f"{folder}/model", out, factor).items():
                    costs[name][factor].append(cost(arguments, pathlib.Path(out, "cache", name)))

    print("| command |", *(f"{factor}× |" for factor in FACTORS), "later slope over earlier |")
    print("|---" * (len(FACTORS) + 2) + "|")
    for name, found in costs.items():
        medians = [Cost(*map(statistics.median, zip(*found[f], strict=True))) for f in FACTORS]
        earlier, later = (
            (medians[i + 1].seconds - medians[i].seconds) / (FACTORS[i + 1] - FACTORS[i])
            for i in range(2)
        )
        cells = (f"{seconds:.1f} s, {megabytes:.0f} MB |" for seconds, megabytes in medians)
        print(f"| {name} |", *cells, f"{later / earlier:.2f} |")


if __name__ == "__main__":
    main()
