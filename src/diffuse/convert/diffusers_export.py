"""Writes a model as one of diffusers' stock pipelines, if it fits one. It needs no PyTorch."""

from typing import Any, NamedTuple

import numpy as np
from etils import epath

from diffuse.convert import diffusers_dit, diffusers_scheduler, diffusers_tensors
from diffuse.convert.diffusers_config import Config
from diffuse.convert.diffusers_import import AUTOENCODERS, INDEX, NETWORKS, PIPELINES
from diffuse.diffusion.codecs import Pixels
from diffuse.diffusion.denoisers import Guidance
from diffuse.errors import UserError
from diffuse.models import serialising
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.nn.dit import DiT
from diffuse.nn.unet import UNet
from diffuse.pretrained import diffusers_files
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

# A release that has every class and key that is written here.
_VERSION = {"_diffusers_version": "0.43.0"}
_PARTS = {UNet: "unet", DiT: "transformer"}
# They change no result, or the weights are arranged to suit.
_FREE_FIELDS = {"dtype", "remat", "scan", "text_depth"}
_FREE_FIELDS |= {"num_classes", "null_class", "embedders_per_block"}


class Stock(NamedTuple):
    """The pipeline's class, and the arguments of a call that samples as the model does."""

    pipeline: str
    arguments: Json


def misfit(model: Model) -> str | None:
    """Says why no stock pipeline can run the model, as a clause, or `None` if one can."""
    described = model.description
    codec: Any = described.codec
    is_dit, is_latent = isinstance(described.network, DiT), codec != Pixels()
    guidance, classes = described.sampler.guidance, len(described.class_names)
    if described.conditions:
        return "it has conditions besides a class"
    if cause := _network_misfit(described):
        return cause
    if classes > (diffusers_dit.CLASSES if is_dit else 0):
        return f"it has {classes} classes"
    if guidance != Guidance(guidance.scale) or guidance.scale < 1:
        return "its guidance is limited, or below 1"
    if (is_dit or is_latent) and type(codec) not in AUTOENCODERS.values():
        return f"its codec is {type(codec).__name__}"
    if is_latent and not codec.is_only_scaled:
        return "its latents are shifted or standardised"
    if is_latent and described.shape[0] != described.shape[1]:
        return "its latents are not square"
    # `DiTPipeline` drops its network's variance.
    passes_variance = not is_dit and described.network.learn_variance
    return diffusers_scheduler.misfit(described.process, described.sampler, passes_variance)


def write(model: Model, folder: epath.Path) -> Stock:
    """Fills an empty folder with all but the card."""
    if cause := misfit(model):
        raise UserError(f"No stock pipeline of diffusers can run this model: {cause}.")
    described = model.description
    codec: Any = described.codec
    part, arguments = _PARTS[type(described.network)], {}
    converter = NETWORKS[part]
    scheduler, scheduler_config = diffusers_scheduler.to_config(
        described.process, described.sampler
    )
    index: Json = {part: ["diffusers", converter.CLASS_NAMES[0]]}
    index["scheduler"] = ["diffusers", scheduler]
    if isinstance(described.network, DiT):
        name, params = "DiTPipeline", _with_whole_class_table(model)
        index["id2label"] = dict(enumerate(described.class_names))
        arguments = {"class_labels": [0], "guidance_scale": described.sampler.guidance.scale}
    else:
        name = scheduler.replace("Scheduler", "Pipeline") if codec == Pixels() else "LDMPipeline"
        params = _without_class_table(model.params)

    config = converter.to_config(described.network, described.shape)
    _write_config(folder / part / "config.json", converter.CLASS_NAMES[0], config)
    tensors = diffusers_tensors.to_theirs(params, converter.table(described.network))
    diffusers_files.write(folder / part, tensors)
    _write_config(folder / "scheduler/scheduler_config.json", scheduler, scheduler_config)
    if autoencoder := PIPELINES[name].autoencoder:
        (folder / autoencoder).mkdir()
        codec.copy_to(folder / autoencoder)
        index[autoencoder] = ["diffusers", codec.CLASS_NAME]
    _write_config(folder / INDEX, name, index)
    return Stock(name, arguments | {"num_inference_steps": described.sampler.steps})


def _write_config(path: epath.Path, class_name: str, config: Json) -> None:
    path.parent.mkdir(exist_ok=True)
    files.write_json(path, {"_class_name": class_name, **_VERSION, **config})


def _network_misfit(described: Description) -> str | None:
    """A network fits if importing its nearest config would give it back."""
    network = described.network
    if type(network) not in _PARTS:
        return f"its network is a {type(network).__name__}"
    converter = NETWORKS[_PARTS[type(network)]]
    config = Config(converter.to_config(network, described.shape), "its network")
    ours, theirs = (serialising.describe(each) for each in (network, converter.read(config)[0]))
    fields = sorted((ours.keys() | theirs.keys()) - _FREE_FIELDS)
    differing = [field for field in fields if ours.get(field) != theirs.get(field)]
    return f"its network differs in {', '.join(differing)}" if differing else None


def _with_whole_class_table(model: Model) -> Params:
    """Every row past the model's own classes is its null class, or else its last row."""
    network = model.description.network
    width = network.width * (network.depth if network.embedders_per_block else 1)
    table = model.params.get("label", {"embedding": np.zeros((1, width), np.float32)})["embedding"]
    rows = np.minimum(np.arange(diffusers_dit.CLASSES + 1), len(table) - 1)
    return {**model.params, "label": {"embedding": np.asarray(table)[rows]}}


def _without_class_table(params: Params) -> Params:
    """A U-Net that has a table and no classes is always given row 0, which a bias can hold."""
    params = dict(params)
    if "label" in params:
        bias = params["condition_1"]["bias"] + params.pop("label")["embedding"][0]
        params["condition_1"] = {**params["condition_1"], "bias": bias}
    return params
