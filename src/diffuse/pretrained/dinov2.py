"""DINOv2 (arXiv 2304.07193) in JAX, read from a `transformers` folder or hub name."""

import dataclasses
import functools
import math
import pathlib
import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.errors import UserError
from diffuse.pretrained import frozen, hub, layers, pinning, resizing, weight_files
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

_WIDTHS = {"small": 384, "base": 768, "large": 1024, "giant": 1536}
SHORT_NAMES = tuple(f"dinov2-{size}" for size in _WIDTHS)
_OFFICIAL = re.compile(rf"(?:facebook/)?(dinov2(?:-with-registers)?-({'|'.join(_WIDTHS)}))")
PATCH = 14
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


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
        """A name for metrics and records, such as `dinov2_small_56`."""
        model = re.sub(r"\W+", "_", files.absolute(self.source).name.lower()).strip("_")
        family = "" if model.startswith("dinov2") else "dinov2_"
        return f"{family}{model}_{self.pixels}"

    def locate(self) -> pathlib.Path:
        """Returns the folder of its config."""
        return hub.locate(self.source, ["config.json"], self.revision)

    def width(self) -> int:
        return self.known_width or _read_config(self.locate())["hidden_size"]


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
        """Shards and caches tell tokens apart by it."""
        endings = "_no_affine" * (not self.affine) + "_antialiased" * self.is_antialiased
        return Spec.parse(self.spec).name + endings

    @property
    def shape(self) -> tuple[int, int, int]:
        """Rows, columns and width. The official models need no download for this."""
        spec = Spec.parse(self.spec, self.revision)
        return spec.pixels // PATCH, spec.pixels // PATCH, spec.width()

    def __call__(self, images: jax.Array | np.ndarray) -> jax.Array:
        resizing.check_colour_or_grey(images)
        return self._network(images, affine=self.affine)[1]

    def _pin(self) -> Json:
        spec = Spec.parse(self.spec, self.revision)
        folder = spec.locate()
        config, paths = _read_config(folder), weight_files.of_transformers(spec.source, folder)
        sha256 = pinning.digest(
            _digest(paths, pinning.stamp(paths)),
            config["num_hidden_layers"],
            config["num_attention_heads"],
            config["layer_norm_eps"],
        )
        return {"sha256": sha256, "revision": hub.revision_of(spec.source, folder)}

    @functools.cached_property
    def _network(self) -> "Dinov2":
        spec = Spec.parse(self.spec, self.revision)
        if self.sha256:
            self._check_hash(self._pin()["sha256"], self.sha256, spec.source)
        return Dinov2(spec, antialias=self.is_antialiased)


