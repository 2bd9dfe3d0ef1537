"""The decoder of a representation autoencoder (arXiv 2510.11690)."""

import flax.linen as nn
import jax.numpy as jnp

from diffuse.errors import UserError
from diffuse.nn.attention import SelfAttention
from diffuse.nn.embeddings import position_table, unpatchify
from diffuse.nn.layers import NHWC, FeatureMap, Linear, compute_dtype
from diffuse.nn.transformer import MLP


class ViTDecoder(nn.Module):
    """Maps a grid of tokens to pixels. Each token gives one patch.

    The defaults are the sizes of the paper's ViT-XL.

    Attributes:
        image_shape: Height, width and channels of the output. The trainer sets it from the data.
        dtype: float32 or bfloat16. By default, bfloat16 on an accelerator.
        remat: Gradient checkpointing: computes each branch again in the backward pass.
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
    def __call__(self, tokens: FeatureMap) -> NHWC:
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
        x = x.reshape(batch, -1, self.width)
        if self.class_token:
            token = self.param("class_token", nn.initializers.zeros, (self.width,)).astype(dtype)
            x = jnp.concatenate([jnp.broadcast_to(token, (batch, 1, self.width)), x], axis=1)
        attention_layer = nn.remat(SelfAttention) if self.remat else SelfAttention
        mlp_layer = nn.remat(MLP) if self.remat else MLP
        for index in range(self.depth):
            attention = attention_layer(self.heads, name=f"attention_{index}")
            x += attention(norm(f"attention_norm_{index}")(x))
            mlp = mlp_layer(self.mlp_ratio, exact_gelu=self.exact_gelu, name=f"mlp_{index}")
            x += mlp(norm(f"mlp_norm_{index}")(x))
        x = x[:, -rows * columns :].reshape(batch, rows, columns, self.width)

        patch = height // rows, width // columns
        to_pixels = Linear(patch[0] * patch[1] * channels, nn.initializers.zeros, name="pixels")
        patches = to_pixels(norm("final_norm")(x).astype(jnp.float32))
        return unpatchify(patches, patch, (height, width))
