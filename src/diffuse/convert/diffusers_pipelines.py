"""diffusers' stock pipelines: a model from one, in a folder or on the hub, and back to one."""

import collections
import dataclasses
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from diffuse.convert import diffusers_scheduler, tensor_names
from diffuse.convert.diffusers_config import Config
from diffuse.convert.diffusers_networks import CONVERTERS, DIT_CLASSES, embedders_differ
from diffuse.diffusion.codecs import Codec, Pixels, Shape
from diffuse.diffusion.guidance import Guidance
from diffuse.diffusion.process import gaussian
from diffuse.errors import UserError
from diffuse.models import serialising
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.nn.dit import DiT
from diffuse.nn.unet import UNet
from diffuse.pretrained import frozen_weights, hub, pinning
from diffuse.pretrained.vae import StableDiffusionVAE, VQAutoencoder
from diffuse.pretrained.vae.autoencoder_kl import ATTENDING_BLOCKS, PLAIN_BLOCKS
from diffuse.utils import files
from diffuse.utils.trees import Json, Params


class _Pipeline(NamedTuple):
    """Our class for its network, its autoencoder's name, and the defaults of its call."""

    network: type
    autoencoder: str | None = None
    steps: int = 50
    guidance: float = 1.0


_INDEX = "model_index.json"
_PIPELINES = {
    "DDPMPipeline": _Pipeline(UNet, steps=1000),
    "DDIMPipeline": _Pipeline(UNet),
    "LDMPipeline": _Pipeline(UNet, "vqvae"),
    "DiTPipeline": _Pipeline(DiT, "vae", guidance=4.0),
}
_AUTOENCODERS = {codec.CLASS_NAME: codec for codec in (StableDiffusionVAE, VQAutoencoder)}
# A release that has every class and key that is written here.
_VERSION = {"_diffusers_version": "0.43.0"}
# These fields of a network change no result, or the weights are arranged to suit.
_FREE_FIELDS = {"dtype", "remat", "scan", "text_depth"}
_FREE_FIELDS |= {"num_classes", "null_class", "embedders_per_block"}


class _Part(NamedTuple):
    kind: str
    config: Config
    subfolder: str

    def mismatch(self, cause: str) -> UserError:
        return UserError(
            f"The weight file does not match {self.config.where}: {cause}. Copy both from one "
            "model."
        )


def import_pipeline(source: str, scaling_factor: float | None = None) -> Model:
    """Its sampler's defaults are the pipeline's. Every config is checked before any download.

    `scaling_factor` stands in for that of its autoencoder's config.
    """
    folder = hub.locate(source, [_INDEX])
    revision = hub.revision_of(source, folder)
    index = Config.read(folder / _INDEX, os.path.join(source, _INDEX))
    if index.kind not in tuple(_PIPELINES):
        raise UserError(
            f"{source} holds a {index.kind}, which is not supported. Give a "
            f"{' or '.join(_PIPELINES)}."
        )
    pipeline, parts = _PIPELINES[index.kind], (source, revision, index)
    converter = CONVERTERS[pipeline.network]
    denoiser = _part(*parts, converter.part, converter.class_names)
    network, shape = converter.read(denoiser.config)

    scheduler = _part(*parts, "scheduler", diffusers_scheduler.SOLVERS, "scheduler_config.json")
    solver = "ddim" if index.kind == "DDIMPipeline" else diffusers_scheduler.SOLVERS[scheduler.kind]
    process, sampler = diffusers_scheduler.read(
        scheduler.config, solver, pipeline.steps, network.learn_variance
    )
    diffusers_scheduler.check_start(process, sampler, scheduler.config.where)
    sampler = dataclasses.replace(sampler, guidance=Guidance(pipeline.guidance))

    codec: Any = Pixels()
    if pipeline.autoencoder:
        autoencoder = _part(*parts, pipeline.autoencoder, _AUTOENCODERS)
        if index.kind == "LDMPipeline" and not scaling_factor:
            _check_states_its_scale(autoencoder.config)
        codec, shape = _codec(source, revision, autoencoder, shape)
        codec = dataclasses.replace(codec, scaling_factor=scaling_factor)
    elif scaling_factor:
        raise UserError(f"{source} has no autoencoder, so leave out --scaling_factor.")
    names = _class_names(index, network.num_classes)
    if unknown := index.parts_left():
        raise UserError(
            f"{index.where} sets {', '.join(unknown)}, which a {index.kind} does not have. Give "
            "the pipeline that the model was made for."
        )

    tensors = frozen_weights.read_diffusers(
        frozen_weights.of_diffusers(source, denoiser.subfolder, revision)
    )
    if pipeline.network is DiT:
        network = network.clone(embedders_per_block=embedders_differ(tensors))
    description = Description(network, process, shape, names, pinning.pinned(codec), sampler)
    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    params = tensor_names.to_ours(tensors, converter.table(network), shapes, denoiser.mismatch)
    return Model(description, params)


