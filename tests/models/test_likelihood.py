"""Likelihoods against the exact density of Gaussian data."""

import re

import flax.linen as nn
import gaussian
import jax
import numpy as np
import pytest
from gaussian import MEANS, SHAPE

import diffuse
from diffuse import conditions, pixels
from diffuse.models import inference, likelihood
from diffuse.models.description import Description
from diffuse.nn import DiT


def repeated(model, images, *arguments, **inputs):
    """Averages the probes' and the dequantisation's noise away."""
    found = model.log_likelihood(
        np.tile(images, (1000, 1, 1, 1)), *arguments, batch_size=4000, **inputs
    )
    return found.reshape(1000, -1).mean(axis=0)


@pytest.mark.parametrize("name", gaussian.PROCESSES)
def test_each_images_density_is_exact_in_the_datas_own_units(name):
    x, model = gaussian.draws(4), gaussian.float_model(name, mean=300.0, std=50.0)
    exact = gaussian.log_density(x, MEANS[[0, 1, 0, 1]]) - 16 * np.log(50)
    np.testing.assert_allclose(repeated(model, 300 + 50 * x, ["a", "b"]), exact, atol=0.1)


def test_the_density_follows_each_images_vector():
    model = gaussian.float_model(conditions=(conditions.Vector(mean=(1.0,), std=(2.0,)),))
    found = repeated(model, x := gaussian.draws(2), vectors=[[2.0], [0.0]])
    np.testing.assert_allclose(found, gaussian.log_density(x, [0.5, -0.5]), atol=0.1)


@pytest.mark.parametrize("margin", [0.0, 0.15])
def test_bytes_get_the_mass_of_their_bins(margin):
    images = pixels.to_bytes(gaussian.draws(2))
    images[0] = np.maximum(images[0] // 4, 1) * (np.arange(4) > 0)[:, None]  # A black column.
    centres = images / 127.5 - 1 - margin * (images == 0)
    exact = gaussian.log_density(centres) + 16 * np.log(2 / 255)
    np.testing.assert_allclose(
        repeated(gaussian.model(pixel_margin=margin), images), exact, atol=0.15
    )


def test_an_images_value_depends_on_its_place_and_the_seed_but_not_on_the_batch():
    model, x = gaussian.float_model(), gaussian.draws(3)
    found = model.log_likelihood(x)
    np.testing.assert_allclose(model.log_likelihood(x, batch_size=2), found, atol=1e-3)
    assert 0 < np.abs(model.log_likelihood(x, seed=1) - found).max() < 2


class Wrapper(nn.Module):
    inner: nn.Module
    rounds: bool = False
    num_classes: int = 0

    def __call__(self, x, *others, train=False):
        return self.inner(x.astype("bfloat16").astype(x.dtype) if self.rounds else x, *others)


def test_measurements_are_in_float32_at_full_precision_whatever_the_network_has():
    def model(dtype, **options):
        network = Wrapper(DiT(patch=2, width=8, depth=1, heads=1, dtype=dtype), **options)
        described = Description(network, diffuse.diffusion.Process(), SHAPE)
        shapes, random = (
            jax.eval_shape(described.init_params, jax.random.key(0)),
            np.random.default_rng(0),
        )
        return diffuse.Model(
            described, jax.tree.map(lambda p: random.normal(0, 0.2, p.shape).astype("f"), shapes)
        )

    rough, x = model("bfloat16"), gaussian.draws(1)
    rows, labels = np.zeros(1, np.uint32), np.zeros(1, np.int32)
    grid, heun = (np.zeros(9, "f"), 8), diffuse.diffusion.Heun()
    described, params, t = rough.description, rough.params, np.ones(1, "f")
    for traced in (
        likelihood._log_density.trace(described, params, *grid, rows[0], rows, labels, x),
        inference._invert.trace(described, heun, params, (), *grid, rows, labels, x),
        inference._predict_data.trace(described, params, (), x, t, labels),
    ):
        text = traced.lower().as_text()
        products = re.findall(r"stablehlo.dot_general.*", text)
        assert "bf16" not in text and products and all("HIGHEST" in line for line in products)
    with pytest.raises(diffuse.UserError, match="computes in 16 bits"):
        model("float32", rounds=True).log_likelihood(pixels.to_bytes(x))


class Latents(diffuse.diffusion.Pixels):
    pass


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (gaussian.model(codec=Latents()), "autoencoder's latents"),
        (gaussian.model(solver="flow_map"), "few-step"),
        (
            gaussian.model(conditions=(conditions.KnownPixels(shape=SHAPE),)),
            "conditioned on a part",
        ),
        (gaussian.float_model(mean=3.0, std=3e-6), "constant in training"),
        (gaussian.model(), "Give uint8"),
        (gaussian.float_model(), "Example 1, counted from 0, has no value"),
    ],
)
def test_it_refuses_what_has_no_density(model, message):
    with pytest.raises(diffuse.UserError, match=message):
        model.log_likelihood(gaussian.draws(2) * np.reshape([1, np.nan], (2, 1, 1, 1)))
