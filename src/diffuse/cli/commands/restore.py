"""`diffuse restore`."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from diffuse.cli import data_flags
from diffuse.cli.commands import model_flags
from diffuse.errors import UserError
from diffuse.utils.progress import say

if TYPE_CHECKING:
    from diffuse.models.description import Description


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Operators see floats in the data's own units, or pixels from 0 to 1. Unlike those of "
        "sample, the default label is the null class, and the default solver is dpmpp_2m_sde in "
        "32 steps. diffpir takes 100 steps of DDIM with eta 1, and dps 500."
    )
    model_flags.add_to(parser)
    add = parser.add_argument
    add(
        "measured",
        metavar="MEASURED",
        help="a .npy or .npz with a row for each measurement (NaN is missing), images, or a file "
        "of the model's kind, such as a table",
    )
    add(
        "--operator",
        required=True,
        metavar="NAME",
        help="mask:FILE (white is measured), downsample:FACTOR, blur:WIDTH, blur:KERNEL.npy, "
        "fourier:MASK, radon, radon:DEGREES.npy, sensors:PLACES.npy, identity, or module:function",
    )
    add("--noise_std", default="0", metavar="S", help="of the measurement: a number, or a .npy")
    add("--num", type=int, help="number of samples; the measurements repeat (default: one each)")
    add("--summary", metavar="PATH", help="a .npz or .png for each measurement's mean and std")
    add("--method", default="mmps", help="mmps (moment matching, the default), dps or diffpir")
    add("--strength", type=float, help="ζ of dps (default: 0.5), or λ of diffpir (default: 7)")
    add("--iterations", type=int, metavar="N", help="the most backward passes in a step of mmps")
    add("--batch_size", type=int, help="samples at once (default: up to 32 for each device)")
    data_flags.add_to(parser, "as the operator's", kind=False)
    model_flags.add_sampling(parser)
    model_flags.add_conditions(parser)


def run(args: argparse.Namespace) -> None:
    # JAX loads here, so that --help is quick.
    from diffuse.cli import input_files, measurements, model_inputs, sample_files
    from diffuse.diffusion.process import gaussian
    from diffuse.models import steering
    from diffuse.models.sample_request import null_classes

    paths = [args.measured, args.noise_std, *measurements.operator_files(args.operator)]
    paths += model_flags.input_paths(args)
    out = sample_files.out_path(args, paths)
    _check_summary(args, paths)
    noise = None if args.noise is None else input_files.noise(args.noise)
    model = model_flags.model(args)
    gaussian(model.description.process, "Restoring")
    description = model.description if noise is None else model.description.sized_for(noise.shape)
    measured, operator = measurements.read(
        args.measured, args.operator, description, args.white, **data_flags.given(args)
    )
    method = args.method, args.strength, args.iterations
    job = steering.plan(description, measured.values, operator, _noise_std(args.noise_std), *method)
    request, _ = model_inputs.request(args, description)
    if args.labels is None and description.class_names:
        request = null_classes(request)

    count = job.count(args.num, request, noise)
    if args.summary and count < 2 * len(job.measured):
        raise UserError(
            f"--summary needs several samples of each of the {len(job.measured):,} measurements. "
            f"Give --num={16 * len(job.measured)}, or at least {2 * len(job.measured)}."
        )
    prompts = () if sample_files.is_grid(out) else request.inputs.get("prompt", ())
    stems = input_files.result_stems(measured.names, count)
    contents = sample_files.Contents.of(description, args.show_classes, prompts, stems)
    vars(args).update({k: v for k, v in job.defaults().items() if getattr(args, k) is None})
    sampler, guide = model_flags.sampler(args, model), model_flags.guide(args)
    batches = job.batches(model, request, sampler, guide, count, args.seed, noise, args.batch_size)
    is_decoded = sample_files.is_decoded(out)
    moments = _Moments((len(job.measured) if args.summary else 0, *description.image_shape))

    def finished() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for x, rows in batches:
            samples = request.imposed(model.to_images(x), rows) if is_decoded or args.summary else x
            if args.summary:
                moments.add(samples, rows % len(job.measured))
            yield samples if is_decoded else x, np.asarray(request.classes_at(rows))

    sample_files.write(out, finished(), count, contents)
    say(f"Wrote {count} {'sample' if count == 1 else 'samples'} to {args.out}.")
    if args.summary:
        moments.write(args.summary, description)
        say(f"Wrote the mean and the std for each measurement to {args.summary}.")


class _Moments:
    """Welford's running mean and variance, for each measurement."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.counts, self.mean, self.squares = np.zeros(shape[0]), np.zeros(shape), np.zeros(shape)

    def add(self, samples: np.ndarray, places: np.ndarray) -> None:
        for sample, place in zip(samples, places, strict=True):
            self.counts[place] += 1
            change = sample - self.mean[place]
            self.mean[place] += change / self.counts[place]
            self.squares[place] += change * (sample - self.mean[place])

    def write(self, path: str, model: "Description") -> None:
        from diffuse import pictures, pixels
        from diffuse.utils import files

        mean = self.mean.astype(np.float32)
        std = np.sqrt(self.squares.T / (self.counts - 1)).T.astype(np.float32)
        if path.lower().endswith(".npz"):
            with files.replacing(path) as partial, partial.open("wb") as stream:
                np.savez(stream, mean=mean, std=std)
            return
        # Colours span 3 stds on each side of a mean, so these run from 0 to the largest value.
        top = np.nan_to_num(std).reshape(-1, model.channels).max(axis=0)
        top = np.where(top, top, 1)
        span = pictures.Scale(tuple((top / 2).tolist()), tuple((top / 6).tolist()))
        shown = mean if model.is_float else mean.round().astype(np.uint8)
        columns = model.kind.columns("mean", shown, model.scale) + model.kind.columns(
            "std", std, span
        )
        pixels.write_png(path, pictures.cards(columns).grid())


def _check_summary(args: argparse.Namespace, inputs: list[str]) -> None:
    from diffuse.cli import overwriting
    from diffuse.utils import files

    if args.summary is None:
        return
    if not args.summary.lower().endswith((".npz", ".png")) or files.absolute(args.summary).is_dir():
        raise UserError(f"--summary takes a .npz or a .png file, not {args.summary}.")
    others = [*inputs, args.noise, args.out]
    overwriting.check("--summary", args.summary, others, models=(args.model, args.guide))


def _noise_std(text: str) -> float | np.ndarray:
    from diffuse.cli import input_files

    try:
        return input_files.array(text) if input_files.is_array(text) else float(text)
    except UserError:
        raise
    except ValueError:
        raise UserError(
            f"--noise_std takes a number such as 0.05, or a .npy, not {text!r}."
        ) from None
