"""Makes a decoder's export from the decoder and the statistics that RAE's authors release."""

import dataclasses
import math

import jax
import numpy as np
from etils import epath

from diffuse.convert import official_dit, tensor_names
from diffuse.convert.official_dit import shape_of
from diffuse.convert.tensor_names import Layer, Table
from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.models.rae import DecoderDescription
from diffuse.models.trained_codec import STATISTICS
from diffuse.nn.vit_decoder import ViTDecoder
from diffuse.pretrained import dinov2, torch_file
from diffuse.utils import files
from diffuse.utils.trees import Params

_POSITIONS, _CLASS_TOKEN = "decoder_pos_embed", "trainable_cls_token"


def import_decoder(
    file: epath.PathLike,
    statistics: epath.PathLike,
    *,
    weights: str | None = None,
    num_heads: int | None = None,
    encoder: str | None = None,
) -> tuple[DecoderDescription, Params]:
    """Returns the description, and the weights with the statistics, as an export holds them."""
    tensors = dict(official_dit.read_checkpoint(file, weights).tensors)
    width, channels = shape_of(tensors, "decoder_embed.weight", 2)
    hidden, _ = shape_of(tensors, "decoder_layers.0.intermediate.dense.weight", 2)
    patch = math.isqrt(shape_of(tensors, "decoder_pred.weight", 2)[0] // 3)
    rows, columns = official_dit.token_grid(tensors, _POSITIONS, width, skipped=1)
    depth = sum(name.endswith(".layernorm_before.weight") for name in tensors)
    token_shape, image_shape = (rows, columns, channels), (rows * patch, columns * patch, 3)
    network = ViTDecoder(
        width,
        depth,
        official_dit.official_heads(width, depth, num_heads),
        official_dit.mlp_ratio(width, hidden),
        image_shape,
        dtype="float32",
        class_token=True,
        exact_gelu=True,
        norm_epsilon=1e-12,
    )
    # The authors' decoders for DINOv2, SigLIP 2 and MAE have the same tensors.
    described = DecoderDescription(network, "", token_shape, image_shape)
    positions = tensors.pop(_POSITIONS)
    if shape_of(tensors, _CLASS_TOKEN, 3) == (1, 1, width):
        tensors[_CLASS_TOKEN] = (tensors[_CLASS_TOKEN] + positions[:, :1]).ravel()
    shapes = jax.eval_shape(described.init_params, jax.random.key(0))
    params = tensor_names.to_ours(tensors, _table(depth), shapes, official_dit.not_official)
    # Theirs outputs ImageNet's standardised units, and ours pixels in [-1, 1].
    mean, std = (np.tile(x, patch**2) for x in (dinov2.IMAGENET_MEAN, dinov2.IMAGENET_STD))
    kernel, bias = params["pixels"]["kernel"], params["pixels"]["bias"]
    params["pixels"] = {"kernel": 2 * std * kernel, "bias": 2 * (std * bias + mean) - 1}

    tree = {"params": params, STATISTICS: _statistics(statistics, token_shape)}
    return (_with_encoder(described, encoder) if encoder else described), tree


def _with_encoder(decoder: DecoderDescription, spec: str) -> DecoderDescription:
    parsed = dinov2.Spec.parse(spec)
    if (folder := files.absolute(parsed.source)).is_dir():
        spec = f"{folder}@{parsed.pixels}"  # It must mean the same from any folder.
    encoder = dinov2.PatchTokens(spec)
    if encoder.shape != decoder.token_shape:
        raise UserError(
            f"The decoder reads {decoder.token_shape} tokens, and {spec} gives {encoder.shape}. "
            f"Give its --encoder, as NAME_OR_FOLDER@{decoder.token_shape[0] * dinov2.PATCH}."
        )
    return dataclasses.replace(decoder, encoder=spec).reading(encoder.pinned(download=False))


def _table(depth: int) -> Table:
    table: dict[str, str | Layer] = {
        "tokens": "decoder_embed",
        "class_token": _CLASS_TOKEN,
        "final_norm": "decoder_norm",
        "pixels": "decoder_pred",
    }
    for index in range(depth):
        at = f"decoder_layers.{index}"
        qkv = tuple(f"{at}.attention.attention.{part}" for part in ("query", "key", "value"))
        table |= {
            f"attention_norm_{index}": f"{at}.layernorm_before",
            f"attention_{index}.qkv": Layer(qkv),
            f"attention_{index}.out": f"{at}.attention.output.dense",
            f"mlp_norm_{index}": f"{at}.layernorm_after",
            f"mlp_{index}.first": f"{at}.intermediate.dense",
            f"mlp_{index}.second": f"{at}.output.dense",
        }
    return table


def _statistics(file: epath.PathLike, token_shape: Shape) -> dict[str, np.ndarray]:
    """The authors store channels first, and `None` for a mean of 0 or a variance of 1."""
    stored, (rows, columns, channels) = torch_file.read(file), token_shape
    wanted = (channels, rows, columns)
    mean, variance = (
        np.full(wanted, default, "f4") if stored.get(key) is None else np.asarray(stored[key], "f4")
        for key, default in (("mean", 0), ("var", 1))
    )
    fits = {mean.shape, variance.shape} <= {wanted, (1, *wanted)}
    if "var" not in stored or not (fits and np.isfinite(mean + variance).all()):
        raise UserError(
            f"{file} must hold a finite `mean` and `var` of shape {wanted}, as RAE's stat.pt does. "
            "Use the statistics of this decoder's encoder and image size."
        )
    mean, variance = (x.reshape(wanted).transpose(1, 2, 0) for x in (mean, variance))
    return {"mean": mean, "variance": variance}
