"""Turns the tensors of an official DiT or SiT checkpoint into our `DiT` and its weights."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.nn.dit import DiT
from diffuse.nn.dit_options import SIZES
from diffuse.nn.embeddings import position_table
from diffuse.progress import say

_PATCHES, _LABELS = "x_embedder.proj.weight", "y_embedder.embedding_table.weight"
_POSITIONS, _OUTPUT = "pos_embed", "final_layer.linear.weight"
_FIRST_MLP = "blocks.0.mlp.fc1.weight"
_LAYERS = {
    "patches": "x_embedder.proj",
    "time.first": "t_embedder.mlp.0",
    "time.second": "t_embedder.mlp.2",
    "label": "y_embedder.embedding_table",
    "final.modulation": "final_layer.adaLN_modulation.1",
    "final.out": "final_layer.linear",
}
_BLOCK_LAYERS = {
    "attention.qkv": "attn.qkv",
    "attention.out": "attn.proj",
    "mlp.first": "mlp.fc1",
    "mlp.second": "mlp.fc2",
    "modulation": "adaLN_modulation.1",
}

Tensors = Mapping[str, np.ndarray]


class Converted(NamedTuple):
    network: DiT
    params: Any
    shape: Shape


def choose_weights(checkpoint: Mapping[str, Any], key: str | None = None) -> Tensors:
    """Finds the tensors: under `key`, or else under `ema`, under `model`, or at the top."""
    nested = [name for name in ("ema", "model") if isinstance(checkpoint.get(name), dict)]
    if key is not None and key not in nested:
        raise UserError(f"The checkpoint has no weights under {key!r}. Leave out --weights.")
    tensors = checkpoint[key or nested[0]] if nested else checkpoint
    # DistributedDataParallel and torch.compile each put a prefix on every name.
    return {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, np.ndarray)
    }


def convert(
    tensors: Tensors,
    *,
    keep_variance: bool,
    num_heads: int | None = None,
    num_classes: int | None = None,
) -> Converted:
    """Reads the sizes from the tensors, and renames and transposes them.

    Args:
        keep_variance: SiT's checkpoints have DiT's variance channels, but never trained them.
        num_heads: No tensor shows it. By default, that of the official size of the same width.
        num_classes: By default, all rows of the label table but the last, the null class.
    """
    for name, axes in {_PATCHES: 4, _LABELS: 2, _POSITIONS: 3, _OUTPUT: 2, _FIRST_MLP: 2}.items():
        if name not in tensors or tensors[name].ndim != axes or not tensors[name].size:
            raise _not_official(f"it has no {axes}-axis tensor {name}")
    width, channels, patch, _ = tensors[_PATCHES].shape
    depth = sum(bool(re.fullmatch(r"blocks\.\d+\.attn\.qkv\.weight", name)) for name in tensors)
    labels = len(tensors[_LABELS])
    if num_classes not in (None, labels - 1, labels):
        raise UserError(
            f"The label table has {labels} rows, so it cannot hold {num_classes} classes. "
            f"Give --num_classes={labels - 1}, or {labels} if labels were never dropped."
        )
    num_classes = num_classes or max(labels - 1, 1)
    network = DiT(
        width=width,
        depth=depth,
        heads=_heads(width, depth, num_heads),
        patch=patch,
        mlp_ratio=_mlp_ratio(width, len(tensors[_FIRST_MLP])),
        learn_variance=len(tensors[_OUTPUT]) == 2 * patch**2 * channels,
        num_classes=num_classes,
        null_class=labels > num_classes,
        # The published figures were sampled in float32.
        dtype="float32",
    )
    rows, columns = _token_grid(tensors[_POSITIONS][0], width)
    shape = (rows * patch, columns * patch, channels)
    params = _rename(tensors, network, shape)
    if network.learn_variance and not keep_variance:
        network = network.clone(learn_variance=False)
        for name, array in params["final"]["out"].items():
            halves = array.reshape(*array.shape[:-1], patch**2, 2, channels)
            params["final"]["out"][name] = halves[..., 0, :].reshape(*array.shape[:-1], -1)
    return Converted(network, params, shape)


def _not_official(cause: str) -> UserError:
    return UserError(
        f"This is not an official DiT or SiT checkpoint: {cause}. Only the networks of "
        "facebookresearch/DiT and willisma/SiT can be imported."
    )


def _heads(width: int, depth: int, given: int | None) -> int:
    if given is not None:
        if given < 1 or width % given:
            raise UserError(f"--num_heads must divide the width, {width}, and {given} does not.")
        return given
    for size, (official_width, official_depth, heads) in SIZES.items():
        if width == official_width:
            if depth != official_depth:
                say(f"Assuming DiT-{size}'s {heads} heads. If that is wrong, give --num_heads.")
            return heads
    raise UserError(
        f"The width {width} is no official size's, and the tensors do not show the number of "
        "attention heads. Give it with --num_heads."
    )


def _mlp_ratio(width: int, hidden: int) -> float:
    """Returns a ratio that gives `hidden` back when the product is rounded down."""
    return hidden / width if int(hidden / width * width) == hidden else (hidden + 0.5) / width


def _token_grid(stored: np.ndarray, width: int) -> tuple[int, int]:
    """Finds the rows and columns whose fixed position table is the stored one."""
    count = len(stored)
    if stored.shape[1] == width and width % 4 == 0:
        for rows in (rows for rows in range(1, count + 1) if count % rows == 0):
            table = position_table(rows, count // rows, width).reshape(count, width)
            # The tolerance lets a table that was saved in bfloat16 pass.
            if np.allclose(stored.astype(np.float32), table, rtol=0, atol=5e-3):
                return rows, count // rows
    raise _not_official(f"its {_POSITIONS} is not the fixed table of sines and cosines")


def _official_name(ours: str) -> str:
    layer, _, kind = ours.rpartition(".")
    block = re.fullmatch(r"block_(\d+)\.(.+)", layer)
    theirs = f"blocks.{block[1]}.{_BLOCK_LAYERS[block[2]]}" if block else _LAYERS[layer]
    return f"{theirs}.{'bias' if kind == 'bias' else 'weight'}"


def _rename(tensors: Tensors, network: DiT, shape: Shape) -> Any:
    inputs = np.zeros((1, *shape), np.float32), np.zeros(1, np.float32), np.zeros(1, np.int32)
    expected = jax.eval_shape(network.init, jax.random.key(0), *inputs)["params"]
    flat = traverse_util.flatten_dict(expected, sep=".")
    # Relatives such as REPA share these names, but not what the network's output means.
    if unknown := sorted(set(tensors) - {_POSITIONS, *map(_official_name, flat)}):
        raise _not_official(f"it also has {unknown[0]}")
    params = {}
    for ours, wanted in flat.items():
        theirs = _official_name(ours)
        if theirs not in tensors:
            raise _not_official(f"it lacks {theirs}")
        array = np.asarray(tensors[theirs], np.float32)
        if theirs == _PATCHES:
            array = array.transpose(0, 2, 3, 1).reshape(len(array), -1)
        params[ours] = array.T if ours.endswith(".kernel") else array
        if params[ours].shape != wanted.shape:
            raise _not_official(f"{theirs} has the unexpected shape {tensors[theirs].shape}")
        if not np.isfinite(array).all():
            raise UserError(f"The tensor {theirs} holds NaN or infinity. Use another checkpoint.")
    return traverse_util.unflatten_dict(params, sep=".")
