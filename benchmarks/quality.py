"""Trains configs on a part of a data set, and judges their samples as they ship.

    python benchmarks/quality.py fashion_mnist:28 dit_v1 dit distill
    python benchmarks/quality.py cifar10.zip:32 photos --seeds=1

It shares its splits and judges with time_to_quality.py. `distill` takes the config before it as its
teacher. The same command again goes on where it stopped. It needs the `peers` extra.
"""

import argparse
import pathlib
import statistics
import sys
from typing import TYPE_CHECKING

import PIL.Image
from commands import children_seconds, train
from ledger import Ledger
from points import Point, heading, row, source_and_size

import diffuse
from diffuse import pixels
from diffuse.utils import runtime

if TYPE_CHECKING:
    from judging import Judge

_SHOWN_OF_A_CLASS = 8


def measured(judge: "Judge", config: str, seed: int, teacher: str) -> dict[str, float]:
    """Also writes a grid. Its seconds are the processor time of the last training command."""
    folder = judge.folder / _run_name(config, seed, teacher)
    settings = {"aux.base": judge.folder / _run_name(teacher, seed)} if teacher else judge.overrides
    start = children_seconds()
    train(config, folder, f"--cfg.seed={seed}", *(f"--cfg.{k}={v}" for k, v in settings.items()))
    seconds = children_seconds() - start
    model, labels = diffuse.load(folder), judge.stand_ins("report")[1]
    classes = len(model.description.class_names)
    grid = pixels.grid(model.sample(_SHOWN_OF_A_CLASS * classes), classes)
    PIL.Image.fromarray(grid.squeeze()).save(folder / "grid.png")
    images = model.sample(len(labels), labels.tolist())
    return judge.score(images, labels, "report") | {"seconds": seconds}


def _run_name(config: str, seed: int, teacher: str = "") -> str:
    return f"{pathlib.Path(config).stem}-{_run_name(teacher, seed) if teacher else f'seed{seed}'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=source_and_size, help="SOURCE:SIZE")
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folder", type=pathlib.Path, default="runs/quality")
    args = parser.parse_args()
    if args.seeds < 1 or pathlib.Path(args.configs[0]).stem == "distill":
        parser.error("Give at least one seed, and a teacher's config before distill.")
    runtime.configure()
    from judging import Judge

    judge = Judge.within(args.folder, *args.data)
    ledger = Ledger(judge.folder / "quality.json")
    lines = [heading(), row("Real images", Point(0, [judge.floor("report")]))]
    for before, config in zip(["", *args.configs], args.configs, strict=False):
        teacher = before if pathlib.Path(config).stem == "distill" else ""
        title = f"{config} of {teacher}" if teacher else config
        seeds = [
            ledger.once(f"{title}, seed {seed}", measured, judge, config, seed, teacher)
            for seed in range(args.seeds)
        ]
        lines.append(row(title, Point(statistics.median(s["seconds"] for s in seeds), seeds)))
    print(*lines, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except diffuse.UserError as error:
        sys.exit(f"error: {error}")
