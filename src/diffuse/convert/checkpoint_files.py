"""Finds the named tensors in a checkpoint of a paper's code, however they were wrapped."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import flax.serialization
import jax
import numpy as np
from etils import epath

from diffuse.errors import UserError
from diffuse.pretrained import torch_file
from diffuse.utils import files

Tensors = Mapping[str, np.ndarray]
# For each value of --weights, the keys that the papers' training scripts use.
_KEYS = {
    "ema": ("ema", "model_ema1", "ema_params"),
    "model": ("model", "params", "state_dict"),
    "ema2": ("model_ema2",),
}


class Checkpoint(NamedTuple):
    """One set of weights under dotted names, and the arguments of the script that saved them."""

    tensors: Tensors
    saved: Mapping[str, Any]


def read(path: epath.PathLike, weights: str | None = None) -> Checkpoint:
    """Takes the `weights` named, or else the average, the trained ones, or those at the top."""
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
            f"{path} is damaged, or is not {kind} ({str(error)[:200]}). Give the checkpoint's own "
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
