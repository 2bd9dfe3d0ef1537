"""Reads a checkpoint of DiT's code, or of a paper built on it, as our `DiT` and its weights."""

import math
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import flax.serialization
import jax
import numpy as np
from etils import epath

from diffuse.convert import tensor_names
from diffuse.convert.tensor_names import Layer, Table, Tensors
from diffuse.errors import UserError
from diffuse.nn.dit import SIZES, DiT
from diffuse.nn.embeddings import position_table, rope_angles
from diffuse.pretrained import torch_file
from diffuse.utils import files
from diffuse.utils.trees import Params

# For each value of --weights, the keys that the papers' training scripts use.
_KEYS = {
    "ema": ("ema", "model_ema1", "ema_params"),
    "model": ("model", "params", "state_dict"),
    "ema2": ("model_ema2",),
}
_POSITIONS = "pos_embed"
_LAYERS = {
    "time.first": "t_embedder.mlp.0",
    "time.second": "t_embedder.mlp.2",
    "span.first": "h_embedder.mlp.0",
    "span.second": "h_embedder.mlp.2",
    "label": "y_embedder.embedding_table",
    "time.frequencies": "t_embedder.W",
    "prefix": "in_context_posemb",
    "head_condition": "s_projector",
    "final.norm": "final_layer.norm_final",
    "final.modulation": "final_layer.adaLN_modulation.1",
    "final.out": "final_layer.linear",
}
_BLOCK_LAYERS = {
    "attention_norm": "norm1",
    "attention.qkv": "attn.qkv",
    "attention.q_norm": "attn.q_norm",
    "attention.k_norm": "attn.k_norm",
    "attention.out": "attn.proj",
    "mlp_norm": "norm2",
    "mlp.first": "mlp.fc1",
    "mlp.second": "mlp.fc2",
    "modulation": "adaLN_modulation.1",
}
_SWIGLU_LAYERS = _BLOCK_LAYERS | {"mlp.first": "mlp.w12", "mlp.second": "mlp.w3"}
# It lets a fixed table that was saved in bfloat16 pass.
_TOLERANCE = 5e-3


class Checkpoint(NamedTuple):
    """One set of weights under dotted names, and the arguments of the script that saved them."""

    tensors: Tensors
    saved: Mapping[str, Any]


def read_checkpoint(path: epath.PathLike, weights: str | None = None) -> Checkpoint:
    """Takes the `weights` named, or else the EMA, the trained ones, or those at the top."""
    content = _content(files.absolute(path))
    flat = dict(_flattened({key: value for key, value in content.items() if key != "args"}))
    keys = _KEYS[weights] if weights else (*_KEYS["ema"], *_KEYS["model"])
    present = {name.partition(".")[0] for name in flat}
    key = next((f"{key}." for key in keys if key in present), "")
    if weights and not key:
        raise UserError(f"The checkpoint has no weights under {weights!r}. Leave out --weights.")
    # DistributedDataParallel, torch.compile and JiT's and MeanFlow's wrappers each add a prefix.
    tensors = {
        re.sub(r"^(module\.|_orig_mod\.|params\.|net\.)+", "", name.removeprefix(key)): tensor
        for name, tensor in flat.items()
        if name.startswith(key) and not name.startswith(("opt.", "optimizer."))
    }
    return Checkpoint(tensors, content["args"] if isinstance(content.get("args"), dict) else {})


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for key, value in tree.items():
        name = prefix + str(key).replace("/", ".")
        if isinstance(value, np.ndarray):
            yield name, value
        elif isinstance(value, dict):
            yield from _flattened(value, f"{name}.")


def _content(path: epath.Path) -> Mapping[str, Any]:
    is_flax = path.is_dir() or re.fullmatch(r"checkpoint(_\d+)?|.*\.msgpack", path.name)
    if not (path.exists() and (is_flax or path.suffix.lower() == ".npz")):
        return torch_file.read(path)
    try:
        if path.is_dir():
            return _restored(path)
        if is_flax:
            return dict(flax.serialization.msgpack_restore(path.read_bytes()))
        with path.open("rb") as stream, np.load(stream) as archive:
            return dict(archive)
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        kind = "a Flax checkpoint" if is_flax else "an archive of named arrays"
        raise UserError(
            f"{path} is damaged, or is not {kind} ({str(error)[:200]}). Give the checkpoint's "
            "file, or for MeanFlow its folder checkpoint_STEP."
        ) from error


