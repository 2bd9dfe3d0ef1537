"""`diffuse score`: compares two sets of examples, or saves the statistics of one."""

import argparse
import json

from diffuse.cli import overwriting
from diffuse.utils.progress import warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("real", metavar="REAL", help="examples, saved statistics, or a 2-D .npy of features")
    add("fake", metavar="FAKE", nargs="?", help="the samples, in any of the same forms")
    add(
        "--features",
        help="inception, dinov2, dinov2-small@56, pixels, or local weights (default: those of "
        "saved statistics, or else inception, or pixels for float images)",
    )
    add(
        "--metrics",
        help="any of fd,sfid,kid,is,precision,recall,density,coverage,histogram_error,"
        "spectrum_error,sliced_wasserstein,c2st,siglip,unigram_error,bigram_error,trigram_error "
        "(default: fd for images, and for other kinds those that suit them)",
    )
    add("--k", type=int, default=3, help="the neighbour that sets each ball's radius (default: 3)")
    add(
        "--kind",
        help="images, points, series, volumes, video or tokens (default: what a file from "
        "`diffuse sample` says, or else images)",
    )
    add(
        "--floats",
        action="store_true",
        help="read both sides unrounded, in their own units (default: only if REAL's range is "
        "not that of 8-bit images, or both sides are finer than 8 bits)",
    )
    add("--columns", default=(), metavar="A,B", help="a table's columns (default: the samples')")
    add("--variables", default=(), metavar="U,V", help="those of a NetCDF, Zarr or HDF5 file")
    add("--length", type=int, help="cut recordings into windows of this (default: the samples')")
    add("--json", action="store_true", help="print one JSON object")
    add("--image_size", type=int, help="crop both sides to this (default: the samples' size)")
    add("--channels", type=int, help="convert both sides to this (default: the samples' channels)")
    add("--real_count", type=int, help="use a seeded choice of this many real examples")
    add("--fake_count", type=int, help="use a seeded choice of this many samples")
    add("--seed", type=int, default=0, help="the seed of those choices")
    add("--split", default="train", help="the part of REAL to read: train, val, test or all")
    add("--label_column", help="the column of REAL that gives classes, or folders, or none")
    add("--white", type=float, help="the value in REAL that is white, such as 4095 for 12 bits")
    add("--all_images", action="store_true", help="read files named like masks as images too")
    add("--on_error", choices=["stop", "skip"], default="stop", help="for unreadable examples")
    add("--save", metavar="FILE.npz", help="save the statistics of REAL; FAKE is then optional")
    add("--save_images", type=int, metavar="N", help="also save N images, for ADM's evaluator")

    add = parser.add_argument_group("following the prompt (--metrics=siglip)").add_argument
    add("--prompts", metavar="FILE", help="a prompt on each line (default: FAKE's captions)")
    add("--siglip", metavar="NAME_OR_FOLDER", help="default: google/siglip-base-patch16-224")


def run(args: argparse.Namespace) -> None:
    from diffuse.scores.compare import compare  # JAX loads here, so that --help is quick.

    if args.save:
        inputs = args.real, args.fake, args.prompts, args.features, args.siglip
        overwriting.check("--save", args.save, inputs)
    flags = {name: value for name, value in vars(args).items() if name != "json"}
    if args.prompts is not None:
        from diffuse.cli import input_files

        flags["prompts"] = input_files.prompts(args.prompts)
    if scores := compare(**flags):
        for warning in scores.warnings:
            warn(warning)
        print(json.dumps(scores.to_json()) if args.json else scores)
