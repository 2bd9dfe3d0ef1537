"""The arguments that choose a trained model, shared by `sample` and `export`."""

import argparse


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, a folder made by export or import, or a Hugging Face repository",
    )
    parser.add_argument("--step", type=int, help="a run's checkpoint (default: the newest)")
    parser.add_argument(
        "--ema",
        help="a run's weight average by name, `none` for the weights as trained, or a relative "
        "length such as 0.08 to rebuild from snapshots (default: the first average)",
    )
    parser.add_argument(
        "--allow_imports",
        action="store_true",
        help="let model.json name classes from outside diffuse, and import them",
    )
