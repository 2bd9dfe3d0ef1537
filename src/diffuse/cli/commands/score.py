"""`diffuse score`: compares two sets of images, or saves the statistics of one."""

import argparse
import dataclasses
import functools
import json
from typing import TYPE_CHECKING

from diffuse.cli import overwriting
from diffuse.cli.commands import siglip_flags
from diffuse.errors import UserError
from diffuse.utils.progress import say, warn
from diffuse.utils.trees import Json

if TYPE_CHECKING:
    from diffuse.data import Dataset
    from diffuse.pretrained.extractors import Extractor
    from diffuse.scores.reference import Reference
    from diffuse.scores.scoring import Comparison
    from diffuse.scores.statistics import Statistics

    Side = Dataset | Statistics


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("real", metavar="REAL", help="Images, saved statistics, or a 2-D .npy of features.")
    add("fake", metavar="FAKE", nargs="?", help="The samples, in any of the same forms.")
    add(
        "--features",
        help="inception, dinov2, dinov2-small@56, pixels, or local weights. "
        "Default: those of saved statistics, or else inception, or pixels for float data.",
    )
    add(
        "--metrics",
        default="fd",
        help="Any of fd,sfid,kid,is,precision,recall,density,coverage,histogram_error,"
        "spectrum_error,siglip. Default: fd.",
    )
    add("--k", type=int, default=3, help="The neighbour that sets each ball's radius. Default: 3.")
    add(
        "--floats",
        action="store_true",
        help="Read both sides unrounded, in their own units. Default: only if REAL's range is "
        "not that of pictures, or both sides are finer than 8 bits.",
    )
    add("--json", action="store_true", help="Print one JSON object.")
    add("--image_size", type=int, help="Crop both sides to this. Default: the samples' size.")
    add("--channels", type=int, help="Convert both sides to this. Default: the samples' channels.")
    add("--real_count", type=int, help="Use a seeded choice of this many real images.")
    add("--fake_count", type=int, help="Use a seeded choice of this many samples.")
    add("--seed", type=int, default=0, help="The seed of those choices.")
    add("--split", default="train", help="The part of REAL to read: train, val, test or all.")
    add("--label_column", help="The column of REAL that gives classes, or folders, or none.")
    add("--white", type=float, help="The value in REAL that is white, such as 4095 for 12 bits.")
    add("--all_images", action="store_true", help="Read files named like masks as images too.")
    add("--on_error", choices=["stop", "skip"], default="stop", help="For unreadable images.")
    add("--save", metavar="FILE.npz", help="Save the statistics of REAL. FAKE is then optional.")
    add(
        "--save_images",
        type=int,
        metavar="N",
        help="Also save N of the images, as ADM's evaluator needs in a reference batch.",
    )
    siglip_flags.add_to(parser)


def run(args: argparse.Namespace) -> None:
    # Imported here, so that --help does not wait for JAX.
    from diffuse.data import Dataset
    from diffuse.scores import requirements, scoring, spectra
    from diffuse.scores.extraction import ImageStream
    from diffuse.scores.inputs import open_sides
    from diffuse.utils import runtime

    names = [name.strip().lower() for name in args.metrics.split(",")]
    known = (*requirements.METRICS, *spectra.METRICS, requirements.SIGLIP)
    requirements.check_request(names, args.k, known)
    of_values = [name for name in names if name in spectra.METRICS]
    of_features = [name for name in names if name in requirements.METRICS]
    of_prompts = requirements.SIGLIP in names
    _check_flags(args)
    siglip_flags.check(args, is_asked_for=of_prompts, is_alone=not (of_values or of_features))
    reading = {name: vars(args)[name] for name in ("image_size", "channels", "on_error", "floats")}
    reading |= {name: vars(args)[name] for name in ("label_column", "white", "all_images")}
    reading["extra_fields"] = ("text",) * of_prompts
    needs_pictures = of_prompts or _needs_pictures(args.features, bool(of_features or args.save))
    real, fake = open_sides(
        args.real, args.fake, args.split, needs_pictures=needs_pictures, **reading
    )
    for name, side in ("real", real.images), ("fake", fake):
        count = vars(args)[f"{name}_count"]
        if count is not None and not (isinstance(side, Dataset) and count <= len(side)):
            raise UserError(f"--{name}_count={count} needs that many images in {name.upper()}.")
    real = dataclasses.replace(real, count=args.real_count, seed=args.seed)
    sides = [real.images] if fake is None else [real.images, fake]
    extractor = _extractor(args.features, sides) if of_features or args.save else None
    if extractor is not None or of_prompts:
        runtime.configure()
    if args.save:
        _save(real, extractor, args)
    if fake is None:
        return

    def samples() -> "ImageStream | Statistics":
        if isinstance(fake, Dataset):
            return ImageStream.of(fake, args.fake_count, args.seed)
        return fake

    score_prompts = siglip_flags.scorer(args, real.images, fake) if of_prompts else None
    parts = [scoring.score_values(real, samples(), of_values)] if of_values else []
    if of_features:
        parts.append(scoring.score(real, samples(), extractor, metrics=of_features, k=args.k))
    if score_prompts:
        found, notes = score_prompts(), {"split": real.split}
        # `features` stays that of the other scores.
        notes |= {"siglip_features": str(found.provenance)} if of_features else {}
        parts.insert(0, dataclasses.replace(found, notes=notes))
    scores = functools.reduce(scoring.Comparison.joined, parts)
    for warning in scores.warnings:
        warn(f"{warning}")
    print(json.dumps(_record(scores)) if args.json else scores)


