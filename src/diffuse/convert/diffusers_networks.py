"""diffusers' `UNet2DModel` and `DiTTransformer2DModel` as our `UNet` and `DiT`, and back."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from diffuse.convert.diffusers_config import Config, are, is_count
from diffuse.convert.tensor_names import Layer, Table, Tensors
from diffuse.diffusion.codecs import Shape
from diffuse.nn.dit import DiT
from diffuse.nn.unet import UNet, UNetDesign
from diffuse.utils.trees import Json

# A level that resamples by a convolution, one that attends, and one that resamples by a block.
_BLOCK_TYPES = {
    "down": ("DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D"),
    "up": ("UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D"),
}
_UNET_LAYERS = {
    "stem": "conv_in",
    "condition_0": "time_embedding.linear_1",
    "condition_1": "time_embedding.linear_2",
    "label": "class_embedding",
    "final_norm": "conv_norm_out",
    "final": "conv_out",
}

DIT_CLASSES = 1000
"""`DiTPipeline` takes this label for the null class, whatever the size of the table."""
# Of 128 frequencies, diffusers makes the last 1/10000, where the paper's would make the next.
_TIME_PERIOD = 10000 ** (128 / 127)
_DIT_FIXED = {
    "activation_fn": "gelu-approximate",
    "attention_bias": True,
    "norm_type": "ada_norm_zero",
    "norm_elementwise_affine": False,
    "dropout": 0.0,
}
_DIT_BLOCK_LAYERS = {
    "attention.qkv": ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attention.out": ("attn1.to_out.0",),
    "mlp.first": ("ff.net.0.proj",),
    "mlp.second": ("ff.net.2",),
    "modulation": ("norm1.linear",),
}


class Converter(NamedTuple):
    """Converts one family of networks.

    Attributes:
        part: Its name in a pipeline.
        class_names: Today's, and any that early releases saved it as.
        read: Returns the network, and the shape of its input.
        to_config: Returns the nearest config. It is exact only if `read` gives the network back.
    """

    part: str
    class_names: tuple[str, ...]
    read: Callable[[Config], tuple[Any, Shape]]
    to_config: Callable[[Any, Shape], Json]
    table: Callable[[Any], Table]


def read_unet(config: Config) -> tuple[UNet, Shape]:
    widths = config.counts("block_out_channels", [224, 448, 672, 896])
    down_attention, down_convolutions = _read_levels(config, "down", len(widths))
    up_attention, up_convolutions = _read_levels(config, "up", len(widths))
    scale_shift = config.choice("resnet_time_scale_shift", "default", "scale_shift") != "default"
    design = UNetDesign(
        divisor=1.0,
        middle_divisor=config.positive("mid_block_scale_factor", 1),
        groups=config.count("norm_num_groups", 32),
        epsilon=config.positive("norm_eps", 1e-5),
        head_size=config.take(
            "attention_head_dim", 8, lambda n: n is None or is_count(n), "a whole number or null"
        ),
        scale_shift=scale_shift,
        decoder_attention_levels=up_attention,
        down_convolutions=down_convolutions,
        up_convolutions=up_convolutions,
        down_padding=config.choice("downsample_padding", 1, 0),
        project_resampled=False,
        middle_blocks=2 if config.choice("mid_block_type", "UNetMidBlock2D", None) else 0,
        middle_attention=config.flag("add_attention", True),
        middle_groups=config.count("attn_norm_num_groups", None) or (0 if scale_shift else None),
        cosines_first=config.flag("flip_sin_to_cos", True),
        time_shift=config.number("freq_shift", 0, below=widths[0] // 2),
        embedding_width=config.count("time_embedding_dim", None),
        class_table=True,
        centre_input=config.flag("center_input_sample", False),
    )
    channels = config.count("in_channels", 3)
    supported = f"{channels}, as in_channels is, or twice that for a learned variance"
    outputs = config.take("out_channels", 3, lambda n: n in (channels, 2 * channels), supported)
    network = UNet(
        width=widths[0],
        multipliers=tuple(w / widths[0] if w % widths[0] else w // widths[0] for w in widths),
        blocks_per_level=config.count("layers_per_block", 2),
        attention_levels=down_attention,
        dropout=config.number("dropout", 0.0, below=1),
        num_classes=config.count("num_class_embeds", None) or 0,
        # diffusers computes in float32 by default.
        dtype="float32",
        learn_variance=outputs > channels,
        design=design,
    )
    config.choice("act_fn", "silu", "swish")
    config.choice("time_embedding_type", "positional")
    config.choice("class_embed_type", None)
    # Only a learned time embedding reads it.
    config.without_effect("num_train_timesteps")
    shape = (*_read_sides(config), channels)
    config.finish()
    return network, shape


def _read_sides(config: Config) -> tuple[int, int]:
    supported = "a whole number, or a height and a width"
    size = config.take("sample_size", None, lambda _: True, supported)
    sides = [size, size] if is_count(size) else size
    if not (are(is_count)(sides) and len(sides) == 2):
        raise config.refusal("sample_size", size, supported)
    return sides[0], sides[1]


def _read_levels(config: Config, way: str, count: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the levels that attend, and those that a convolution resamples."""
    plain, attending, _ = _BLOCK_TYPES[way]
    key, order = f"{way}_block_types", 1 if way == "down" else -1
    listed = config.choices(key, [plain, *[attending] * 3][::order], _BLOCK_TYPES[way])
    if len(listed) != count:
        raise config.refusal(key, listed, f"{count} blocks, as block_out_channels has")
    by_convolution = {plain}
    if config.choice(f"{way}sample_type", "conv", "resnet", None) != "resnet":
        by_convolution.add(attending)
    types = listed[::order]
    return (
        tuple(level for level in range(count) if types[level] == attending),
        tuple(level for level in range(1, count) if types[_owner(way, level)] in by_convolution),
    )


