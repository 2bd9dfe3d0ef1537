"""The encoder of T5 (arXiv 1910.10683) and FLAN-T5, read from a `transformers` folder."""

import collections
import dataclasses
import functools
import hashlib
import json
import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath

from diffuse.errors import UserError
from diffuse.pretrained import frozen, hub, pinning, weight_files
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

if TYPE_CHECKING:
    import tokenizers

_FILES = ("config.json", "tokenizer.json")
# With these, a config is checked and traced without a download.
_WIDTHS = {"small": 512, "base": 768, "large": 1024, "xl": 2048, "xxl": 4096}
_DEFAULTS = {
    "feed_forward_proj": "relu",
    "layer_norm_epsilon": 1e-6,
    "relative_attention_max_distance": 128,
}
_ACTIVATIONS = {"relu": jax.nn.relu, "gated-gelu": jax.nn.gelu}
# A text's own length alone decides the shapes that it meets, so its neighbours change no bit.
_ROWS, _LENGTH_UNIT = 8, 16
# What a tokenizer makes of this shows its rules, however a release of the library saves them.
_PROBE = "A  Photo of the RED café, in 1,024 ＰＩＸＥＬＳ: unmistakably left-handed!"


class Tokenized(NamedTuple):
    """A text's ids, which end with the end token, and what the encoder will miss of it."""

    ids: list[int]
    is_cut: bool
    unknown: tuple[str, ...]


def width_of(source: str) -> int:
    size = source.removeprefix("google/flan-t5-")
    if size != source and size in _WIDTHS and not pathlib.Path(source).is_dir():
        return _WIDTHS[size]
    return _read_config(hub.locate(source, ["config.json"]))["d_model"]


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
        return hashes | {"revision": hub.revision_of(self.source, encoder.folder)}


def open_encoder(source: str, revision: str = "") -> "Encoder":
    """Takes a hub name or a folder. A process loads the same files only once."""
    folder = hub.locate(source, _FILES, revision)
    _read_config(folder)  # Another family is refused before its weights are downloaded.
    paths = weight_files.of_transformers(source, folder)
    return _opened(folder, paths, pinning.stamp([*paths, *sorted(folder.glob("*.json"))]))


@functools.lru_cache(maxsize=2)
def _opened(folder: pathlib.Path, paths: weight_files.Paths, stamp: object) -> "Encoder":
    return Encoder(folder, paths)


