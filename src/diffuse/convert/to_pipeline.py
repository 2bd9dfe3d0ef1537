"""Writes a model as a diffusers pipeline that carries its own code. It needs no PyTorch."""

import contextlib
import dataclasses

import numpy as np
from etils import epath
from flax import traverse_util

from diffuse.conditions import Text
from diffuse.convert import pipeline_code, ported
from diffuse.diffusion.sampling import SOLVERS
from diffuse.diffusion.solvers import FlowMap
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.models.model import Model
from diffuse.nn.dit_options import SIZES
from diffuse.nn.protocol import traits_of
from diffuse.pretrained import diffusers_files
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

_NETWORK_CLASSES = {"dit": "DiT", "unet": "UNet"}


def write(model: Model, folder: epath.Path) -> None:
    """Fills an empty folder, all but its card."""
    description = model.description
    # These come first, so that a refusal comes before any download.
    kind, network = _network(description)
    scheduler, facts = _scheduler(description), _facts(description)

    index: Json = {
        "_class_name": ["pipeline", "DiffusePipeline"],
        "network": _component(folder / "network", kind, _NETWORK_CLASSES[kind], network),
        "scheduler": _component(folder / "scheduler", "scheduler", "DiffuseScheduler", scheduler),
        **{name: [None, None] for name in ("vae", "text_encoder", "tokenizer")},
    }
    diffusers_files.write(folder / "network", _tensors(model.params))
    if isinstance(description.codec, StableDiffusionVAE):
        (folder / "vae").mkdir()
        description.codec.copy_to(folder / "vae")
        index["vae"] = ["diffusers", description.codec.CLASS_NAME]
    for condition in description.conditions:
        if isinstance(condition, Text):
            index |= _text_components(condition, folder)
    files.write_text(folder / "pipeline.py", pipeline_code.joined("pipeline"))
    files.write_json(folder / "model_index.json", index | {"model": facts})


def _network(model: Description) -> tuple[str, Json]:
    options = ported.record(model.network, "network")
    if (kind := options.pop("type")) == "dit":
        presets = zip(("width", "depth", "heads"), SIZES[model.network.size], strict=True)
        options |= {name: options[name] or preset for name, preset in presets}
    shapes = {condition.name: condition.encoded_shape() for condition in model.conditions}
    return kind, {"options": options, "shape": model.shape, "condition_shapes": shapes}


def _scheduler(model: Description) -> Json:
    defaults = ported.record(model.sampler, "sampler")
    defaults |= defaults.pop("guidance")
    internal = defaults.pop("internal_guidance")
    defaults |= {"internal_scale": internal["scale"], "internal_interval": internal["interval"]}
    del defaults["type"]
    solvers = {}
    for name in SOLVERS:
        solver = dataclasses.replace(model.sampler, solver=name).solver
        if traits_of(model.network).few_step or not isinstance(solver, FlowMap):
            with contextlib.suppress(UserError):  # A call that asks for it is then refused.
                solvers[name] = ported.record(solver, "solver")
    process = ported.record(model.process, "process")
    return {"process": process, "defaults": defaults, "solvers": solvers}


def _facts(model: Description) -> Json:
    conditions = {}
    for condition in model.conditions:
        fields = ported.record(condition, "condition")
        kind = fields.pop("type")
        conditions[condition.name] = {"type": kind, "inputs": condition.inputs, "fields": fields}
    return {
        "image_shape": model.image_shape,
        "codec": ported.record(model.codec, "codec"),
        "shape": model.shape,
        "any_size": model.any_size,
        "conditions": conditions,
        "droppable": model.droppable,
        "class_names": model.class_names,
    }


def _component(folder: epath.Path, code: str, class_name: str, config: Json) -> list[str]:
    """Writes a component's code and config, and returns its entry in the index."""
    folder.mkdir()
    module = f"diffuse_{code}"
    files.write_text(folder / f"{module}.py", pipeline_code.joined(code))
    name = "scheduler_config.json" if code == "scheduler" else "config.json"
    files.write_json(folder / name, {"_class_name": class_name, **config})
    return [module, class_name]


def _tensors(params: Params) -> dict[str, np.ndarray]:
    """The layers keep their names. PyTorch lays a kernel out as (out, in, rows, columns)."""
    tensors = {}
    for (*layer, name), value in traverse_util.flatten_dict(params).items():
        tensor = np.asarray(value, np.float32)
        if name == "kernel":
            tensor = np.moveaxis(tensor, (-1, -2), (0, 1))
        name = "weight" if name in ("kernel", "scale", "embedding") else name
        tensors[".".join([*layer, name])] = tensor
    return tensors


def _text_components(text: Text, folder: epath.Path) -> Json:
    encoder, tokenizer = folder / "text_encoder", folder / "tokenizer"
    encoder.mkdir()
    tokenizer.mkdir()
    text.opened().copy_to(encoder)
    (encoder / "tokenizer.json").rename(tokenizer / "tokenizer.json")
    # This class runs the file as it is. T5's own would rebuild it from the vocabulary.
    kind = "PreTrainedTokenizerFast"
    files.write_json(tokenizer / "tokenizer_config.json", {"tokenizer_class": kind})
    return {"text_encoder": ["transformers", "T5EncoderModel"], "tokenizer": ["transformers", kind]}
