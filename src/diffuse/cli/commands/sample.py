"""`diffuse sample`."""

import argparse
from collections.abc import Iterator

import numpy as np

from diffuse.cli import pairing, sample_files
from diffuse.cli.commands import condition_flags, model_flags, output_flags, sampling_flags
from diffuse.errors import UserError
from diffuse.utils.progress import Progress, say

_DEFAULT_COUNT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_to(parser)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="PATH",
        help="a new folder (PNG files, or TIFF for floats), .png (a grid), .npz (images in arr_0, "
        "labels in arr_1, prompts in texts) or .npy (the solver's float output, not decoded)",
    )
    add(
        "--num",
        type=int,
        help=f"number of images (default: one for each input, or {_DEFAULT_COUNT})",
    )
    add("--show_classes", action="store_true", help="write its class below each image of a grid")
    add("--show_prompts", action="store_true", help="write its prompt below each image of a grid")
    add("--seed", type=int, default=0, help="decides each image's noise, with its index")
    add("--noise", metavar="FILE.npy", help="unit Gaussian start noise, NHWC; it sets the count")
    add("--batch_size", type=int, help="images drawn at once (default: 32 for each device)")

    sampling_flags.add_to(parser)
    condition_flags.add_to(parser)


def run(args: argparse.Namespace) -> None:
    out = output_flags.path(args)
    noise = None if args.noise is None else _open_noise(args)

    from diffuse.models.loading import load  # JAX loads here, so that --help is quick.

    model = load(args.model, step=args.step, ema=args.ema, allow_imports=args.allow_imports)
    sampler, guide = sampling_flags.sampler(args, model), sampling_flags.guide(args)
    asked, pictures = condition_flags.asked(args, model)
    prompts = asked.inputs.get("prompt", ())
    if args.show_prompts and not (len(prompts) and out.suffix.lower() == ".png"):
        raise UserError(
            "--show_prompts needs prompts and --out=FILE.png. Give both, or leave it out."
        )
    count = len(noise) if noise is not None else args.num
    if count is None:
        count = condition_flags.count(args, asked) or max(_DEFAULT_COUNT, len(prompts))
    shown = prompts if args.show_prompts or out.suffix.lower() != ".png" else ()
    stems = pairing.result_stems(pictures.names if pictures else (), count)
    contents = output_flags.contents(args, model, shown, stems)
    batches = model.batches(
        count,
        asked,
        args.seed,
        sampler=sampler,
        guide=guide,
        noise=noise,
        batch_size=args.batch_size,
    )
    decode = not sample_files.takes_floats(out)
    if decode:
        # A missing autoencoder should be reported now, not after a batch has been drawn.
        model.to_images(np.zeros((1, *model.description.shape), np.float32))  # type: ignore[arg-type]

    def finished(progress: Progress) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        done = 0
        for batch in batches:
            x, labels = batch.x, batch.labels
            output_flags.check_finite(x, "samples")
            done += len(labels)
            progress.update(done)
            yield model.finished(batch) if decode else np.asarray(x), labels

    with Progress("Sampling", count) as progress:
        sample_files.write(out, finished(progress), count, contents)
    say(f"Wrote {count} {'sample' if count == 1 else 'samples'} to {args.out}.")


def _open_noise(args: argparse.Namespace) -> np.ndarray:
    from diffuse.cli import input_files

    noise = input_files.array(args.noise)
    if noise.ndim != 4 or noise.dtype.kind != "f":
        raise UserError(f"{args.noise} must be a .npy file of one float array with 4 axes (NHWC).")
    if args.num not in (None, len(noise)):
        raise UserError(f"{args.noise} has noise for {len(noise)} images, so leave out --num.")
    return noise
