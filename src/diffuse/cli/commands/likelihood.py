"""`diffuse likelihood`."""

import argparse
import json
from typing import TYPE_CHECKING

import numpy as np

from diffuse.cli.commands import condition_flags, image_flags, model_flags
from diffuse.errors import UserError
from diffuse.utils.progress import Progress
from diffuse.utils.trees import Json

if TYPE_CHECKING:
    from diffuse.models.sample_request import SampleRequest

_MOST_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Labels are by default the data's own, or else the null class."
    model_flags.add_to(parser)
    image_flags.add_to(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object, with each image's value")
    add("--num", type=int, help="use only the first this many images")
    add(
        "--steps",
        type=int,
        help="Runge-Kutta steps, of four gradients each (default: 32; 8 or more)",
    )
    add("--seed", type=int, default=0, help="decides the dequantisation and the trace's probes")
    condition_flags.add_to(parser)


def run(args: argparse.Namespace) -> None:
    # JAX loads here, so that --help is quick.
    from diffuse.models import likelihood
    from diffuse.models.loading import load
    from diffuse.models.sample_request import ask
    from diffuse.models.validation import checked_images

    model = load(args.model, step=args.step, ema=args.ema, allow_imports=args.allow_imports)
    description, steps = model.description, likelihood.STEPS if args.steps is None else args.steps
    likelihood.check_request(description, steps)
    given = image_flags.read(args, model)
    images = checked_images(description, given.images.values)
    asked = ask(
        description, given.labels, given.inputs, every_class=False, cut_prompts=given.cut_prompts
    )
    _check_counts(args, asked, len(images))
    nats: list[float] = []
    with Progress("Integrating", len(images)) as progress:
        for batch in likelihood.batches(model, images, asked, steps, args.seed, args.batch_size):
            nats.extend(batch)
            progress.update(len(nats))

    bits = likelihood.bits_per_dim(description, np.array(nats))
    record = {
        "bits_per_dim": bits.mean(),
        "standard_error": bits.std(ddof=1) / len(bits) ** 0.5 if len(bits) > 1 else None,
        "count": len(bits),
        "dequantised": not description.is_float,
        "labelled": given.labels is not None,
        "steps": steps,
        "per_image": bits.tolist(),
        "files": list(given.images.names[: len(bits)]) or None,
    }
    print(json.dumps(record) if args.json else _as_text(record))


def _check_counts(args: argparse.Namespace, asked: "SampleRequest", count: int) -> None:
    """One row too few or too many may give every later image another's condition."""
    for name, values in asked.inputs.items():
        is_cut_short = args.num is not None and len(values) > count
        if count % len(values) and not is_cut_short and args.pair_by != "order":
            raise UserError(
                f"`{name}` has {len(values):,} rows, for {count:,} images. Give one for each, or "
                "add --pair_by=order to repeat them in turn."
            )


def _as_text(record: Json) -> str:
    bits, error = record["per_image"], record["standard_error"]
    spread = f" ± {error:.4f} (standard error, {len(bits):,} images)" if len(bits) > 1 else ""
    meaning = (
        "An upper bound for 8-bit data" if record["dequantised"] else "In the data's own units"
    )
    lines = [
        f"bits_per_dim  {record['bits_per_dim']:.4f}{spread}",
        f"{meaning}{', given the labels' * record['labelled']}.",
    ]
    if len(bits) > 1:
        names = record["files"] or [f"image {index}" for index in range(len(bits))]
        lines.append("The least likely (--json lists all):")
        lines += [f"  {bits[i]:.4f}  {names[i]}" for i in np.argsort(bits)[::-1][:_MOST_SHOWN]]
    return "\n".join(lines)