class Encoder:
    """Maps texts to a vector for each token. The weights load when they are first needed."""

    def __init__(self, folder: pathlib.Path, paths: weight_files.Paths) -> None:
        self.folder, self.config, self._paths = folder, _read_config(folder), paths
        self._tokenizer = _read_tokenizer(folder)

    @functools.cached_property
    def sha256(self) -> str:
        """Of the encoder's tensors and the vocabulary, however they are saved."""
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hashlib.sha256((frozen.digest(self._tensors) + vocabulary).encode()).hexdigest()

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
        for index, own in enumerate(ids):
            by_length[-(-len(own) // _LENGTH_UNIT) * _LENGTH_UNIT].append(index)
        for length, indices in by_length.items():
            for start in range(0, len(indices), _ROWS):
                chosen, padded = indices[start : start + _ROWS], np.full((_ROWS, length), -1)
                for row, index in enumerate(chosen):
                    padded[row, : len(ids[index])] = ids[index]
                found |= dict(zip(chosen, self._forward(padded), strict=False))
        return [found[index][: len(own)] for index, own in enumerate(ids)]

    def copy_to(self, folder: epath.Path) -> None:
        """Fills an empty folder with the encoder alone, which `transformers` loads too."""
        config = {key: value for key, value in self.config.items() if not key.endswith("dtype")}
        config.pop("_name_or_path", None)
        config |= {"model_type": "t5", "architectures": ["T5EncoderModel"]}
        files.write_json(folder / "config.json", config)
        files.write_text(folder / "tokenizer.json", self._tokenizer.to_str())
        tensors = {f"encoder.{n}": np.ascontiguousarray(x, "f4") for n, x in self._tensors.items()}
        tensors["shared.weight"] = tensors.pop("encoder.embed_tokens.weight")
        stored = safetensors.numpy.save(tensors, {"format": "pt"})
        (folder / "model.safetensors").write_bytes(stored)

    def _forward(self, ids: np.ndarray) -> np.ndarray:
        config, tensors = self.config, self._tensors
        table = tensors["block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        farthest = config["relative_attention_max_distance"]
        bias = table[_buckets(ids.shape[1], len(table), farthest)].transpose(2, 0, 1)
        bias = np.where(ids[:, None, None] < 0, np.float32(-1e30), bias.astype(np.float32))
        x, bias = jax.device_put((tensors["embed_tokens.weight"][ids].astype(np.float32), bias))
        epsilon = config["layer_norm_epsilon"]
        # A GPU's default precision would miss the reference by more than 1e-3.
        with jax.default_matmul_precision("highest"):
            for block in self._blocks.beside(ids)["blocks"]:
                x = _block(block, x, bias, config["feed_forward_proj"], epsilon)
        return np.asarray(_norm(x, tensors["final_layer_norm.weight"], epsilon))

    @functools.cached_property
    def _tensors(self) -> dict[str, np.ndarray]:
        tensors = {}
        for name, tensor in weight_files.read(self._paths).items():
            name = "encoder.embed_tokens.weight" if name == "shared.weight" else name
            if name.startswith("encoder."):
                tensors[name.removeprefix("encoder.")] = tensor
        if missing := sorted(_tensor_names(self.config) - tensors.keys()):
            raise UserError(
                f"{self.folder} lacks the tensor encoder.{missing[0]}. Download it again, whole."
            )
        return tensors

    @functools.cached_property
    def _blocks(self) -> frozen.Weights:
        layers = range(self.config["num_layers"])
        return frozen.Weights({"blocks": [_arranged(self._tensors, index) for index in layers]})


def _tensor_names(config: Json) -> set[str]:
    inner = ("wi_0", "wi_1") if config["feed_forward_proj"].startswith("gated") else ("wi",)
    block = ["0.layer_norm", *(f"0.SelfAttention.{name}" for name in "qkvo")]
    block += ["1.layer_norm", *(f"1.DenseReluDense.{name}" for name in (*inner, "wo"))]
    names = [f"block.{i}.layer.{name}" for i in range(config["num_layers"]) for name in block]
    names += ["embed_tokens", "final_layer_norm"]
    names += ["block.0.layer.0.SelfAttention.relative_attention_bias"]
    return {f"{name}.weight" for name in names}


def _arranged(tensors: Mapping[str, np.ndarray], index: int) -> Params:
    """Names a block's tensors by their last part, and its norms by their layer's number."""
    block = {}
    for name, tensor in tensors.items():
        if name.startswith(f"block.{index}.") and "relative" not in name:
            _, _, _, layer, *_, last, _ = name.split(".")
            block[f"norm_{layer}" if last == "layer_norm" else last] = tensor.T
    return block


@functools.partial(jax.jit, static_argnums=(3, 4))
def _block(weights: Params, x: jax.Array, bias: jax.Array, kind: str, epsilon: float) -> jax.Array:
    rows, heads, length, _ = bias.shape
    x = x.reshape(rows * length, -1)
    h = _norm(x, weights["norm_0"], epsilon)
    q, k, v = ((h @ weights[name]).reshape(rows, length, heads, -1) for name in "qkv")
    # T5 does not divide its logits by the root of the head size.
    mixed = jax.nn.dot_product_attention(q, k, v, bias, scale=1.0)
    x += mixed.reshape(len(x), -1) @ weights["o"]
    h = _norm(x, weights["norm_1"], epsilon)
    if kind.startswith("gated"):
        h = _ACTIVATIONS[kind](h @ weights["wi_0"]) * (h @ weights["wi_1"])
    else:
        h = _ACTIVATIONS[kind](h @ weights["wi"])
    return (x + h @ weights["wo"]).reshape(rows, length, -1)


@jax.jit
def _norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain


def _buckets(length: int, count: int, farthest: int) -> np.ndarray:
    """Section 2.1: near offsets get a bucket each, and far ones share by their logarithm."""
    offsets = np.arange(length) - np.arange(length)[:, None]
    distance, half, exact = np.abs(offsets), count // 2, count // 4
    # In float32, as the weights were trained: some offsets fall exactly between two buckets.
    ratio = np.log(np.maximum(distance, 1).astype(np.float32) / exact) / math.log(farthest / exact)
    far = np.minimum(exact + (ratio * (half - exact)).astype(int), half - 1)
    return np.where(distance < exact, distance, far) + half * (offsets > 0)


def _read_config(folder: pathlib.Path) -> Json:
    if not (folder / "config.json").exists():
        raise UserError(f"{folder} has no config.json. Give a T5 as `transformers` saves it.")
    config = _DEFAULTS | files.read_json(folder / "config.json")
    if config.get("model_type") not in ("t5", "mt5"):
        raise UserError(
            f"{folder} holds a model of type {config.get('model_type')!r}. The text encoder must "
            "be a T5, such as google/flan-t5-small."
        )
    if config["feed_forward_proj"] not in _ACTIVATIONS:
        raise UserError(
            f"{folder} has feed_forward_proj={config['feed_forward_proj']!r}. Choose a T5 with "
            f"{' or '.join(_ACTIVATIONS)}."
        )
    return config


def _read_tokenizer(folder: pathlib.Path) -> "tokenizers.Tokenizer":
    import tokenizers  # Models without captions run where it is not installed.

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises no narrower kind.
        raise UserError(
            f"{folder} has no readable tokenizer.json ({error}). `transformers` writes one with "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        ) from error
    # The file keeps whatever its last user asked for.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
