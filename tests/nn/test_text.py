"""Attention to a caption's tokens, in both networks."""

import jax
import numpy as np
import pytest

from diffuse.nn import DiT, UNet

RANDOM = np.random.default_rng(0)
X, TIME = RANDOM.normal(size=(3, 4, 4, 2)).astype("f4"), np.full(3, 0.4, "f4")
LENGTHS = np.array([5, 2, 0])
NETWORKS = {
    "dit": DiT(patch=2, width=8, depth=2, heads=2, text_depth=1, scan=True, remat=True),
    "unet": UNet(8, (1, 1), 1, (1,), text_depth=1, remat=True),
}


def captions(length, padding=0.0):
    present = (np.arange(length) < LENGTHS[:, None])[..., None]
    tokens = np.random.default_rng(1).normal(size=(9, 3, 6)).swapaxes(0, 1)[:, :length]
    return np.concatenate([np.where(present, tokens, padding), present], -1).astype("f4")


@pytest.fixture(scope="module", params=NETWORKS)
def predict(request):
    network = NETWORKS[request.param]
    shapes = jax.eval_shape(network.init, jax.random.key(0), X, TIME, {"text": captions(5)})
    weights = jax.tree.map(lambda s: RANDOM.normal(0, 0.3, s.shape).astype("f4"), shapes)
    return jax.jit(lambda labels: network.apply(weights, X, TIME, labels).prediction)


def test_neither_the_amount_of_padding_nor_its_content_matters(predict):
    padded = predict({"text": captions(9, padding=np.nan)})
    np.testing.assert_allclose(padded, predict({"text": captions(5)}), atol=1e-5)


def test_a_token_changes_its_own_example_alone(predict):
    changed = captions(5)
    changed[1, 1, :3] += 1
    moved = np.abs(predict({"text": changed}) - predict({"text": captions(5)})).max((1, 2, 3))
    assert moved[1] > 1e-3 and moved[0] == moved[2] == 0


def test_the_empty_caption_adds_nothing_to_the_network_without_text(predict):
    with_text, without = predict({"text": captions(5)}), predict(np.zeros(3, "i4"))
    np.testing.assert_allclose(with_text[2], without[2], atol=1e-5)
