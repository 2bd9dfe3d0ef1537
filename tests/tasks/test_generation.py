"""What the generative task makes of a batch."""

import numpy as np
import pytest

from diffuse import UserError, nn, pixels
from diffuse.tasks import Generation

EVERY_VALUE = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)


def task(**fields):
    return Generation(nn.DiT(width=8, depth=1, heads=1), image_shape=(16, 16, 1), **fields)


def test_a_margin_moves_only_black_and_white_and_loses_no_value():
    data = task(pixel_margin=0.15).examples({"image": EVERY_VALUE, "label": None}).data
    wanted = np.linspace(-1, 1, 256)
    wanted[[0, -1]] = -1.15, 1.15
    np.testing.assert_allclose(data.ravel(), wanted, atol=1e-6)
    np.testing.assert_array_equal(pixels.to_bytes(data), EVERY_VALUE)
    assert pixels.to_bytes(data.ravel()[[0, -1]] + [0.14, -0.14]).tolist() == [0, 255]


def test_a_margin_leaves_latents_alone():
    latents = np.float32([0, 255, -1, 1])
    data = task(pixel_margin=0.15).examples({"latent": latents, "label": None}).data
    np.testing.assert_array_equal(data, latents)


@pytest.mark.parametrize("margin", [-0.1, 15, float("nan")])
def test_a_margin_out_of_range_is_refused(margin):
    with pytest.raises(UserError, match="from 0 to 1"):
        task(pixel_margin=margin).check()
