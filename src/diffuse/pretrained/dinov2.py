"""DINOv2 (arXiv 2304.07193) in JAX, read from a `transformers` folder or hub name."""

import dataclasses
import functools
import math
import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.errors import UserError
from diffuse.pretrained import encoders, frozen_weights, pinning, resizing
from diffuse.pretrained.encoders import Folder, Layer
from diffuse.utils.trees import Json, Params

_WIDTHS = {"small": 384, "base": 768, "large": 1024, "giant": 1536}
SHORT_NAMES = tuple(f"dinov2-{size}" for size in _WIDTHS)
_OFFICIAL = re.compile(rf"(?:facebook/)?(dinov2(?:-with-registers)?-({'|'.join(_WIDTHS)}))")
PATCH = 14
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_GELU = functools.partial(jax.nn.gelu, approximate=False)
_BLOCK_LAYERS = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    **{"out": "attention.output.dense", "norm1": "norm1", "norm2": "norm2"},
}


@dataclasses.dataclass(frozen=True)
class Spec:
    """`NAME_OR_FOLDER[@PIXELS]`, parsed. `known_width` is set for the official models."""

    source: str
    pixels: int
    known_width: int | None
    revision: str = ""

    @classmethod
    def parse(cls, text: str, revision: str = "") -> "Spec":
        source, pixels = text, 224
        if sized := re.fullmatch(r"(.+)@(\d+)", text):
            source, pixels = sized[1], int(sized[2])
        if pixels == 0 or pixels % PATCH:
            below = max(pixels // PATCH, 1) * PATCH
            raise UserError(
                f"DINOv2 reads images in patches of {PATCH} pixels, so the size in {text!r} "
                f"must be a multiple of {PATCH}, such as {below} or {below + PATCH}."
            )
        if official := _OFFICIAL.fullmatch(source):
            return cls(f"facebook/{official[1]}", pixels, _WIDTHS[official[2]], revision)
        return cls(source, pixels, None, revision)

    @property
    def name(self) -> str:
        return f"{encoders.short_name(self.source, 'dinov2')}_{self.pixels}"

    def open(self) -> tuple[Folder, Json]:
        """Returns its folder and its config."""
        folder = Folder.open(self.source, self.revision)
        config = {"layer_norm_eps": 1e-6, "hidden_act": "gelu"} | folder.json()
        if config.get("model_type") not in ("dinov2", "dinov2_with_registers"):
            raise UserError(
                f"{folder.path} has no config.json of a DINOv2 model. Give a folder in the "
                "`transformers` layout, such as a copy of facebook/dinov2-small."
            )
        if (config.get("patch_size"), config["hidden_act"]) != (PATCH, "gelu"):
            raise UserError(
                f"{folder.path} is not supported: it must use GELU and {PATCH}-pixel patches."
            )
        return folder, config

    def width(self) -> int:
        return self.known_width or self.open()[1]["hidden_size"]


@dataclasses.dataclass(frozen=True)
class PatchTokens(pinning.Pinnable):
    """Maps uint8 NHWC images to (N, rows, columns, width) tokens, prepared as REPA does.

    The weights load on the first call. Call it outside `jax.jit`, which would make them constants.

    Attributes:
        spec: `NAME_OR_FOLDER[@PIXELS]`, such as `dinov2-base` or `~/models/dino@112`.
        affine: Whether the final norm keeps its gain and bias. RAE drops them.
        antialias: Whether the position table is always resized with antialiasing, as REPA's
            authors do. RAE's do not, so by default it is `affine`.
    """

    ROLE: ClassVar[str] = "DINOv2"

    spec: str
    affine: bool = True
    antialias: bool | None = None

    @property
    def is_antialiased(self) -> bool:
        return self.affine if self.antialias is None else self.antialias

    @property
    def name(self) -> str:
        """Identifies these tokens in shards and caches."""
        endings = "_no_affine" * (not self.affine) + "_antialiased" * self.is_antialiased
        return self._spec.name + endings

    @property
    def shape(self) -> tuple[int, int, int]:
        """Rows, columns and width. The official models need no download for this."""
        side = self._spec.pixels // PATCH
        return side, side, self._spec.width()

    def __call__(self, images: jax.Array | np.ndarray) -> jax.Array:
        resizing.check_colour_or_grey(images)
        return self._network(images, affine=self.affine)[1]

    def _pin(self) -> Json:
        folder, config = self._spec.open()
        settings = ("num_hidden_layers", "num_attention_heads", "layer_norm_eps")
        sha256 = pinning.digest(_digest(folder.weight_files()), *(config[key] for key in settings))
        return {"sha256": sha256, "revision": folder.revision}

    @property
    def _spec(self) -> Spec:
        return Spec.parse(self.spec, self.revision)

    @functools.cached_property
    def _network(self) -> "Dinov2":
        if self.sha256:
            self._check_hash(self._pin()["sha256"], self.sha256, self._spec.source)
        return Dinov2(self._spec, antialias=self.is_antialiased)


class Dinov2:
    """The network, with its position table fitted to one input size."""

    def __init__(self, spec: Spec, *, antialias: bool = False) -> None:
        folder, config = spec.open()
        self._tensors = encoders.Tensors(_read(folder.weight_files()), folder)
        tree = _arrange(self._tensors, config["num_hidden_layers"], spec.pixels // PATCH, antialias)
        activation = jax.nn.silu if any("gated" in block for block in tree["blocks"]) else _GELU
        heads, epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._settings = spec.pixels, encoders.Design(heads, epsilon, activation)
        self._weights = frozen_weights.Replicated(tree)

    @functools.cached_property
    def digest(self) -> str:
        return pinning.digest_tensors(self._tensors)

    def __call__(
        self, images: jax.Array | np.ndarray, *, affine: bool = True
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the class token and the grid of patch tokens, both after the final norm."""
        return _forward(self._weights.beside(images), images, *self._settings, affine)

    def first_blocks(self, count: int) -> Params:
        """Returns weights for `tokens` that end after that many blocks."""
        return {**self._weights.tree, "blocks": self._weights.tree["blocks"][:count]}

    def tokens(self, weights: Params, images: jax.Array) -> jax.Array:
        """Returns normalised patch tokens, with a gradient. Pixels are floats from 0 to 255."""
        return _forward(weights, images, *self._settings, False)[1]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _forward(
    weights: Params, images: jax.Array, pixels: int, design: encoders.Design, affine: bool
) -> tuple[jax.Array, jax.Array]:
    count, side = len(images), pixels // PATCH
    x = images.astype(jnp.float32) / 255
    if x.shape[1:3] != (pixels, pixels):
        x = resizing.resize(x, pixels, resizing.cubic)
    x = (x - IMAGENET_MEAN) / IMAGENET_STD  # Broadcasting also turns grey into colour.
    x = encoders.embed_patches(x, weights["patches"], PATCH) + weights["positions"]
    x = jnp.concatenate([jnp.tile(weights["prefix"], (count, 1, 1)), x], axis=1)
    x = x.reshape(-1, x.shape[-1])
    for block in weights["blocks"]:
        x = encoders.block(x, block, count, design)
    last_norm = weights["norm"] if affine else Layer(jnp.ones(()), jnp.zeros(()))
    x = encoders.norm(x, last_norm, design.epsilon).reshape(count, -1, x.shape[-1])
    return x[:, 0], x[:, len(weights["prefix"]) :].reshape(count, side, side, -1)


def _arrange(tensors: encoders.Tensors, depth: int, side: int, antialias: bool) -> Params:
    """Turns the checkpoint's named tensors into the tree that `_forward` reads."""
    table = tensors["embeddings.position_embeddings"][0]
    prefix = tensors["embeddings.cls_token"][0] + table[:1]
    rule = resizing.antialiased_cubic if antialias else resizing.cubic
    if (registers := tensors.get("embeddings.register_tokens")) is not None:
        # In `transformers`, only the models with registers antialias their position table.
        prefix, rule = np.concatenate([prefix, registers[0]]), resizing.antialiased_cubic
    old = math.isqrt(len(table) - 1)
    matrix, grid = rule(old, side), table[1:].reshape(old, old, -1)
    positions = np.einsum("yh,xw,hwc->yxc", matrix, matrix, grid, optimize=True)
    return {
        "patches": tensors.layer("embeddings.patch_embeddings.projection"),
        "positions": positions.reshape(side * side, -1).astype(np.float32),
        "prefix": prefix,
        "blocks": [_block(tensors, f"encoder.layer.{index}") for index in range(depth)],
        "norm": tensors.layer("layernorm"),
    }


def _block(tensors: encoders.Tensors, at: str) -> Params:
    block = tensors.layers(at, _BLOCK_LAYERS)
    block |= {f"scale{n}": tensors[f"{at}.layer_scale{n}.lambda1"] for n in (1, 2)}
    if f"{at}.mlp.weights_in.weight" not in tensors:
        return block | tensors.layers(at, {"up": "mlp.fc1", "down": "mlp.fc2"})
    up, gated = tensors.split(f"{at}.mlp.weights_in.", 2)
    return block | {"up": up, "gated": gated, "down": tensors.layer(f"{at}.mlp.weights_out")}


def _read(weights: frozen_weights.Files) -> dict[str, np.ndarray]:
    # A classifier's checkpoint keeps the same network under a prefix.
    return {re.sub(r"^dinov2\w*\.", "", name): x for name, x in weights.read_float32().items()}


@functools.lru_cache(maxsize=8)
def _digest(weights: frozen_weights.Files) -> str:
    return pinning.digest_tensors(_read(weights))
