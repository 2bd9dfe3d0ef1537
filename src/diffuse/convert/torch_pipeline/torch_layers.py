"""Layers that the networks share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Context = tuple[Tensor, Tensor]
"""A text's tokens, and which of them are not padding."""


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Takes split heads, and returns them merged."""
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def patchify(images: Tensor, side: int) -> Tensor:
    """Each square of NCHW pixels becomes channels, laid out (row, column, channel)."""
    squares = images.unflatten(3, (-1, side)).unflatten(2, (-1, side))
    return squares.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


class ContextAttention(nn.Module):
    """Cross-attention. It gives zero to an example whose text is empty."""

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(context_width, 2 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        tokens, mask = context
        parts = self.q(x), *self.kv(tokens).chunk(2, dim=-1)
        q, k, v = (split_heads(part, self.heads) for part in parts)
        has_any = mask.any(dim=-1, keepdim=True)
        return self.out(attend(q, k, v, (mask | ~has_any)[:, None, None])) * has_any[..., None]


class TextEmbedding(nn.Module):
    """Adapts a frozen encoder's tokens, and pools them. Their last channel is the mask."""

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.depth, heads = depth, 1 if width % 64 else width // 64
        self.first = nn.Linear(channels - 1, width)
        for index in range(depth):
            self.add_module(f"attention_{index}", ContextAttention(width, width, heads))
            self.add_module(f"widen_{index}", nn.Linear(width, 4 * width))
            self.add_module(f"narrow_{index}", nn.Linear(4 * width, width))
        self.pooled = nn.Linear(width, width)

    def forward(self, encoded: Tensor) -> tuple[Context, Tensor]:
        mask = encoded[..., -1] > 0
        x = self.first(norm(encoded[..., :-1]))
        for index in range(self.depth):
            x = x + getattr(self, f"attention_{index}")(norm(x), (norm(x), mask))
            hidden = F.gelu(getattr(self, f"widen_{index}")(norm(x)), approximate="tanh")
            x = x + getattr(self, f"narrow_{index}")(hidden)
        x, count = norm(x) * mask[..., None], mask.sum(dim=1, keepdim=True)
        return (x, mask), self.pooled(x.sum(dim=1) / count.clamp(min=1)) * (count > 0)


class Conditioning(nn.Module):
    """Images join the input as channels. Vectors and texts are embedded at `width`.

    `shape` is that of one input, and `conditions` has each one's by name, channels last.
    """

    def __init__(self, shape: list[int], conditions: dict, width: int, text_depth: int) -> None:
        super().__init__()
        self.channels, self.sides, self.has_text = shape[2], {}, "text" in conditions
        for name, found in sorted(conditions.items()):
            if len(found) == 3:
                # Beside latents, each square of pixels becomes channels.
                self.sides[name] = math.ceil(found[0] / shape[0])
                self.channels += found[2] * self.sides[name] ** 2
        if "vector" in conditions:
            self.first = nn.Linear(conditions["vector"][0], width)
            self.second = nn.Linear(width, width)
        if self.has_text:
            self.tokens_text = TextEmbedding(conditions["text"][1], width, text_depth)
        self.width = width

    def forward(self, x: Tensor, labels: dict) -> tuple[Tensor, Tensor, Tensor, Context | None]:
        """Returns the joined input, the classes, a vector to add to the time's, and any text."""
        joined, vector, context = [x], x.new_zeros(len(x), self.width), None
        for name, side in self.sides.items():
            size = side * x.shape[2], side * x.shape[3]
            images = F.interpolate(labels[name].permute(0, 3, 1, 2), size, mode="nearest-exact")
            joined.append(patchify(images.to(x.dtype), side))
        if "vector" in labels:
            vector = self.second(F.silu(self.first(labels["vector"].to(x.dtype))))
        if self.has_text:
            context, pooled = self.tokens_text(labels["text"].to(x.dtype))
            vector = vector + pooled
        classes = labels.get("label", x.new_zeros(len(x), dtype=torch.long))
        return torch.cat(joined, dim=1), classes, vector, context
