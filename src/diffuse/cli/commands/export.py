"""`diffuse export`."""

import argparse

from diffuse.cli.commands import model_flags
from diffuse.utils import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_to(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--format",
        choices=("diffuse", "diffusers"),
        default="diffuse",
        help="the library that will load it; diffusers needs no JAX (default: diffuse)",
    )


def run(args: argparse.Namespace) -> None:
    files.check_unused(args.out)

    from diffuse.convert.exporting import export  # JAX loads here, so that --help is quick.

    export(**vars(args))
