"""Runs many blocks of one shape, and traces only one.

Each block keeps its own weights under its own name, so a checkpoint does not depend on whether
the blocks were scanned.
"""

import functools
from collections.abc import Sequence
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from diffuse.nn.cpu_kernels import with_stored_gradient
from diffuse.nn.mesh import is_one_cpu, kept_by_example
from diffuse.nn.shapes import Modulation, Tokens
from diffuse.nn.text import Context
from diffuse.utils.trees import Params


def block_weights(
    owner: nn.Module, block: nn.Module, names: Sequence[str], *inputs: jax.Array | Context | None
) -> list[Params]:
    """Returns the weights that `owner` holds under these names, and at first creates them."""
    if owner.is_initializing():
        keys = jax.random.split(owner.make_rng("params"), len(names))
        stacked = jax.vmap(lambda key: block.init(key, *inputs)["params"])(keys)
        for index, name in enumerate(names):
            owner.put_variable("params", name, jax.tree.map(lambda x, i=index: x[i], stacked))
    return [owner.get_variable("params", name) for name in names]


def run_blocks(
    block: nn.Module,
    weights: Sequence[Params],
    tokens: Tokens,
    condition: Modulation,
    context: Context | None,
    *,
    scan: bool,
    remat: bool,
) -> list[Tokens]:
    """Returns the tokens after each block."""

    def advance(tokens: Tokens, params: Params) -> tuple[Tokens, Tokens]:
        apply = functools.partial(_apply, block)
        if remat:
            apply = jax.checkpoint(apply, prevent_cse=not scan)  # type: ignore[assignment]
        # In a loop over split weights, the partitioner would otherwise split the tokens' width.
        keep = kept_by_example if scan else lambda tokens: tokens
        tokens = keep(apply(params, keep(tokens), condition, context))
        return tokens, tokens

    if scan:
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *weights)
        last, after_each = jax.lax.scan(advance, tokens, stacked)
        # If only the last is used, the compiler does not store the others.
        return [*after_each[:-1], last]
    outputs = []
    for params in weights:
        tokens, _ = advance(tokens, params)
        tokens = with_stored_gradient(tokens) if is_one_cpu() else tokens
        outputs.append(tokens)
    return outputs


@functools.partial(jax.jit, static_argnums=0)
def _apply(
    block: nn.Module, params: Params, tokens: Tokens, condition: Modulation, context: Context | None
) -> Tokens:
    return cast(jax.Array, block.apply({"params": params}, tokens, condition, context))
