"""`diffuse import`."""

import argparse

from diffuse.cli.commands import import_diffusers
from diffuse.models import folders
from diffuse.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help="a checkpoint file, or a diffusers pipeline's folder or hub name",
    )
    add("out", metavar="OUT", help="a new folder for the model")
    add("--num_heads", type=int, help="attention heads, if the width is not an official size's")
    add("--weights", choices=["ema", "model"], help="of a training checkpoint (default: ema)")

    add = parser.add_argument_group("by default, from the arguments saved in FILE").add_argument
    add("--format", choices=["dit", "sit"], help="the code that trained it")
    add("--num_classes", type=int, help="else one fewer than the rows of the label table")
    add("--path", choices=["linear", "gvp", "vp"], help="SiT's path; else linear")
    add("--prediction", choices=["velocity", "noise"], help="SiT's target; else velocity")
    add(
        "--codec",
        help="`pixels`, or an autoencoder's folder or hub name; else stabilityai/sd-vae-ft-ema "
        "for four channels, and pixels for any other number",
    )


def run(args: argparse.Namespace) -> None:
    folders.check_unused(args.out)
    if import_diffusers.is_meant(args):
        import_diffusers.run(args)
        return

    # JAX loads here, so that --help is quick.
    from diffuse.models import export
    from diffuse.models.autoencoders import open_codec
    from diffuse.models.convert.importing import import_checkpoint

    model = import_checkpoint(
        args.file,
        args.format,
        weights=args.weights,
        num_heads=args.num_heads,
        num_classes=args.num_classes,
        path=args.path,
        prediction=args.prediction,
        codec=None if args.codec is None else open_codec(args.codec),
    )
    export.write(model, args.out, {}, imported=True)
    network, shape = model.description.network, "×".join(map(str, model.description.shape))
    say(
        f"Wrote {args.out}: {network.depth} blocks of width {network.width}, {network.heads} "
        f"heads, patch {network.patch}, {network.num_classes} classes, {shape} inputs."
    )
