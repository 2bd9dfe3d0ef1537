"""Optimisers and schedules, put together from Optax."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import optax

from diffuse.nn.protocol import Traits

_OUTER_LAYERS: contextvars.ContextVar[Mapping[str, frozenset[str]]] = contextvars.ContextVar(
    "outer"
)


@contextlib.contextmanager
def with_outer_layers(outer_layers: Mapping[str, frozenset[str]]) -> Iterator[None]:
    """Gives Muon the `Traits.outer_layers` of each top-level part of the weights.

    Optax has no argument for it that reaches `init`, or passes through every wrapper.
    """
    earlier = _OUTER_LAYERS.set(outer_layers)
    try:
        yield
    finally:
        _OUTER_LAYERS.reset(earlier)


def muon(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    turbo: bool = False,
) -> optax.GradientTransformation:
    """Muon for the hidden matrices and kernels, and Adam for the rest, at one learning rate.

    The rest are vectors, and the network's `Traits.outer_layers`.
    Muon's updates are scaled to the size of Adam's (arXiv 2502.16982), so rates carry over between
    the two. Only Muon's weights decay. With `turbo`, Turbo-Muon's rescaling stands in for two of
    the five Newton-Schulz iterations.
    """

    def layout(
        path: jax.tree_util.KeyPath, weights: jax.Array
    ) -> optax.contrib.MuonDimensionNumbers | None:
        names = [key.key for key in path]
        outer = _OUTER_LAYERS.get({}).get(names[0] if names else "", Traits.outer_layers)
        if weights.ndim < 2 or outer.intersection(names):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(weights.ndim - 1)), weights.ndim - 1)

    return optax.contrib.muon(
        learning_rate,
        ns_steps=3 if turbo else 5,
        preconditioning="aol" if turbo else "frobenius",
        beta=momentum,
        weight_decay=weight_decay,
        adam_b2=0.99,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(layout, params),
    )


def lars(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: float = 1.5e-6,
    momentum: float = 0.9,
    trust: float = 0.001,
) -> optax.GradientTransformation:
    """LARS (arXiv 1708.03888): each gradient is scaled to `trust` times the norm of its weights.

    As in BYOL, biases and gains get plain SGD with momentum. The rate multiplies the momentum,
    where `optax.lars` multiplies what goes into it.
    """

    def is_matrix(params: optax.Params) -> optax.Params:
        return jax.tree.map(lambda weights: weights.ndim > 1, params)

    return optax.chain(
        optax.add_decayed_weights(weight_decay, is_matrix),
        optax.masked(optax.scale_by_trust_ratio(trust_coefficient=trust), is_matrix),
        optax.sgd(learning_rate, momentum),
    )


def trapezoid(
    peak: float, steps: int, warm_up: float = 0.03, cool_down: float = 0.6
) -> optax.Schedule:
    """Rises to `peak`, holds, and falls to 0. The two slopes last these fractions of `steps`."""

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        rising = (step + 1) / max(warm_up * steps, 1)
        falling = (steps - step) / max(cool_down * steps, 1)
        return peak * jnp.clip(jnp.minimum(rising, falling), 0, 1)

    return schedule


def inverse_root(peak: float, warm_up_steps: int, decay_from: int | None = None) -> optax.Schedule:
    """EDM's linear warm-up. Given `decay_from`, it then falls as 1/√step (EDM2, Equation 67)."""

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        rate = peak * jnp.minimum((step + 1) / max(warm_up_steps, 1), 1)
        return rate / jnp.sqrt(jnp.maximum(step / decay_from, 1)) if decay_from else rate

    return schedule
