"""The Diffusion Transformer (arXiv 2212.09748), with its later variants as options."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from diffusers import ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn
from torch.nn import functional as F

from .torch_layers import (
    Conditioning,
    Context,
    ContextAttention,
    attend,
    norm,
    patchify,
    split_heads,
)
from .torch_saving import SavesItsCode


def make_norm(width: int, rms: bool, epsilon: float = 1e-6) -> nn.Module:
    if rms:
        return nn.RMSNorm(width, epsilon)
    return nn.LayerNorm(width, epsilon, elementwise_affine=False)


def grid_angles(grid: tuple[int, ...], count: int, span: float | None = None) -> Tensor:
    """Returns `count` angles for each token's row, and as many for its column."""
    axes = [np.arange(n) if span is None else np.linspace(0, span, n) for n in grid]
    places = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(2, -1, 1)
    return torch.from_numpy(places * 10000.0 ** (-np.arange(count) / count))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE (arXiv 2104.09864), on neighbouring pairs of channels."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


class TimeEmbedding(nn.Module):
    def __init__(self, options: SimpleNamespace) -> None:
        super().__init__()
        self.period = options.time_period
        self.frequencies = nn.Parameter(torch.randn(256)) if options.fourier_time else None
        self.first = nn.Linear(512 if options.fourier_time else 256, options.width)
        self.second = nn.Linear(options.width, options.width)

    def forward(self, time: Tensor, dtype: torch.dtype) -> Tensor:
        if self.frequencies is None:
            frequencies = self.period ** (-np.arange(128) / 128)
            angles = time[:, None] * time.new_tensor(frequencies)
            waves = angles.cos(), angles.sin()
        else:
            angles = time[:, None] * self.frequencies.float() * (2 * math.pi)
            waves = angles.sin(), angles.cos()
        return self.second(F.silu(self.first(torch.cat(waves, dim=-1).to(dtype))))[:, None]


