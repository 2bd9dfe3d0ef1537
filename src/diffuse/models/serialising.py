"""Turns building blocks into JSON and back, under names that outlive a move of the code."""

import dataclasses
import pkgutil
from typing import Any

import flax.linen as nn

from diffuse.errors import UserError, suggest

# Stored models use these names: add to them, and never rename or remove one.
_BLOCKS = {
    "dit": "diffuse.nn.dit:DiT",
    "convnet": "diffuse.nn.convnet:ConvNet",
    "mlp": "diffuse.nn.mlp:MLP",
    "unet": "diffuse.nn.unet:UNet",
    "unet_design": "diffuse.nn.unet:UNetDesign",
    "process": "diffuse.diffusion.process:Process",
    "linear_path": "diffuse.diffusion.paths:LinearPath",
    "cosine_path": "diffuse.diffusion.paths:CosinePath",
    "vp_path": "diffuse.diffusion.paths:VPPath",
    "discrete_path": "diffuse.diffusion.paths:DiscretePath",
    "edm_path": "diffuse.diffusion.paths:EDMPath",
    "velocity": "diffuse.diffusion.parameterizations:Velocity",
    "noise": "diffuse.diffusion.parameterizations:Noise",
    "data": "diffuse.diffusion.parameterizations:Data",
    "v": "diffuse.diffusion.parameterizations:V",
    "preconditioned": "diffuse.diffusion.parameterizations:Preconditioned",
    "linear_clock": "diffuse.diffusion.parameterizations:LinearClock",
    "log_noise_clock": "diffuse.diffusion.parameterizations:LogNoiseClock",
    "sampler": "diffuse.diffusion.sampling:Sampler",
    "guidance": "diffuse.diffusion.guidance:Guidance",
    "internal_guidance": "diffuse.diffusion.guidance:InternalGuidance",
    "uniform_grid": "diffuse.diffusion.timesteps:UniformGrid",
    "karras_grid": "diffuse.diffusion.timesteps:KarrasGrid",
    "respaced_grid": "diffuse.diffusion.timesteps:RespacedGrid",
    "spaced_grid": "diffuse.diffusion.timesteps:SpacedGrid",
    "euler": "diffuse.diffusion.solvers:Euler",
    "heun": "diffuse.diffusion.solvers:Heun",
    "euler_maruyama": "diffuse.diffusion.solvers:EulerMaruyama",
    "ddim": "diffuse.diffusion.solvers:DDIM",
    "ddpm": "diffuse.diffusion.solvers:DDPM",
    "scheduler_ddim": "diffuse.diffusion.solvers:SchedulerDDIM",
    "scheduler_ddpm": "diffuse.diffusion.solvers:SchedulerDDPM",
    "dpmpp_2m": "diffuse.diffusion.solvers:DPMSolverPP2M",
    "flow_map": "diffuse.diffusion.solvers:FlowMap",
    "churn": "diffuse.diffusion.solvers:Churn",
    "masking": "diffuse.diffusion.masking:Masking",
    "masked_cross_entropy": "diffuse.diffusion.masking:MaskedCrossEntropy",
    "unmasking": "diffuse.diffusion.masking:Unmasking",
    "symbols": "diffuse.diffusion.masking:Symbols",
    "denoising": "diffuse.diffusion.objectives:Denoising",
    "hybrid": "diffuse.diffusion.hybrid:Hybrid",
    "meanflow": "diffuse.diffusion.meanflow:MeanFlow",
    "improved_meanflow": "diffuse.diffusion.meanflow:ImprovedMeanFlow",
    "aligned": "diffuse.diffusion.alignment:Aligned",
    "augmented": "diffuse.diffusion.augmentation:Augmented",
    "consistency": "diffuse.diffusion.consistency:Consistency",
    "own_objective": "diffuse.models.description:OwnObjective",
    "uniform_times": "diffuse.diffusion.timesteps:UniformTimes",
    "logit_normal_times": "diffuse.diffusion.timesteps:LogitNormalTimes",
    "log_normal_noise": "diffuse.diffusion.timesteps:LogNormalNoise",
    "discrete_times": "diffuse.diffusion.timesteps:DiscreteTimes",
    "learned_weight": "diffuse.diffusion.objectives:LearnedWeight",
    "velocity_weight": "diffuse.diffusion.objectives:VelocityWeight",
    "balanced_weight": "diffuse.diffusion.objectives:BalancedWeight",
    "image": "diffuse.kinds:Image",
    "array": "diffuse.kinds:Array",
    "points": "diffuse.kinds:Points",
    "series": "diffuse.kinds:Series",
    "volume": "diffuse.kinds:Volume",
    "video": "diffuse.kinds:Video",
    "tokens": "diffuse.kinds:Tokens",
    "change": "diffuse.data.transitions:Change",
    "missing_values": "diffuse.models.missing:MissingValues",
    "pixels": "diffuse.diffusion.codecs:Pixels",
    "undecoded": "diffuse.diffusion.codecs:Undecoded",
    "standardised": "diffuse.diffusion.codecs:Standardised",
    "paired_image": "diffuse.conditions.images:PairedImage",
    "class_map": "diffuse.conditions.images:ClassMap",
    "low_resolution": "diffuse.conditions.images:LowResolution",
    "known_pixels": "diffuse.conditions.images:KnownPixels",
    "vector": "diffuse.conditions.vector:Vector",
    "history": "diffuse.conditions.history:History",
    "calendar": "diffuse.conditions.history:Calendar",
    "static_fields": "diffuse.conditions.history:StaticFields",
    "text": "diffuse.conditions.text:Text",
    "stable_diffusion_vae": "diffuse.pretrained.vae:StableDiffusionVAE",
    "vq_autoencoder": "diffuse.pretrained.vae:VQAutoencoder",
    "va_vae": "diffuse.pretrained.vae.va_vae:VAVAE",
    "representation_autoencoder": "diffuse.models.rae:RepresentationAutoencoder",
    "autoencoder": "diffuse.nn.autoencoder:Autoencoder",
    "vae": "diffuse.models.vae:VAE",
    "float_vae": "diffuse.models.vae:FloatVAE",
    "vit_decoder": "diffuse.nn.vit_decoder:ViTDecoder",
    "resnet": "diffuse.projects.detcon.resnet:ResNet",
    "slot_autoencoder": "diffuse.projects.slots.autoencoder:SlotAutoencoder",
    "conv_encoder": "diffuse.projects.slots.autoencoder:ConvEncoder",
    "slot_attention": "diffuse.projects.slots.slot_attention:SlotAttention",
    "broadcast_decoder": "diffuse.projects.slots.autoencoder:BroadcastDecoder",
}
_NAMES = {location: name for name, location in _BLOCKS.items()}
_FLAX_FIELDS = ("parent", "name")


