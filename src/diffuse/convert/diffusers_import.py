"""Makes a model from a diffusers pipeline, in a folder or on the hub."""

import collections
import dataclasses
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

from diffuse.convert import (
    diffusers_dit,
    diffusers_scheduler,
    diffusers_tensors,
    diffusers_unet,
)
from diffuse.convert.diffusers_config import Config
from diffuse.diffusion.codecs import Codec, Pixels, Shape
from diffuse.diffusion.denoisers import Guidance
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.pretrained import diffusers_files, hub, pinning
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.pretrained.vae_network import ATTENDING_BLOCKS, PLAIN_BLOCKS
from diffuse.pretrained.vq import VQAutoencoder
from diffuse.utils import files

INDEX = "model_index.json"


class Pipeline(NamedTuple):
    """The names of a stock pipeline's parts, and the defaults of its call."""

    network: str
    autoencoder: str | None = None
    steps: int = 50
    guidance: float = 1.0


PIPELINES = {
    "DDPMPipeline": Pipeline("unet", steps=1000),
    "DDIMPipeline": Pipeline("unet"),
    "LDMPipeline": Pipeline("unet", "vqvae"),
    "DiTPipeline": Pipeline("transformer", "vae", guidance=4.0),
}
NETWORKS = {"unet": diffusers_unet, "transformer": diffusers_dit}
AUTOENCODERS = {codec.CLASS_NAME: codec for codec in (StableDiffusionVAE, VQAutoencoder)}


class _Part(NamedTuple):
    kind: str
    config: Config
    subfolder: str


def import_pipeline(source: str, scaling_factor: float | None = None) -> Model:
    """Its sampler's defaults are the pipeline's. Every config is checked before any download.

    `scaling_factor` stands in for that of its autoencoder's config.
    """
    folder = hub.locate(source, [INDEX])
    revision = hub.revision_of(source, folder)
    index = Config.read(folder / INDEX, os.path.join(source, INDEX))
    if index.kind not in tuple(PIPELINES):
        raise UserError(
            f"{source} holds a {index.kind}, which is not supported. Give a "
            f"{' or '.join(PIPELINES)}."
        )
    pipeline, parts = PIPELINES[index.kind], (source, revision, index)
    converter = NETWORKS[pipeline.network]
    denoiser = _part(*parts, pipeline.network, converter.CLASS_NAMES)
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
        autoencoder = _part(*parts, pipeline.autoencoder, AUTOENCODERS)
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

    tensors = diffusers_files.read(diffusers_files.locate(source, denoiser.subfolder, revision))
    if converter is diffusers_dit:
        network = network.clone(embedders_per_block=diffusers_dit.embedders_differ(tensors))
    description = Description(network, process, shape, names, pinning.pinned(codec), sampler)
    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    table, where = converter.table(network), denoiser.config.where
    return Model(description, diffusers_tensors.to_ours(tensors, table, shapes, where))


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
    codec = AUTOENCODERS[part.kind](source, revision=revision)
    shape = latent_shape[0] * codec.reduction, latent_shape[1] * codec.reduction, channels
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
