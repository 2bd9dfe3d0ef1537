"""Random inputs for attention, and what it must give for them, in NumPy's float64."""

import jax
import numpy as np


def inputs(batch, tokens, keys, heads=3, size=8, masked=False, dtype="float32"):
    """Returns q, k, v, the output's gradient and a mask, whose gaps lie anywhere."""
    random = np.random.default_rng(0)
    shapes = ((batch, length, heads, size) for length in (tokens, keys, keys, tokens))
    arrays = [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]
    lengths = np.linspace(1, keys, batch).round()
    mask = random.permuted(np.arange(keys) < lengths[:, None], axis=1)
    return *arrays, mask if masked else None


def both_ways(attend):
    """Returns a new function of those inputs, which gives the values and the three gradients."""

    def run(q, k, v, pull, mask):
        out, back = jax.vjp(lambda *qkv: attend(*qkv, mask=mask), q, k, v)
        return out, *back(pull)

    return run


def exact(q, k, v, pull, mask):
    q, k, v, pull = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, pull))
    scale = q.shape[-1] ** -0.5
    weights = np.exp(scale * q @ k.mT) * (1 if mask is None else np.asarray(mask)[:, None, None])
    weights /= weights.sum(axis=-1, keepdims=True)
    d_weights = pull @ v.mT
    d_logits = scale * weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True))
    results = weights @ v, d_logits @ k, d_logits.mT @ q, weights.mT @ pull
    return [x.swapaxes(1, 2) for x in results]


def assert_exact(function, given):
    for found, wanted in zip(function(*given), exact(*given), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)
