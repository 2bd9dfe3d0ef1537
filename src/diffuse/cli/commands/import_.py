"""`diffuse import`."""

import argparse
import contextlib
import dataclasses
import math
import re

from diffuse.errors import UserError
from diffuse.utils import files
from diffuse.utils.progress import say

_FORMATS = ("dit", "sit", "repa", "lightningdit", "rae", "meanflow", "jit")
_DECODER = "rae_decoder"
_CHECKPOINT = re.compile(r".*\.(pt|pth|bin|ckpt|pkl|npz|safetensors)")
_MANY_STEPS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        metavar="FILE",
        help="a checkpoint file, or a diffusers pipeline's folder or hub name",
    )
    add("out", metavar="OUT", help="a new folder for the model")
    add(
        "--format",
        choices=[*_FORMATS, _DECODER],
        help="the code that trained it (default: what the file shows)",
    )
    add(
        "--num_heads",
        type=_whole_numbers,
        metavar="N",
        help="attention heads, or TRUNK,HEAD for RAE, if neither a tensor nor the width shows them",
    )
    add(
        "--weights",
        choices=["ema", "model", "ema2"],
        help="of a training checkpoint (default: ema); ema2 is JiT's second EMA",
    )
    add(
        "--codec",
        help="`pixels`, an autoencoder's folder or hub name, or VA-VAE's file (default: the "
        "paper's autoencoder, if the channels fit it)",
    )
    add("--scaling_factor", type=_positive, help="of a pipeline's latents (default: its config's)")
    add("--statistics", metavar="FILE", help="of the latents of VA-VAE, or of RAE's decoder")

    add = parser.add_argument_group("by default, as saved in FILE or as in the paper").add_argument
    add("--num_classes", type=int, help="else one fewer than the rows of the label table")
    add("--path", choices=["linear", "gvp", "cosine", "vp"], help="SiT's or REPA's; else linear")
    add("--prediction", choices=["velocity", "noise"], help="SiT's target; else velocity")
    add("--time_shift", type=float, help="of LightningDiT's or RAE's sampler")
    add("--noise_scale", type=float, help="JiT's; else the images' side over 256, and at least 1")
    add("--in_context_start", type=int, metavar="BLOCK", help="JiT's; else a third of the depth")
    add("--image_size", type=int, help="MeanFlow's, in pixels; else 256")
    add("--head_depth", type=int, help="RAE's, if its trunk and its head are of one width")
    add(
        "--encoder",
        help="the DINOv2 of RAE's decoder, as NAME_OR_FOLDER@PIXELS; else it only decodes",
    )


def run(args: argparse.Namespace) -> None:
    files.check_unused(args.out)
    if files.absolute(args.out) in map(files.absolute, filter(None, (args.file, args.codec))):
        raise UserError(
            f"A folder {args.out} would hide the model of that name. Choose another OUT."
        )
    if _is_pipeline(args):
        _import_pipeline(args)
    elif args.format == _DECODER:
        _import_decoder(args)
    else:
        _import_checkpoint(args)


def _is_pipeline(args: argparse.Namespace) -> bool:
    """Takes a folder for a pipeline, and what may be a hub name, unless a --format is given."""
    path = files.absolute(args.file)
    if args.format is not None:
        return path.is_dir() and (path / "model_index.json").exists()
    return path.is_dir() or not (path.exists() or _CHECKPOINT.fullmatch(args.file))


def _import_pipeline(args: argparse.Namespace) -> None:
    if flag := _other_flag(args, "scaling_factor"):
        raise UserError(f"A diffusers pipeline states its settings, so leave out --{flag}.")

    # JAX loads here, so that --help is quick.
    from diffuse.convert.diffusers_pipelines import import_pipeline
    from diffuse.models import export

    model = import_pipeline(args.file, args.scaling_factor)
    export.write(model, args.out, {}, imported=True)
    description, steps = model.description, model.description.sampler.steps
    say(
        f"Wrote {args.out}: a {type(description.network).__name__} for "
        f"{'×'.join(map(str, description.image_shape))} images, with "
        f"{len(description.class_names) or 'no'} classes. It samples as its pipeline does, in "
        f"{steps} steps." + " --solver=ddim --steps=20 is quicker." * (steps > _MANY_STEPS)
    )


def _import_checkpoint(args: argparse.Namespace) -> None:
    if args.encoder:
        raise UserError(f"--encoder is for --format={_DECODER}. Leave it out.")
    if args.scaling_factor:
        raise UserError("--scaling_factor is for a diffusers pipeline. Leave it out.")

    # JAX loads here, so that --help is quick.
    from diffuse.convert.papers import Settings, import_checkpoint
    from diffuse.diffusion.codecs import Undecoded
    from diffuse.models import export
    from diffuse.models.autoencoders import open_codec

    model = import_checkpoint(
        args.file,
        args.format,
        weights=args.weights,
        num_heads=args.num_heads,
        num_classes=args.num_classes,
        statistics=args.statistics,
        codec=None if args.codec is None else open_codec(args.codec),
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)},
    )
    export.write(model, args.out, {}, imported=True)
    network, shape = model.description.network, "×".join(map(str, model.description.shape))
    say(
        f"Wrote {args.out}: {network.depth} blocks of width {network.width}, {network.heads} "
        f"heads, patch {network.patch}, {network.num_classes} classes, {shape} inputs."
    )
    if model.description.codec == Undecoded():
        say(
            "It has no decoder, so it samples only its latents, to a .npy file. For images, "
            "import it with its autoencoder, or RAE's imported decoder, as --codec."
        )


def _import_decoder(args: argparse.Namespace) -> None:
    if flag := _other_flag(args, "format", "weights", "num_heads", "statistics", "encoder"):
        raise UserError(f"--{flag} is not for a decoder. Leave it out.")
    if not args.statistics or len(args.num_heads or ()) > 1:
        raise UserError(
            "A decoder needs the statistics of its latents, as --statistics=stat.pt, and at most "
            "one number as --num_heads."
        )

    from diffuse.convert.rae_decoder import import_decoder
    from diffuse.models import cards, export
    from diffuse.tasks import Reconstruction

    description, tree = import_decoder(
        args.file,
        args.statistics,
        weights=args.weights,
        num_heads=args.num_heads and args.num_heads[0],
        encoder=args.encoder,
    )
    record = description.to_json()
    card = Reconstruction.card(record, tree)._replace(advice=cards.IMPORTED_ADVICE)
    with files.filling(args.out) as partial:
        export.store(partial, record, tree, card.text(files.absolute(args.out).name), {})
    tokens, images = ("×".join(map(str, record[key])) for key in ("token_shape", "image_shape"))
    say(f"Wrote {args.out}: it decodes {tokens} tokens to {images} images. Give it as --codec.")


def _other_flag(args: argparse.Namespace, *allowed: str) -> str | None:
    given = {name for name, value in vars(args).items() if value is not None}
    return min(given - {"file", "out", *allowed}, default=None)


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number above 0, not {text!r}")


def _whole_numbers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a number, or two as 16,16, not {text!r}") from None
