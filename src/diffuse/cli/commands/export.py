"""`diffuse export`."""

import argparse

from diffuse.cli.commands import model_flags
from diffuse.utils import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_to(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument(
        "--format",
        choices=("diffuse", "diffusers", "onnx"),
        default="diffuse",
        help="what will load it; diffusers and onnx need no JAX (default: diffuse)",
    )
    model_flags.add_sampler(parser, "the sampler that --format=onnx fixes")


def run(args: argparse.Namespace) -> None:
    files.check_unused(args.out)

    from diffuse.convert.exporting import export  # JAX loads here, so that --help is quick.

    flags = dict(vars(args))
    del flags["guide_step"]
    flags.update(guide=model_flags.guide(args), solver=model_flags.solver(args))
    export(**flags)
