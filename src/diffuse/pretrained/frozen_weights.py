"""A frozen network's weights: which files hold them, and their copies on the devices.

They may be one file or shards, and safetensors or `.bin`. Full precision comes before a variant.
"""

import contextlib
import json
import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from diffuse.errors import UserError
from diffuse.pretrained import hub, torch_file
from diffuse.utils import files
from diffuse.utils.trees import Params

DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
TRANSFORMERS_FILE = "model.safetensors"
_DTYPES = {"bool": "BOOL", "bfloat16": "BF16"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}
"""As safetensors names them."""
_VARIANTS = ("", ".fp16", ".bf16")
_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class Files(NamedTuple):
    """Files as they are now. It can key a cache, since it changes when one of them is written."""

    paths: tuple[pathlib.Path, ...]
    stamp: object

    @classmethod
    def of(cls, *paths: pathlib.Path) -> "Files":
        stats = map(pathlib.Path.stat, paths)
        return cls(paths, tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in stats))

    def read(self) -> dict[str, np.ndarray]:
        """Returns the tensors of all the files, each in its stored dtype."""
        return {str(name): x for path in self.paths for name, x in torch_file.read(path).items()}

    def read_float32(self) -> dict[str, np.ndarray]:
        """Returns copies: a PyTorch file is mapped, and may be written while its network runs."""
        tensors = self.read()
        return {name: np.array(tensors.pop(name), np.float32) for name in list(tensors)}


def of_diffusers(source: str, subfolder: str, revision: str) -> Files:
    """Finds or downloads a diffusers model's weights. `subfolder` is empty, or ends in a slash."""
    names = subfolder + DIFFUSERS_FILE, f"{subfolder}diffusion_pytorch_model.bin"
    if not (paths := _locate(source, names, revision)):
        raise UserError(f"{source} has no weights. Copy {names[0]} into it.")
    return Files.of(*paths)


def of_transformers(source: str, revision: str) -> Files:
    """Finds or downloads a `transformers` model's weights, which may be shards with no index."""
    names = TRANSFORMERS_FILE, "pytorch_model.bin"
    if not (paths := _locate(source, names, revision)):
        folder = hub.locate(source, ["*.safetensors"], revision)
        paths = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_*.bin"))
    if not paths:
        raise UserError(f"{source} has no weights. Copy {' or '.join(names)} into it.")
    return Files.of(*paths)


def read_diffusers(weights: Files) -> dict[str, np.ndarray]:
    """Returns the tensors under today's names, which differ for attention layers."""

    def current(name: str) -> str:
        old = re.fullmatch(r"(.+\.attentions\.\d+)\.(query|key|value|proj_attn)\.(\w+)", name)
        return f"{old[1]}.{_OLD_ATTENTION_NAMES[old[2]]}.{old[3]}" if old else name

    return {current(name): tensor for name, tensor in weights.read().items()}


def write(
    path: epath.Path, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes safetensors, by default for PyTorch, so that what is shared holds no pickle.

    It goes a tensor at a time. The library's `save` makes two copies of them all, and its
    `save_file` writes only a local file that no other user can read.
    """
    # With the widest first, each is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        dtype = _DTYPES[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            stream.write(np.ascontiguousarray(tensors[name]).tobytes())


def _locate(source: str, names: Sequence[str], revision: str) -> list[pathlib.Path]:
    """`names` are those of the weights as one file of full precision, in each format."""
    folder = hub.locate(source, [], revision)
    for variant in _VARIANTS:
        spellings = [spelling for name in names for spelling in _spellings(name, variant)]
        # The formats hold the same weights, so one that is cached saves a download.
        cached = (name for name in spellings if not _missing(folder, name))
        if name := next(cached, None) or hub.find(source, spellings, revision):
            hub.locate(source, [name], revision)
            hub.locate(source, _shards(folder, name), revision)
            if missing := _missing(folder, name):
                raise UserError(f"{source} lacks {missing[0]}. Download or copy it again, whole.")
            return [folder / shard for shard in _shards(folder, name)]
    return []


def _spellings(name: str, variant: str) -> list[str]:
    stem, _, ending = name.rpartition(".")
    # Releases differ in where an index's name has the variant.
    indexes = f"{name}.index{variant}.json", f"{name}{variant}.index.json"
    return [*indexes, f"{stem}{variant}.{ending}"]


def _missing(folder: pathlib.Path, name: str) -> list[str]:
    shards = _shards(folder, name) if (folder / name).is_file() else [name]
    return [shard for shard in shards if not (folder / shard).is_file()]


def _shards(folder: pathlib.Path, name: str) -> list[str]:
    """Returns the shards that an index lists, or else the file itself."""
    if not name.endswith(".json"):
        return [name]
    stored = files.read_json(folder / name)
    places = stored.get("weight_map") if isinstance(stored, dict) else None
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or not all(re.fullmatch(r"\w[\w.-]*", shard) for shard in shards):
        raise UserError(f"{folder / name} does not list weight files beside it. Download it again.")
    return [pathlib.PurePosixPath(name).with_name(shard).as_posix() for shard in shards]


class Replicated:
    """A tree of NumPy arrays that moves to each set of devices once, not on every call."""

    def __init__(self, tree: Params) -> None:
        self.tree = tree
        self._copies: dict[Mesh | None, Params] = {}

    def beside(self, batch: jax.Array | np.ndarray) -> Params:
        """Returns the weights, replicated over the mesh that `batch` is sharded on."""
        mesh = None
        if isinstance(batch, jax.Array) and not isinstance(batch, jax.core.Tracer):
            mesh = getattr(batch.sharding, "mesh", None)
        if mesh not in self._copies:
            # The copies outlive the trace that first needs them.
            with jax.ensure_compile_time_eval():
                self._copies[mesh] = jax.tree.map(lambda x: _replicate(x, mesh), self.tree)
        return self._copies[mesh]


def _replicate(array: np.ndarray, mesh: Mesh | None) -> jax.Array:
    if mesh is None:
        return jax.device_put(array)
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def full_precision() -> contextlib.AbstractContextManager[None]:
    """Stops accelerators from rounding matmuls, which would make results depend on the device."""
    return jax.default_matmul_precision("highest")
