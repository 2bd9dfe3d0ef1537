"""`diffuse edit`."""

import argparse
from collections.abc import Iterator

import numpy as np

from diffuse.cli import data_flags
from diffuse.cli.commands import model_flags
from diffuse.utils.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--mask redraws where it is white, and keeps the rest. In a sequence it may be positions, "
        "as in 0,4:8. NaN is always filled in. A model of class maps takes its map as --source. "
        "Labels are by default the data's, or else the null class."
    )
    model_flags.add_to(parser)
    model_flags.add_examples(parser)
    add = parser.add_argument
    add("--strength", type=float, metavar="S", help="redraw from this fraction of noise, 0 to 1")
    add("--upscale", type=int, default=1, metavar="N", help="the images are N times too small")
    add("--num", type=int, help="number of results; the examples repeat (default: one each)")
    data_flags.add_to(parser, "as the model's", kind=False)
    model_flags.add_sampling(parser)
    model_flags.add_conditions(parser)


def run(args: argparse.Namespace) -> None:
    # JAX loads here, so that --help is quick.
    from diffuse.cli import input_files, model_inputs, sample_files
    from diffuse.models import editing, validation

    out = sample_files.out_path(args, [args.images, *model_flags.input_paths(args)])
    model = model_flags.model(args)
    description, mask = model.description, None
    # Here --mask is no condition.
    others = (
        argparse.Namespace(**vars(args) | {"mask": None, "redraw": None}) if args.mask else args
    )
    given = model_inputs.examples(others, description, args.upscale)
    if args.mask is not None:
        size = validation.image_shape(description, args.upscale)[:-1]
        masks = model_inputs.masks(args.mask, description, size, args.redraw)
        mask = input_files.paired(given.images, masks, args.pair_by).values
    edit = editing.plan(description, given.images.values, mask, args.strength, args.upscale)
    request = edit.request(given.labels, given.inputs, cut_prompts=given.cut_prompts)
    count = args.num or len(edit.images)
    prompts = () if sample_files.is_grid(out) else request.inputs.get("prompt", ())
    stems = input_files.result_stems(given.images.names, count)
    contents = sample_files.Contents.of(description, args.show_classes, prompts, stems)
    args.steps = edit.steps(args.steps)
    sampler, guide = model_flags.sampler(args, model), model_flags.guide(args)
    noise = None if args.noise is None else input_files.noise(args.noise)
    batches = edit.batches(model, request, sampler, guide, count, args.seed, noise, args.batch_size)

    def finished() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for x, rows in batches:
            sample_files.check_finite(x)
            is_decoded = sample_files.is_decoded(out)
            results = edit.imposed(model.to_images(x), rows, request) if is_decoded else x
            yield np.asarray(results), np.asarray(request.classes_at(rows))

    sample_files.write(out, finished(), count, contents)
    say(f"Wrote {count} {'result' if count == 1 else 'results'} to {args.out}.")
