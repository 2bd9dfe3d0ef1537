"""Stored runs resume on the bits that finishing a batch has always given."""

import jax
import numpy as np
import pytest

from diffuse.diffusion.codecs import Standardised
from diffuse.training import encoding


@pytest.mark.parametrize("shape", [(4, 6, 6, 3), (4, 9, 1), (4, 5)])
def test_floats_are_standardised_as_the_compiled_codec_does(shape):
    random = np.random.default_rng(0)
    images = random.normal(280, 7, shape).astype(np.float32)
    codec = Standardised(*map(tuple, random.uniform(0.1, 300, (2, shape[-1])).tolist()))
    batch = encoding.Encoding(codec, None).finish({"image": images, "label": np.zeros(4)}, 0, 0)
    np.testing.assert_array_equal(batch["latent"], jax.jit(codec.normalise)(images), strict=True)


def test_each_example_keeps_one_generator_that_follows_from_its_row():
    randoms = encoding._Randoms(3, seed=5, step=7, first_row=6, stream=1)
    expected = [np.random.default_rng([5, 7, row, 3]).random(2) for row in (6, 7, 8)]
    draws = [[random.random() for random in randoms] for _ in range(2)]
    np.testing.assert_array_equal(np.transpose(draws), expected)
