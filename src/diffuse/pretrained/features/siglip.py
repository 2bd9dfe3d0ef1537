"""SigLIP (arXiv 2303.15343) in JAX, read from a `transformers` folder or hub name."""

import functools
import string
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.errors import UserError
from diffuse.nn.mesh import over_local_devices
from diffuse.pretrained import encoders, frozen_weights, pinning, resizing
from diffuse.pretrained.encoders import Design, Folder, Tensors
from diffuse.pretrained.features.extractors import Provenance
from diffuse.utils.trees import Json, Params

DEFAULT = "google/siglip-base-patch16-224"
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
_MLP_LAYERS = {"up": "mlp.fc1", "down": "mlp.fc2"}
_HEAD_LAYERS = _MLP_LAYERS | {"out": "attention.out_proj", "norm2": "layernorm"}
_BLOCK_LAYERS = _MLP_LAYERS | {
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
    **{"out": "self_attn.out_proj", "norm1": "layer_norm1", "norm2": "layer_norm2"},
}


class Tokens(NamedTuple):
    """(N, length) ids, and for each caption whether it was truncated."""

    ids: np.ndarray
    is_cut: np.ndarray


class Siglip:
    """Maps images and captions to unit vectors. It checks its files now, and loads weights later.

    Args:
        source: A hub name or a folder.
        setting: The flag or field that named it, for messages.
    """

    def __init__(self, source: str, setting: str) -> None:
        try:
            self._folder = folder = Folder.open(source)
            folder.download("tokenizer_config.json", "tokenizer.json", "*processor_config.json")
            # Another family is refused before its weights are downloaded.
            self._text, self._vision = _read_config(folder)
            _check_processing(folder)
            self._tokenizer = folder.tokenizer(
                "`save_pretrained` writes none for SigLIP. Copy in that of the model that it came "
                f"from, such as {DEFAULT}."
            )
            if (end := self._tokenizer.token_to_id(_END)) is None:
                raise UserError(f"Its tokenizer.json has no {_END}. Download it again.")
            self._files = folder.weight_files()
        except UserError as error:
            raise UserError(f"{setting}={source}: {error}") from error
        self._tokenizer.enable_truncation(self.length)
        self._tokenizer.enable_padding(length=self.length, pad_id=end, pad_token=_END)

    @property
    def length(self) -> int:
        """The number of tokens that it reads, with the one that ends a caption."""
        return self._text["max_position_embeddings"]

    @property
    def provenance(self) -> Provenance:
        source, resize = self._folder.source, f"bicubic-{self._vision['image_size']}"
        return Provenance(encoders.short_name(source, "siglip"), source, self._loaded[0], resize)

    def tokenize(self, captions: Sequence[str]) -> Tokens:
        # tokenizer.json's normaliser keeps <, > and /, which the model was trained without.
        plain = [" ".join(c.lower().translate(_WITHOUT_PUNCTUATION).split()) for c in captions]
        encoded = self._tokenizer.encode_batch(plain)
        ids = np.array([each.ids for each in encoded], np.int32)
        return Tokens(ids, np.array([bool(each.overflowing) for each in encoded]))

    def embed_tokens(self, ids: np.ndarray) -> np.ndarray:
        batch = over_local_devices(ids)
        with frozen_weights.full_precision():
            weights = self._loaded[1].beside(batch)["text"]
            return np.asarray(_embed_tokens(weights, batch, _design(self._text)))

    def embed_images(self, images: np.ndarray) -> np.ndarray:
        """Takes uint8 NHWC images of any size, and stretches them to a square."""
        batch = over_local_devices(resizing.with_pillow(images, self._vision["image_size"]))
        with frozen_weights.full_precision():
            weights, patch = self._loaded[1].beside(batch)["vision"], self._vision["patch_size"]
            return np.asarray(_embed_images(weights, batch, _design(self._vision), patch))

    @functools.cached_property
    def _loaded(self) -> tuple[str, frozen_weights.Replicated]:
        tensors = Tensors(self._files.read_float32(), self._folder)
        text: Params = _tower(tensors, "text_model", self._text) | {
            "table": tensors["text_model.embeddings.token_embedding.weight"],
            "norm": tensors.layer("text_model.final_layer_norm"),
            "head": tensors.layer("text_model.head"),
        }
        vision = _tower(tensors, "vision_model", self._vision) | {
            "patches": tensors.layer("vision_model.embeddings.patch_embedding"),
            "norm": tensors.layer("vision_model.post_layernorm"),
            "head": _pooling_head(tensors, "vision_model.head"),
        }
        if self._tokenizer.get_vocab_size() > len(text["table"]):
            raise UserError(
                f"The tokenizer.json in {self._folder.path} is another model's. Replace it."
            )
        weights = frozen_weights.Replicated({"text": text, "vision": vision})
        return pinning.digest_tensors(tensors), weights