def _restored(folder: epath.Path) -> Mapping[str, Any]:
    """Reads an Orbax tree into NumPy, since the devices that it was saved from are not here."""
    import orbax.checkpoint as ocp  # It takes seconds to load.

    checkpointer = ocp.PyTreeCheckpointer()
    if (stored := checkpointer.metadata(folder).item_metadata) is None:
        raise ValueError("it holds no tree of arrays")
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored.tree)
    return dict(checkpointer.restore(folder, restore_args=as_numpy))


class Converted(NamedTuple):
    """`grid` is the rows and columns of tokens, if a fixed table shows them."""

    network: DiT
    params: Params
    channels: int
    grid: tuple[int, int] | None


def convert(
    tensors: Tensors,
    variant: DiT,
    *,
    num_heads: Sequence[int] | None = None,
    num_classes: int | None = None,
) -> Converted:
    """Reads the sizes from the tensors, and renames and transposes them.

    Args:
        variant: A network with the paper's options. Without `learn_variance`, any variance
            channels are dropped: SiT's checkpoints have them, but never trained them.
        num_heads: The trunk's, and any head's. By default, what a tensor shows, or else that of
            the official size of the same width and depth.
        num_classes: By default, all rows of the label table but the last, the null class.
    """
    variant = variant.clone(depth=count_blocks(tensors) - variant.head_depth)
    embedder = "x_embedder.proj1" if variant.bottleneck else _patch_embedder(variant)
    _, channels, patch, _ = shape_of(tensors, f"{embedder}.weight", 4)
    labels, width = shape_of(tensors, "y_embedder.embedding_table.weight", 2)
    outputs, last_width = shape_of(tensors, "final_layer.linear.weight", 2)
    _, hidden = shape_of(tensors, f"blocks.0.mlp.{'w3' if variant.swiglu else 'fc2'}.weight", 2)
    if num_classes not in (None, labels - 1, labels):
        raise UserError(
            f"The label table has {labels} rows, so it cannot hold {num_classes} classes. "
            f"Give --num_classes={labels - 1}, or {labels} if labels were never dropped."
        )
    num_classes = num_classes or max(labels - 1, 1)
    ropes = ("enc_feat_rope", "dec_feat_rope") if variant.head_depth else ("feat_rope",)
    if num_heads and len(num_heads) != len(ropes):
        form = "TRUNK,HEAD, such as 16,16" if variant.head_depth else "one number"
        raise UserError(f"This network's --num_heads is {form}.")
    heads = [
        _heads(tensors, each, variant, rope, given)
        for each, rope, given in zip(
            (width, last_width), ropes, num_heads or (None, None), strict=False
        )
    ]
    network = variant.clone(
        width=width,
        heads=heads[0],
        patch=patch,
        mlp_ratio=mlp_ratio(width, hidden, swiglu=variant.swiglu),
        learn_variance=outputs == 2 * patch**2 * channels,
        num_classes=num_classes,
        null_class=labels > num_classes,
        # The published figures were sampled in float32.
        dtype="float32",
    )
    if variant.head_depth:
        network = network.clone(head_width=last_width, head_heads=heads[1])
    grid = token_grid(tensors, _POSITIONS, width) if _POSITIONS in tensors else None
    tables = [f"{rope}.freqs_{wave}" for rope in ropes for wave in ("cos", "sin")] * variant.rope
    for name in (name for name in tables if name in tensors):
        grid = _rope_grid(tensors, name, grid)

    params = arranged(tensors, network, channels, fixed={_POSITIONS, *tables})
    if network.learn_variance and not variant.learn_variance:
        network = network.clone(learn_variance=False)
        for name, array in params["final"]["out"].items():
            halves = array.reshape(*array.shape[:-1], patch**2, 2, channels)
            params["final"]["out"][name] = halves[..., 0, :].reshape(*array.shape[:-1], -1)
    return Converted(network, params, channels, grid)


def arranged(tensors: Tensors, network: DiT, channels: int, fixed: Collection[str] = ()) -> Params:
    """Returns the network's weights. The tensors hold just those, and perhaps `fixed` tables."""
    patch = cast(int, network.patch)
    x = np.zeros((1, patch, patch, channels), np.float32)
    inputs = x, np.zeros(1, np.float32), np.zeros(1, np.int32)
    shapes = jax.eval_shape(network.init, jax.random.key(0), *inputs)["params"]
    learned = {name: tensor for name, tensor in tensors.items() if name not in fixed}
    return tensor_names.to_ours(learned, _table(network), shapes, not_official)


