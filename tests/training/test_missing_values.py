"""NaN is left out of the loss, and never read as a number."""

import jax
import numpy as np
import pytest
from scipy import stats

import diffuse
from diffuse import diffusion, kinds, nn
from diffuse.models.missing import MissingValues
from diffuse.tasks import Generation

MEAN, COVARIANCE = np.array([0.0, 50.0]), np.array([[1.0, 2.85], [2.85, 9.0]])


def test_the_loss_is_the_mean_over_the_observed_values():
    task = Generation(
        nn.MLP(width=4, depth=1),
        diffusion.Process(parameterization=diffusion.Data()),
        image_shape=(3,),
        kind=kinds.Points(),
        missing=MissingValues(),
    )
    nan, keys = np.nan, dict.fromkeys(("params", "default", "dropout"), jax.random.key(0))
    data = np.float32([[1, 2, 3], [nan, 2, 4], [nan, nan, 5], [nan, nan, nan]])
    batch = {"latent": data, "label": np.zeros(4, "i4")}
    # A fresh network predicts 0.
    found, _ = jax.jit(task.init_with_output)(keys, batch)
    np.testing.assert_allclose(found["loss"], [14 / 3, 10, 25, 0], rtol=1e-6)


def test_places_that_never_had_a_value_are_stored_exactly():
    never = np.random.default_rng(0).random((5, 7, 3)) < 0.3
    np.testing.assert_array_equal(MissingValues.of(never).never_observed(never.shape), never)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Half of its second column is missing, and all of its third."""
    random = np.random.default_rng(0)
    rows = np.full((4000, 3), np.nan, "f4")
    rows[:, :2] = random.multivariate_normal(MEAN, COVARIANCE, len(rows), method="cholesky")
    rows[::2, 1] = np.nan
    overrides = {"num_train_steps": 600, "model.network.width": 32, "model.network.depth": 2}
    return diffuse.train("points", rows, tmp_path_factory.mktemp("run"), overrides | {"evals": {}})


def test_samples_follow_the_observed_values_and_keep_what_was_never_observed(model):
    samples = model.sample(2000, batch_size=2000)
    assert np.isnan(samples[:, 2]).all()
    np.testing.assert_allclose(samples[:, :2].mean(axis=0), MEAN, atol=0.3)
    # With the mean in each gap, the second variance would be 4.5.
    np.testing.assert_allclose(np.cov(samples[:, :2].T), COVARIANCE, rtol=0.15)


def test_an_edit_imputes_from_the_other_columns(model):
    rows = np.tile(np.float32([[1, np.nan, np.nan]]), (256, 1))
    filled = model.edit(rows, batch_size=256)
    assert (filled[:, 0] == 1).all()
    assert filled[:, 1].mean() == pytest.approx(52.85, abs=0.5)


def test_the_likelihood_is_that_of_the_observed_values(model):
    rows = np.float32([[0.5, 51, np.nan], [0.5, np.nan, np.nan]])
    found = model.log_likelihood(np.repeat(rows, 16, axis=0)).reshape(2, -1).mean(axis=1)
    wanted = stats.multivariate_normal(MEAN, COVARIANCE).logpdf([0.5, 51]), stats.norm.logpdf(0.5)
    np.testing.assert_allclose(found, wanted, atol=0.3)
