"""`diffuse sample`."""

import argparse
import io
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from diffuse import files, pixels
from diffuse.cli import sample_files
from diffuse.cli.commands import model_flags
from diffuse.errors import UserError
from diffuse.progress import Progress, say

if TYPE_CHECKING:
    from diffuse.models.model import Model

_DEFAULT_COUNT = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_to(parser)
    add = parser.add_argument
    add(
        "--out",
        required=True,
        metavar="PATH",
        help="a new folder (PNG files), .png (a grid), .npz (uint8 images in arr_0, labels in "
        "arr_1) or .npy (the solver's float output, not decoded)",
    )
    add("--num", type=int, help=f"number of images (default: {_DEFAULT_COUNT})")
    add("--labels", help="class numbers or names such as 0,3, repeated in turn (default: all)")
    add("--show_classes", action="store_true", help="write its class below each image of a grid")
    add("--seed", type=int, default=0, help="decides each image's noise, with its index")
    add("--noise", metavar="FILE.npy", help="unit Gaussian start noise, NHWC; it sets the count")
    add("--batch_size", type=int, help="images drawn at once (default: 32 for each device)")

    add = parser.add_argument_group("sampler (default: the model's own)").add_argument
    solvers = "euler, heun, euler_maruyama, ddim, ddpm, dpmpp_2m, dpmpp_2m_sde, flow_map or churn"
    add("--solver", help=solvers)
    add("--steps", type=int, help="solver steps")
    add("--guidance", type=float, help="guidance scale; 1 is none")
    add("--guidance_channels", type=int, metavar="N", help="guide only the first N channels")
    add("--guidance_interval", type=_interval, metavar="LOW,HIGH", help="guide only at these times")

    add = parser.add_argument_group("autoguidance").add_argument
    add("--guide", metavar="MODEL", help="a weaker model to guide away from")
    add("--guide_step", type=int, help="the guide's checkpoint; without --guide, of the same run")


def run(args: argparse.Namespace) -> None:
    out = files.absolute(args.out)
    sample_files.check(out)
    if args.show_classes and out.suffix.lower() != ".png":
        raise UserError("--show_classes labels a grid. Give --out=FILE.png, or leave it out.")
    noise = None if args.noise is None else _open_noise(args)
    count = len(noise) if noise is not None else _DEFAULT_COUNT if args.num is None else args.num

    from diffuse.models.loading import load  # JAX loads here, so that --help is quick.

    model = load(args.model, step=args.step, ema=args.ema, allow_imports=args.allow_imports)
    if args.show_classes and not model.class_names:
        raise UserError("This model has no classes. Leave out --show_classes.")
    guide = None
    if args.guide or args.guide_step is not None:
        source = args.guide or args.model
        guide = load(source, step=args.guide_step, allow_imports=args.allow_imports)
    sampler = model.sampler(
        solver=args.solver,
        steps=args.steps,
        guidance=args.guidance,
        guidance_channels=args.guidance_channels,
        guidance_interval=args.guidance_interval,
    )
    batches = model.batches(
        count,
        None if args.labels is None else _split_labels(args.labels, model),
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
        for x, labels, *_ in batches:
            if not np.isfinite(x).all():
                raise UserError(
                    "The samples hold NaN or infinity, so nothing was written. Try less guidance, "
                    "more steps or an earlier checkpoint, and check any --noise."
                )
            done += len(labels)
            progress.update(done)
            samples = model.to_images(x) if decode else np.asarray(x)
            if args.show_classes:
                samples = pixels.with_class_names(samples, labels, model.class_names)
            yield samples, labels

    with Progress("Sampling", count) as progress:
        sample_files.write(out, finished(progress), count)
    say(f"Wrote {count} {'sample' if count == 1 else 'samples'} to {args.out}.")


def _interval(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give two times, such as 0,0.7, not {text!r}") from None
    return low, high


def _split_labels(text: str, model: "Model") -> list[str]:
    if text in model.class_names:  # A name may itself hold a comma.
        return [text]
    return [label.strip() for label in text.split(",") if label.strip()]


def _open_noise(args: argparse.Namespace) -> np.ndarray:
    path = files.absolute(args.noise)
    if path == files.absolute(args.out):
        raise UserError("--out would overwrite the --noise file. Choose another path.")
    try:
        remote = "://" in os.fspath(path)
        noise = np.load(io.BytesIO(path.read_bytes())) if remote else np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        cause = "is not a whole .npy file" if path.exists() else "does not exist"
        raise UserError(f"{args.noise} {cause}. Save the noise with numpy.save.") from error
    if not isinstance(noise, np.ndarray) or noise.ndim != 4 or noise.dtype.kind != "f":
        raise UserError(f"{args.noise} must be a .npy file of one float array with 4 axes (NHWC).")
    if args.num not in (None, len(noise)):
        raise UserError(f"{args.noise} has noise for {len(noise)} images, so leave out --num.")
    return noise
