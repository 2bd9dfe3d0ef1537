"""The DDPM++ U-Net of EDM (arXiv 2206.00364), with its relatives as options."""

import math
from types import SimpleNamespace

import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn
from torch.nn import functional as F

from .torch_layers import Conditioning, Context, ContextAttention, attend, norm, split_heads
from .torch_saving import SavesItsCode

RESAMPLE = {
    None: lambda x: x,
    "down": lambda x: F.avg_pool2d(x, 2),
    "up": lambda x: F.interpolate(x, scale_factor=2),
}


def group_norm(channels: int, groups: int | None, epsilon: float) -> nn.Module:
    """By default at most 32 groups, of at least 4 channels."""
    groups = groups or max(n for n in range(1, min(32, channels // 4) + 1) if channels % n == 0)
    return nn.GroupNorm(groups, channels, epsilon)


class Block(nn.Module):
    """Two convolutions beside a shortcut, and then perhaps attention."""

    def __init__(
        self,
        o: SimpleNamespace,
        inputs: int,
        channels: int,
        attention: bool = False,
        resample: str | None = None,
        is_middle: bool = False,
    ) -> None:
        super().__init__()
        self.resample, self.scale_shift, self.attention = resample, o.scale_shift, attention
        self.divisor = o.middle_divisor if is_middle else o.divisor
        self.norm_0 = group_norm(inputs, o.groups, o.epsilon)
        self.conv_0 = nn.Conv2d(inputs, channels, 3, padding=1)
        self.condition = nn.Linear(o.embedding_width, channels * (2 if o.scale_shift else 1))
        self.norm_1 = group_norm(channels, o.groups, o.epsilon)
        self.conv_1 = nn.Conv2d(channels, channels, 3, padding=1)
        projects = inputs != channels or (resample and o.project_resampled)
        self.skip = nn.Linear(inputs, channels) if projects else nn.Identity()
        if attention:
            groups = o.middle_groups if is_middle and o.middle_groups is not None else o.groups
            self.heads = channels // (o.head_size or channels)
            self.norm_2 = nn.Identity() if groups == 0 else group_norm(channels, groups, o.epsilon)
            self.qkv = nn.Linear(channels, 3 * channels)
            self.out = nn.Linear(channels, channels)
            self.context = ContextAttention(channels, o.width, 1) if o.has_text else None

    def forward(self, x: Tensor, embedding: Tensor, context: Context | None) -> Tensor:
        resample = RESAMPLE[self.resample]
        h = self.conv_0(resample(F.silu(self.norm_0(x))))
        values = self.condition(embedding)[..., None, None]
        if self.scale_shift:
            scale, shift = values.chunk(2, dim=1)
            h = self.norm_1(h) * (1 + scale) + shift
        else:
            h = self.norm_1(h + values)
        shortcut = self.skip(resample(x).movedim(1, -1)).movedim(-1, 1)
        x = (shortcut + self.conv_1(F.silu(h))) / self.divisor
        if not self.attention:
            return x
        tokens, normed = (images.flatten(2).transpose(1, 2) for images in (x, self.norm_2(x)))
        q, k, v = (split_heads(part, self.heads) for part in self.qkv(normed).chunk(3, dim=-1))
        tokens = (tokens + self.out(attend(q, k, v))) / self.divisor
        if self.context is not None:
            tokens = tokens + self.context(norm(tokens), context)
        return tokens.transpose(1, 2).reshape(x.shape)


class Resampling(nn.Conv2d):
    """A single convolution that halves or doubles the sides, in place of a block."""

    def __init__(self, channels: int, resample: str, top_and_left: int = 1) -> None:
        super().__init__(channels, channels, 3, stride=2 if resample == "down" else 1)
        self.resample, self.margins = resample, (top_and_left, 1) * 2

    def forward(self, x: Tensor, embedding: Tensor, context: Context | None) -> Tensor:
        x = RESAMPLE["up"](x) if self.resample == "up" else x
        return super().forward(F.pad(x, self.margins))


class UNet(ModelMixin, SavesItsCode):
    """`options` and the layers' names are those of `diffuse.nn.UNet`."""

    @register_to_config
    def __init__(self, options: dict, shape: list[int], condition_shapes: dict) -> None:
        super().__init__()
        self.o = o = SimpleNamespace(**options | options["design"])
        self.conditions = Conditioning(shape, condition_shapes, o.width, o.text_depth)
        o.embedding_width, o.has_text = o.embedding_width or 4 * o.width, self.conditions.has_text
        if o.num_classes and o.class_table:
            self.label = nn.Embedding(o.num_classes + o.null_class, o.embedding_width)
        elif o.num_classes:
            self.label = nn.Linear(o.num_classes, o.width)
        self.condition_0 = nn.Linear(o.width, o.embedding_width)
        self.condition_1 = nn.Linear(o.embedding_width, o.embedding_width)
        self.stem = nn.Conv2d(self.conditions.channels, o.width, 3, padding=1)

        levels = list(enumerate(round(o.width * multiplier) for multiplier in o.multipliers))
        blocks, width, skips = {}, o.width, [o.width]
        for level, channels in levels:
            if level > 0:
                blocks[f"down_{level}"] = (
                    Resampling(width, "down", o.down_padding)
                    if level in o.down_convolutions
                    else Block(o, width, width, resample="down")
                )
                skips.append(width)
            for index in range(o.blocks_per_level):
                attends = level in o.attention_levels
                blocks[f"encoder_{level}_{index}"] = Block(o, width, channels, attends)
                skips.append(width := channels)
        for index in range(o.middle_blocks):
            attends = o.middle_attention and index == 0
            blocks[f"middle_{index}"] = Block(o, width, width, attends, is_middle=True)
        for level, channels in reversed(levels):
            for index in range(o.blocks_per_level + 1):
                if o.decoder_attention_levels is None:
                    attends = level in o.attention_levels and index == o.blocks_per_level
                else:
                    attends = level in o.decoder_attention_levels
                inputs, width = width + skips.pop(), channels
                blocks[f"decoder_{level}_{index}"] = Block(o, inputs, width, attends)
            if level > 0:
                blocks[f"up_{level}"] = (
                    Resampling(width, "up")
                    if level in o.up_convolutions
                    else Block(o, width, width, resample="up")
                )
        self.order = list(blocks)
        for name, block in blocks.items():
            self.add_module(name, block)
        self.final_norm = group_norm(width, o.groups, o.epsilon)
        self.final = nn.Conv2d(width, shape[2] * (2 if o.learn_variance else 1), 3, padding=1)

    def forward(self, x: Tensor, time: Tensor, labels: dict, span: None = None) -> Tensor:
        """Returns the NCHW prediction, and after it the channels of any learned variance."""
        x = (2 * x - 1 if self.o.centre_input else x).to(self.dtype)
        x, classes, vector, context = self.conditions(x, labels)
        embedding, h = self.embedding(time, classes, vector), self.stem(x)
        skips = [h]
        for name in self.order:
            if name.startswith("decoder"):
                h = torch.cat([h, skips.pop()], dim=1)
            h = getattr(self, name)(h, embedding, context)
            if name.startswith(("encoder", "down")):
                skips.append(h)
        return self.final(F.silu(self.final_norm(h)))

    def embedding(self, time: Tensor, classes: Tensor, vector: Tensor) -> Tensor:
        o, count = self.o, self.o.width // 2
        exponents = torch.arange(count, device=time.device) / (count - o.time_shift)
        angles = time[:, None] * 10000.0**-exponents
        waves = [angles.sin(), angles.cos()]
        h = vector + torch.cat(waves[::-1] if o.cosines_first else waves, dim=-1).to(vector)
        if o.num_classes and not o.class_table:
            # The null class matches none, and gets zeros.
            one_hot = classes[:, None] == torch.arange(o.num_classes, device=time.device)
            h = h + self.label(one_hot.to(h) * math.sqrt(o.num_classes))
        h = self.condition_1(F.silu(self.condition_0(h)))
        return F.silu(h + self.label(classes) if o.num_classes and o.class_table else h)
