"""Low-rank adapters (LoRA, arXiv 2106.09685) on the weights of any network.

Adapters are a tree with the network's own paths. At a path lie either the two factors of a change
to that weight, or a whole array to add to it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import PRNGKeyArray

from diffuse.utils.trees import Params

_DOWN, _UP = "lora_down", "lora_up"


def factors(key: PRNGKeyArray, shape: tuple[int, ...], rank: int) -> Params:
    """Returns a change of zero (Section 4.1). All axes but the last are inputs, as in a kernel."""
    *inputs, outputs = shape
    rank = min(rank, math.prod(inputs), outputs)
    down = jax.random.normal(key, (*inputs, rank)) / math.sqrt(math.prod(inputs))
    return {_DOWN: down, _UP: jnp.zeros((rank, outputs))}


def merged(weights: Params, adapters: Params, *, but_kernels: bool = False) -> Params:
    """Returns W + down·up. An adapter with no weight under it is the weight itself.

    With `but_kernels`, a kernel's factors are put beside it, for `on_the_side`.
    """
    flat = traverse_util.flatten_dict(weights)
    for path, change in by_path(adapters).items():
        if not isinstance(change, Mapping):
            flat[path] = flat.get(path, 0) + change
        elif but_kernels and path[-1] == "kernel":
            flat |= {(*path[:-1], name): factor for name, factor in change.items()}
        else:
            down, up = change[_DOWN], change[_UP]
            flat[path] = flat[path] + (down.reshape(-1, len(up)) @ up).reshape(flat[path].shape)
    return traverse_util.unflatten_dict(flat)


def by_path(adapters: Params) -> dict[tuple[str, ...], Any]:
    return traverse_util.flatten_dict(adapters, is_leaf=lambda _, node: _DOWN in node)


def on_the_side(
    call: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext
) -> Any:
    """A Flax interceptor that computes x·W + (x·down)·up, so that W needs no gradient.

    The factors lie among the weights, so they pass through `scan`, `remat` and `jit` with them.
    """
    output, layer = call(*args, **kwargs), context.module
    if context.method_name != "__call__" or not layer.has_variable("params", _DOWN):
        return output
    down: jax.Array = layer.get_variable("params", _DOWN)
    up: jax.Array = layer.get_variable("params", _UP)
    narrow = layer.clone(parent=None, name=None, features=len(up))
    params = {"kernel": down, "bias": jnp.zeros(len(up))}
    low: Any = narrow.apply({"params": params}, *args, **kwargs)
    return output + (low.reshape(-1, len(up)) @ up.astype(low.dtype)).reshape(output.shape)
