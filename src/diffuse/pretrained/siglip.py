"""SigLIP (arXiv 2303.15343) in JAX, read from a `transformers` folder or hub name."""

import functools
import pathlib
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

from diffuse.errors import UserError
from diffuse.nn.mesh import over_local_devices
from diffuse.pretrained import frozen, hub, layers, resizing, weight_files
from diffuse.pretrained.extractors import Provenance
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

DEFAULT = "google/siglip-base-patch16-224"
_FILES = ["tokenizer_config.json", "tokenizer.json", "*processor_config.json"]
# A config.json leaves out what equals these.
_TOWER_DEFAULTS = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "max_position_embeddings": 64,
    "image_size": 224,
    "patch_size": 16,
}
_BICUBIC = 3
# What SigLIP's processor does to pixels. A model with any other setting is refused.
_PROCESSING = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": _BICUBIC}
_END = "</s>"
_WITHOUT_PUNCTUATION = str.maketrans("▁", " ", string.punctuation)


class Tokens(NamedTuple):
    """(N, length) ids, and for each caption whether its end was cut off."""

    ids: np.ndarray
    is_cut: np.ndarray


class Siglip:
    """Maps images and captions to unit vectors. It checks its files now, and loads weights later.

    Args:
        source: A hub name or a folder.
        setting: The flag or field that named it, for messages.
    """

    def __init__(self, source: str, setting: str) -> None:
        self._source = source
        try:
            # Another family is refused before its weights are downloaded.
            self._folder = hub.locate(source, ["config.json"])
            hub.locate(source, _FILES, hub.revision_of(source, self._folder))
            self._text, self._vision = _read_config(self._folder)
            _check_processing(self._folder)
            self._tokenizer = _read_tokenizer(self._folder, self.length)
            self._paths = weight_files.of_transformers(source, self._folder)
        except UserError as error:
            raise UserError(f"{setting}={source}: {error}") from error

    @property
    def length(self) -> int:
        """The number of tokens that it reads, with the one that ends a caption."""
        return self._text["max_position_embeddings"]

    @property
    def provenance(self) -> Provenance:
        name = re.sub(r"\W+", "_", files.absolute(self._source).name.lower()).strip("_")
        family = "" if name.startswith("siglip") else "siglip_"
        resize = f"bicubic-{self._vision['image_size']}"
        return Provenance(family + name, self._source, self._loaded[0], resize)

    def tokenize(self, captions: Sequence[str]) -> Tokens:
        # tokenizer.json's own normaliser keeps <, > and /, which the model was trained without.
        plain = [" ".join(c.lower().translate(_WITHOUT_PUNCTUATION).split()) for c in captions]
        encoded = self._tokenizer.encode_batch(plain)
        ids = np.array([each.ids for each in encoded], np.int32)
        return Tokens(ids, np.array([bool(each.overflowing) for each in encoded]))

    def embed_tokens(self, ids: np.ndarray) -> np.ndarray:
        placed = over_local_devices(ids)
        with frozen.full_precision():
            weights = self._loaded[1].beside(placed)["text"]
            return np.asarray(_embed_tokens(weights, placed, **_settings(self._text)))

    def embed_images(self, images: np.ndarray) -> np.ndarray:
        """Takes uint8 NHWC images of any size, and stretches them to a square."""
        placed = over_local_devices(resizing.with_pillow(images, self._vision["image_size"]))
        settings = _settings(self._vision) | {"patch": self._vision["patch_size"]}
        with frozen.full_precision():
            weights = self._loaded[1].beside(placed)["vision"]
            return np.asarray(_embed_images(weights, placed, **settings))

    @functools.cached_property
    def _loaded(self) -> tuple[str, frozen.Weights]:
        tensors = weight_files.read_float32(self._paths)
        try:
            tree = {
                "text": _arrange_text(tensors, self._text["num_hidden_layers"]),
                "vision": _arrange_vision(tensors, self._vision["num_hidden_layers"]),
            }
        except KeyError as error:
            raise UserError(
                f"{self._folder} lacks the tensor {error}. Download it again."
            ) from error
        if self._tokenizer.get_vocab_size() > len(tree["text"]["table"]):
            raise UserError(f"The tokenizer.json in {self._folder} is another model's. Replace it.")
        return frozen.digest(tensors), frozen.Weights(tree)


@functools.partial(jax.jit, static_argnames=("heads", "eps"))
def _embed_tokens(weights: Params, ids: jax.Array, *, heads: int, eps: float) -> jax.Array:
    """It was trained with no mask, so it reads the padding, and the last position sums up."""
    x = _encode(weights["table"][ids], weights, heads, eps)
    return _unit(layers.dense(x.reshape(*ids.shape, -1)[:, -1], weights["head"]))


@functools.partial(jax.jit, static_argnames=("heads", "eps", "patch"))
def _embed_images(
    weights: Params, images: jax.Array, *, heads: int, eps: float, patch: int
) -> jax.Array:
    count, head = len(images), weights["head"]
    x = jnp.broadcast_to(images / 127.5 - 1, (*images.shape[:3], 3))
    x = _encode(layers.embed_patches(x, weights["patches"], patch), weights, heads, eps)
    x = layers.attend(jnp.tile(head["probe"], (count, 1)), x, head, count, heads)
    return _unit(x + _feed_forward(x, head, eps))