def _table(network: DiT) -> Table:
    patch = cast(int, network.patch)
    table: dict[str, str | Layer] = {
        **_LAYERS,
        "bottleneck": Layer(("x_embedder.proj1",), patch),
        "patches": Layer((_patch_embedder(network),), 1 if network.bottleneck else patch),
        "head_patches": Layer(("x_embedder.proj",), patch),
    }
    blocks = [f"block_{index}" for index in range(network.depth or 0)]
    blocks += [f"head_block_{index}" for index in range(network.head_depth)]
    for index, block in enumerate(blocks):
        for ours, theirs in (_SWIGLU_LAYERS if network.swiglu else _BLOCK_LAYERS).items():
            table[f"{block}.{ours}"] = f"blocks.{index}.{theirs}"
    return table


def _patch_embedder(network: DiT) -> str:
    if network.bottleneck:
        return "x_embedder.proj2"
    return "s_embedder.proj" if network.head_depth else "x_embedder.proj"


def not_official(cause: str) -> UserError:
    return UserError(
        f"This is not an official DiT or other checkpoint of that format: {cause}. Check --format. "
        "Only the networks of the papers' code can be imported."
    )


def shape_of(tensors: Tensors, name: str, axes: int) -> tuple[int, ...]:
    if name not in tensors or tensors[name].ndim != axes or not tensors[name].size:
        raise not_official(f"it has no {axes}-axis tensor {name}")
    return tensors[name].shape


def count_blocks(tensors: Tensors) -> int:
    return sum(bool(re.fullmatch(r"blocks\.\d+\.attn\.qkv\.weight", name)) for name in tensors)


def official_heads(width: int, depth: int | None, given: int | None) -> int:
    """Checks the number given, or takes that of DiT's size of this width and depth."""
    if given is not None:
        if given < 1 or width % given:
            raise UserError(f"--num_heads must divide the width, {width}, and {given} does not.")
        return given
    for official_width, official_depth, heads in SIZES.values():
        if (width, depth) == (official_width, official_depth):
            return heads
    raise UserError(
        f"No official size has a width of {width} and a depth of {depth}, and the tensors do not "
        "show the number of attention heads. Give it with --num_heads."
    )


def mlp_ratio(width: int, hidden: int, *, swiglu: bool = False) -> float:
    """Returns a ratio that gives `hidden` back, as `MLP` rounds it."""
    if swiglu:
        # The round ratio is the one that also fits a head of another width.
        quarters = round(6 * hidden / width) / 4
        if int(width * quarters) * 2 // 3 == hidden:
            return quarters
        hidden = math.ceil(1.5 * hidden)
    return hidden / width if int(hidden / width * width) == hidden else (hidden + 0.5) / width


def token_grid(tensors: Tensors, name: str, width: int, skipped: int = 0) -> tuple[int, int]:
    """Finds the rows and columns whose fixed position table is the stored one."""
    _, count, stored_width = shape_of(tensors, name, 3)
    count, stored = count - skipped, tensors[name][0, skipped:].astype(np.float32)
    if stored_width == width and width % 4 == 0:
        for rows in (rows for rows in range(1, count + 1) if count % rows == 0):
            table = position_table(rows, count // rows, width).reshape(count, width)
            if np.allclose(stored, table, rtol=0, atol=_TOLERANCE):
                return rows, count // rows
    raise not_official(f"its {name} is not the fixed table of sines and cosines")


def _rope_grid(tensors: Tensors, name: str, grid: tuple[int, int] | None) -> tuple[int, int]:
    """Checks a stored table of RoPE, which the papers make only for square grids."""
    count, size = shape_of(tensors, name, 2)
    grid = grid or (math.isqrt(count), math.isqrt(count))
    wave = np.cos if name.endswith("cos") else np.sin
    stored = tensors[name].astype(np.float32)
    fits = count == math.prod(grid) and size % 4 == 0
    if fits and np.allclose(stored, wave(rope_angles(*grid, size)).repeat(2, 1), 0, _TOLERANCE):
        return grid
    raise not_official(f"its {name} is not RoPE at whole-number positions and base 10,000")


def _heads(tensors: Tensors, width: int, variant: DiT, rope: str, given: int | None) -> int:
    """A table of RoPE is as wide as one head, and so is the gain of a norm on the queries."""
    block = variant.depth if rope.startswith("dec_") else 0
    names = f"{rope}.freqs_cos", f"blocks.{block}.attn.q_norm.weight"
    sizes = [tensors[name].shape[-1] for name in names if name in tensors and tensors[name].ndim]
    if not sizes or not sizes[0] or width % sizes[0]:
        return official_heads(width, variant.depth, given)
    shown = width // sizes[0]
    if given not in (None, shown):
        raise UserError(
            f"The tensors show {shown} heads at width {width}, not {given}. Leave out --num_heads."
        )
    return shown
