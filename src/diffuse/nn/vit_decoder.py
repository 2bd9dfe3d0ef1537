"""The decoder of a representation autoencoder (arXiv 2510.11690)."""

import flax.linen as nn
import jax.numpy as jnp

from diffuse.errors import UserError
from diffuse.nn.dit_blocks import MLP, Attention
from diffuse.nn.embeddings import position_table
from diffuse.nn.layers import Linear, with_prefix, without_prefix
from diffuse.nn.precision import compute_dtype
from diffuse.nn.shapes import NHWC, Tokens


class ViTDecoder(nn.Module):
    """Maps tokens to pixels. Each token paints its own patch.

    The defaults are the sizes of the paper's ViT-XL.

    Attributes:
        image_shape: Height, width and channels of the output. The trainer sets it from the data.
        dtype: float32 or bfloat16. By default, bfloat16 on an accelerator.
        remat: Computes each branch again in the backward pass, to save memory.
        class_token, exact_gelu, norm_epsilon: The released decoders have True, True and 1e-12.
    """

    width: int = 1152
    depth: int = 28
    heads: int = 16
    mlp_ratio: float = 4096 / 1152
    image_shape: tuple[int, int, int] = (256, 256, 3)
    dtype: str | None = None
    remat: bool = False
    class_token: bool = False
    exact_gelu: bool = False
    norm_epsilon: float = 1e-6

    @nn.compact
    def __call__(self, tokens: Tokens) -> NHWC:
        batch, rows, columns, _ = tokens.shape
        height, width, channels = self.image_shape
        if height % rows or width % columns:
            raise UserError(
                f"{rows}×{columns} tokens do not tile {height}×{width} images. Change the image "
                "size, or the size at which the encoder reads them: it gives a token for every "
                "14 pixels."
            )
        if self.heads < 1 or self.width % self.heads or self.width % 4:
            raise UserError(
                f"The decoder's width, {self.width}, must be a multiple of 4 and of its "
                f"{self.heads} heads."
            )
        dtype = compute_dtype(self.dtype)

        def norm(name: str) -> nn.LayerNorm:
            return nn.LayerNorm(self.norm_epsilon, dtype=dtype, name=name)

        x = Linear(self.width, name="tokens")(tokens.astype(dtype))
        x += jnp.asarray(position_table(rows, columns, self.width), dtype)
        if self.class_token:
            token = self.param("class_token", nn.initializers.zeros, (self.width,)).astype(dtype)
            x = with_prefix(jnp.broadcast_to(token, (batch, 1, self.width)), x)
        attend = nn.remat(Attention) if self.remat else Attention
        mix = nn.remat(MLP) if self.remat else MLP
        for index in range(self.depth):
            attention = attend(
                self.heads, rope=False, qk_norm=False, forward_mode=False, name=f"attention_{index}"
            )
            x += attention(norm(f"attention_norm_{index}")(x))
            mlp = mix(self.mlp_ratio, swiglu=False, exact_gelu=self.exact_gelu, name=f"mlp_{index}")
            x += mlp(norm(f"mlp_norm_{index}")(x))
        x = without_prefix(x, rows, columns)

        patch = (height // rows, width // columns, channels)
        paint = Linear(patch[0] * patch[1] * channels, nn.initializers.zeros, name="pixels")
        patches = paint(norm("final_norm")(x).astype(jnp.float32))
        return (
            patches.reshape(batch, rows, columns, *patch)
            .swapaxes(2, 3)
            .reshape(batch, height, width, channels)
        )