def _part(
    source: str,
    revision: str,
    index: Config,
    name: str,
    kinds: Collection[str],
    filename: str = "config.json",
) -> _Part:
    """Early pipelines have their files side by side, but never an autoencoder's."""
    _, kind = index.choice(name, *(["diffusers", kind] for kind in kinds))
    places = [f"{name}/{filename}", *[filename] * (not name.endswith("vae"))]
    place = hub.find(source, places, revision) or places[0]
    config = Config.read(hub.locate(source, [place], revision) / place, os.path.join(source, place))
    return _Part(kind, config, place.removesuffix(filename))


def _check_states_its_scale(config: Config) -> None:
    """A DiT's has always been 0.18215. `LDMPipeline` first left its latents unscaled."""
    if not config.has("scaling_factor"):
        raise UserError(
            f"{config.where} has no scaling_factor. Give --scaling_factor=1 if the model was "
            "trained on unscaled latents, as CompVis's were, or --scaling_factor=0.18215 for what "
            "diffusers now assumes."
        )


def _codec(source: str, revision: str, part: _Part, latent_shape: Shape) -> tuple[Codec, Shape]:
    """Returns the autoencoder, and the shape of its images."""
    config = part.config
    config.positive("scaling_factor", 0.18215)
    # The pipelines would leave these out of their decoding.
    config.choice("shift_factor", None, 0)
    config.choice("latents_mean", None)
    config.choice("latents_std", None)
    channels = config.count("in_channels", 3)
    config.choice("out_channels", channels)
    config.choice("act_fn", "silu", "swish")
    config.choice("norm_type", "group")
    config.counts("block_out_channels", [64])
    config.choices("down_block_types", [], (PLAIN_BLOCKS[0], ATTENDING_BLOCKS[0]))
    config.choices("up_block_types", [], (PLAIN_BLOCKS[1], ATTENDING_BLOCKS[1]))
    for key in ("layers_per_block", "norm_num_groups", "latent_channels", "vq_embed_dim"):
        config.count(key, None)
    for key in ("mid_block_add_attention", "use_quant_conv", "use_post_quant_conv"):
        config.flag(key, True)
    config.count("num_vq_embeddings", None)
    config.without_effect("sample_size", "force_upcast", "lookup_from_codebook")
    config.finish()

    # The source is stored with the model, and must mean the same from any folder.
    source = source if revision else os.fspath(files.absolute(source))
    codec = _AUTOENCODERS[part.kind](source, revision=revision)
    reduction = codec.config.reduction
    shape = latent_shape[0] * reduction, latent_shape[1] * reduction, channels
    if codec.latent_shape(shape) != latent_shape:
        raise UserError(
            f"{config.where} gives {codec.latent_shape(shape)[-1]} latent channels, and the "
            f"network takes {latent_shape[-1]}. Use the autoencoder that it was trained with."
        )
    return codec, shape


def _class_names(index: Config, count: int) -> tuple[str, ...]:
    """A class takes the first of its synonyms, with its number if another class has that too."""
    numbers = [str(number) for number in range(count)]

    def fits(labels: object) -> bool:
        return isinstance(labels, dict) and all(
            key in numbers and isinstance(text, str) for key, text in labels.items()
        )

    given = index.take("id2label", None, fits, f"names for class numbers below {count}") or {}
    names = [given.get(number, "").split(",")[0].strip() or number for number in numbers]
    uses = collections.Counter(names)
    return tuple(name if uses[name] == 1 else f"{name} ({n})" for n, name in enumerate(names))


