"""The Inception network of 2015-12-05 that defines FID, read from pytorch-fid's weight file."""

import functools
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.pretrained import resizing
from diffuse.utils.trees import Params

# For each convention: its resize, then the shift and divisor that bring bytes near [-1, 1].
CONVENTIONS = {"adm": (resizing.corner_linear, 128.0), "pytorch-fid": (resizing.linear, 127.5)}
WIDTH = 2048
_SIZE = 299
_NORM_EPS = 1e-3
_SPATIAL_CHANNELS = 7


def _chain(name: str, length: int) -> tuple[str, ...]:
    return tuple(f"{name}_{position}" for position in range(1, length + 1))


# A block concatenates its branches. A branch is a chain of steps, and a step is a pool, a unit,
# or two units side by side (`a+b`).
_Block = tuple[tuple[str, ...], ...]
_AVERAGED = ("average", "branch_pool")
_GRID_35: _Block = (("branch1x1",), _chain("branch5x5", 2), _chain("branch3x3dbl", 3), _AVERAGED)
_GRID_17: _Block = (("branch1x1",), _chain("branch7x7", 3), _chain("branch7x7dbl", 5), _AVERAGED)
_GRID_8: _Block = (
    ("branch1x1",),
    ("branch3x3_1", "branch3x3_2a+branch3x3_2b"),
    (*_chain("branch3x3dbl", 2), "branch3x3dbl_3a+branch3x3dbl_3b"),
)
_BLOCKS: dict[str, _Block] = {
    **dict.fromkeys(["Mixed_5b", "Mixed_5c", "Mixed_5d"], _GRID_35),
    "Mixed_6a": (("branch3x3",), _chain("branch3x3dbl", 3), ("max",)),
    **dict.fromkeys(["Mixed_6b", "Mixed_6c", "Mixed_6d", "Mixed_6e"], _GRID_17),
    "Mixed_7a": (_chain("branch3x3", 2), _chain("branch7x7x3", 4), ("max",)),
    "Mixed_7b": (*_GRID_8, _AVERAGED),
    "Mixed_7c": (*_GRID_8, ("max", "branch_pool")),
}
# In these blocks the last step of each branch halves the grid.
_REDUCING = ("Mixed_6a", "Mixed_7a")


def arrange(tensors: Mapping[str, np.ndarray]) -> Params:
    """Folds each batch norm into its convolution. Raises `KeyError` for another network's file."""
    weights: Params = {}
    for name in tensors:
        if unit := re.fullmatch(r"((?:Conv2d|Mixed)_.+)\.conv\.weight", str(name)):
            gain, bias, mean, variance = (
                tensors[f"{unit[1]}.bn.{field}"].astype(np.float32)
                for field in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gain / np.sqrt(variance + _NORM_EPS)
            weights[unit[1]] = tensors[name].transpose(2, 3, 1, 0) * scale, bias - mean * scale
    if "fc.weight" in tensors:
        weights["classifier"] = tensors["fc.weight"].T.astype(np.float32)
    jax.eval_shape(_trunk, weights, jax.ShapeDtypeStruct((1, _SIZE, _SIZE, 3), np.float32))
    return weights


@functools.partial(jax.jit, static_argnames="convention")
def prepare(images: jax.Array, convention: str) -> jax.Array:
    """Turns uint8 NHWC images, grey or colour, into the network's input."""
    rule, middle = CONVENTIONS[convention]
    x = resizing.resize(images.astype(jnp.float32), _SIZE, rule) / middle - 1
    return jnp.broadcast_to(x, (*x.shape[:-1], 3))


@jax.jit
def forward(weights: Params, x: jax.Array) -> dict[str, jax.Array]:
    """Returns `pooled` features, sFID's `spatial` ones, and `logits` if there is a classifier."""
    outputs = _trunk(weights, x)
    if "classifier" in weights:
        # The Inception Score is defined without the classifier's bias.
        outputs["logits"] = outputs["pooled"] @ weights["classifier"]
    return outputs


def _trunk(weights: Params, x: jax.Array) -> dict[str, jax.Array]:
    x = _unit(x, weights["Conv2d_1a_3x3"], 2, "VALID")
    x = _unit(x, weights["Conv2d_2a_3x3"], 1, "VALID")
    x = _max_pool(_unit(x, weights["Conv2d_2b_3x3"], 1, "SAME"), 2, "VALID")
    x = _unit(x, weights["Conv2d_3b_1x1"], 1, "VALID")
    x = _max_pool(_unit(x, weights["Conv2d_4a_3x3"], 1, "VALID"), 2, "VALID")
    for block, branches in _BLOCKS.items():
        x = jnp.concatenate([_branch(x, weights, block, steps) for steps in branches], axis=-1)
        if block == "Mixed_6d":
            spatial = x[..., :_SPATIAL_CHANNELS].reshape(len(x), -1)
    return {"pooled": x.mean(axis=(1, 2)), "spatial": spatial}


def _branch(x: jax.Array, weights: Params, block: str, steps: tuple[str, ...]) -> jax.Array:
    for step in steps:
        reduces = block in _REDUCING and step == steps[-1]
        stride, padding = (2, "VALID") if reduces else (1, "SAME")
        if step == "max":
            x = _max_pool(x, stride, padding)
        elif step == "average":
            x = _average_pool(x)
        else:
            units = [weights[f"{block}.{name}"] for name in step.split("+")]
            x = jnp.concatenate([_unit(x, unit, stride, padding) for unit in units], axis=-1)
    return x


def _unit(x: jax.Array, unit: tuple[jax.Array, jax.Array], stride: int, padding: str) -> jax.Array:
    kernel, bias = unit
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)
    return jax.nn.relu(x + bias)


def _max_pool(x: jax.Array, stride: int, padding: str) -> jax.Array:
    strides = (1, stride, stride, 1)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), strides, padding)


def _average_pool(x: jax.Array) -> jax.Array:
    sums = jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")
    # Padding is left out of the divisor.
    along_side = np.convolve(np.ones(x.shape[1], np.float32), np.ones(3, np.float32), "same")
    return sums / np.outer(along_side, along_side)[..., None]
