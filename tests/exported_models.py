"""Tiny models with random weights, which between them use all that the PyTorch pipeline has."""

import dataclasses

import jax
import numpy as np
import tiny_t5
from tiny_vae import write_tiny_vae

import diffuse
from diffuse import conditions, diffusion
from diffuse.diffusion import Guidance, Process, Sampler
from diffuse.diffusion.codecs import Standardised
from diffuse.diffusion.solvers import SchedulerDDIM
from diffuse.diffusion.timesteps import SpacedGrid
from diffuse.models.description import Description
from diffuse.nn import DiT, UNet
from diffuse.nn.unet import UNetDesign
from diffuse.pretrained.vae import StableDiffusionVAE

COUNT = 3
CLASSES = ("cat", '"); import os #', "<b>0</b> | `x`")
_LABELLED = {"num_classes": len(CLASSES), "null_class": True}
_SHAPE = (8, 12, 3)
_RANDOM = np.random.default_rng(0)


def with_random_weights(description):
    """A new network gives zeros, whatever it is asked."""
    random = np.random.default_rng(1)

    def draw(path, leaf):
        std = np.prod(leaf.shape[:-1]) ** -0.5 if path[-1].key == "kernel" else 0.3
        return random.normal(path[-1].key == "scale", 0.7 * std, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    return diffuse.Model(description, jax.tree.map_with_path(draw, shapes))


def _bytes(*shape):
    return _RANDOM.integers(0, 256, shape, np.uint8)


def classes(folder):
    guidance = Guidance(2.0, channels=2, interval=(0.25, 0.75))
    internal = diffusion.InternalGuidance(1.3, interval=(0.4, 1.0))
    sampler = Sampler("dpmpp_2m_sde", 4, guidance=guidance, internal_guidance=internal)
    network = DiT(width=16, depth=1, heads=2, auxiliary_after=1, class_std=0.5, **_LABELLED)
    network = network.clone(dropout=0.1, augmentation_input=True)
    return Description(network, Process(), _SHAPE, CLASSES, sampler=sampler), {"labels": ["CAT", 2]}


def text(folder):
    """JiT's network and process, with LightningDiT's blocks."""
    blocks = dict.fromkeys(("rms_norm", "swiglu", "rope", "qk_norm"), True)
    jit = {"bottleneck": 5, "prefix_tokens": 2, "prefix_from": 1}
    jit |= {"auxiliary_after": 2, "auxiliary_depth": 1}
    network = DiT(width=16, depth=2, heads=2, patch=4, text_depth=1, **blocks, **jit, **_LABELLED)
    process = Process(diffusion.LinearPath(1.5), diffusion.Data(), velocity_floor=0.4)
    told = (
        conditions.Text(encoder=tiny_t5.write(folder / "t5"), width=tiny_t5.WIDTH, max_tokens=6),
        conditions.Vector(mean=(1.0, -2.0), std=(0.5, 3.0)),
    )
    sampler = Sampler("euler", 3, guidance=Guidance(1.5, on=("text", "vector")))
    sampler = dataclasses.replace(sampler, internal_guidance=diffusion.InternalGuidance(1.2))
    return Description(network, process, _SHAPE, CLASSES, sampler=sampler, conditions=told), {
        "prompt": ["  a red\ncircle", "", "a blue square in the top left"],
        "negative_prompt": ["green", "a photo"],
        "vectors": [[0.5, 2], [1, -1]],
    }


def latents(folder):
    """A few-step model with RAE's head. Its paired image is no multiple of the latents' size."""
    rae = {"condition_silu": True, "fourier_time": True, "head_width": 24, "head_heads": 3}
    network = DiT(width=16, depth=1, heads=1, few_step=True, head_depth=1, rope=True, **rae)
    statistics = {"latents_mean": [0.1, 0, -0.2, 0.3], "latents_std": [1, 0.5, 2, 1]}
    codec = StableDiffusionVAE(str(write_tiny_vae(folder / "vae", shift_factor=0.2, **statistics)))
    told, sampler = (conditions.PairedImage(shape=(7, 9, 1)),), Sampler("flow_map", 2)
    model = Description(network, Process(), _SHAPE, (), codec, sampler, conditions=told)
    return model, {"source": _bytes(2, 7, 9, 1)}


def fields(folder):
    """Floats on a class map and a float source, with the options of DDT and of diffusers' DiT."""
    ddt = {"head_projection": False, "time_period": 10.0, "position_table": False}
    ddt |= {"rope": True, "rope_span": 16.0, "inner_bias": False, "final_layer_norm": True}
    head = {"head_depth": 1, "head_width": 8, "head_heads": 1, "rms_norm": True, "mlp_ratio": 1.5}
    theirs = {"mlp_epsilon": 0.5, "embedders_per_block": True, "learn_variance": True}
    network = DiT(width=16, depth=2, heads=2, **ddt, **head, **theirs, **_LABELLED)
    scale = {"mean": (300.0, -1.0), "std": (20.0, 0.1)}
    told = (
        conditions.LowResolution(shape=(8, 12, 2), factor=4, **scale),
        conditions.ClassMap(shape=(8, 12), ids=(0, 3, 7)),
    )
    process, sampler = Process(diffusion.CosinePath(), diffusion.V()), Sampler("ddim", 3)
    model = Description(network, process, (8, 12, 2), CLASSES, Standardised(**scale), sampler)
    return dataclasses.replace(model, conditions=told), {
        "source": _RANDOM.normal(scale["mean"], scale["std"], (COUNT, 2, 3, 2)),
        "mask": _RANDOM.choice([0, 3, 7], (2, 8, 12)),
        "labels": [1, 0],
    }


def inpainting(folder):
    """EDM's U-Net and process."""
    network = UNet(8, (1, 2), 1, (1,), augmentation_input=True, **_LABELLED)
    process = Process(diffusion.EDMPath(), diffusion.Preconditioned(), diffusion.LogNoiseClock())
    sampler = Sampler("euler", 3, diffusion.KarrasGrid(), Guidance(1.5), clip=True)
    told = (conditions.KnownPixels(shape=_SHAPE),)
    model = Description(network, process, _SHAPE, CLASSES, sampler=sampler, conditions=told)
    return model, {"source": _bytes(*_SHAPE), "mask": _bytes(COUNT, 8, 12) > 99, "labels": [2]}


def adapted(folder):
    """A U-Net of diffusers' design that has gained a text and a small image."""
    design = UNetDesign(
        **{"divisor": 1.0, "middle_divisor": 2.0, "groups": 4, "epsilon": 0.01, "head_size": 4},
        **{"scale_shift": True, "decoder_attention_levels": (), "project_resampled": False},
        **{"down_convolutions": (1,), "up_convolutions": (2,), "down_padding": 0},
        **{"middle_blocks": 1, "middle_groups": 0, "cosines_first": True, "time_shift": 0},
        **{"embedding_width": 12, "class_table": True, "centre_input": True},
    )
    network = UNet(8, (1, 1.5, 1), 0, (), learn_variance=True, design=design, num_classes=1)
    path = diffusion.DiscretePath(50, schedule="cosine")
    process = Process(path, diffusion.V(), diffusion.LinearClock(50, -1))
    variants = (("ddim", SchedulerDDIM(clip=0.8)),)
    sampler = Sampler("euler", 3, SpacedGrid("trailing"), variants=variants)
    told = (
        conditions.Text(encoder=tiny_t5.write(folder / "t5"), width=tiny_t5.WIDTH, max_tokens=6),
        conditions.LowResolution(shape=_SHAPE, factor=2),
    )
    model = Description(network, process, _SHAPE, sampler=sampler, conditions=told)
    return model, {"source": _bytes(COUNT, 4, 6, 3), "prompt": ["", "the top"], "solver": "ddim"}


CASES = {case.__name__: case for case in (classes, text, latents, fields, inpainting, adapted)}
