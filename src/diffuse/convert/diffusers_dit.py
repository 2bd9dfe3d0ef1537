"""diffusers' `DiTTransformer2DModel` as our `DiT`, and back."""

import re

import numpy as np

from diffuse.convert.diffusers_config import Config
from diffuse.convert.diffusers_tensors import Layer, Table, Tensors
from diffuse.diffusion.codecs import Shape
from diffuse.nn.dit import DiT
from diffuse.utils.trees import Json

CLASS_NAMES = "DiTTransformer2DModel", "Transformer2DModel"
"""Early releases saved a DiT as the second."""
CLASSES = 1000
"""`DiTPipeline` takes this label for the null class, whatever the size of the table."""
# Of 128 frequencies, diffusers makes the last 1/10000, where the paper's would make the next.
_TIME_PERIOD = 10000 ** (128 / 127)
_FIXED = {
    "activation_fn": "gelu-approximate",
    "attention_bias": True,
    "norm_type": "ada_norm_zero",
    "norm_elementwise_affine": False,
    "dropout": 0.0,
}
_BLOCK_LAYERS = {
    "attention.qkv": ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attention.out": ("attn1.to_out.0",),
    "mlp.first": ("ff.net.0.proj",),
    "mlp.second": ("ff.net.2",),
    "modulation": ("norm1.linear",),
}


def read(config: Config) -> tuple[DiT, Shape]:
    """Returns the network, and the shape of its input."""
    for key, value in _FIXED.items():
        config.choice(key, value)
    config.without_effect("norm_num_groups", "upcast_attention")
    heads, channels = config.count("num_attention_heads", 16), config.count("in_channels", 4)
    network = DiT(
        width=heads * config.count("attention_head_dim", 72),
        depth=config.count("num_layers", 28),
        heads=heads,
        patch=config.count("patch_size", 2),
        learn_variance=config.choice("out_channels", channels, 2 * channels, None) == 2 * channels,
        num_classes=config.count("num_embeds_ada_norm", CLASSES),
        null_class=True,
        # diffusers computes in float32 unless told otherwise.
        dtype="float32",
        time_period=_TIME_PERIOD,
        mlp_epsilon=config.positive("norm_eps", 1e-5),
    )
    side = config.count("sample_size", 32)
    config.finish()
    return network, (side, side, channels)


def embedders_differ(tensors: Tensors) -> bool:
    """Each block has its own. Converted from the paper's code, they are copies of one."""
    embedders = (re.fullmatch(r"transformer_blocks\.\d+(\.norm1\.emb\..+)", n) for n in tensors)
    return not all(
        np.array_equal(tensors[found[0]], tensors.get(f"transformer_blocks.0{found[1]}", ()))
        for found in embedders
        if found
    )


def to_config(network: DiT, shape: Shape) -> Json:
    """Returns the nearest config. Only if `read` gives the network back is it the same."""
    width, depth, heads = network._dimensions()
    return {
        "sample_size": shape[0],
        "in_channels": shape[2],
        "out_channels": shape[2] * (2 if network.learn_variance else 1),
        "patch_size": network.patch,
        "num_layers": depth,
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "num_embeds_ada_norm": CLASSES,
        "norm_eps": network.mlp_epsilon,
        **_FIXED,
    }


def table(network: DiT) -> Table:
    blocks = [f"transformer_blocks.{index}" for index in range(network.depth or 0)]
    is_shared = not network.embedders_per_block
    tables = tuple(f"{block}.norm1.emb.class_embedder.embedding_table" for block in blocks)
    layers = {
        "patches": Layer(("pos_embed.proj",), side=network.patch),
        "label": Layer(tables, are_copies=is_shared),
        "final.modulation": Layer(("proj_out_1",)),
        "final.out": Layer(("proj_out_2",)),
    }
    for index, block in enumerate(blocks):
        for ours, theirs in _BLOCK_LAYERS.items():
            layers[f"block_{index}.{ours}"] = Layer(tuple(f"{block}.{name}" for name in theirs))
        time, owners = f"time_{index}" if index else "time", blocks if is_shared else [block]
        for ours, number in {"first": 1, "second": 2}.items():
            names = (f"{owner}.norm1.emb.timestep_embedder.linear_{number}" for owner in owners)
            layers[f"{time}.{ours}"] = Layer(tuple(names), are_copies=True)
    return layers