def _owner(way: str, level: int) -> int:
    """In diffusers, the way down to a level belongs to the level above it."""
    return level - 1 if way == "down" else level


def _unet_config(network: UNet, shape: Shape) -> Json:
    """It leaves out the classes, which no stock pipeline would pass on."""
    design, widths = network.design, network.level_channels()
    height, width, channels = shape
    up_attention = design.decoder_attention_levels or ()
    return {
        "sample_size": height if height == width else [height, width],
        "in_channels": channels,
        "out_channels": channels * (2 if network.learn_variance else 1),
        "block_out_channels": widths,
        "layers_per_block": network.blocks_per_level,
        **_levels_config("down", len(widths), network.attention_levels, design.down_convolutions),
        **_levels_config("up", len(widths), up_attention, design.up_convolutions),
        "mid_block_type": "UNetMidBlock2D" if design.middle_blocks else None,
        "mid_block_scale_factor": design.middle_divisor,
        "add_attention": design.middle_attention,
        "attention_head_dim": design.head_size,
        "attn_norm_num_groups": design.middle_groups or None,
        "norm_num_groups": design.groups or 32,
        "norm_eps": design.epsilon,
        "resnet_time_scale_shift": "scale_shift" if design.scale_shift else "default",
        "downsample_padding": design.down_padding,
        "flip_sin_to_cos": design.cosines_first,
        "freq_shift": design.time_shift,
        "time_embedding_dim": design.embedding_width,
        "center_input_sample": design.centre_input,
        "dropout": network.dropout,
    }


def _levels_config(
    way: str, count: int, attention: Sequence[int], convolutions: Sequence[int]
) -> Json:
    plain, attending, by_block = _BLOCK_TYPES[way]
    blocks = {_owner(way, level) for level in range(1, count) if level not in convolutions}
    types = [
        attending if level in attention else by_block if level in blocks else plain
        for level in range(count)
    ]
    return {
        f"{way}_block_types": types if way == "down" else types[::-1],
        f"{way}sample_type": "resnet" if blocks & set(attention) else "conv",
    }


