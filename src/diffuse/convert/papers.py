"""Makes a model from a paper's checkpoint: its network's options, its process and its sampler."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from etils import epath

from diffuse.convert import official_dit
from diffuse.convert.official_dit import Checkpoint, count_blocks, shape_of
from diffuse.convert.tensor_names import Tensors
from diffuse.diffusion import paths
from diffuse.diffusion.codecs import Codec, Pixels, Shape, Undecoded
from diffuse.diffusion.guidance import Guidance
from diffuse.diffusion.parameterizations import Data, LinearClock, Noise, Velocity
from diffuse.diffusion.process import Process
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.timesteps import RespacedGrid, UniformGrid
from diffuse.errors import UserError, suggest
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.models.rae import RepresentationAutoencoder
from diffuse.nn.dit import DiT
from diffuse.pretrained import pinning
from diffuse.pretrained.vae import StableDiffusionVAE, va_vae
from diffuse.utils.progress import say

_USUAL_SIZE = 256
_Choice = TypeVar("_Choice")
_PATHS = {
    "linear": paths.LinearPath(),
    "gvp": paths.CosinePath(),
    "cosine": paths.CosinePath(),
    "vp": paths.VPPath(),
}
_DATA_AT_ONE = LinearClock(-1.0, 1.0)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a checkpoint may not show. They are flags of `diffuse import`."""

    path: str | None = None
    prediction: str | None = None
    time_shift: float | None = None
    noise_scale: float | None = None
    in_context_start: int | None = None
    image_size: int | None = None
    head_depth: int | None = None


class Reading(NamedTuple):
    """The network's tensors under PyTorch's names, and a `DiT` that has no sizes yet."""

    tensors: Tensors
    variant: DiT
    process: Process
    sampler: Sampler


class Paper(NamedTuple):
    """How to read a format, the `Settings` that it takes, and a tensor that marks it."""

    title: str
    read: Callable[[Checkpoint, Settings], Reading]
    settings: tuple[str, ...] = ()
    mark: str | None = None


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
    checkpoint, settings = official_dit.read_checkpoint(file, weights), Settings(**given)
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
    patch = cast(int, network.patch)
    if grid:
        rows, columns = (count * patch for count in grid)
        image_shape = _image_shape(codec, (rows, columns, channels))
    elif "image_size" in PAPERS[format].settings:
        image_shape = _square_image(codec, channels, patch, settings.image_size)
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


def _dit(checkpoint: Checkpoint, settings: Settings) -> Reading:
    process = Process(paths.DiscretePath(), Noise(), LinearClock(1000.0, -1.0))
    sampler = Sampler("ddpm", 250, RespacedGrid())
    return Reading(checkpoint.tensors, DiT(learn_variance=True), process, sampler)


def _sit(checkpoint: Checkpoint, settings: Settings) -> Reading:
    tensors, saved = checkpoint
    targets = {"velocity": Velocity(towards_data=True), "noise": Noise()}
    process = Process(
        _choice("path", settings.path, saved.get("path_type"), _PATHS),
        _choice("prediction", settings.prediction, saved.get("prediction"), targets),
        _DATA_AT_ONE,
    )
    return Reading(tensors, DiT(), process, Sampler("heun", 125))


def _repa(checkpoint: Checkpoint, settings: Settings) -> Reading:
    """Its names are SiT's, but its time and its velocity run the other way."""
    stored, saved = checkpoint
    # Early checkpoints number the blocks after the aligned one from 0 again.
    first = count_blocks(stored)
    tensors = {
        re.sub(r"^decoder_blocks\.(\d+)", lambda at: f"blocks.{first + int(at[1])}", name): tensor
        for name, tensor in stored.items()
        if not name.startswith("projectors.")
    }
    process = Process(
        _choice("path", settings.path, saved.get("path_type"), _PATHS),
        _choice("prediction", None, saved.get("prediction"), {"v": Velocity()}),
    )
    guidance = Guidance(1.8, interval=(0.0, 0.7))
    sampler = Sampler("euler_maruyama", 250, UniformGrid(last_step=0.04), guidance)
    return Reading(tensors, DiT(), process, sampler)


def _lightningdit(checkpoint: Checkpoint, settings: Settings) -> Reading:
    process = Process(paths.LinearPath(), Velocity(towards_data=True), _DATA_AT_ONE)
    guidance = Guidance(6.7, channels=3, interval=(0.0, 0.875))
    # The authors count the 250 points of the grid, which are 249 steps.
    sampler = Sampler("euler", 249, UniformGrid(settings.time_shift or 1 / 0.3), guidance)
    return Reading(checkpoint.tensors, _lightning_blocks(checkpoint.tensors), process, sampler)


