"""The flags that say what a data set's examples are. Defining them imports nothing heavy."""

import argparse
from typing import Any


def add_to(parser: argparse.ArgumentParser, default: str, *, kind: bool = True) -> None:
    """`default` says where the kind, the channels and the length come from otherwise."""
    add = parser.add_argument_group(f"what an example is (default: {default})").add_argument
    if kind:
        add("--kind", help="images, points, series, volumes, video or tokens")
    add("--columns", default=(), metavar="A,B", help="those of a table that become channels")
    add("--variables", default=(), metavar="U,V", help="those of a NetCDF, Zarr or HDF5 file")
    add(
        "--length", type=int, help="cut recordings, videos and text into windows of this many steps"
    )


def given(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the options of `open_dataset` that the flags set, if the command has them."""
    values = {name: vars(args).get(name) for name in ("columns", "variables", "length")}
    return {name: value for name, value in values.items() if value not in (None, ())}
