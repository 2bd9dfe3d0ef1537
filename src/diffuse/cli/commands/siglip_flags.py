"""The flags of `diffuse score --metrics=siglip`, and the pairs that they make."""

import argparse
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from diffuse.cli.commands import prompt_flags
from diffuse.errors import UserError

if TYPE_CHECKING:
    from diffuse.data import Dataset
    from diffuse.scores.scoring import Comparison
    from diffuse.scores.statistics import Statistics


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("following the prompt (--metrics=siglip)").add_argument
    add(
        "--prompts",
        metavar="FILE",
        help="A prompt on each line, given to the samples in turn. Default: FAKE's own captions.",
    )
    add(
        "--siglip",
        metavar="NAME_OR_FOLDER",
        help="The model. Default: google/siglip-base-patch16-224.",
    )


def check(args: argparse.Namespace, *, is_asked_for: bool, is_alone: bool) -> None:
    """Refuses a flag that nothing would read."""
    for flag in ("prompts", "siglip"):
        if vars(args)[flag] is not None and not is_asked_for:
            raise UserError(f"--{flag} is for the siglip score. Add siglip to --metrics.")
    if args.features is not None and is_alone and not args.save:
        raise UserError("siglip reads no --features. Choose its model with --siglip.")


def scorer(
    args: argparse.Namespace, real: "Dataset | Statistics", fake: "Dataset | Statistics"
) -> Callable[[], "Comparison"]:
    """Refuses now whatever it can, and returns the slow part."""
    from diffuse.data import Dataset
    from diffuse.pretrained.siglip import DEFAULT, Siglip
    from diffuse.scores import prompts

    if not isinstance(fake, Dataset):
        raise UserError(f"{args.fake} holds no images, which siglip needs. Give the samples.")
    prompts.check_pictures(fake.info)
    captions = prompts.first_captions(fake) if args.prompts is None else _in_turn(args, fake)
    samples = prompts.Pairs.of(fake, captions, args.fake_count, args.seed)
    if not samples.count:
        raise UserError(
            f"{args.fake} has no captions. Give the samples' prompts with --prompts=FILE, or as "
            "`diffuse sample` writes them: `texts` in a .npz, or NAME.txt beside each image."
        )
    pairs = None
    if isinstance(real, Dataset) and "image" in real.info.fields:
        count = args.real_count or samples.count
        pairs = prompts.Pairs.of(real, prompts.first_captions(real), count, args.seed)
    network = Siglip(DEFAULT if args.siglip is None else args.siglip, "--siglip")
    return functools.partial(prompts.score, pairs, samples, network)


def _in_turn(args: argparse.Namespace, fake: "Dataset") -> list[str]:
    from diffuse.data.classes import natural_order

    lines = prompt_flags.read(args.prompts)
    if fake.info.skipped:
        raise UserError(
            f"Some of {args.fake} was skipped, so the lines of {args.prompts} would go to the "
            "wrong images. Put each prompt in NAME.txt beside its image."
        )
    if len(fake) % len(lines):
        raise UserError(
            f"{args.prompts} has {len(lines):,} prompts, for {len(fake):,} samples. Give a line "
            "for each, or put each prompt in NAME.txt beside its image and leave out --prompts."
        )
    # A data set has 10.png before 2.png.
    places = {name: place for place, name in enumerate(natural_order(fake.names or ()))}
    rows = [places[name] for name in fake.names] if fake.names else range(len(fake))
    return [lines[row % len(lines)] for row in rows]