def locations() -> list[str]:
    """Returns the import path of each of diffuse's building blocks."""
    return list(_NAMES)


def describe(value: Any) -> Any:
    """Returns JSON for a dataclass. One from outside the package is named `module:Class`."""
    if dataclasses.is_dataclass(value):
        location = f"{type(value).__module__}:{type(value).__qualname__}"
        fields = [
            f.name
            for f in dataclasses.fields(value)
            if f.init and not (isinstance(value, nn.Module) and f.name in _FLAX_FIELDS)
        ]
        described = {name: describe(getattr(value, name)) for name in fields}
        return {"type": _NAMES.get(location, location), **described}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"{value!r} cannot be stored in model.json. Build a model from dataclasses whose fields "
        "are numbers, text, tuples or other such dataclasses."
    )


def build(record: Any, *, allow_imports: bool = False) -> Any:
    """Undoes `describe`. Only with `allow_imports` does it import code that the record names."""
    if isinstance(record, list):
        return tuple(build(item, allow_imports=allow_imports) for item in record)
    if not isinstance(record, dict):
        return record
    fields = dict(record)
    name = str(fields.pop("type", None))
    block = find(name, allow_imports)
    fields = {key: build(value, allow_imports=allow_imports) for key, value in fields.items()}
    try:
        return block(**fields)
    except TypeError as error:
        raise UserError(
            f"The model's {name!r} block does not fit this release ({error}). "
            "Upgrade diffuse, or repair model.json."
        ) from error


def find(name: str, allow_imports: bool) -> Any:
    """Returns the class that a stored name stands for."""
    if name not in _BLOCKS and ":" not in name:
        raise UserError(f"The model names an unknown block {name!r}. {suggest(name, _BLOCKS)}")
    if name not in _BLOCKS and not allow_imports:
        raise UserError(
            f"The model names {name!r}, which is not one of diffuse's building blocks, so loading "
            "it would run other code. If you trust its source, pass --allow_imports "
            "(allow_imports=True in Python)."
        )
    try:
        return pkgutil.resolve_name(_BLOCKS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"The model needs {name!r} ({error}). Install it, or add its folder to PYTHONPATH."
        ) from error
