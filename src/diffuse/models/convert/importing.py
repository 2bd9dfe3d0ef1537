"""Makes a model from a checkpoint of the official DiT or SiT code."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from etils import epath

from diffuse.diffusion import parameterizations, paths
from diffuse.diffusion.clocks import LinearClock
from diffuse.diffusion.codecs import Codec, Pixels, Shape
from diffuse.diffusion.grids import RespacedGrid
from diffuse.diffusion.process import Process
from diffuse.diffusion.sampling import Sampler
from diffuse.errors import UserError, suggest
from diffuse.models.convert import official_dit
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.pretrained import torch_file
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.progress import say

_SIT_PATHS = {"linear": paths.LinearPath(), "gvp": paths.CosinePath(), "vp": paths.VPPath()}
_SIT_PREDICTIONS = {
    "velocity": parameterizations.Velocity(towards_data=True),
    "noise": parameterizations.Noise(),
}


def import_checkpoint(
    file: epath.PathLike,
    format: str | None = None,
    *,
    weights: str | None = None,
    num_heads: int | None = None,
    num_classes: int | None = None,
    path: str | None = None,
    prediction: str | None = None,
    codec: Codec | None = None,
) -> Model:
    """Reads a checkpoint. What is left out comes from its saved arguments, if it has them.

    The arguments are the flags of `diffuse import`.
    """
    checkpoint = torch_file.read(file)
    tensors = official_dit.choose_weights(checkpoint, weights)
    saved = checkpoint["args"] if isinstance(checkpoint.get("args"), dict) else {}
    format = _choose_format(format, saved)
    if format == "sit":
        process = Process(
            _sit_choice("path", path or saved.get("path_type"), _SIT_PATHS),
            _sit_choice("prediction", prediction or saved.get("prediction"), _SIT_PREDICTIONS),
            LinearClock(-1.0, 1.0),
        )
        sampler = Sampler("heun", 125)
    elif path or prediction:
        raise UserError("--path and --prediction are for SiT. Leave them out for a DiT.")
    else:
        clock = LinearClock(1000.0, -1.0)
        process = Process(paths.DiscretePath(), parameterizations.Noise(), clock)
        sampler = Sampler("ddpm", 250, RespacedGrid())
    network, params, shape = official_dit.convert(
        tensors,
        keep_variance=format == "dit",
        num_heads=num_heads,
        num_classes=saved.get("num_classes") if num_classes is None else num_classes,
    )
    codec = codec or _default_codec(shape, saved)
    names = tuple(str(number) for number in range(network.num_classes))
    description = Description(network, process, _image_shape(codec, shape), names, codec, sampler)
    return Model(description, params)


def _choose_format(given: str | None, saved: Mapping[str, Any]) -> str:
    named = str(saved.get("model"))[:3].lower()
    format = given or named
    if format not in ("dit", "sit"):
        raise UserError("DiT's and SiT's tensors look alike. Give --format=dit or --format=sit.")
    if named in ("dit", "sit") and named != format:
        say(f"warning: the checkpoint says it is {saved['model']!r}, but --format is {format}.")
    return format


def _sit_choice(what: str, name: object, choices: Mapping[str, Any]) -> Any:
    """Looks a name up. The first choice is SiT's default."""
    key = str(name or next(iter(choices))).lower()
    if key not in choices:
        raise UserError(f"A SiT with the {what} {name!r} is not supported. {suggest(key, choices)}")
    return choices[key]


def _default_codec(shape: Shape, saved: Mapping[str, Any]) -> Codec:
    if shape[-1] == 4:
        variant = "mse" if saved.get("vae") == "mse" else "ema"
        return StableDiffusionVAE(f"stabilityai/sd-vae-ft-{variant}")
    if shape[-1] not in (1, 3):
        say(f"warning: reading {shape[-1]} channels as pixels. If they are latents, give --codec.")
    return Pixels()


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
