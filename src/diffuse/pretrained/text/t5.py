"""The encoder of T5 (arXiv 1910.10683) and FLAN-T5, read from a `transformers` folder."""

import collections
import dataclasses
import functools
import hashlib
import json
import math
import pathlib
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from etils import epath

from diffuse.errors import UserError
from diffuse.pretrained import encoders, frozen_weights, pinning
from diffuse.pretrained.encoders import Folder
from diffuse.pretrained.frozen_weights import Files
from diffuse.utils import files
from diffuse.utils.trees import Json

# With these, a config is checked and traced without a download.
_WIDTHS = {"small": 512, "base": 768, "large": 1024, "xl": 2048, "xxl": 4096}
_DEFAULTS = {
    "feed_forward_proj": "relu",
    "layer_norm_epsilon": 1e-6,
    "relative_attention_max_distance": 128,
}
# Each kind of MLP: its activation, and its layers.
_MLPS = {
    "relu": (jax.nn.relu, {"up": "wi", "down": "wo"}),
    "gated-gelu": (jax.nn.gelu, {"up": "wi_0", "gated": "wi_1", "down": "wo"}),
}
_BLOCK_LAYERS = {
    **{name: f"0.SelfAttention.{name[0]}" for name in ("query", "key", "value", "out")},
    **{"norm1": "0.layer_norm", "norm2": "1.layer_norm"},
}
_BIAS_TABLE = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
# A text's shapes depend only on its length, so the rest of its batch changes no bit of it.
_ROWS, _LENGTH_UNIT = 8, 16
# What a tokenizer makes of this shows its rules, however a release of the library saves them.
_PROBE = "A  Photo of the RED café, in 1,024 ＰＩＸＥＬＳ: unmistakably left-handed!"
_block = jax.jit(encoders.block, static_argnums=(2, 3))
_norm = jax.jit(encoders.norm)


class Tokenized(NamedTuple):
    """A text's ids with the end token, whether it was truncated, and its unknown parts."""

    ids: list[int]
    is_cut: bool
    unknown: tuple[str, ...]


def width_of(source: str) -> int:
    size = source.removeprefix("google/flan-t5-")
    if size != source and size in _WIDTHS and not pathlib.Path(source).is_dir():
        return _WIDTHS[size]
    return _read_config(Folder.open(source))["d_model"]


@dataclasses.dataclass(frozen=True)
class T5(pinning.Pinnable):
    """A T5 by its hub name or folder.

    Attributes:
        config_sha256: Of its settings. `sha256` is of the weights and the vocabulary alone, since
            stored models and tokens know an encoder by that.
    """

    ROLE: ClassVar[str] = "text encoder"

    source: str
    config_sha256: str = dataclasses.field(default="", kw_only=True)

    def opened(self) -> "Encoder":
        """Returns the encoder, if it is the one that was pinned."""
        encoder = open_encoder(self.source, self.revision)
        if self.sha256:
            self._check_hash(encoder.sha256, self.sha256, self.source)
        changed = "Its config.json or its tokenizer.json has changed."
        self._check_hash(encoder.config_sha256, self.config_sha256, self.source, changed)
        return encoder

    def _pin(self) -> Json:
        encoder = self.opened()
        hashes = {"sha256": encoder.sha256, "config_sha256": encoder.config_sha256}
        return hashes | {"revision": encoder.folder.revision}


def open_encoder(source: str, revision: str = "") -> "Encoder":
    """Takes a hub name or a folder. A process loads the same files only once."""
    folder = Folder.open(source, revision)
    _read_config(folder)  # Another family is refused before its weights are downloaded.
    folder.download("tokenizer.json")
    return _opened(folder, folder.weight_files(), Files.of(*sorted(folder.path.glob("*.json"))))


@functools.lru_cache(maxsize=2)
def _opened(folder: Folder, weights: Files, configs: Files) -> "Encoder":
    return Encoder(folder, weights)


