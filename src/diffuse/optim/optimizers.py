"""Optimisers and schedules, put together from Optax."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import optax

from diffuse.nn.layers import compute_dtype
from diffuse.nn.protocol import Traits
from diffuse.optim import newton_schulz

_ADAM_RMS = 0.2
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
    dtype: str | None = None,
) -> optax.GradientTransformation:
    """Muon for the hidden matrices and kernels, and Adam for the rest, at one learning rate.

    The rest are vectors, and the network's `Traits.outer_layers`.
    Muon's updates are scaled to the size of Adam's (arXiv 2502.16982), so rates carry over between
    the two. Only Muon's weights decay. With `turbo`, Turbo-Muon's rescaling stands in for two of
    the five Newton-Schulz iterations. They run in `dtype`: by default, bfloat16 on an accelerator.
    """

    def group(path: jax.tree_util.KeyPath, weights: jax.Array) -> str:
        names = [key.key for key in path]
        outer = _OUTER_LAYERS.get({}).get(names[0] if names else "", Traits.outer_layers)
        return "adam" if weights.ndim < 2 or outer.intersection(names) else "muon"

    def orthogonalise(updates: optax.Updates, _: optax.Params) -> optax.Updates:
        return jax.tree.map(
            lambda x: x * (_ADAM_RMS * max(x.size // x.shape[-1], x.shape[-1]) ** 0.5),
            newton_schulz.orthogonalised(updates, turbo, compute_dtype(dtype)),
        )

    def as_matrices(updates: optax.Updates) -> optax.Updates:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), updates)

    # With no iterations, this is only the momentum. Optax would loop over each matrix on its own.
    nesterov = optax.contrib.scale_by_muon(
        ns_steps=0, beta=momentum, preconditioning="aol", weight_dimension_numbers=as_matrices
    )
    hidden = optax.chain(
        nesterov,
        optax.stateless(orthogonalise),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    rest = optax.adamw(learning_rate, b2=0.99, weight_decay=0.0, nesterov=True)
    return optax.partition(
        {"muon": hidden, "adam": rest}, lambda params: jax.tree.map_with_path(group, params)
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
