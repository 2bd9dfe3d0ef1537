"""`diffuse train` and `kd_main.py`."""

import argparse
import pdb
import sys
import traceback

from diffuse.errors import UserError
from diffuse.utils import signals

TAKES_OPEN_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--cfg.PATH=VALUE overrides a field, as in --cfg.aux.batch_size=32. "
        "--jax_NAME=VALUE sets one of JAX's flags."
    )
    add = parser.add_argument
    add("--cfg", "--config", metavar="FILE[:ARG]", help="A config file, or a shipped one's name.")
    add("--workdir", help="The run folder. By default, runs/<config>.")
    add("--resume", metavar="DIR", help="Goes on with a run, from the config stored in it.")
    add("--eval_names", metavar="A,B", help="Evaluates the run's checkpoints, and does not train.")
    add(
        "--mode",
        choices=("train", "eval", "train_eval"),
        default="train",
        help="eval runs every evaluator. train_eval trains with an evaluator process beside it.",
    )
    add("--from_run", metavar="DIR", help="Evaluates that run's weights, writing to --workdir.")
    add("--sweep_config", metavar="JSON", help='One point\'s overrides: {"path.to.field": value}.')
    add("--stop_at", type=int, metavar="N", help="Pauses after update N, and saves.")
    add("--require_platform", choices=("cpu", "gpu", "tpu"), help="Stops on any other device.")
    add("--wandb", metavar="[ENTITY/]PROJECT", help="Also logs to Weights & Biases.")
    add("--bucket", metavar="B", help="The run folder is B/P/NNN_<workdir>. A bare B is gs://B.")
    add("--prefix", metavar="P", default="", help="A folder within --bucket.")
    add("--coordinator_address", metavar="HOST:PORT", help="Where the first process listens.")
    add("--num_processes", type=int, metavar="N", help="How many processes share the run.")
    add("--process_id", type=int, metavar="I", help="This one's number, from 0.")
    for name, summary in (
        ("accept_changes", "Resumes even if the config or the data have changed."),
        ("allow_imports", "Runs the code that a resumed run or a base model holds or names."),
        ("all_checkpoints", "Evaluates every kept checkpoint, and not only the newest."),
        ("deterministic", "Makes XLA use repeatable GPU kernels."),
        ("dry_run", "Checks and prints the config or the sweep, and writes nothing."),
        ("is_test", "One step and one small pass of each evaluator, in a temporary folder."),
        ("catch_post_mortem", "Opens the debugger on an error, when there is a terminal."),
    ):
        add(f"--{name}", nargs="?", type=_boolean, const=True, default=False, help=summary)
    _add_sweep_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with signals.exiting_at_ctrl_c():
        from diffuse.cli import single_run, sweep
        from diffuse.cli.request import Request

    try:
        request = Request.from_flags(args)
        _check_sweep_flags(args)
        return sweep.run(request) if args.sweep else single_run.run(request)
    except Exception as error:
        if args.catch_post_mortem and sys.stdin.isatty():
            traceback.print_exc()
            pdb.post_mortem(error.__traceback__)
        raise


def _boolean(text: str) -> bool:
    """Accepts `--flag=true` and `--flag=false`, as Abseil's flags do."""
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _add_sweep_arguments(parser: argparse.ArgumentParser) -> None:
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


def _check_sweep_flags(flags: argparse.Namespace) -> None:
    given = [n for n in ("parallel", "slurm", "rank_by", "halving") if vars(flags)[n] is not None]
    given += ["launcher"] * (flags.launcher != "local")
    if given and not flags.sweep:
        raise UserError(f"--{given[0]} is for sweeps. Add --sweep=FILE, or drop it.")
    if flags.parallel is not None and flags.parallel < 1:
        raise UserError(f"--parallel must be at least 1, not {flags.parallel}.")
    if flags.slurm is not None and flags.launcher != "slurm":
        raise UserError("--slurm holds options for the cluster. Add --launcher=slurm.")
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
