"""The `attention` part of accelerator.py: the kernel that networks get, against the plain form."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import diffuse
from benchmarks.common import timing
from benchmarks.speed.workloads import Row, row_or_error
from diffuse.nn.attention import dot_product_attention

# Both forms round to bfloat16's 8 bits several times, which leaves them about 0.005 apart.
TOLERANCE = 0.03
_QUEUED = 20


class Case(NamedTuple):
    """With `text`, the keys are that many padded tokens."""

    batch: int
    heads: int
    tokens: int
    head_size: int
    text: int = 0


CASES = [
    Case(128, 12, 256, 64),
    Case(32, 16, 256, 72),
    Case(16, 3, 49, 32),
    Case(128, 12, 256, 64, text=32),
    Case(128, 12, 256, 64, text=77),
]
TOY_CASES = [Case(4, 1, 16, 8), Case(4, 1, 16, 8, text=6)]


def compare(quick: bool) -> Iterator[Row]:
    diffuse.configure()
    for case in TOY_CASES if quick else CASES:
        yield row_or_error(_measure, 0 if quick else 0.1, **case._asdict())


def _measure(
    at_least: float, batch: int, heads: int, tokens: int, head_size: int, text: int
) -> Row:
    random, keys = np.random.default_rng(0), text or tokens
    inputs = [
        random.standard_normal((batch, length, heads, head_size), np.float32).astype(jnp.bfloat16)
        for length in (tokens, keys, keys, tokens)
    ]
    # Captions of every length, from one token to all.
    mask = np.arange(keys) <= np.arange(batch)[:, None] % keys if text else None
    inputs = jax.device_put([*inputs, mask])
    forms = {
        name: jax.jit(functools.partial(_both_ways, name == "plain")).lower(*inputs).compile()
        for name in ("chosen", "plain")
    }
    # Where cuDNN refuses a shape, networks get the plain form without a word.
    row: Row = {"is_fused": "fmha" in forms["chosen"].as_text()}
    found, wanted = (jax.device_get(form(*inputs)) for form in forms.values())
    errors = {
        f"{name}_error": _relative_error(*pair)
        for name, *pair in zip(("value", "dq", "dk", "dv"), found, wanted, strict=True)
    }
    if not all(error <= TOLERANCE for error in errors.values()):
        row["error"] = f"The two forms differ by more than {TOLERANCE}."

    def queue(form: Callable[..., object]) -> None:
        for _ in range(_QUEUED):
            last = form(*inputs)
        jax.block_until_ready(last)

    jobs = {name: functools.partial(queue, form) for name, form in forms.items()}
    chosen, plain = (1e3 * each / _QUEUED for each in timing.medians(jobs, 3, at_least).values())
    return row | errors | {"ms": chosen, "plain_ms": plain, "ratio": plain / chosen}


def _both_ways(
    is_plain: bool,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pull: jax.Array,
    mask: jax.Array | None,
) -> tuple[jax.Array, ...]:
    """Returns the values, and the gradients of `q`, `k` and `v`."""
    attend = functools.partial(dot_product_attention, mask=mask, forward_mode=is_plain)
    mixed, back = jax.vjp(attend, q, k, v)
    return mixed, *back(pull)


def _relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """That of the worst head, so that no single fault is averaged away."""
    found, wanted = (x.astype(np.float32) for x in (found, wanted))
    sizes, errors = (np.linalg.norm(x, axis=(1, 3)) for x in (wanted, found - wanted))
    return float((errors / np.maximum(sizes, sizes.mean())).max())