class Encoder:
    """Maps texts to a vector for each token. The weights load when they are first needed."""

    def __init__(self, folder: Folder, weights: Files) -> None:
        self.folder, self.config, self._files = folder, _read_config(folder), weights
        self._tokenizer = folder.tokenizer(
            "`transformers` writes one with AutoTokenizer.from_pretrained(NAME)"
            ".save_pretrained(FOLDER)."
        )

    @functools.cached_property
    def sha256(self) -> str:
        """Of the encoder's tensors and the vocabulary, however they are saved."""
        weights = pinning.digest_tensors(self._network.tensors)
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256((weights + vocabulary).encode()).hexdigest()

    @functools.cached_property
    def config_sha256(self) -> str:
        """Of all else that changes its output."""
        settings = {name: self.config[name] for name in ("num_layers", *_DEFAULTS)}
        return pinning.digest(settings, self._tokenizer.encode(_PROBE).ids)

    def tokenize(self, texts: Sequence[str], max_tokens: int) -> list[Tokenized]:
        unknown_id, found = self._tokenizer.token_to_id("<unk>"), []
        for text, whole in zip(texts, self._tokenizer.encode_batch(list(texts)), strict=True):
            *ids, end = whole.ids
            kept = ids[: max_tokens - 1]
            spans = [whole.offsets[at] for at, id_ in enumerate(kept) if id_ == unknown_id]
            unknown = tuple(text[slice(*span)] for span in spans)
            found.append(Tokenized([*kept, end], len(kept) < len(ids), unknown))
        return found

    def encode(self, texts: Sequence[str], max_tokens: int) -> list[np.ndarray]:
        """Returns a float32 array of (tokens, width) for each text, with no padding."""
        ids = [tokenized.ids for tokenized in self.tokenize(texts, max_tokens)]
        by_length, found = collections.defaultdict(list), dict[int, np.ndarray]()
        for index, tokens in enumerate(ids):
            by_length[math.ceil(len(tokens) / _LENGTH_UNIT) * _LENGTH_UNIT].append(index)
        for length, indices in by_length.items():
            for start in range(0, len(indices), _ROWS):
                chosen, padded = indices[start : start + _ROWS], np.full((_ROWS, length), -1)
                for row, index in enumerate(chosen):
                    padded[row, : len(ids[index])] = ids[index]
                found |= dict(zip(chosen, self.embed(padded), strict=False))
        return [found[index][: len(tokens)] for index, tokens in enumerate(ids)]

    def embed(self, ids: np.ndarray) -> np.ndarray:
        """Maps rows of ids, padded with -1, to a vector for each. It can be traced."""
        return self._network(ids)

    def tokenizer_json(self) -> str:
        return str(self._tokenizer.to_str())

    def copy_to(self, folder: epath.Path) -> None:
        """Fills an empty folder with the encoder alone, which `transformers` loads too."""
        config = {key: value for key, value in self.config.items() if not key.endswith("dtype")}
        config.pop("_name_or_path", None)
        config |= {"model_type": "t5", "architectures": ["T5EncoderModel"]}
        files.write_json(folder / "config.json", config)
        files.write_text(folder / "tokenizer.json", self.tokenizer_json())
        tensors = {f"encoder.{n}": np.asarray(x, "f4") for n, x in self._network.tensors.items()}
        tensors["shared.weight"] = tensors.pop("encoder.embed_tokens.weight")
        frozen_weights.write(folder / frozen_weights.TRANSFORMERS_FILE, tensors)

    @functools.cached_property
    def _network(self) -> "_Network":
        tensors = {}
        for name, tensor in self._files.read().items():
            name = "encoder.embed_tokens.weight" if name == "shared.weight" else name
            if name.startswith("encoder."):
                tensors[name.removeprefix("encoder.")] = tensor
        return _Network(encoders.Tensors(tensors, self.folder), self.config)


class _Network:
    """Maps ids, padded with -1, to vectors. Only the blocks' weights move to the device."""

    def __init__(self, tensors: encoders.Tensors, config: Json) -> None:
        self.tensors, self._farthest = tensors, config["relative_attention_max_distance"]
        self._embeddings, self._biases = tensors["embed_tokens.weight"], tensors[_BIAS_TABLE]
        self._last_norm = tensors.layer("final_layer_norm", rms_norm=True)
        activation, mlp = _MLPS[config["feed_forward_proj"]]
        names = _BLOCK_LAYERS | {ours: f"1.DenseReluDense.{name}" for ours, name in mlp.items()}
        depth, heads = config["num_layers"], self._biases.shape[1]
        blocks = [tensors.layers(f"block.{n}.layer", names, rms_norm=True) for n in range(depth)]
        self._weights = frozen_weights.Replicated({"blocks": blocks})
        self._design = encoders.Design(heads, config["layer_norm_epsilon"], activation)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        buckets = _buckets(ids.shape[1], len(self._biases), self._farthest)
        bias = self._biases[buckets].transpose(2, 0, 1).astype(np.float32)
        xp = ids.__array_namespace__()
        bias = xp.where(ids[:, None, None] < 0, np.float32(-1e30), bias)
        x = xp.asarray(self._embeddings)[ids.ravel()].astype(np.float32)
        x, bias = jax.device_put((x, bias))
        with frozen_weights.full_precision():
            for block in self._weights.beside(ids)["blocks"]:
                x = _block(x, block, len(ids), self._design, bias)
        return xp.asarray(_norm(x, self._last_norm, self._design.epsilon)).reshape(*ids.shape, -1)


def _buckets(length: int, count: int, farthest: int) -> np.ndarray:
    """Section 2.1: near offsets get a bucket each, and far ones are grouped by their logarithm."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    distance, half, exact = np.abs(offsets), count // 2, count // 4
    # In float32, as the weights were trained: some offsets fall exactly between two buckets.
    ratio = np.log(np.maximum(distance, 1).astype(np.float32) / exact) / math.log(farthest / exact)
    far = np.minimum(exact + (ratio * (half - exact)).astype(int), half - 1)
    return np.where(distance < exact, distance, far) + half * (offsets > 0)


def _read_config(folder: Folder) -> Json:
    if not (stored := folder.json()):
        raise UserError(f"{folder.path} has no config.json. Give a T5 as `transformers` saves it.")
    config = _DEFAULTS | stored
    if config.get("model_type") not in ("t5", "mt5"):
        raise UserError(
            f"{folder.path} holds a model of type {config.get('model_type')!r}. The text encoder "
            "must be a T5, such as google/flan-t5-small."
        )
    if config["feed_forward_proj"] not in _MLPS:
        raise UserError(
            f"{folder.path} has feed_forward_proj={config['feed_forward_proj']!r}. Choose a T5 "
            f"with {' or '.join(_MLPS)}."
        )
    return config
