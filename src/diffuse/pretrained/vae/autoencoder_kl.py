"""The network of diffusers' `AutoencoderKL` and `VQModel`, as functions of its named tensors.

Both are from latent diffusion (arXiv 2112.10752, Section 3.1), and differ only at the latents.
"""

import dataclasses
import functools
import math
import pathlib
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from diffuse import pixels
from diffuse.errors import UserError
from diffuse.nn.cpu.convolution import winograd
from diffuse.utils import files
from diffuse.utils.trees import Json

Tensors = Mapping[str, jax.Array]

KL, VQ = "AutoencoderKL", "VQModel"
PLAIN_BLOCKS = "DownEncoderBlock2D", "UpDecoderBlock2D"
ATTENDING_BLOCKS = "AttnDownEncoderBlock2D", "AttnUpDecoderBlock2D"
_CODEBOOK = "quantize.embedding.weight"
_MOST_LOGITS = 4096**2


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of diffusers' config.json that matter here, with its defaults."""

    _class_name: str = KL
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

    @classmethod
    def read(cls, path: pathlib.Path, class_name: str) -> Self:
        stored = files.read_json(path)
        kind = stored.get("_class_name") if isinstance(stored, dict) else None
        if kind not in (class_name, f"Flax{class_name}"):
            raise UserError(
                f"{path} describes {kind or 'something else'}, not diffusers' {class_name}. "
                "Give a Stable Diffusion autoencoder, such as stabilityai/sd-vae-ft-ema."
            )
        blocks = {*stored.get("down_block_types", ()), *stored.get("up_block_types", ())}
        unusual = blocks - {*PLAIN_BLOCKS, *ATTENDING_BLOCKS}
        unusual |= {stored.get("act_fn", "silu")} - {"silu", "swish"}
        unusual |= {stored.get("norm_type", "group")} - {"group"}
        if unusual:
            raise UserError(
                f"{path} asks for {', '.join(sorted(unusual))}. Only the blocks and the activation "
                "of Stable Diffusion's autoencoder, and those blocks with attention, are supported."
            )
        values: Json = {
            field.name: tuple(value) if isinstance(value, list) else value
            for field in dataclasses.fields(cls)
            if (value := stored.get(field.name)) is not None
        }
        if class_name == VQ:
            channels = stored.get("vq_embed_dim") or stored.get("latent_channels", 3)
            values["latent_channels"] = channels
        values["_class_name"] = class_name
        return cls(**values)


def arrange(config: Config, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gives a checkpoint's tensors float32 and JAX's order of axes, and traces them as a check."""
    arranged = {}
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name != _CODEBOOK:  # A dense layer is a 1×1 convolution.
            tensor = tensor[..., None, None]
        tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
        arranged[name] = np.ascontiguousarray(tensor, np.float32)
    image = np.zeros((1, config.reduction, config.reduction, config.in_channels), np.uint8)
    jax.eval_shape(lambda w: decode(config, w, encode(config, w, image)[0]), arranged)
    return arranged


@functools.partial(jax.jit, static_argnums=0)
def encode(
    config: Config, tensors: Tensors, images: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """Maps uint8 images to the mean of their unscaled latents, and the std if there is one."""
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
    x = layers.convolve("quant_conv", x) if config.use_quant_conv else x
    if config._class_name == VQ:
        return x, None
    mean, log_variance = jnp.split(x, 2, axis=-1)
    return mean, jnp.exp(jnp.clip(log_variance, -30, 20) / 2)


@functools.partial(jax.jit, static_argnums=0)
def decode(config: Config, tensors: Tensors, latents: jax.Array) -> jax.Array:
    """Maps unscaled latents to pixels in about [-1, 1]."""
    layers, levels = _Layers(config, tensors), len(config.block_out_channels)
    x = _quantise(latents, tensors[_CODEBOOK]) if config._class_name == VQ else latents
    x = layers.convolve("post_quant_conv", x) if config.use_post_quant_conv else x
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


def _quantise(latents: jax.Array, codes: jax.Array) -> jax.Array:
    """One row of each image at a time: all distances at once would take gigabytes."""

    def nearest(row: jax.Array) -> jax.Array:
        return codes[jnp.sum((row[..., None, :] - codes) ** 2, axis=-1).argmin(axis=-1)]

    fixed = jax.lax.stop_gradient(latents)
    # The gradient passes straight through, as it did in training.
    return jax.lax.map(nearest, fixed.swapaxes(0, 1)).swapaxes(0, 1) + (latents - fixed)


def _attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """A large image's queries take turns: at 2048 pixels, all its logits would take 17 GB."""
    tokens = q.shape[1]
    if tokens**2 <= _MOST_LOGITS:
        return jax.nn.dot_product_attention(q, k, v)
    turns = math.ceil(tokens**2 / _MOST_LOGITS)
    padded = jnp.pad(q, [(0, 0), (0, -tokens % turns), (0, 0), (0, 0)])
    parts = padded.reshape(q.shape[0], turns, -1, *q.shape[2:]).swapaxes(0, 1)
    attend = jax.checkpoint(lambda part: jax.nn.dot_product_attention(part, k, v))
    return jax.lax.map(attend, parts).swapaxes(0, 1).reshape(padded.shape)[:, :tokens]


@dataclasses.dataclass(frozen=True)
class _Layers:
    config: Config
    tensors: Tensors

    def convolve(self, at: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel, layout = self.tensors[f"{at}.weight"], ("NHWC", "HWIO", "NHWC")
        y = winograd(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)
        return y + self.tensors[f"{at}.bias"]

    def norm(self, at: str, x: jax.Array) -> jax.Array:
        def group_mean(values: jax.Array) -> jax.Array:
            """Each channel's mean comes first, since a group is narrower than a CPU's vectors."""
            groups = values.mean((1, 2)).reshape(len(x), 1, 1, self.config.norm_num_groups, -1)
            return groups.mean(-1).repeat(groups.shape[-1], axis=-1)

        centred = x - group_mean(x)
        gain = jax.lax.rsqrt(group_mean(centred**2) + 1e-6) * self.tensors[f"{at}.weight"]
        return centred * gain + self.tensors[f"{at}.bias"]

    def residual(self, at: str, x: jax.Array) -> jax.Array:
        h = self.convolve(f"{at}.conv1", jax.nn.silu(self.norm(f"{at}.norm1", x)))
        h = self.convolve(f"{at}.conv2", jax.nn.silu(self.norm(f"{at}.norm2", h)))
        return h + (x if x.shape == h.shape else self.convolve(f"{at}.conv_shortcut", x))

    def attend(self, at: str, x: jax.Array) -> jax.Array:
        h, one_head = self.norm(f"{at}.group_norm", x), (len(x), -1, 1, x.shape[-1])
        q, k, v = (self.convolve(f"{at}.to_{part}", h).reshape(one_head) for part in "qkv")
        h = _attention(q, k, v).reshape(x.shape)
        return x + self.convolve(f"{at}.to_out.0", h)

    def middle(self, at: str, x: jax.Array) -> jax.Array:
        x = self.residual(f"{at}.resnets.0", x)
        if self.config.mid_block_add_attention:
            x = self.attend(f"{at}.attentions.0", x)
        return self.residual(f"{at}.resnets.1", x)

    def finish(self, at: str, x: jax.Array) -> jax.Array:
        return self.convolve(f"{at}.conv_out", jax.nn.silu(self.norm(f"{at}.conv_norm_out", x)))
