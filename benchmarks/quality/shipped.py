"""Trains configs on a part of a data set, and judges their samples as they ship.

    python -m benchmarks.quality.shipped fashion_mnist:28 dit distill
    python -m benchmarks.quality.shipped cifar10.zip:32 photos --seeds=1
    python -m benchmarks.quality.shipped cifar10.zip:32 photos --set num_train_steps=3500

It shares its splits and judges with time_to_quality.py. `distill` takes the config before it as its
teacher. The same command again goes on where it stopped. It needs the `peers` extra.
"""

import argparse
import pathlib
import statistics
import sys

import diffuse
from benchmarks.common import commands
from benchmarks.quality.judge import Judge
from benchmarks.quality.results import Ledger, Point, Scores, heading, row, source_and_size
from diffuse import pixels

_SHOWN_OF_A_CLASS = 8


def measured(
    judge: Judge, config: str, seed: int, teacher: str, steps: int | None, changes: list[str]
) -> Scores:
    """Also writes a grid. Its seconds are the processor time of the last training command."""
    folder = judge.folder / ",".join([_run_name(config, seed, teacher), *changes])
    settings = {"aux.base": judge.folder / _run_name(teacher, seed)} if teacher else judge.overrides
    if teacher and steps:  # A student is trained for its number of steps.
        folder = folder.with_name(f"{folder.name}-{steps}")
        settings["aux.sample_steps"] = steps
    flags = (f"--cfg.{change}" for change in changes)
    seconds = commands.train(config, folder, *flags, overrides=settings | {"seed": seed})
    model, labels = diffuse.load(folder), judge.stand_ins("report")[1]
    classes = len(model.class_names)
    grid = pixels.grid(model.sample(_SHOWN_OF_A_CLASS * classes, steps=steps), classes)
    pixels.write_png(folder / "grid.png", grid)
    images = model.sample(len(labels), labels.tolist(), steps=steps)
    return judge.score(images, labels, "report") | {"seconds": seconds}


def _run_name(config: str, seed: int, teacher: str = "") -> str:
    return f"{pathlib.Path(config).stem}-{_run_name(teacher, seed) if teacher else f'seed{seed}'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=source_and_size, help="SOURCE:SIZE")
    parser.add_argument("configs", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sample_steps", type=int, help="By default, each config's own.")
    parser.add_argument("--set", nargs="+", default=[], metavar="FIELD=VALUE", help="Overrides.")
    parser.add_argument("--folder", type=pathlib.Path, default="runs/quality")
    args = parser.parse_args()
    if args.seeds < 1 or pathlib.Path(args.configs[0]).stem == "distill":
        parser.error("Give at least one seed, and a teacher's config before distill.")
    if args.set and len(args.configs) > 1:
        parser.error("--set changes one config. Give only one.")
    diffuse.configure()
    judge = Judge.within(args.folder, *args.data)
    ledger = Ledger(judge.folder / "quality.json")
    lines = [heading(), row("Real images", Point(0, [judge.floor("report")]))]
    for before, config in zip(["", *args.configs], args.configs, strict=False):
        teacher = before if pathlib.Path(config).stem == "distill" else ""
        title = f"{config} of {teacher}" if teacher else config
        title += f" in {args.sample_steps} steps" if args.sample_steps else ""
        title = ", ".join([title, *args.set])
        options = teacher, args.sample_steps, args.set
        seeds = [
            ledger.once(f"{title}, seed {seed}", measured, judge, config, seed, *options)
            for seed in range(args.seeds)
        ]
        lines.append(row(title, Point(statistics.median(s["seconds"] for s in seeds), seeds)))
    print(*lines, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except diffuse.UserError as error:
        sys.exit(f"error: {error}")