def fits(model: Description) -> bool:
    """Whether a stock pipeline would sample what the model does."""
    is_dit, is_pixels = isinstance(model.network, DiT), model.codec == Pixels()
    guidance = model.sampler.guidance
    if model.conditions or len(model.class_names) > (DIT_CLASSES if is_dit else 0):
        return False
    if guidance != Guidance(guidance.scale) or guidance.scale < 1:
        return False
    # `DiTPipeline` drops its network's variance.
    passes_variance = isinstance(model.network, UNet) and model.network.learn_variance
    if not diffusers_scheduler.fits(gaussian(model.process), model.sampler, passes_variance):
        return False
    return _network_fits(model) and (_autoencoder_fits(model) or (is_pixels and not is_dit))


def _autoencoder_fits(model: Description) -> bool:
    codec: Any = model.codec
    is_square = model.shape[0] == model.shape[1]
    return type(codec) in _AUTOENCODERS.values() and codec.is_only_scaled and is_square


def _network_fits(model: Description) -> bool:
    """A network fits if importing its nearest config would give it back."""
    if not (converter := CONVERTERS.get(type(model.network))):
        return False
    again, _ = converter.read(Config(converter.to_config(model.network, model.shape), "A network"))
    ours, theirs = map(serialising.describe, (model.network, again))
    return all(ours[field] == theirs[field] for field in ours.keys() - _FREE_FIELDS)


def write(model: Model, folder: epath.Path) -> Json:
    """Fills an empty folder for a model that `fits`, all but its card.

    Returns the arguments of a call that samples as the model does.
    """
    described, sampler = model.description, model.description.sampler
    codec: Any = described.codec
    converter = CONVERTERS[type(described.network)]
    part, class_name, arguments = converter.part, converter.class_names[0], {}
    scheduler, scheduler_config = diffusers_scheduler.to_config(
        gaussian(described.process), sampler
    )
    index: Json = {part: ["diffusers", class_name], "scheduler": ["diffusers", scheduler]}
    if isinstance(described.network, DiT):
        name, params = "DiTPipeline", _with_whole_class_table(model)
        index["id2label"] = dict(enumerate(described.class_names))
        arguments = {"class_labels": [0], "guidance_scale": sampler.guidance.scale}
    else:
        name = scheduler.replace("Scheduler", "Pipeline") if codec == Pixels() else "LDMPipeline"
        params = _without_class_table(model.params)

    config = converter.to_config(described.network, described.shape)
    _write_config(folder / part / "config.json", class_name, config)
    tensors = tensor_names.to_theirs(params, converter.table(described.network))
    frozen_weights.write(folder / part / frozen_weights.DIFFUSERS_FILE, tensors)
    _write_config(folder / "scheduler/scheduler_config.json", scheduler, scheduler_config)
    if autoencoder := _PIPELINES[name].autoencoder:
        (folder / autoencoder).mkdir()
        codec.copy_to(folder / autoencoder)
        index[autoencoder] = ["diffusers", codec.CLASS_NAME]
    _write_config(folder / _INDEX, name, index)
    return arguments | {"num_inference_steps": sampler.steps}


def _write_config(path: epath.Path, class_name: str, config: Json) -> None:
    path.parent.mkdir(exist_ok=True)
    files.write_json(path, {"_class_name": class_name, **_VERSION, **config})


def _with_whole_class_table(model: Model) -> Params:
    """Every row past the model's classes is its null class, or else its last row."""
    network = model.description.network
    width = network.width * (network.depth if network.embedders_per_block else 1)
    table = model.params.get("label", {"embedding": np.zeros((1, width), np.float32)})["embedding"]
    rows = np.minimum(np.arange(DIT_CLASSES + 1), len(table) - 1)
    return {**model.params, "label": {"embedding": np.asarray(table)[rows]}}


def _without_class_table(params: Params) -> Params:
    """A U-Net that has a table and no classes is always given row 0, which a bias can hold."""
    params = dict(params)
    if "label" in params:
        bias = params["condition_1"]["bias"] + params.pop("label")["embedding"][0]
        params["condition_1"] = {**params["condition_1"], "bias": bias}
    return params
