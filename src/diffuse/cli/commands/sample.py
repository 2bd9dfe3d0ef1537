"""`diffuse sample`."""

import argparse
from collections.abc import Iterator

import numpy as np

from diffuse.cli.commands import model_flags
from diffuse.errors import UserError
from diffuse.utils.progress import say

_DEFAULT_COUNT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_to(parser)
    add = parser.add_argument
    add(
        "--num",
        type=int,
        help=f"how many (default: one for each row of a file, or {_DEFAULT_COUNT})",
    )
    add("--show_prompts", action="store_true", help="write its prompt below each tile of a grid")
    add("--batch_size", type=int, help="samples at once (default: up to 32 for each device)")
    model_flags.add_sampling(parser)
    model_flags.add_conditions(parser)


def run(args: argparse.Namespace) -> None:
    # JAX loads here, so that --help is quick.
    from diffuse.cli import input_files, model_inputs, sample_files

    paths = model_flags.input_paths(args)
    out = sample_files.out_path(args, paths)
    noise = None if args.noise is None else input_files.noise(args.noise)
    if noise is not None and args.num not in (None, len(noise)):
        raise UserError(f"{args.noise} has noise for {len(noise)} samples, so leave out --num.")
    model = model_flags.model(args)
    sample_files.check_writable(out, model.description.kind)
    sampler, guide = model_flags.sampler(args, model), model_flags.guide(args)
    request, names = model_inputs.request(args, model.description)
    prompts = request.inputs.get("prompt", ())
    if args.show_prompts and not (len(prompts) and sample_files.is_grid(out)):
        raise UserError("--show_prompts needs prompts and --out=FILE.png. Give both, or drop it.")

    count = args.num if noise is None else len(noise)
    if count is None:
        count = max(request.count or 0, 1 if paths else _DEFAULT_COUNT)
    shown = prompts if args.show_prompts or not sample_files.is_grid(out) else ()
    stems = input_files.result_stems(names, count)
    contents = sample_files.Contents.of(model.description, args.show_classes, shown, stems)
    options = {"sampler": sampler, "guide": guide, "noise": noise, "batch_size": args.batch_size}
    batches = model.batches(count, request, args.seed, **options)
    if is_decoded := sample_files.is_decoded(out):
        # A missing autoencoder should be reported now, not after a batch has been sampled.
        model.to_images(np.zeros((1, *model.description.shape), np.float32))

    def finished() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in batches:
            sample_files.check_finite(batch.x)
            yield model.finished(batch) if is_decoded else batch.x, batch.labels

    sample_files.write(out, finished(), count, contents)
    say(f"Wrote {count} {'sample' if count == 1 else 'samples'} to {args.out}.")
