"""The backbone: ResNet (arXiv 1512.03385), its `model.json`, and its weights for torchvision."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import traverse_util

from diffuse.diffusion.codecs import Shape
from diffuse.errors import UserError
from diffuse.models import cards, description, weights
from diffuse.nn.layers import NHWC, FeatureMap, compute_dtype, conv2d
from diffuse.utils.trees import Json, Params

TASK = "representation"
STATISTICS = "batch_stats"
"""The Flax collection of BatchNorm's running statistics."""
_MEAN, _STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_TORCHVISION = """\
The tensors have torchvision's names, and there is no classifier. For a ResNet-50:

```python
import safetensors.torch
import torch
import torchvision

model = torchvision.models.resnet50()
model.fc = torch.nn.Identity()
model.load_state_dict(safetensors.torch.load_file("MODEL/model.safetensors"))
```

It reads pixels in [0, 1] with ImageNet's normalisation."""
_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


class ResNet(nn.Module):
    """Maps NHWC images to their last feature map, layer for layer as torchvision does.

    The defaults are ResNet-50's.

    Attributes:
        blocks: How many each stage has. A later stage halves the size and doubles the width.
        bottleneck: Three convolutions in a block, with four times the width between blocks.
        small_stem: Starts with one 3×3 convolution of stride 2, and no pooling.
        momentum: Of BatchNorm's running statistics, which span all devices.
        dtype: `float32` or `bfloat16`. By default bfloat16 on an accelerator.
    """

    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    bottleneck: bool = True
    small_stem: bool = False
    momentum: float = 0.9
    dtype: str | None = None

    @nn.compact
    def __call__(self, images: NHWC, train: bool = False) -> FeatureMap:
        if min(self.width, min(self.blocks, default=0)) < 1:
            raise UserError(
                f"The ResNet has width {self.width} and blocks {self.blocks}. Each must be at "
                "least 1."
            )
        dtype = compute_dtype(self.dtype)
        norm = functools.partial(nn.BatchNorm, not train, momentum=self.momentum, dtype=dtype)
        he_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")
        conv = functools.partial(conv2d, use_bias=False, dtype=dtype, kernel_init=he_normal)
        x = conv(self.width, 3 if self.small_stem else 7, 2, name="conv1")(images)
        x = nn.relu(norm(name="bn1")(x))
        if not self.small_stem:
            x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, count in enumerate(self.blocks):
            for index in range(count):
                width, stride = self.width * 2**stage, 2 if stage and not index else 1
                name = f"layer{stage + 1}_{index}"
                x = _Block(width, stride, self.bottleneck, conv, norm, name=name)(x)
        return x.astype(jnp.float32)


class _Block(nn.Module):
    """Equation 1, or Equation 2 where the shape changes."""

    width: int
    stride: int
    bottleneck: bool
    conv: Callable[..., nn.Module]
    norm: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: NHWC) -> FeatureMap:
        layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        if self.bottleneck:
            layers = [(self.width, 1, 1), layers[0], (4 * self.width, 1, 1)]
        y = x
        for number, layer in enumerate(layers, 1):
            y = self.conv(*layer, name=f"conv{number}")(nn.relu(y) if number > 1 else y)
            y = self.norm(name=f"bn{number}")(y)
        if x.shape != y.shape or self.stride != 1:
            x = self.conv(y.shape[-1], 1, self.stride, name="downsample_0")(x)
            x = self.norm(name="downsample_1")(x)
        return nn.relu(x + y)


def normalise(images: jax.Array) -> jax.Array:
    """Standardises [0, 1] pixels as is usual for ImageNet. Other channels get RGB's average."""
    if images.shape[-1] == 3:
        return (images - _MEAN) / _STD
    return (images - _MEAN.mean()) / _STD.mean()


@dataclasses.dataclass(frozen=True)
class BackboneDescription:
    """`image_shape` is what the network was trained on, which may be a part of each image."""

    network: nn.Module
    image_shape: Shape

    def features(self, variables: Params, images: jax.Array) -> jax.Array:
        """Returns the mean of the last feature map, for the centre of each uint8 NHWC image."""
        maps: Any = self.network.apply(variables, self._inputs(images))
        return maps.mean(axis=(1, 2))

    def calibrated(self, variables: Params, images: jax.Array) -> Params:
        """Returns the variables with BatchNorm's statistics taken from these images."""
        network = self.network.clone(momentum=0.0)
        _, statistics = network.apply(variables, self._inputs(images), True, mutable=STATISTICS)
        return {**variables, **statistics}

    def _inputs(self, images: jax.Array) -> jax.Array:
        height, width, _ = self.image_shape
        top, left = (images.shape[1] - height) // 2, (images.shape[2] - width) // 2
        return normalise(images[:, top : top + height, left : left + width] / 255)

    def to_json(self) -> Json:
        return description.as_record(self, TASK)


def read_weights(folder: epath.Path, step: int | None = None, ema: str | None = None) -> Params:
    """Returns a backbone's tensors as torchvision names them, from a run folder or an export."""
    tree = weights.read(folder, step, ema)
    if (folder / weights.FILENAME).exists():
        return traverse_util.flatten_dict(tree, sep=".")
    statistics = weights.read_collection(folder, step, STATISTICS)[weights.NETWORK]
    return for_torchvision({"params": tree, STATISTICS: statistics})


def for_torchvision(variables: Params) -> dict[str, np.ndarray]:
    """Returns a ResNet's variables as the state dict of torchvision's, less the classifier."""
    tensors = {}
    for (_, *layers, kind), value in traverse_util.flatten_dict(variables).items():
        layer, array = ".".join(layers).replace("_", "."), np.asarray(value)
        is_kernel = kind == "kernel"
        tensors[f"{layer}.{_TORCH_NAMES[kind]}"] = (
            array.transpose(3, 2, 0, 1) if is_kernel else array
        )
        if kind == "mean":
            tensors[f"{layer}.num_batches_tracked"] = np.zeros((), np.int64)
    return tensors


def card(record: Json, tree: Params) -> cards.Card:
    params = {key: value for key, value in tree.items() if key.endswith((".weight", ".bias"))}
    blocks = {"Blocks": ", ".join(map(str, record["network"]["blocks"]))}
    summary = "An image encoder, trained without labels by DetCon-B."
    facts = cards.common_facts(record, params) | blocks
    return cards.Card("image-feature-extraction", summary, facts, _TORCHVISION)
