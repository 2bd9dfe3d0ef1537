"""`diffuse score`: compares two sets of images, or saves the statistics of one."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from diffuse.errors import UserError
from diffuse.progress import say
from diffuse.trees import Json

if TYPE_CHECKING:
    from diffuse.data import Dataset
    from diffuse.pretrained.extractors import Extractor
    from diffuse.scores.reference import Reading, Reference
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
        "Default: those of saved statistics, or else inception.",
    )
    add(
        "--metrics",
        default="fd",
        help="Any of fd,sfid,kid,is,precision,recall,density,coverage. Default: fd.",
    )
    add("--k", type=int, default=3, help="The neighbour that sets each ball's radius. Default: 3.")
    add("--json", action="store_true", help="Print one JSON object.")
    add("--image_size", type=int, help="Crop both sides to this. Default: the samples' size.")
    add("--channels", type=int, help="Convert both sides to this. Default: the samples' channels.")
    add("--real_count", type=int, help="Use a seeded choice of this many real images.")
    add("--fake_count", type=int, help="Use a seeded choice of this many samples.")
    add("--seed", type=int, default=0, help="The seed of those choices.")
    add("--split", default="train", help="The part of REAL to read: train or val.")
    add("--on_error", choices=["stop", "skip"], default="stop", help="For unreadable images.")
    add("--save", metavar="FILE.npz", help="Save the statistics of REAL. FAKE is then optional.")
    add(
        "--save_images",
        type=int,
        metavar="N",
        help="Also save N of the images, as ADM's evaluator needs in a reference batch.",
    )


def run(args: argparse.Namespace) -> None:
    # Imported here, so that --help does not wait for JAX.
    from diffuse import runtime
    from diffuse.data import Dataset
    from diffuse.scores import requirements, scoring
    from diffuse.scores.extraction import ImageStream

    names = [name.strip().lower() for name in args.metrics.split(",")]
    requirements.check_request(names, args.k)
    _check_flags(args)
    real, fake = _open_sides(args)
    extractor = _extractor(args.features, [real.images] if fake is None else [real.images, fake])
    if extractor is not None:
        runtime.configure()
    if args.save:
        _save(real, extractor, args)
    if fake is None:
        return
    scores = scoring.score(
        real,
        ImageStream.of(fake, args.fake_count, args.seed) if isinstance(fake, Dataset) else fake,
        extractor,
        metrics=names,
        k=args.k,
    )
    for warning in scores.warnings:
        say(f"warning: {warning}")
    print(json.dumps(_record(scores)) if args.json else scores)


def _check_flags(args: argparse.Namespace) -> None:
    from diffuse import files

    if args.fake is None and not args.save:
        raise UserError("Give the samples to score after REAL, or --save=FILE.npz.")
    if args.seed < 0:
        raise UserError(f"--seed must be 0 or more, not {args.seed}.")
    if args.save_images is not None and (not args.save or args.save_images < 1):
        raise UserError("--save_images takes a positive count, and goes with --save=FILE.npz.")
    if args.save and not args.save.endswith(".npz"):
        raise UserError(f"Statistics are saved as .npz. Try --save={args.save}.npz.")
    inputs = [files.absolute(side) for side in (args.real, args.fake) if side]
    if args.save and files.absolute(args.save) in inputs:
        raise UserError(f"--save would overwrite the input {args.save}. Choose another name.")


def _open_sides(args: argparse.Namespace) -> tuple["Reference", "Side | None"]:
    from diffuse.data import Dataset
    from diffuse.scores.reference import open_reference, open_side

    options: Reading = {
        "image_size": args.image_size,
        "channels": args.channels,
        "on_error": args.on_error,
    }
    fake = None if args.fake is None else open_side(args.fake, **options)
    # The real images are read as a model that made these samples would have seen them.
    if isinstance(fake, Dataset):
        options |= {"image_size": fake.info.image_shape[:2], "channels": fake.info.image_shape[2]}
    elif fake is not None and args.image_size is None:
        options["image_size"] = fake.image_size
    real = open_reference(args.real, split=args.split, **options)
    sides = ("real", real.images, args.real_count), ("fake", fake, args.fake_count)
    for name, side, count in sides:
        if count is not None and not (isinstance(side, Dataset) and count <= len(side)):
            raise UserError(f"--{name}_count={count} needs that many images in {name.upper()}.")
    return dataclasses.replace(real, count=args.real_count, seed=args.seed), fake


def _extractor(spec: str | None, sides: list["Side"]) -> "Extractor | None":
    from diffuse.pretrained.extractors import open_extractor
    from diffuse.scores.comparability import follow_convention
    from diffuse.scores.statistics import Statistics

    saved = [side for side in sides if isinstance(side, Statistics)]
    if spec is None:
        if len(saved) == len(sides) and not any(side.images_file for side in saved):
            return None
        spec = next((side.provenance.spec for side in saved if side.provenance), "inception")
    return follow_convention(open_extractor(spec), saved)


def _save(reference: "Reference", extractor: "Extractor | None", args: argparse.Namespace) -> None:
    import numpy as np

    from diffuse.data import Dataset
    from diffuse.scores.extraction import ImageStream
    from diffuse.scores.reference import real_statistics

    real, images = reference.images, None
    if isinstance(real, Dataset):
        assert extractor is not None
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
    return record | {"warnings": list(scores.warnings)}
