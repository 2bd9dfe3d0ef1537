"""What DINOv2, SigLIP and T5 share: a folder as `transformers` saves it, and a pre-norm block.

Tokens stay flattened over the batch, because XLA's CPU backend is much faster on plain matrices.
"""

import dataclasses
import math
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.errors import UserError
from diffuse.pretrained import frozen_weights, hub
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

if TYPE_CHECKING:
    import tokenizers


@dataclasses.dataclass(frozen=True)
class Folder:
    """A model's files. Each is downloaded when it is first needed, from the config's commit."""

    source: str = dataclasses.field(compare=False)
    path: pathlib.Path
    revision: str

    @classmethod
    def open(cls, source: str, revision: str = "") -> Self:
        path = hub.locate(source, ["config.json"], revision)
        return cls(source, path, hub.revision_of(source, path))

    def download(self, *patterns: str) -> None:
        hub.locate(self.source, patterns, self.revision)

    def json(self, name: str = "config.json") -> Json:
        """A missing file counts as empty."""
        return files.read_json(self.path / name) if (self.path / name).is_file() else {}

    def weight_files(self) -> frozen_weights.Files:
        return frozen_weights.of_transformers(self.source, self.revision)

    def tokenizer(self, advice: str) -> "tokenizers.Tokenizer":
        """Returns it with no padding or truncation. `advice` says how to get a missing one."""
        import tokenizers  # Models without captions run where it is not installed.

        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(self.path / "tokenizer.json"))
        except Exception as error:  # The library raises no narrower type.
            raise UserError(
                f"The tokenizer.json of {self.path} is missing or damaged ({error}). {advice}"
            ) from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


def short_name(source: str, family: str) -> str:
    """Returns a model's name in metrics and records, such as `dinov2_small`."""
    name = re.sub(r"\W+", "_", files.absolute(source).name.lower()).strip("_")
    return name if name.startswith(family) else f"{family}_{name}"


class Layer(NamedTuple):
    """A norm or a dense layer. The weight stays (out, in): to transpose all would take seconds."""

    weight: jax.Array | np.ndarray
    bias: jax.Array | np.ndarray | None


class Tensors(dict[str, np.ndarray]):
    """A checkpoint's tensors. A missing one is a `UserError`."""

    def __init__(self, tensors: Mapping[str, np.ndarray], folder: Folder) -> None:
        super().__init__(tensors)
        self._folder = folder

    def __missing__(self, name: str) -> np.ndarray:
        raise UserError(f"{self._folder.path} lacks the tensor {name}. Download it again, whole.")

    def layer(self, name: str, *, rms_norm: bool = False) -> Layer:
        """A convolution over patches becomes a dense layer. Only a LayerNorm must have a bias."""
        weight = self[f"{name}.weight"]
        if weight.ndim == 1:
            return Layer(weight, None if rms_norm else self[f"{name}.bias"])
        return Layer(weight.reshape(len(weight), -1), self.get(f"{name}.bias"))

    def layers(self, at: str, names: Mapping[str, str], *, rms_norm: bool = False) -> Params:
        """`names` maps each of our layers to its name below `at`."""
        return {ours: self.layer(f"{at}.{name}", rms_norm=rms_norm) for ours, name in names.items()}

    def split(self, prefix: str, count: int) -> list[Layer]:
        """Returns the dense layers that are fused in `{prefix}weight` and `{prefix}bias`."""
        weights, biases = (np.split(self[prefix + part], count) for part in ("weight", "bias"))
        return list(map(Layer, weights, biases))


class Design(NamedTuple):
    """The settings of a block that its weights do not show."""

    heads: int
    epsilon: float
    activation: Callable[[jax.Array], jax.Array]


def block(
    x: jax.Array, weights: Params, count: int, design: Design, bias: jax.Array | None = None
) -> jax.Array:
    """Runs the tokens of `count` examples through attention and an MLP, with any LayerScale."""
    normed = norm(x, weights["norm1"], design.epsilon)
    x += weights.get("scale1", 1) * attend(normed, normed, weights, count, design, bias)
    return x + weights.get("scale2", 1) * feed_forward(x, weights, design)


def attend(
    x: jax.Array,
    context: jax.Array,
    weights: Params,
    count: int,
    design: Design,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Lets each example's tokens in `x` attend to those in `context`.

    With `bias`, it is T5's attention, which adds that to logits that it does not scale.
    """
    head_size = len(weights["query"].weight) // design.heads
    query, key, value = (
        dense(tokens, weights[name]).reshape(count, -1, design.heads, head_size)
        for name, tokens in (("query", x), ("key", context), ("value", context))
    )
    # The two forms round differently, and stored tokens and features were made with these.
    if bias is None:
        logits = query.swapaxes(1, 2) @ key.transpose(0, 2, 3, 1) / math.sqrt(head_size)
        mixed = (jax.nn.softmax(logits) @ value.swapaxes(1, 2)).swapaxes(1, 2)
    else:
        mixed = jax.nn.dot_product_attention(query, key, value, bias, scale=1.0)
    return dense(mixed.reshape(len(x), -1), weights["out"])


def feed_forward(x: jax.Array, weights: Params, design: Design) -> jax.Array:
    """With a layer called `gated`, it is a GLU."""
    x = norm(x, weights["norm2"], design.epsilon)
    hidden = design.activation(dense(x, weights["up"]))
    if "gated" in weights:
        hidden *= dense(x, weights["gated"])
    return dense(hidden, weights["down"])


def dense(x: jax.Array, layer: Layer) -> jax.Array:
    y = x @ layer.weight.T
    return y if layer.bias is None else y + layer.bias


def norm(x: jax.Array, layer: Layer, epsilon: float) -> jax.Array:
    """LayerNorm, or RMSNorm if the layer has no bias."""
    x = x if layer.bias is None else x - x.mean(-1, keepdims=True)
    y = x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + epsilon) * layer.weight
    return y if layer.bias is None else y + layer.bias


def embed_patches(images: jax.Array, layer: Layer, patch: int) -> jax.Array:
    """Maps square NHWC images to (N, patches, width). Pixels past the last patch are dropped."""
    count, side = len(images), images.shape[1] // patch
    x = images[:, : side * patch, : side * patch].reshape(count, side, patch, side, patch, -1)
    x = x.transpose(0, 1, 3, 5, 2, 4).reshape(count * side * side, -1)
    return dense(x, layer).reshape(count, side * side, -1)
