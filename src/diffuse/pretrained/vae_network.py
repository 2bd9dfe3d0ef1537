"""The layers of the Stable Diffusion autoencoder, as functions of diffusers' named tensors."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from diffuse import pixels

Tensors = Mapping[str, jax.Array]

PLAIN_BLOCKS = "DownEncoderBlock2D", "UpDecoderBlock2D"
ATTENDING_BLOCKS = "AttnDownEncoderBlock2D", "AttnUpDecoderBlock2D"


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of diffusers' `AutoencoderKL` that matter here, with its defaults."""

    block_out_channels: tuple[int, ...] = (64,)
    layers_per_block: int = 1
    in_channels: int = 3
    latent_channels: int = 4
    down_block_types: tuple[str, ...] = ()
    up_block_types: tuple[str, ...] = ()
    norm_num_groups: int = 32
    mid_block_add_attention: bool = True
    use_quant_conv: bool = True
    use_post_quant_conv: bool = True
    scaling_factor: float = 0.18215
    shift_factor: float = 0.0
    latents_mean: tuple[float, ...] = (0.0,)
    latents_std: tuple[float, ...] = (1.0,)

    @property
    def reduction(self) -> int:
        """Pixels to a latent, along each side."""
        return 2 ** (len(self.block_out_channels) - 1)


def arrange(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gives a checkpoint's tensors float32 and JAX's order of axes."""
    arranged = {}
    for name, tensor in tensors.items():
        if tensor.ndim == 2:  # A dense layer is a 1×1 convolution.
            tensor = tensor[..., None, None]
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
        arranged[name] = np.ascontiguousarray(tensor, np.float32)
    return arranged


@functools.partial(jax.jit, static_argnums=0)
def encode(config: Config, tensors: Tensors, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Maps uint8 images to the mean and deviation of their unscaled latents."""
    mean, log_variance = jnp.split(encoder_output(config, tensors, images), 2, axis=-1)
    return mean, jnp.exp(jnp.clip(log_variance, -30, 20) / 2)


@functools.partial(jax.jit, static_argnums=0)
def encoder_output(config: Config, tensors: Tensors, images: jax.Array) -> jax.Array:
    layers, levels = _Layers(config, tensors), len(config.block_out_channels)
    x = layers.convolve("encoder.conv_in", pixels.to_unit_range(images))
    for level in range(levels):
        at = f"encoder.down_blocks.{level}"
        for index in range(config.layers_per_block):
            x = layers.residual(f"{at}.resnets.{index}", x)
            if config.down_block_types[level : level + 1] == (ATTENDING_BLOCKS[0],):
                x = layers.attend(f"{at}.attentions.{index}", x)
        if level < levels - 1:
            # On even sides "SAME" pads only the bottom and the right, as the original does.
            x = layers.convolve(f"{at}.downsamplers.0.conv", x, stride=2)
    x = layers.finish("encoder", layers.middle("encoder.mid_block", x))
    return layers.convolve("quant_conv", x) if config.use_quant_conv else x


@functools.partial(jax.jit, static_argnums=0)
def decode(config: Config, tensors: Tensors, latents: jax.Array) -> jax.Array:
    """Maps unscaled latents to pixels in about [-1, 1]."""
    layers, levels = _Layers(config, tensors), len(config.block_out_channels)
    x = layers.convolve("post_quant_conv", latents) if config.use_post_quant_conv else latents
    x = layers.middle("decoder.mid_block", layers.convolve("decoder.conv_in", x))
    for level in range(levels):
        at = f"decoder.up_blocks.{level}"
        for index in range(config.layers_per_block + 1):
            x = layers.residual(f"{at}.resnets.{index}", x)
            if config.up_block_types[level : level + 1] == (ATTENDING_BLOCKS[1],):
                x = layers.attend(f"{at}.attentions.{index}", x)
        if level < levels - 1:
            x = layers.convolve(f"{at}.upsamplers.0.conv", x.repeat(2, axis=1).repeat(2, axis=2))
    return layers.finish("decoder", x)


@dataclasses.dataclass(frozen=True)
class _Layers:
    config: Config
    tensors: Tensors

    def convolve(self, at: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel, layout = self.tensors[f"{at}.weight"], ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=layout)
        return y + self.tensors[f"{at}.bias"]

    def norm(self, at: str, x: jax.Array) -> jax.Array:
        groups = x.reshape(*x.shape[:3], self.config.norm_num_groups, -1)
        centred = groups - groups.mean((1, 2, 4), keepdims=True)
        standard = centred * jax.lax.rsqrt(jnp.mean(centred**2, (1, 2, 4), keepdims=True) + 1e-6)
        return standard.reshape(x.shape) * self.tensors[f"{at}.weight"] + self.tensors[f"{at}.bias"]

    def residual(self, at: str, x: jax.Array) -> jax.Array:
        h = self.convolve(f"{at}.conv1", jax.nn.silu(self.norm(f"{at}.norm1", x)))
        h = self.convolve(f"{at}.conv2", jax.nn.silu(self.norm(f"{at}.norm2", h)))
        return h + (x if x.shape == h.shape else self.convolve(f"{at}.conv_shortcut", x))

    def attend(self, at: str, x: jax.Array) -> jax.Array:
        h, one_head = self.norm(f"{at}.group_norm", x), (len(x), -1, 1, x.shape[-1])
        q, k, v = (self.convolve(f"{at}.to_{part}", h).reshape(one_head) for part in "qkv")
        h = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
        return x + self.convolve(f"{at}.to_out.0", h)

    def middle(self, at: str, x: jax.Array) -> jax.Array:
        x = self.residual(f"{at}.resnets.0", x)
        if self.config.mid_block_add_attention:
            x = self.attend(f"{at}.attentions.0", x)
        return self.residual(f"{at}.resnets.1", x)

    def finish(self, at: str, x: jax.Array) -> jax.Array:
        return self.convolve(f"{at}.conv_out", jax.nn.silu(self.norm(f"{at}.conv_norm_out", x)))
