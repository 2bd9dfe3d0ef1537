"""`diffuse train` and `kd_main.py`."""

import argparse
import pdb
import sys
import traceback

from diffuse.cli.sweeping import flags as sweep_flags

TAKES_OPEN_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--cfg.PATH=VALUE overrides a field, as in --cfg.aux.batch_size=32. "
        "--jax_NAME=VALUE sets one of JAX's own flags."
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
        ("deterministic", "Asks XLA for repeatable GPU kernels."),
        ("dry_run", "Checks and prints the config or the sweep, and writes nothing."),
        ("is_test", "One step and one small pass of each evaluator, in a temporary folder."),
        ("catch_post_mortem", "Opens the debugger on an error, when there is a terminal."),
    ):
        add(f"--{name}", nargs="?", type=_boolean, const=True, default=False, help=summary)
    sweep_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from diffuse.cli import running
    from diffuse.cli.request import Request
    from diffuse.cli.sweeping import running as sweeping

    try:
        request = Request.from_flags(args)
        sweep_flags.check(args)
        return sweeping.run(request) if args.sweep else running.run(request)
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