def _rae(checkpoint: Checkpoint, settings: Settings) -> Reading:
    tensors = dict(checkpoint.tensors)
    width, channels, _, _ = shape_of(tensors, "s_embedder.proj.weight", 4)
    if "s_projector.weight" in tensors:
        gates = (f"blocks.{index}.attn.proj.bias" for index in range(count_blocks(tensors)))
        head_depth = sum(shape_of(tensors, name, 1) != (width,) for name in gates)
        if settings.head_depth not in (None, head_depth):
            raise UserError(
                f"The tensors show {head_depth} blocks in the head. Leave out --head_depth."
            )
    else:
        head_depth = settings.head_depth or 0
        if not 0 < head_depth < count_blocks(tensors):
            raise UserError(
                f"The trunk and the head are of one width, so the tensors do not show how many of "
                f"the {count_blocks(tensors)} blocks are the head's. Give that as --head_depth: "
                "the paper has 2."
            )
        tensors |= {"s_projector.weight": np.eye(width), "s_projector.bias": np.zeros(width)}
    variant = _lightning_blocks(tensors).clone(
        head_depth=head_depth,
        condition_silu=True,
        fourier_time=True,
        position_table="pos_embed" in tensors,
    )
    # The shift is √(values in a latent/4096). The released configs start at 16×16×768.
    values = channels * (shape_of(tensors, "pos_embed", 3)[1] if variant.position_table else 0)
    shift = settings.time_shift or math.sqrt(max(values, 16 * 16 * 768) / 4096)
    sampler = Sampler("euler", 49, UniformGrid(shift, stop=0.001))
    return Reading(tensors, variant, Process(), sampler)


def _meanflow(checkpoint: Checkpoint, settings: Settings) -> Reading:
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(".kernel"):
            tensor = tensor.transpose(3, 2, 0, 1) if tensor.ndim == 4 else tensor.T
        name = re.sub(r"\._flax_(linear|embedding)|(?<=\.)layers_", "", name)
        tensors[re.sub(r"\.(kernel|embedding)$", ".weight", name)] = tensor
    return Reading(tensors, DiT(few_step=True), Process(), Sampler("flow_map", 1))


def _jit(checkpoint: Checkpoint, settings: Settings) -> Reading:
    tensors, saved = checkpoint
    bottleneck, _, patch, _ = shape_of(tensors, "x_embedder.proj1.weight", 4)
    variant = _lightning_blocks(tensors).clone(rope=True, bottleneck=bottleneck)
    if "in_context_posemb" in tensors:
        start = settings.in_context_start
        start = saved.get("in_context_start") if start is None else start
        _, count, width = shape_of(tensors, "in_context_posemb", 3)
        tensors = {**tensors, "in_context_posemb": tensors["in_context_posemb"].reshape(-1, width)}
        variant = variant.clone(
            prefix_tokens=count,
            # It is 4 of JiT-B's 12 blocks, 8 of L's 24 and 10 of H's 32.
            prefix_from=count_blocks(tensors) // 3 if start is None else start,
        )
        if start is None and count_blocks(tensors) not in (12, 24, 32):
            say(
                f"Assuming that the class's tokens join at block {variant.prefix_from}. If that is "
                "wrong, give --in_context_start."
            )
    side = patch * math.isqrt(shape_of(tensors, "pos_embed", 3)[1])
    noise_scale = settings.noise_scale or saved.get("noise_scale") or max(side / 256, 1.0)
    process = Process(paths.LinearPath(noise_scale), Data(), _DATA_AT_ONE, saved.get("t_eps", 0.05))
    # The authors' interval leaves out its end, 0.9, on which their sixth step falls.
    sampler = Sampler("heun", 50, guidance=Guidance(2.9, interval=(0.0, 0.8999)))
    return Reading(tensors, variant, process, sampler)


def _lightning_blocks(tensors: Tensors) -> DiT:
    """Each of LightningDiT's changes is a switch in its code, and leaves tensors behind."""
    return DiT(
        rms_norm="blocks.0.norm1.weight" in tensors,
        swiglu="blocks.0.mlp.w12.weight" in tensors,
        rope=any(name.endswith("feat_rope.freqs_cos") for name in tensors),
        qk_norm="blocks.0.attn.q_norm.weight" in tensors,
    )


def _choice(flag: str, given: str | None, saved: object, choices: Mapping[str, _Choice]) -> _Choice:
    """Looks up a flag's value, or else the saved one. The first choice is the paper's default."""
    name = given or saved or next(iter(choices))
    if (key := str(name).lower()) not in choices:
        raise UserError(f"The {flag} {name!r} is not supported. {suggest(key, choices)}")
    if saved and choices.get(str(saved).lower()) != choices[key]:
        raise UserError(
            f"The checkpoint says that its {flag} is {saved!r}, not {given}. Leave out --{flag}."
        )
    return choices[key]


# The first mark that a checkpoint has gives its format.
PAPERS = {
    "dit": Paper("DiT", _dit),
    "sit": Paper("SiT", _sit, ("path", "prediction")),
    "rae": Paper("RAE", _rae, ("time_shift", "head_depth"), "t_embedder.W"),
    "jit": Paper("JiT", _jit, ("noise_scale", "in_context_start"), "x_embedder.proj1.weight"),
    "meanflow": Paper("MeanFlow", _meanflow, ("image_size",), "h_embedder."),
    "lightningdit": Paper("LightningDiT", _lightningdit, ("time_shift",), "feat_rope."),
    "repa": Paper("REPA", _repa, ("path",), "projectors."),
}
