"""Makes a decoder's export from the decoder and the statistics that RAE's authors release."""

import dataclasses
import math
import re

import numpy as np
from etils import epath

from diffuse.convert import checkpoint_files, official_dit
from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.models.rae import STATISTICS, DecoderDescription
from diffuse.nn.vit_decoder import ViTDecoder
from diffuse.pretrained import dinov2, torch_file
from diffuse.utils import files
from diffuse.utils.trees import Params

_POSITIONS, _CLASS_TOKEN = "decoder_pos_embed", "trainable_cls_token"
_LAYERS = {"tokens": "decoder_embed", "final_norm": "decoder_norm", "pixels": "decoder_pred"}
_BLOCK_LAYERS = {
    "attention_norm": "layernorm_before",
    "attention.qkv": "attention.attention.qkv",
    "attention.out": "attention.output.dense",
    "mlp_norm": "layernorm_after",
    "mlp.first": "intermediate.dense",
    "mlp.second": "output.dense",
}


def import_decoder(
    file: epath.PathLike,
    statistics: epath.PathLike,
    *,
    weights: str | None = None,
    num_heads: int | None = None,
    encoder: str | None = None,
) -> tuple[DecoderDescription, Params]:
    """Returns the description, and the weights with the statistics, as an export holds them."""
    tensors = _joined_attention(checkpoint_files.read(file, weights).tensors)
    width, channels = official_dit.shape_of(tensors, "decoder_embed.weight", 2)
    hidden, _ = official_dit.shape_of(tensors, "decoder_layers.0.intermediate.dense.weight", 2)
    patch = math.isqrt(official_dit.shape_of(tensors, "decoder_pred.weight", 2)[0] // 3)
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
    if official_dit.shape_of(tensors, _CLASS_TOKEN, 3) == (1, 1, width):
        tensors[_CLASS_TOKEN] = (tensors[_CLASS_TOKEN] + tensors[_POSITIONS][:, :1]).ravel()
    inputs = [np.zeros((1, *token_shape), np.float32)]
    params = official_dit.renamed(tensors, network, inputs, _official_name, {_POSITIONS})
    # Theirs draws ImageNet's standardised units, and ours pixels in [-1, 1].
    mean, std = (np.tile(x, patch**2) for x in (dinov2.IMAGENET_MEAN, dinov2.IMAGENET_STD))
    kernel, bias = params["pixels"]["kernel"], params["pixels"]["bias"]
    params["pixels"] = {"kernel": 2 * std * kernel, "bias": 2 * (std * bias + mean) - 1}

    tree = {"params": params, STATISTICS: _statistics(statistics, token_shape)}
    # The authors' decoders for DINOv2, SigLIP 2 and MAE have the same tensors.
    described = DecoderDescription(network, "", token_shape, image_shape)
    return (_with_encoder(described, encoder) if encoder else described), tree


def _with_encoder(decoder: DecoderDescription, spec: str) -> DecoderDescription:
    parsed = dinov2.Spec.parse(spec)
    if (folder := files.absolute(parsed.source)).is_dir():
        spec = f"{folder}@{parsed.pixels}"  # It must mean the same from any folder.
    encoder = dinov2.PatchTokens(spec)
    if encoder.shape != decoder.token_shape:
        raise UserError(
            f"The decoder reads {decoder.token_shape} tokens, and {spec} gives {encoder.shape}. "
            f"Give its own --encoder, as NAME_OR_FOLDER@{decoder.token_shape[0] * dinov2.PATCH}."
        )
    return dataclasses.replace(decoder, encoder=spec).reading(encoder.pinned(download=False))


def _joined_attention(stored: checkpoint_files.Tensors) -> dict[str, np.ndarray]:
    tensors = dict(stored)
    for name in stored:
        parts = [name.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if ".query." in name and all(
            np.shape(stored.get(p, ())) == stored[name].shape for p in parts
        ):
            tensors[name.replace(".query.", ".qkv.")] = np.concatenate([*map(tensors.pop, parts)])
    return tensors


def _official_name(ours: str) -> str:
    if ours == "class_token":
        return _CLASS_TOKEN
    layer, _, kind = ours.rpartition(".")
    block = re.fullmatch(r"(\w+)_(\d+)(.*)", layer)
    theirs = (
        f"decoder_layers.{block[2]}.{_BLOCK_LAYERS[block[1] + block[3]]}"
        if block
        else _LAYERS[layer]
    )
    return f"{theirs}.{'bias' if kind == 'bias' else 'weight'}"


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