class Attention(nn.Module):
    def __init__(self, options: SimpleNamespace, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, options.inner_bias)
        self.q_norm = make_norm(width // heads, rms=True) if options.qk_norm else nn.Identity()
        self.k_norm = make_norm(width // heads, rms=True) if options.qk_norm else nn.Identity()
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, rope: list[Tensor]) -> Tensor:
        q, k, v = (split_heads(part, self.heads) for part in self.qkv(x).chunk(3, dim=-1))
        q, k = self.q_norm(q), self.k_norm(k)
        if rope:
            q, k = (rotate(part, *(wave[-x.shape[1] :] for wave in rope)) for part in (q, k))
        return self.out(attend(q, k, v))


class MLP(nn.Module):
    def __init__(self, options: SimpleNamespace, width: int) -> None:
        super().__init__()
        self.swiglu, hidden = options.swiglu, int(width * options.mlp_ratio)
        hidden = hidden * 2 // 3 if self.swiglu else hidden
        self.first = nn.Linear(width, 2 * hidden if self.swiglu else hidden, options.inner_bias)
        self.second = nn.Linear(hidden, width, options.inner_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.swiglu:
            gate, value = self.first(x).chunk(2, dim=-1)
            return self.second(F.silu(gate) * value)
        return self.second(F.gelu(self.first(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(
        self, options: SimpleNamespace, width: int, heads: int, condition_width: int, text: bool
    ) -> None:
        super().__init__()
        self.context = ContextAttention(width, width, heads) if text else None
        self.modulation = nn.Linear(condition_width, 6 * width)
        self.attention_norm = make_norm(width, options.rms_norm)
        self.attention = Attention(options, width, heads)
        self.mlp_norm = make_norm(width, options.rms_norm, options.mlp_epsilon)
        self.mlp = MLP(options, width)

    def forward(
        self, x: Tensor, condition: Tensor, rope: list[Tensor], context: Context | None = None
    ) -> Tensor:
        if self.context is not None:
            x = x + self.context(norm(x), context)
        values = self.modulation(F.silu(condition)).chunk(6, dim=-1)
        shift, scale, gate = values[:3]
        x = x + gate * self.attention(self.attention_norm(x) * (1 + scale) + shift, rope)
        shift, scale, gate = values[3:]
        return x + gate * self.mlp(self.mlp_norm(x) * (1 + scale) + shift)


class FinalLayer(nn.Module):
    def __init__(self, width: int, condition_width: int, features: int, rms: bool) -> None:
        super().__init__()
        self.modulation = nn.Linear(condition_width, 2 * width)
        self.norm = make_norm(width, rms)
        self.out = nn.Linear(width, features)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.modulation(F.silu(condition)).chunk(2, dim=-1)
        return self.out(self.norm(x) * (1 + scale) + shift)


class DiT(ModelMixin, SavesItsCode):
    """`options` and the layers' names are those of `diffuse.nn.DiT`."""

    @register_to_config
    def __init__(self, options: dict, shape: list[int], condition_shapes: dict) -> None:
        super().__init__()
        self.o = o = SimpleNamespace(**options)
        self.conditions = Conditioning(shape, condition_shapes, o.width, o.text_depth)
        count = o.depth if o.embedders_per_block else 1
        self.time_layers = ["time", *(f"time_{index}" for index in range(1, count))]
        for name in self.time_layers + ["span"] * o.few_step:
            self.add_module(name, TimeEmbedding(o))
        if o.num_classes:
            self.label = nn.Embedding(o.num_classes + o.null_class, count * o.width)
        if o.prefix_tokens:
            self.prefix = nn.Parameter(torch.zeros(o.prefix_tokens, o.width))

        inputs = o.patch**2 * self.conditions.channels
        self.bottleneck = nn.Linear(inputs, o.bottleneck, False) if o.bottleneck else nn.Identity()
        self.patches = nn.Linear(o.bottleneck or inputs, o.width)
        width = condition_width = o.width
        for index in range(o.depth):
            block = Block(o, width, o.heads, width, self.conditions.has_text)
            self.add_module(f"block_{index}", block)
        if o.head_depth:
            width = o.head_width
            if o.head_projection:
                self.head_condition, condition_width = nn.Linear(o.width, width), width
            self.head_patches = nn.Linear(inputs, width)
        for index in range(o.head_depth):
            block = Block(o, width, o.head_heads, condition_width, text=False)
            self.add_module(f"head_block_{index}", block)
        features = o.patch**2 * shape[2] * (2 if o.learn_variance else 1)
        rms = o.rms_norm and not o.final_layer_norm
        self.final = FinalLayer(width, condition_width, features, rms)
        if o.auxiliary_after:
            for index in range(o.auxiliary_depth):
                block = Block(o, o.width, o.heads, o.width, self.conditions.has_text)
                self.add_module(f"auxiliary_block_{index}", block)
            self.auxiliary_final = FinalLayer(o.width, o.width, o.patch**2 * shape[2], rms)

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        labels: dict,
        span: Tensor | None = None,
        internal_scale: float = 1.0,
    ) -> Tensor:
        """Returns the NCHW prediction, and after it the channels of any learned variance.

        `internal_scale` guides the prediction away from that of the auxiliary head.
        """
        o, dtype = self.o, self.dtype
        x, classes, vector, context = self.conditions(x.to(dtype), labels)
        # These are (batch, embedders, width). Usually one embedder serves every block.
        times = torch.cat([getattr(self, name)(time, dtype) for name in self.time_layers], dim=1)
        if o.few_step:
            times = times + self.span(torch.zeros_like(time) if span is None else span, dtype)
        subject = vector[:, None]
        if o.num_classes:
            subject = subject + self.label(classes).reshape(times.shape)
        summed = F.silu(times + subject) if o.condition_silu else times + subject
        conditions = summed.split(1, dim=1)

        patches = patchify(x, o.patch)
        grid, patches = patches.shape[2:], patches.flatten(2).transpose(1, 2)
        tokens = self.patches(self.bottleneck(patches))
        if o.position_table:
            row, column = grid_angles(grid, o.width // 4)
            table = torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=-1)
            tokens = tokens + table.to(tokens)
        rope = self.rope_waves(grid, o.width // o.heads, tokens)
        for index in range(o.depth):
            if o.prefix_tokens and index == o.prefix_from:
                tokens = torch.cat([self.prefix + subject[:, :1], tokens], dim=1)
            block = getattr(self, f"block_{index}")
            tokens = block(tokens, conditions[index % len(conditions)], rope, context)
            if index + 1 == o.auxiliary_after:
                early, early_rope = tokens[:, -patches.shape[1] :], rope
        tokens, condition = tokens[:, o.prefix_tokens :], conditions[0]

        if o.head_depth:
            condition = tokens + times[:, :1]
            if o.head_projection:
                condition = self.head_condition(F.silu(condition))
            tokens = self.head_patches(patches)
            rope = self.rope_waves(grid, o.head_width // o.head_heads, tokens)
        for index in range(o.head_depth):
            tokens = getattr(self, f"head_block_{index}")(tokens, condition, rope)

        layout = len(x), *grid, o.patch, o.patch, -1
        squares = self.final(tokens, condition).reshape(layout)
        if internal_scale != 1:
            for index in range(o.auxiliary_depth):
                block = getattr(self, f"auxiliary_block_{index}")
                early = block(early, conditions[0], early_rope, context)
            weak = self.auxiliary_final(early, conditions[0]).reshape(layout)
            squares[..., : weak.shape[-1]] = weak.lerp(
                squares[..., : weak.shape[-1]], internal_scale
            )
        return squares.permute(0, 5, 1, 3, 2, 4).reshape(len(x), -1, *x.shape[2:])

    def rope_waves(self, grid: tuple[int, ...], head_size: int, like: Tensor) -> list[Tensor]:
        """Returns RoPE's cosines and sines, which leave the prefix tokens alone."""
        if not self.o.rope:
            return []
        angles = torch.cat([*grid_angles(grid, head_size // 4, self.o.rope_span)], dim=-1)
        angles = F.pad(angles, (0, 0, self.o.prefix_tokens, 0))
        return [angles.cos().to(like), angles.sin().to(like)]
