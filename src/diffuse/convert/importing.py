"""Makes a model from a checkpoint of a paper's own code."""

import contextlib
import dataclasses
import itertools
from typing import Any

from etils import epath

from diffuse.convert import checkpoint_files, official_dit
from diffuse.convert.checkpoint_files import Checkpoint
from diffuse.convert.papers import PAPERS, Paper, Settings
from diffuse.diffusion.codecs import Codec, Pixels, Shape, Undecoded
from diffuse.errors import UserError, suggest
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.models.rae import RepresentationAutoencoder
from diffuse.pretrained import pinning, va_vae
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.utils.progress import say

_USUAL_SIZE = 256


def import_checkpoint(
    file: epath.PathLike,
    format: str | None = None,
    *,
    weights: str | None = None,
    num_heads: int | tuple[int, ...] | None = None,
    num_classes: int | None = None,
    codec: Codec | None = None,
    statistics: str | None = None,
    **given: Any,
) -> Model:
    """Reads a checkpoint. What is left out comes from its saved arguments, if it has them.

    The arguments are the flags of `diffuse import`, and `given` are those of `Settings`.
    """
    checkpoint, settings = checkpoint_files.read(file, weights), Settings(**given)
    format = _choose_format(format, checkpoint)
    _check_settings(PAPERS[format], settings)
    tensors, variant, process, sampler = PAPERS[format].read(checkpoint, settings)
    network, params, channels, grid = official_dit.convert(
        tensors,
        variant,
        num_heads=(num_heads,) if isinstance(num_heads, int) else num_heads,
        num_classes=checkpoint.saved.get("num_classes") if num_classes is None else num_classes,
    )
    codec = codec or _default_codec(format, channels, checkpoint.saved.get("vae"))
    if statistics:
        codec = _with_statistics(codec, statistics)
    if grid:
        rows, columns = (count * network.patch for count in grid)
        image_shape = _image_shape(codec, (rows, columns, channels))
    elif "image_size" in PAPERS[format].settings:
        image_shape = _square_image(codec, channels, network.patch, settings.image_size)
    else:
        raise official_dit.not_official("it has no table of positions, such as pos_embed")
    if not network.null_class:
        unguided = dataclasses.replace(sampler.guidance, scale=1.0)
        sampler = dataclasses.replace(sampler, guidance=unguided)
    names = tuple(str(number) for number in range(network.num_classes))
    any_size = not (grid or settings.image_size)
    # Neither the released VA-VAE nor RAE's DINOv2 is needed to sample latents.
    can_wait = isinstance(codec, va_vae.VAVAE | RepresentationAutoencoder)
    codec = pinning.pinned(codec, download=not can_wait)
    description = Description(
        network, process, image_shape, names, codec, sampler, any_size=any_size
    )
    return Model(description, params)


def _choose_format(given: str | None, checkpoint: Checkpoint) -> str:
    if given and given not in PAPERS:
        raise UserError(f"There is no format {given!r}. {suggest(given, PAPERS)}")
    if "decoder_pred.weight" in checkpoint.tensors:
        raise UserError("This is RAE's decoder. Give --format=rae_decoder and its --statistics.")
    for format, paper in PAPERS.items():
        marked = [name for name in checkpoint.tensors if paper.mark and name.startswith(paper.mark)]
        # Relatives share most names, but not what the network's output means.
        if marked and given and given != format:
            raise UserError(
                f"This is not a checkpoint of {PAPERS[given].title}: it also has {marked[0]}, "
                f"as {paper.title}'s do. Give --format={format}."
            )
        if marked:
            return format
    model = checkpoint.saved.get("model")
    named = str(model)[:3].lower()
    if not given and named not in ("dit", "sit"):
        raise UserError(
            "DiT's and SiT's tensors look alike. Give --format=dit or --format=sit, or another "
            f"of {', '.join(PAPERS)}."
        )
    if {given, named} == {"dit", "sit"}:
        raise UserError(
            f"The checkpoint says that it is {model!r}, and --format is {given}. Give "
            f"--format={named}. If its saved arguments are wrong, save its weights without them."
        )
    return given or named


def _check_settings(paper: Paper, settings: Settings) -> None:
    for name, value in dataclasses.asdict(settings).items():
        if value is not None and name not in paper.settings:
            owners = " and ".join(p.title for p in PAPERS.values() if name in p.settings)
            raise UserError(
                f"Flags such as --{name} are for {owners}. Leave it out for {paper.title}."
            )
    for name in ("time_shift", "noise_scale", "image_size", "head_depth"):
        if (value := getattr(settings, name)) is not None and not 0 < value < float("inf"):
            raise UserError(f"--{name} must be a number above 0, not {value}.")


def _default_codec(format: str, channels: int, vae: object) -> Codec:
    if channels == 4 and format not in ("jit", "rae"):
        return StableDiffusionVAE(f"stabilityai/sd-vae-ft-{'mse' if vae == 'mse' else 'ema'}")
    if (format, channels) == ("lightningdit", 32):
        return va_vae.VAVAE()
    is_pixels = format == "jit" or (format != "rae" and channels in (1, 3))
    return Pixels() if is_pixels else Undecoded()


def _with_statistics(codec: Codec, file: str) -> Codec:
    if not isinstance(codec, va_vae.VAVAE):
        raise UserError(
            "--statistics is for a VA-VAE as --codec, and for --format=rae_decoder. Leave it out."
        )
    mean, std = va_vae.read_statistics(file)
    return va_vae.VAVAE(codec.source, mean=mean, std=std)


def _square_image(codec: Codec, channels: int, patch: int, given: int | None) -> Shape:
    """For a checkpoint that does not record its size."""
    side = given or _USUAL_SIZE
    shape = (side, side, channels if codec in (Pixels(), Undecoded()) else 3)
    rows, _, depth = codec.latent_shape(shape)
    if depth != channels or rows % patch:
        raise UserError(
            f"The checkpoint works on {channels} channels in patches of {patch}, and this codec "
            f"gives {rows}×{rows}×{depth} for {side} pixels. Change --codec or --image_size."
        )
    if not given:
        say(f"Assuming {side}×{side} images. If that is wrong, give --image_size.")
    return shape


def _image_shape(codec: Codec, shape: Shape) -> Shape:
    """Finds the images that the codec maps to the network's input."""
    for factor, channels in itertools.product(range(1, 65), (shape[2], 3, 1)):
        candidate = (shape[0] * factor, shape[1] * factor, channels)
        with contextlib.suppress(UserError):
            if codec.latent_shape(candidate) == shape:
                return candidate
    raise UserError(
        f"The checkpoint works on {'×'.join(map(str, shape))} inputs, which this codec never "
        "gives. Name the autoencoder that it was trained with."
    )