class Dinov2:
    """The network, with its position table fitted to one input size."""

    def __init__(self, spec: Spec, *, antialias: bool = False) -> None:
        folder = spec.locate()
        config = _read_config(folder)
        self._tensors = _read_tensors(weight_files.of_transformers(spec.source, folder))
        self._settings = {
            "pixels": spec.pixels,
            "heads": config["num_attention_heads"],
            "eps": config["layer_norm_eps"],
        }
        try:
            depth = config["num_hidden_layers"]
            tree = _arrange(self._tensors, depth, spec.pixels // PATCH, antialias)
        except KeyError as error:
            raise UserError(f"{folder} lacks the tensor {error}. Download it again.") from error
        self._weights = frozen.Weights(tree)

    @functools.cached_property
    def digest(self) -> str:
        return frozen.digest(self._tensors)

    def __call__(
        self, images: jax.Array | np.ndarray, *, affine: bool = True
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the class token and the grid of patch tokens, both after the final norm."""
        return _forward(self._weights.beside(images), images, affine=affine, **self._settings)


@functools.partial(jax.jit, static_argnames=("pixels", "heads", "eps", "affine"))
def _forward(
    weights: Params, images: jax.Array, *, pixels: int, heads: int, eps: float, affine: bool
) -> tuple[jax.Array, jax.Array]:
    count, side = len(images), pixels // PATCH
    x = images.astype(jnp.float32) / 255
    if x.shape[1:3] != (pixels, pixels):
        x = resizing.resize(x, pixels, resizing.cubic)
    x = (x - IMAGENET_MEAN) / IMAGENET_STD  # Broadcasting also turns grey into colour.
    x = layers.embed_patches(x, weights["patches"], PATCH) + weights["positions"]
    x = jnp.concatenate([jnp.tile(weights["prefix"], (count, 1, 1)), x], axis=1)
    x = x.reshape(-1, x.shape[-1])
    for block in weights["blocks"]:
        normed = layers.norm(x, block["norm1"], eps)
        x += block["scale1"] * layers.attend(normed, normed, block, count, heads)
        x += block["scale2"] * _feed_forward(layers.norm(x, block["norm2"], eps), block)
    x = layers.norm(x, weights["norm"] if affine else (1.0, 0.0), eps)
    x = x.reshape(count, -1, x.shape[-1])
    return x[:, 0], x[:, len(weights["prefix"]) :].reshape(count, side, side, -1)


def _feed_forward(x: jax.Array, block: Params) -> jax.Array:
    if "gelu" in block:
        hidden = jax.nn.gelu(layers.dense(x, block["gelu"]), approximate=False)
        return layers.dense(hidden, block["down"])
    gate, value = jnp.split(layers.dense(x, block["swiglu"]), 2, axis=-1)
    return layers.dense(jax.nn.silu(gate) * value, block["down"])


def _arrange(tensors: dict[str, np.ndarray], depth: int, side: int, antialias: bool) -> Params:
    """Turns the checkpoint's named tensors into the tree that `_forward` reads."""
    dense = functools.partial(layers.read_dense, tensors)
    norm = functools.partial(layers.read_norm, tensors)

    def block(at: str) -> Params:
        names = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
        names["mix"] = "attention.output.dense"
        if f"{at}.mlp.weights_in.weight" in tensors:
            names |= {"swiglu": "mlp.weights_in", "down": "mlp.weights_out"}
        else:
            names |= {"gelu": "mlp.fc1", "down": "mlp.fc2"}
        return {
            **{name: dense(f"{at}.{stored}") for name, stored in names.items()},
            **{f"norm{n}": norm(f"{at}.norm{n}") for n in (1, 2)},
            **{f"scale{n}": tensors[f"{at}.layer_scale{n}.lambda1"] for n in (1, 2)},
        }

    table = tensors["embeddings.position_embeddings"][0]
    prefix = tensors["embeddings.cls_token"][0] + table[:1]
    rule = resizing.antialiased_cubic if antialias else resizing.cubic
    if (registers := tensors.get("embeddings.register_tokens")) is not None:
        # Left to themselves, only the models with registers antialias their position table.
        prefix, rule = np.concatenate([prefix, registers[0]]), resizing.antialiased_cubic
    old = math.isqrt(len(table) - 1)
    matrix, grid = rule(old, side), table[1:].reshape(old, old, -1)
    positions = np.einsum("yh,xw,hwc->yxc", matrix, matrix, grid, optimize=True)
    return {
        "patches": dense("embeddings.patch_embeddings.projection"),
        "positions": positions.reshape(side * side, -1).astype(np.float32),
        "prefix": prefix,
        "blocks": [block(f"encoder.layer.{index}") for index in range(depth)],
        "norm": norm("layernorm"),
    }


def _read_config(folder: pathlib.Path) -> Json:
    path = folder / "config.json"
    config = files.read_json(path) if path.is_file() else {}
    if config.get("model_type") not in ("dinov2", "dinov2_with_registers"):
        raise UserError(
            f"{folder} has no config.json of a DINOv2 model. Give a folder in the "
            "`transformers` layout, such as a copy of facebook/dinov2-small."
        )
    if (config.get("patch_size"), config.get("hidden_act", "gelu")) != (PATCH, "gelu"):
        raise UserError(f"{folder} is not supported: it must use GELU and {PATCH}-pixel patches.")
    return {"layer_norm_eps": 1e-6} | config


def _read_tensors(paths: weight_files.Paths) -> dict[str, np.ndarray]:
    tensors = weight_files.read_float32(paths)
    # A classifier's checkpoint keeps the same network under a prefix.
    return {re.sub(r"^dinov2\w*\.", "", name): tensor for name, tensor in tensors.items()}


@functools.lru_cache(maxsize=8)
def _digest(paths: weight_files.Paths, stamp: object) -> str:
    """A process hashes the same files only once."""
    return frozen.digest(_read_tensors(paths))