@functools.partial(jax.jit, static_argnums=2)
def _embed_tokens(weights: Params, ids: jax.Array, design: Design) -> jax.Array:
    """It was trained with no mask, so it reads the padding, and pools at the last position."""
    x = _encode(weights["table"][ids], weights, design)
    return _unit(encoders.dense(x.reshape(*ids.shape, -1)[:, -1], weights["head"]))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _embed_images(weights: Params, images: jax.Array, design: Design, patch: int) -> jax.Array:
    count, head = len(images), weights["head"]
    x = jnp.broadcast_to(images / 127.5 - 1, (*images.shape[:3], 3))
    x = _encode(encoders.embed_patches(x, weights["patches"], patch), weights, design)
    x = encoders.attend(jnp.tile(head["probe"], (count, 1)), x, head, count, design)
    return _unit(x + encoders.feed_forward(x, head, design))


def _encode(tokens: jax.Array, weights: Params, design: Design) -> jax.Array:
    x = (tokens + weights["positions"]).reshape(-1, tokens.shape[-1])
    for block in weights["blocks"]:
        x = encoders.block(x, block, len(tokens), design)
    return encoders.norm(x, weights["norm"], design.epsilon)


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _design(tower: Json) -> Design:
    return Design(tower["num_attention_heads"], tower["layer_norm_eps"], jax.nn.gelu)


def _tower(tensors: Tensors, at: str, config: Json) -> Params:
    blocks = (f"{at}.encoder.layers.{index}" for index in range(config["num_hidden_layers"]))
    return {
        "positions": tensors[f"{at}.embeddings.position_embedding.weight"],
        "blocks": [tensors.layers(block, _BLOCK_LAYERS) for block in blocks],
    }


def _pooling_head(tensors: Tensors, at: str) -> Params:
    query, key, value = tensors.split(f"{at}.attention.in_proj_", 3)
    head = {"query": query, "key": key, "value": value, "probe": tensors[f"{at}.probe"][0]}
    return head | tensors.layers(at, _HEAD_LAYERS)


def _read_config(folder: Folder) -> tuple[Json, Json]:
    """Returns the settings of the text tower and of the vision tower."""
    config = folder.json()
    if (kind := config.get("model_type")) != "siglip":
        found = f"is a {kind!r} model" if kind else "has no config.json of a model"
        raise UserError(f"It {found}. Give SigLIP with both of its towers, such as {DEFAULT}.")
    tokenizer = folder.json("tokenizer_config.json").get("tokenizer_class")
    if tokenizer not in (None, "SiglipTokenizer"):
        raise UserError(
            f"It reads text with {tokenizer}. SigLIP 2 is not supported: give a model of the "
            f"first SigLIP, such as {DEFAULT}."
        )
    text, vision = (_TOWER_DEFAULTS | config.get(f"{t}_config", {}) for t in ("text", "vision"))
    if other := {text["hidden_act"], vision["hidden_act"]} - {_TOWER_DEFAULTS["hidden_act"]}:
        raise UserError(f"Its activation, {other.pop()}, is not supported. Try {DEFAULT}.")
    return text, vision


def _check_processing(folder: Folder) -> None:
    # From release 5 on, `transformers` saves these settings within processor_config.json.
    nested = folder.json("processor_config.json").get("image_processor")
    found = nested or folder.json("preprocessor_config.json")
    for name, usual in _PROCESSING.items():
        if found.get(name, usual) != usual:
            raise UserError(
                f"Its processor has {name} {found[name]}, and only SigLIP's {usual} is supported. "
                f"Try {DEFAULT}."
            )
