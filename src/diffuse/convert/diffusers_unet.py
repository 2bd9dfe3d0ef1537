"""diffusers' `UNet2DModel` as our `UNet`, and back."""

from collections.abc import Sequence

from diffuse.convert.diffusers_config import Config, are, is_count
from diffuse.convert.diffusers_tensors import Layer, Table
from diffuse.diffusion.codecs import Shape
from diffuse.nn.unet import UNet
from diffuse.nn.unet_design import UNetDesign
from diffuse.utils.trees import Json

CLASS_NAMES = ("UNet2DModel",)
# A level that resamples by a convolution, one that attends, and one that resamples by a block.
_BLOCK_TYPES = {
    "down": ("DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D"),
    "up": ("UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D"),
}
_OUTER_LAYERS = {
    "stem": "conv_in",
    "condition_0": "time_embedding.linear_1",
    "condition_1": "time_embedding.linear_2",
    "label": "class_embedding",
    "final_norm": "conv_norm_out",
    "final": "conv_out",
}


def read(config: Config) -> tuple[UNet, Shape]:
    """Returns the network, and the shape of its input."""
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
        # diffusers computes in float32 unless told otherwise.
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


def to_config(network: UNet, shape: Shape) -> Json:
    """Returns the nearest config. Only if `read` gives the network back is it the same.

    It leaves out the classes, which no stock pipeline would pass on.
    """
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


def table(network: UNet) -> Table:
    layers = {ours: Layer((theirs,)) for ours, theirs in _OUTER_LAYERS.items()}

    def add_block(ours: str, residual: str, attention: str = "") -> None:
        # A lone convolution may stand in a block's place.
        layers[ours] = Layer((f"{residual}.conv",))
        for index in (0, 1):
            layers[f"{ours}.norm_{index}"] = Layer((f"{residual}.norm{index + 1}",))
            layers[f"{ours}.conv_{index}"] = Layer((f"{residual}.conv{index + 1}",))
        layers[f"{ours}.condition"] = Layer((f"{residual}.time_emb_proj",))
        layers[f"{ours}.skip"] = Layer((f"{residual}.conv_shortcut",), side=1)
        if attention:
            layers[f"{ours}.norm_2"] = Layer((f"{attention}.group_norm",))
            layers[f"{ours}.qkv"] = Layer(tuple(f"{attention}.to_{part}" for part in "qkv"))
            layers[f"{ours}.out"] = Layer((f"{attention}.to_out.0",))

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
