"""The weights of a diffusers model: one file or shards, safetensors or `.bin`, in any precision."""

import pathlib
import re
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from etils import epath

from diffuse import files
from diffuse.errors import UserError
from diffuse.pretrained import hub, torch_file

_STEM = "diffusion_pytorch_model"
FILENAME = f"{_STEM}.safetensors"
_VARIANTS = ("", ".fp16", ".bf16")
_ENDINGS = ("safetensors", "bin")
_SINGLE = [f"{_STEM}{variant}.{ending}" for variant in _VARIANTS for ending in _ENDINGS]
_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read(source: str, subfolder: str) -> dict[str, np.ndarray]:
    """Returns the tensors under today's names. `subfolder` is empty, or ends in a slash."""
    return {
        current_name(str(name)): tensor
        for path in paths(source, subfolder)
        for name, tensor in torch_file.read(path).items()
    }


def write(folder: epath.Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Always as safetensors, so that what is shared holds no pickle."""
    packed = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    (folder / FILENAME).write_bytes(safetensors.numpy.save(packed, {"format": "pt"}))


def current_name(name: str) -> str:
    old = re.fullmatch(r"(.+\.attentions\.\d+)\.(query|key|value|proj_attn)\.(\w+)", name)
    return f"{old[1]}.{_OLD_ATTENTION_NAMES[old[2]]}.{old[3]}" if old else name


def paths(source: str, subfolder: str) -> list[pathlib.Path]:
    """Returns the weight files, and downloads them if need be. Full precision comes first."""
    folder = hub.locate(source, [f"{subfolder}*.json"]) / subfolder
    present = [
        names
        for variant in _VARIANTS
        for ending in _ENDINGS
        if (names := _present(folder, variant, ending))
    ]
    for names in present[:1] or ([name] for name in _SINGLE):
        found = hub.locate(source, [subfolder + name for name in names]) / subfolder
        if present or (found / names[0]).is_file():
            return [found / name for name in names]
    raise UserError(f"{source} has no weights. Copy {subfolder}{FILENAME} into it.")


def _present(folder: pathlib.Path, variant: str, ending: str) -> list[str]:
    # Releases of diffusers differ in where an index's name has the variant.
    for tail in (f".index{variant}.json", f"{variant}.index.json"):
        if (index := folder / f"{_STEM}.{ending}{tail}").is_file():
            return _shards(index)
    single = f"{_STEM}{variant}.{ending}"
    return [single] if (folder / single).is_file() else []


def _shards(index: pathlib.Path) -> list[str]:
    stored = files.read_json(index)
    places = stored.get("weight_map") if isinstance(stored, dict) else None
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise UserError(f"{index} does not list weight files beside it. Download it again.")
    return names
