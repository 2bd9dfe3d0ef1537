"""A network that gives features: its `model.json`, its inputs, and its weights for PyTorch."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from flax import traverse_util

from diffuse.diffusion.codecs import Shape
from diffuse.models import cards, description, weights
from diffuse.utils.trees import Json, Params

TASK = "representation"
STATISTICS = "batch_stats"
"""The Flax collection of BatchNorm's running statistics."""
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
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


def normalise(images: jax.Array) -> jax.Array:
    """Standardises [0, 1] pixels as is usual for ImageNet. Other channels get RGB's average."""
    if images.shape[-1] == 3:
        return (images - _MEAN) / _DEVIATION
    return (images - _MEAN.mean()) / _DEVIATION.mean()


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
        _, found = network.apply(variables, self._inputs(images), True, mutable=STATISTICS)
        return {**variables, **found}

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