def _unet_table(network: UNet) -> Table:
    layers: dict[str, str | Layer] = {**_UNET_LAYERS}

    def add_block(ours: str, residual: str, attention: str = "") -> None:
        # A lone convolution may stand in a block's place.
        layers[ours] = f"{residual}.conv"
        for index in (0, 1):
            layers[f"{ours}.norm_{index}"] = f"{residual}.norm{index + 1}"
            layers[f"{ours}.conv_{index}"] = f"{residual}.conv{index + 1}"
        layers[f"{ours}.condition"] = f"{residual}.time_emb_proj"
        layers[f"{ours}.skip"] = Layer((f"{residual}.conv_shortcut",), side=1)
        if attention:
            layers[f"{ours}.norm_2"] = f"{attention}.group_norm"
            layers[f"{ours}.qkv"] = Layer(tuple(f"{attention}.to_{part}" for part in "qkv"))
            layers[f"{ours}.out"] = f"{attention}.to_out.0"

    def add_blocks(ours: str, theirs: str, count: int) -> None:
        for n in range(count):
            add_block(f"{ours}_{n}", f"{theirs}.resnets.{n}", f"{theirs}.attentions.{n}")

    add_blocks("middle", "mid_block", network.design.middle_blocks)
    for level in range(len(network.multipliers)):
        down, up = f"down_blocks.{level}", f"up_blocks.{len(network.multipliers) - 1 - level}"
        add_blocks(f"encoder_{level}", down, network.blocks_per_level)
        add_blocks(f"decoder_{level}", up, network.blocks_per_level + 1)
        add_block(f"down_{level + 1}", f"{down}.downsamplers.0")
        add_block(f"up_{level}", f"{up}.upsamplers.0")
    return layers


def _read_dit(config: Config) -> tuple[DiT, Shape]:
    for key, value in _DIT_FIXED.items():
        config.choice(key, value)
    config.without_effect("norm_num_groups", "upcast_attention")
    heads, channels = config.count("num_attention_heads", 16), config.count("in_channels", 4)
    network = DiT(
        width=heads * config.count("attention_head_dim", 72),
        depth=config.count("num_layers", 28),
        heads=heads,
        patch=config.count("patch_size", 2),
        learn_variance=config.choice("out_channels", channels, 2 * channels, None) == 2 * channels,
        num_classes=config.count("num_embeds_ada_norm", DIT_CLASSES),
        null_class=True,
        # diffusers computes in float32 by default.
        dtype="float32",
        time_period=_TIME_PERIOD,
        mlp_epsilon=config.positive("norm_eps", 1e-5),
    )
    side = config.count("sample_size", 32)
    config.finish()
    return network, (side, side, channels)


def embedders_differ(tensors: Tensors) -> bool:
    """Each DiT block has embedders. Converted from the paper's code, they are copies of one."""
    embedders = (re.fullmatch(r"transformer_blocks\.\d+(\.norm1\.emb\..+)", n) for n in tensors)
    return not all(
        np.array_equal(tensors[found[0]], tensors.get(f"transformer_blocks.0{found[1]}", ()))
        for found in embedders
        if found
    )


def _dit_config(network: DiT, shape: Shape) -> Json:
    width, depth, heads = network._dimensions()
    return {
        "sample_size": shape[0],
        "in_channels": shape[2],
        "out_channels": shape[2] * (2 if network.learn_variance else 1),
        "patch_size": network.patch,
        "num_layers": depth,
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "num_embeds_ada_norm": DIT_CLASSES,
        "norm_eps": network.mlp_epsilon,
        **_DIT_FIXED,
    }


def _dit_table(network: DiT) -> Table:
    blocks = [f"transformer_blocks.{index}" for index in range(network.depth or 0)]
    is_shared = not network.embedders_per_block
    tables = tuple(f"{block}.norm1.emb.class_embedder.embedding_table" for block in blocks)
    layers: dict[str, str | Layer] = {
        "patches": Layer(("pos_embed.proj",), side=cast(int, network.patch)),
        "label": Layer(tables, are_copies=is_shared),
        "final.modulation": "proj_out_1",
        "final.out": "proj_out_2",
    }
    for index, block in enumerate(blocks):
        for ours, theirs in _DIT_BLOCK_LAYERS.items():
            layers[f"block_{index}.{ours}"] = Layer(tuple(f"{block}.{name}" for name in theirs))
        time, owners = f"time_{index}" if index else "time", blocks if is_shared else [block]
        for ours, number in {"first": 1, "second": 2}.items():
            names = (f"{owner}.norm1.emb.timestep_embedder.linear_{number}" for owner in owners)
            layers[f"{time}.{ours}"] = Layer(tuple(names), are_copies=True)
    return layers


_DIT_NAMES = "DiTTransformer2DModel", "Transformer2DModel"
CONVERTERS: dict[type, Converter] = {
    UNet: Converter("unet", ("UNet2DModel",), read_unet, _unet_config, _unet_table),
    DiT: Converter("transformer", _DIT_NAMES, _read_dit, _dit_config, _dit_table),
}
