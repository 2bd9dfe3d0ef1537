"""`diffuse export`."""

import argparse

from diffuse.cli.commands import model_flags
from diffuse.utils import files
from diffuse.utils.progress import say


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

    # JAX loads here, so that --help is quick.
    from diffuse.convert.pipeline_export import write_for_diffusers
    from diffuse.models import loading
    from diffuse.tasks import exporting

    chosen = {"step": args.step, "ema": args.ema, "allow_imports": args.allow_imports}
    if args.format == "diffusers":
        write_for_diffusers(loading.load(args.model, **chosen), args.out)
        say(f"Wrote {args.out}. Its README.md has the three lines that load it.")
    else:
        exporting.export(args.model, args.out, **chosen)
        say(f"Wrote {args.out}.")
