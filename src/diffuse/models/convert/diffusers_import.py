"""Makes a model from a diffusers pipeline, in a folder or on the hub."""

import dataclasses

import jax

from diffuse.errors import UserError
from diffuse.models.convert import diffusers_scheduler, diffusers_tensors, diffusers_unet
from diffuse.models.convert.diffusers_config import Config
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.pretrained import diffusers_files, hub

INDEX = "model_index.json"
_STEPS = {"DDPMPipeline": 1000, "DDIMPipeline": 50}


def import_pipeline(source: str) -> Model:
    """Its sampler's defaults are the pipeline's."""
    folder = hub.locate(source, [INDEX, "*.json"])
    if not (folder / INDEX).is_file():
        raise UserError(f"{source} has no {INDEX}. Give the folder of a whole diffusers pipeline.")
    index = Config(folder / INDEX, f"{source}/{INDEX}")
    if index.kind not in tuple(_STEPS):
        raise UserError(f"{source} is a {index.kind}. Only {', '.join(_STEPS)} are supported.")

    def part(name: str, filename: str) -> tuple[Config, str]:
        subfolder = f"{name}/" if (folder / name).is_dir() else ""
        return Config(folder / subfolder / filename, f"{source}/{subfolder}{filename}"), subfolder

    process, sampler = diffusers_scheduler.read(
        part("scheduler", "scheduler_config.json")[0], _STEPS[index.kind]
    )
    if index.kind == "DDIMPipeline":
        sampler = dataclasses.replace(sampler, solver="ddim")
    config, subfolder = part("unet", "config.json")
    network, shape = diffusers_unet.read(config)
    names = tuple(map(str, range(network.num_classes)))
    description = Description(network, process, shape, names, sampler=sampler)
    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    tensors, table = diffusers_files.read(source, subfolder), diffusers_unet.table(network)
    return Model(description, diffusers_tensors.to_ours(tensors, table, shapes, config.where))