def _encode(tokens: jax.Array, weights: Params, heads: int, eps: float) -> jax.Array:
    x = (tokens + weights["positions"]).reshape(-1, tokens.shape[-1])
    for block in weights["blocks"]:
        normed = layers.norm(x, block["norm1"], eps)
        x += layers.attend(normed, normed, block, len(tokens), heads)
        x += _feed_forward(x, block, eps)
    return layers.norm(x, weights["norm"], eps)


def _feed_forward(x: jax.Array, block: Params, eps: float) -> jax.Array:
    hidden = layers.dense(layers.norm(x, block["norm2"], eps), block["up"])
    return layers.dense(jax.nn.gelu(hidden, approximate=True), block["down"])


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _settings(tower: Json) -> Json:
    return {"heads": tower["num_attention_heads"], "eps": tower["layer_norm_eps"]}


def _arrange_text(tensors: dict[str, np.ndarray], depth: int) -> Params:
    return _arrange_encoder(tensors, "text_model", depth, "final_layer_norm") | {
        "table": tensors["text_model.embeddings.token_embedding.weight"],
        "head": layers.read_dense(tensors, "text_model.head"),
    }


def _arrange_vision(tensors: dict[str, np.ndarray], depth: int) -> Params:
    at = "vision_model.head"
    weights, biases = (
        np.split(tensors[f"{at}.attention.in_proj_{part}"], 3) for part in ("weight", "bias")
    )
    head = {name: (weights[n], biases[n]) for n, name in enumerate(("query", "key", "value"))}
    return _arrange_encoder(tensors, "vision_model", depth, "post_layernorm") | {
        "patches": layers.read_dense(tensors, "vision_model.embeddings.patch_embedding"),
        "head": {
            **head,
            **_arrange_feed_forward(tensors, at, "layernorm"),
            "mix": layers.read_dense(tensors, f"{at}.attention.out_proj"),
            "probe": tensors[f"{at}.probe"][0],
        },
    }


def _arrange_encoder(tensors: dict[str, np.ndarray], tower: str, depth: int, norm: str) -> Params:
    def block(at: str) -> Params:
        names = {"query": "q", "key": "k", "value": "v", "mix": "out"}
        return {
            **{k: layers.read_dense(tensors, f"{at}.self_attn.{v}_proj") for k, v in names.items()},
            **_arrange_feed_forward(tensors, at, "layer_norm2"),
            "norm1": layers.read_norm(tensors, f"{at}.layer_norm1"),
        }

    return {
        "positions": tensors[f"{tower}.embeddings.position_embedding.weight"],
        "blocks": [block(f"{tower}.encoder.layers.{index}") for index in range(depth)],
        "norm": layers.read_norm(tensors, f"{tower}.{norm}"),
    }


def _arrange_feed_forward(tensors: dict[str, np.ndarray], at: str, norm: str) -> Params:
    return {
        "norm2": layers.read_norm(tensors, f"{at}.{norm}"),
        "up": layers.read_dense(tensors, f"{at}.mlp.fc1"),
        "down": layers.read_dense(tensors, f"{at}.mlp.fc2"),
    }


def _read_config(folder: pathlib.Path) -> tuple[Json, Json]:
    """Returns the settings of the text tower and of the vision tower."""
    config = _read_json(folder / "config.json")
    if (kind := config.get("model_type")) != "siglip":
        found = f"is a {kind!r} model" if kind else "has no config.json of a model"
        raise UserError(f"It {found}. Give SigLIP with both of its towers, such as {DEFAULT}.")
    tokenizer = _read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    if tokenizer not in (None, "SiglipTokenizer"):
        raise UserError(
            f"It reads text with {tokenizer}. SigLIP 2 is not supported: give a model of the "
            f"first SigLIP, such as {DEFAULT}."
        )
    text, vision = (_TOWER_DEFAULTS | config.get(f"{t}_config", {}) for t in ("text", "vision"))
    if other := {text["hidden_act"], vision["hidden_act"]} - {_TOWER_DEFAULTS["hidden_act"]}:
        raise UserError(f"Its activation, {other.pop()}, is not supported. Try {DEFAULT}.")
    return text, vision


def _check_processing(folder: pathlib.Path) -> None:
    # From release 5 on, `transformers` saves these settings within processor_config.json.
    nested = _read_json(folder / "processor_config.json").get("image_processor")
    found = nested or _read_json(folder / "preprocessor_config.json")
    for name, usual in _PROCESSING.items():
        if found.get(name, usual) != usual:
            raise UserError(
                f"Its processor has {name} {found[name]}, and only SigLIP's own {usual} is "
                f"supported. Try {DEFAULT}."
            )


def _read_tokenizer(folder: pathlib.Path, length: int) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise UserError(
            f"{folder} has no tokenizer.json, which `save_pretrained` does not write for SigLIP. "
            f"Copy in that of the model that it came from, such as {DEFAULT}."
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower type.
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    if (end := tokenizer.token_to_id(_END)) is None:
        raise UserError(f"{path} is not SigLIP's: it has no {_END}. Download it again.")
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=end, pad_token=_END)
    return tokenizer


def _read_json(path: pathlib.Path) -> Json:
    return files.read_json(path) if path.is_file() else {}
