"""`diffuse likelihood`."""

import argparse
import json
from collections.abc import Mapping

import numpy as np

from diffuse.cli import data_flags
from diffuse.cli.commands import model_flags
from diffuse.errors import UserError
from diffuse.utils.progress import Progress
from diffuse.utils.trees import Json

_MOST_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Labels are by default the data's, or else the null class."
    model_flags.add_to(parser)
    model_flags.add_examples(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object, with each example's value")
    add("--num", type=int, help="use only the first this many examples")
    add(
        "--steps",
        type=int,
        help="8 or more Runge-Kutta steps, of 4 gradients each, or for tokens the maskings of "
        "each example (default: 32)",
    )
    add("--seed", type=int, default=0, help="decides the dequantisation and the trace's probes")
    data_flags.add_to(parser, "as the model's")
    model_flags.add_conditions(parser)


def run(args: argparse.Namespace) -> None:
    # JAX loads here, so that --help is quick.
    from diffuse import kinds
    from diffuse.cli import model_inputs
    from diffuse.models import likelihood
    from diffuse.models.sample_request import make_request
    from diffuse.models.validation import checked_images

    model = model_flags.model(args)
    description, steps = model.description, likelihood.STEPS if args.steps is None else args.steps
    likelihood.check_request(description, steps)
    if args.kind and kinds.named(args.kind).axes != description.kind.axes:
        raise UserError(
            f"--kind is {args.kind}, and this model's examples are "
            f"({', '.join(description.kind.axes)}). Leave it out."
        )
    given = model_inputs.examples(args, description)
    images = checked_images(description, given.images.values)
    request = make_request(
        description, given.labels, given.inputs, every_class=False, cut_prompts=given.cut_prompts
    )
    _check_counts(args, request.inputs, len(images))
    nats: list[float] = []
    is_bounded = likelihood.is_bounded(description)
    with Progress("Masking" if is_bounded else "Integrating", len(images)) as progress:
        for batch in likelihood.batches(model, images, request, steps, args.seed, args.batch_size):
            nats.extend(batch)
            progress.update(len(nats))

    bits = likelihood.bits_per_dim(description, np.array(nats), images)
    mean, error = likelihood.mean_and_error(description, bits, images)
    record = {
        "bits_per_dim": mean,
        **({"bits_per_token": mean} if description.kind.vocabulary_size else {}),
        "standard_error": error,
        "count": len(bits),
        "dequantised": not description.is_float,
        "labelled": given.labels is not None,
        "steps": steps,
        "per_image": bits.tolist(),
        "files": list(given.images.names[: len(bits)]) or None,
    }
    noun = "image" if description.is_image else "example"
    print(json.dumps(record) if args.json else _as_text(record, noun))


def _check_counts(args: argparse.Namespace, inputs: Mapping[str, np.ndarray], count: int) -> None:
    """One row too few or too many may give every later image another's condition."""
    for name, values in inputs.items():
        is_cut_short = args.num is not None and len(values) > count
        if count % len(values) and not is_cut_short and args.pair_by != "order":
            raise UserError(
                f"`{name}` has {len(values):,} rows, for {count:,} images. Give one for each, or "
                "add --pair_by=order to repeat them."
            )


def _as_text(record: Json, noun: str) -> str:
    bits, error = record["per_image"], record["standard_error"]
    spread = f" ± {error:.4f} (standard error, {len(bits):,} {noun}s)" if len(bits) > 1 else ""
    meaning = (
        "An upper bound for 8-bit data" if record["dequantised"] else "In the data's own units"
    )
    name = "bits_per_dim"
    if "bits_per_token" in record:
        name, meaning = "bits_per_token", "An upper bound"
    lines = [
        f"{name}  {record[name]:.4f}{spread}",
        f"{meaning}{', given the labels' * record['labelled']}.",
    ]
    if len(bits) > 1:
        names = record["files"] or [f"{noun} {index}" for index in range(len(bits))]
        lines.append("The least likely (--json lists all):")
        lines += [f"  {bits[i]:.4f}  {names[i]}" for i in np.argsort(bits)[::-1][:_MOST_SHOWN]]
    return "\n".join(lines)
