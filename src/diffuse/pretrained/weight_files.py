"""Chooses a model's weight files: one or shards, safetensors or `.bin`, in the best precision."""

import pathlib
import re
from collections.abc import Sequence

import numpy as np

from diffuse.errors import UserError
from diffuse.pretrained import hub, torch_file
from diffuse.utils import files

Paths = tuple[pathlib.Path, ...]
_VARIANTS = ("", ".fp16", ".bf16")


def locate(source: str, names: Sequence[str], revision: str) -> Paths:
    """Returns the weight files, or none if it has none, and downloads them if need be.

    Args:
        names: What the weights are called as one file of full precision, in each format.
        revision: That of the model's config, if it is on the hub.
    """
    folder = hub.locate(source, [], revision)
    for variant in _VARIANTS:
        spellings = [spelling for name in names for spelling in _spellings(name, variant)]
        # The formats hold the same weights, so one that is at hand saves a download.
        at_hand = (name for name in spellings if not _missing(folder, name))
        if name := next(at_hand, None) or hub.find(source, spellings, revision):
            hub.locate(source, [name], revision)
            hub.locate(source, _parts(folder, name), revision)
            if missing := _missing(folder, name):
                raise UserError(f"{source} lacks {missing[0]}. Download or copy it again, whole.")
            return tuple(folder / part for part in _parts(folder, name))
    return ()


def of_transformers(source: str, folder: pathlib.Path) -> Paths:
    """Returns the weight files of the `transformers` model whose config is in `folder`."""
    names, revision = ("model.safetensors", "pytorch_model.bin"), hub.revision_of(source, folder)
    if paths := locate(source, names, revision):
        return paths
    hub.locate(source, ["*.safetensors"], revision)
    others = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_*.bin"))
    if not others:
        raise UserError(f"{source} has no weights. Copy {' or '.join(names)} into it.")
    return tuple(others)


def read(paths: Paths) -> dict[str, np.ndarray]:
    """Returns the tensors of all the files, each in its own dtype."""
    return {str(name): x for path in paths for name, x in torch_file.read(path).items()}


def read_float32(paths: Paths) -> dict[str, np.ndarray]:
    """Returns copies: a PyTorch file is mapped, and may be written while its network runs."""
    tensors = read(paths)
    return {name: np.array(tensors.pop(name), np.float32) for name in list(tensors)}


def _spellings(name: str, variant: str) -> list[str]:
    stem, _, ending = name.rpartition(".")
    # Releases differ in where an index's name has the variant.
    indexes = f"{name}.index{variant}.json", f"{name}{variant}.index.json"
    return [*indexes, f"{stem}{variant}.{ending}"]


def _missing(folder: pathlib.Path, name: str) -> list[str]:
    parts = _parts(folder, name) if (folder / name).is_file() else [name]
    return [part for part in parts if not (folder / part).is_file()]


def _parts(folder: pathlib.Path, name: str) -> list[str]:
    """Returns the shards that an index lists, or else the file itself."""
    if not name.endswith(".json"):
        return [name]
    stored = files.read_json(folder / name)
    places = stored.get("weight_map") if isinstance(stored, dict) else None
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or not all(re.fullmatch(r"\w[\w.-]*", shard) for shard in shards):
        raise UserError(f"{folder / name} does not list weight files beside it. Download it again.")
    return [pathlib.PurePosixPath(name).with_name(shard).as_posix() for shard in shards]
