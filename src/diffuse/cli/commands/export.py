"""`diffuse export`."""

import argparse

from diffuse.cli.commands import model_flags
from diffuse.models import folders
from diffuse.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_to(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder")


def run(args: argparse.Namespace) -> None:
    folders.check_unused(args.out)

    from diffuse.tasks.exporting import export  # JAX loads here, so that --help is quick.

    export(args.model, args.out, step=args.step, ema=args.ema, allow_imports=args.allow_imports)
    say(f"Wrote {args.out}.")