def _check_flags(args: argparse.Namespace) -> None:
    from diffuse.scores.statistics import read_statistics
    from diffuse.utils import files

    if args.fake is None and not args.save:
        raise UserError("Give the samples to score after REAL, or --save=FILE.npz.")
    if args.seed < 0:
        raise UserError(f"--seed must be 0 or more, not {args.seed}.")
    for flag in "real_count", "fake_count":
        if (count := vars(args)[flag]) is not None and count < 1:
            raise UserError(f"--{flag} must be positive, not {count}.")
    if args.save_images is not None and (not args.save or args.save_images < 1):
        raise UserError("--save_images takes a positive count, and goes with --save=FILE.npz.")
    if args.save and not args.save.endswith(".npz"):
        raise UserError(f"Statistics are saved as .npz. Try --save={args.save}.npz.")
    if args.save:
        inputs = args.real, args.fake, args.prompts, args.features, args.siglip
        overwriting.check("--save", args.save, inputs)
        if files.absolute(args.save).exists() and read_statistics(args.save) is None:
            raise UserError(f"{args.save} exists and holds no statistics. Choose another name.")


def _needs_pictures(features: str | None, has_features: bool) -> bool | None:
    if features is None:
        return None if has_features else False
    return features.partition("@")[0] != "pixels"


def _extractor(spec: str | None, sides: list["Side"]) -> "Extractor | None":
    from diffuse.pretrained.extractors import open_extractor
    from diffuse.scores.comparability import (
        check_recorded,
        follow_convention,
        follow_scale,
        holds_floats,
    )
    from diffuse.scores.statistics import Statistics

    saved = [side for side in sides if isinstance(side, Statistics)]
    if spec is None:
        check_recorded(sides)
        if len(saved) == len(sides) and not any(side.images_file for side in saved):
            return None
        default = "pixels" if holds_floats(sides[0]) else "inception"
        spec = next((side.provenance.spec for side in saved if side.provenance), default)
    return follow_scale(follow_convention(open_extractor(spec), saved), sides[0])


def _save(reference: "Reference", extractor: "Extractor | None", args: argparse.Namespace) -> None:
    import numpy as np

    from diffuse.data import Dataset
    from diffuse.scores.extraction import ImageStream
    from diffuse.scores.reference import real_statistics

    real, images = reference.images, None
    if isinstance(real, Dataset):
        assert extractor is not None
        if args.save_images and real.info.floats:
            raise UserError("--save_images is for ADM's evaluator, of 8-bit images. Leave it out.")
        if args.save_images:
            images = np.concatenate(list(ImageStream.of(real, args.save_images, args.seed).batches))
            # ADM's evaluator reads only colour.
            images = images.repeat(3, axis=-1) if images.shape[-1] == 1 else images
        real = real_statistics(real, extractor, reference.count, reference.seed)
        real = dataclasses.replace(real, split=reference.split)
    elif args.save_images:
        raise UserError(f"--save_images needs images, and {args.real} holds statistics.")
    real.save(args.save, images)
    say(f"Saved the statistics to {args.save}.")


def _record(scores: "Comparison") -> Json:
    record: Json = {**scores.values, "features": scores.features, **scores.counts, **scores.notes}
    if "fd" in scores.values:
        record["fd_name"] = scores.name_of("fd")
    if made := scores.provenance:
        record |= {"preprocessing": made.preprocessing, "weights_sha256": made.weights_sha256}
        record |= (
            {"channel_mean": made.scale.mean, "channel_std": made.scale.std} if made.scale else {}
        )
    return record | {"warnings": list(scores.warnings)}
