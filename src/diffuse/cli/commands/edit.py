"""`diffuse edit`."""

import argparse
from collections.abc import Iterator

import numpy as np

from diffuse.cli import pairing, sample_files
from diffuse.cli.commands import (
    condition_flags,
    image_flags,
    model_flags,
    output_flags,
    sampling_flags,
)
from diffuse.utils.progress import Progress, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--mask redraws where it is white, and keeps the rest. A model of class maps takes its "
        "map as --source. Labels are by default the data's own, or else the null class."
    )
    model_flags.add_to(parser)
    image_flags.add_to(parser)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="PATH",
        help="a new folder, .png, .npz or .npy, as in sample",
    )
    add("--strength", type=float, metavar="S", help="redraw from this fraction of noise, 0 to 1")
    add("--upscale", type=int, default=1, metavar="N", help="the images are N times too small")
    add("--num", type=int, help="number of results; the images repeat in turn (default: one each)")
    add("--show_classes", action="store_true", help="write its class below each image of a grid")
    add("--seed", type=int, default=0, help="decides each image's noise, with its index")
    add("--noise", metavar="FILE.npy", help="unit Gaussian start noise, NHWC, for each result")
    sampling_flags.add_to(parser)
    condition_flags.add_to(parser)


def run(args: argparse.Namespace) -> None:
    out = output_flags.path(args, args.images)

    # JAX loads here, so that --help is quick.
    from diffuse.cli import input_files
    from diffuse.models import editing
    from diffuse.models.loading import load
    from diffuse.models.validation import image_shape

    editing.check_request(args.mask is not None, args.strength, args.upscale)
    model = load(args.model, step=args.step, ema=args.ema, allow_imports=args.allow_imports)
    # Here --mask is no condition.
    unmasked = {"mask": None, "redraw": None} if args.mask else {}
    given = image_flags.read(argparse.Namespace(**vars(args) | unmasked), model, args.upscale)
    mask = None
    if args.mask is not None:
        size = image_shape(model.description, args.upscale)[:2]
        masks = input_files.masks(args.mask, size, args.redraw)
        mask = pairing.paired(given.images, masks, args.pair_by).values
    edit = editing.plan(model.description, given.images.values, mask, args.strength, args.upscale)
    asked = edit.ask(given.labels, given.inputs, cut_prompts=given.cut_prompts)
    count = args.num or len(edit.images)
    prompts = () if out.suffix.lower() == ".png" else asked.inputs.get("prompt", ())
    stems = pairing.result_stems(given.images.names, count)
    contents = output_flags.contents(args, model, prompts, stems)
    args.steps = edit.steps(args.steps)
    sampler, guide = sampling_flags.sampler(args, model), sampling_flags.guide(args)
    noise = None if args.noise is None else input_files.array(args.noise)
    batches = edit.batches(model, asked, sampler, guide, count, args.seed, noise, args.batch_size)

    def finished(progress: Progress) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for x, rows in batches:
            output_flags.check_finite(x, "results")
            progress.update(int(rows[-1]) + 1)
            labels, results = np.asarray(asked.classes_at(rows)), np.asarray(x)
            if not sample_files.takes_floats(out):
                results = edit.imposed(model.to_images(x), rows, asked)
            yield results, labels

    with Progress("Editing", count) as progress:
        sample_files.write(out, finished(progress), count, contents)
    say(f"Wrote {count} {'image' if count == 1 else 'images'} to {args.out}.")
