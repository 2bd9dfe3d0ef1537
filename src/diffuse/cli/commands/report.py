"""`diffuse report`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run, a sweep, or a folder of them.")


def run(args: argparse.Namespace) -> None:
    from diffuse.reports import page
    from diffuse.utils import files

    print(files.shortened(page.write(files.absolute(args.folder))))
