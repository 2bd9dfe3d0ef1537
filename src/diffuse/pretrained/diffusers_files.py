"""The weights of a diffusers model, under today's names."""

import re
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from etils import epath

from diffuse.errors import UserError
from diffuse.pretrained import weight_files

FILENAME = "diffusion_pytorch_model.safetensors"
_OLD_FILENAME = "diffusion_pytorch_model.bin"
_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def locate(source: str, subfolder: str, revision: str) -> weight_files.Paths:
    """`subfolder` is empty, or ends in a slash."""
    names = subfolder + FILENAME, subfolder + _OLD_FILENAME
    if not (paths := weight_files.locate(source, names, revision)):
        raise UserError(f"{source} has no weights. Copy {names[0]} into it.")
    return paths


def read(paths: weight_files.Paths) -> dict[str, np.ndarray]:
    return {_current_name(name): tensor for name, tensor in weight_files.read(paths).items()}


def write(folder: epath.Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Always as safetensors, so that what is shared holds no pickle."""
    packed = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    (folder / FILENAME).write_bytes(safetensors.numpy.save(packed, {"format": "pt"}))


def _current_name(name: str) -> str:
    old = re.fullmatch(r"(.+\.attentions\.\d+)\.(query|key|value|proj_attn)\.(\w+)", name)
    return f"{old[1]}.{_OLD_ATTENTION_NAMES[old[2]]}.{old[3]}" if old else name
