"""`diffuse import`."""

import argparse
import contextlib
import math

from diffuse.utils import files

_FORMATS = ("dit", "sit", "repa", "lightningdit", "rae", "meanflow", "jit", "rae_decoder")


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
        choices=_FORMATS,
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

    from diffuse.convert.importing import import_model  # JAX loads here, so that --help is quick.

    flags = dict(vars(args))
    import_model(flags.pop("file"), **flags)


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
