"""Matmuls with bfloat16 inputs: their values, their derivatives, and which runs use them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny

from diffuse import migrations
from diffuse.nn.cpu import matmul
from diffuse.runs import checkpoints, metrics

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def rounded(x):
    return np.asarray(x).astype(jnp.bfloat16).astype(np.float64)


def close(found, wanted):
    # Rounding an input moves a result a hundred times as far.
    np.testing.assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(("inputs", "outputs"), [(33, 70), (70, 33)])
def test_the_product_and_its_gradients_round_their_inputs_and_nothing_else(inputs, outputs):
    x, w, g = normal(257, inputs), normal(inputs, outputs), normal(257, outputs)

    @jax.jit
    def with_gradients(x, w):
        y, backward = jax.vjp(matmul.matmul, x, w)
        return y, *backward(g)

    plain = with_gradients(x, w)
    with matmul.in_bfloat16():
        found = with_gradients(x, w)
    for values, (x_, w_, g_) in ((plain, (x, w, g)), (found, map(rounded, (x, w, g)))):
        for pair in zip(values, (x_ @ w_, g_ @ w_.T, x_.T @ g_), strict=True):
            close(*pair)


def test_it_works_in_forward_mode_under_vmap_and_twice_over():
    x, w, change = normal(2, 256, 32), normal(32, 32), normal(32, 32)

    def penalty(x, w):
        gradients = jax.grad(lambda *each: jnp.sin(matmul.matmul(*each) / 9).sum(), (0, 1))(x, w)
        return sum((gradient**2).sum() for gradient in gradients)

    second = jax.jit(jax.grad(penalty, (0, 1)))
    exact = second(x[0], w)
    with matmul.in_bfloat16():
        close(jax.vmap(matmul.matmul, (0, None))(x, w), rounded(x) @ rounded(w))
        _, rate = jax.jvp(lambda w: matmul.matmul(x[0], w), (w,), (change,))
        close(rate, rounded(x[0]) @ rounded(change))
        for found, wanted in zip(second(x[0], w), exact, strict=True):
            assert 1e-4 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 2e-2


def test_small_products_stay_exact():
    x, w = normal(16, 64), normal(64, 64)
    with matmul.in_bfloat16():
        close(matmul.matmul(x, w), x @ w)


def test_a_new_run_uses_the_units_and_a_resumed_one_keeps_its_precision(tmp_path, monkeypatch):
    def trainer(run, has_units, **overrides):
        monkeypatch.setattr("diffuse.training.trainer.has_bfloat16_units", lambda: has_units)
        sizes = {"model.network.width": 32, "aux.batch_size": 64, "evals": {}}
        return tiny.trainer(tmp_path / run, sizes | overrides)

    for run, has_units in (("rounded", True), ("exact", False)):
        trainer(run, has_units, stop_after_steps=4).train()
        assert trainer(run, not has_units).bfloat16_products is has_units
    found, wanted = (metrics.read(tmp_path / run)[-1]["grad_norm"] for run in ("rounded", "exact"))
    assert found != wanted and found == pytest.approx(wanted, rel=0.02)
    assert not trainer("new", True, **{"model.network.dtype": "float32"}).bfloat16_products

    contents = checkpoints.contents(checkpoints.checkpoint_folder(tmp_path / "rounded", 4))
    earlier = json.loads(json.dumps(contents).replace("bfloat16_products", "unknown"))
    earlier = migrations.checkpoint(earlier | {"format_version": 2})
    monkeypatch.setattr(checkpoints, "newest_contents", lambda run: earlier)
    assert not trainer("rounded", True).bfloat16_products
