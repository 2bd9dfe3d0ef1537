"""The launcher's flags for sweeps."""

import argparse

from diffuse.errors import UserError
from diffuse.sweeps import slurm_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sweeps").add_argument
    add("--sweep", metavar="FILE[:A,B]", help="Runs every point of a sweep.")
    add("--parallel", type=int, metavar="N", help="How many points run at once.")
    add("--launcher", choices=("local", "slurm"), default="local", help="Where they run.")
    add("--slurm", metavar="OPTIONS", help='For sbatch, as in "partition=gpu nodes=2".')
    add("--rank_by", metavar="SCALAR[:max]", help="What the best point is best at.")
    add(
        "--halving",
        type=int,
        nargs="?",
        const=2,
        metavar="FACTOR",
        help="Trains all points to --stop_at, then the best 1/FACTOR that much further, and so on.",
    )


def check(flags: argparse.Namespace) -> None:
    given = [n for n in ("parallel", "slurm", "rank_by", "halving") if vars(flags)[n] is not None]
    given += ["launcher"] * (flags.launcher != "local")
    if given and not flags.sweep:
        raise UserError(f"--{given[0]} is for sweeps. Add --sweep=FILE, or drop it.")
    if flags.parallel is not None and flags.parallel < 1:
        raise UserError(f"--parallel must be at least 1, not {flags.parallel}.")
    if flags.slurm is not None and flags.launcher != "slurm":
        raise UserError("--slurm holds options for the cluster. Add --launcher=slurm.")
    slurm_options.parse(flags.slurm or "")
    if flags.halving is None:
        return
    if flags.halving < 2:
        raise UserError(f"--halving keeps one point in 2 or more, not one in {flags.halving}.")
    if flags.stop_at is None or flags.rank_by is None:
        raise UserError(
            "--halving needs the step of its first choice and a scalar to choose by, as in "
            "--stop_at=100 --rank_by=loss."
        )
    if flags.mode == "eval" or (flags.mode == "train" and flags.eval_names is not None):
        raise UserError("--halving trains. To choose by a score, pass --mode=train_eval.")
