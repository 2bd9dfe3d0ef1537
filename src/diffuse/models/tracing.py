"""Turns a user's JAX function into a pytree, whose leaves are the arrays that it closes over.

Those are then arguments of the compiled sampler, and not constants in it. Functions that compute
the same from their arrays share a compilation, even if each is a new lambda.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from diffuse.nn.attention import in_forward_mode


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    digest: str


class Traced(flax.struct.PyTreeNode):
    """It takes a batch of any size, and sees each example alone."""

    program: _Program = flax.struct.field(pytree_node=False)
    arrays: list[Any]

    def __call__(self, x: jax.Array) -> jax.Array:
        return _mapped(self.program.jaxpr, self.arrays, x)


def trace(function: Callable[[jax.Array], jax.Array], shape: tuple[int, ...]) -> Traced:
    """Traces a function from a batch of examples of this shape to floats, and its gradient."""

    def with_gradient(arrays: list[Any], x: jax.Array) -> Any:
        values, pull_back = jax.vjp(lambda x: _mapped(closed.jaxpr, arrays, x), x)
        return jax.vjp(pull_back, values)[1]((x,)), pull_back(values), values

    one = jax.ShapeDtypeStruct((1, *shape), jnp.float32)
    with in_forward_mode():
        closed = jax.make_jaxpr(lambda x: function(x).reshape(-1))(one)
    arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts]
    # Custom derivatives are in no program until it is differentiated.
    whole = jax.make_jaxpr(with_gradient)(arrays, one)
    digest = hashlib.sha256(str(whole).encode())
    for constant in _constants(whole):
        is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return Traced(_Program(closed.jaxpr, digest.hexdigest()), arrays)


def without_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` would keep what its function closes over as constants."""
    is_jitted = isinstance(function, jax.stages.Wrapped)
    return getattr(function, "__wrapped__", function) if is_jitted else function


def _mapped(jaxpr: core.Jaxpr, arrays: list[Any], x: jax.Array) -> jax.Array:
    return jax.vmap(lambda one: jax.core.eval_jaxpr(jaxpr, arrays, one[None])[0])(x)


def _constants(program: Any) -> Iterator[Any]:
    """Yields the arrays within a program, which its text leaves out."""
    yield from getattr(program, "consts", ())
    for step in program.eqns:
        for inner in jax.tree.leaves(list(step.params.values())):
            if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                yield from _constants(inner)
