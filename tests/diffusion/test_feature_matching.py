"""The distance between running moments, on features whose moments are known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from diffuse import UserError, diffusion, nn

# Its columns have mean 0 and variance 1, and are uncorrelated.
UNIT = jnp.array([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])


def distance(drawn, real):
    return diffusion.FeatureMatching().distance({"f": drawn}, {"f": real}, {})[0]


@pytest.mark.parametrize(
    ("drawn", "square"),
    [
        (UNIT[::-1], 0),
        (UNIT + jnp.array([0.5, 0]), 0.5**2 / 1.01 / 2),
        (2 * UNIT, (3 / (2.5 * 1.01)) ** 2 / 4),
        (UNIT[:, :1] * jnp.ones(2), 0.5 * (1 / 1.51**2 + 1 / 0.51**2) / 4),
    ],
    ids=["equal", "shifted", "wider", "correlated"],
)
def test_the_distance_has_its_closed_form_in_any_units(drawn, square):
    for scale in (1, 30):
        found = distance(scale * (drawn + 1), scale * (UNIT + 1))
        assert found == pytest.approx(np.sqrt(square + 1e-3), rel=1e-3)


def test_features_that_never_vary_have_a_finite_gradient():
    value, gradient = jax.value_and_grad(distance)(jnp.ones((1, 3)), jnp.ones((1, 3)))
    assert value == pytest.approx(1e-3**0.5) and not gradient.any()


def test_running_moments_count_each_earlier_batch_by_its_age():
    matching = diffusion.FeatureMatching(decay=0.5)
    _, running = matching.distance({"f": UNIT + 3}, {"f": UNIT}, {})
    _, running = matching.distance({"f": 2 * UNIT}, {"f": UNIT}, running)
    found, _ = matching.distance({"f": UNIT - 9}, {"f": UNIT}, running)
    wanted = distance(jnp.vstack([UNIT + 3, 2 * UNIT, 2 * UNIT]), UNIT)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_batches_of_fewer_rows_than_features_teach_the_mean_and_covariance():
    matching, optimizer = diffusion.FeatureMatching(decay=0.9), optax.sgd(0.01)
    wanted = jnp.array([[1.0, 0.5, 0.0], [0.0, 0.8, -0.6], [0.0, 0.0, 0.7]]), jnp.array([1, 0, -1])

    def features(matrix, mean, key):
        return {"f": jax.random.normal(key, (2, 3)) @ matrix + mean}

    def update(state, keys):
        def loss(params):
            return matching.distance(
                features(*params, keys[0]), features(*wanted, keys[1]), state[1]
            )

        gradient, running = jax.grad(loss, has_aux=True)(state[0])
        params = optax.apply_updates(state[0], optimizer.update(gradient, optimizer.init(None))[0])
        return (params, running), (params[0].T @ params[0], params[1])

    start = (0.2 * jnp.eye(3), jnp.zeros(3)), {"f": jnp.zeros((2, 4, 4))}
    _, path = jax.lax.scan(update, start, jax.random.split(jax.random.key(0), (8000, 2)))
    covariance, mean = (each[2000:].mean(axis=0) for each in path)
    np.testing.assert_allclose(covariance, wanted[0].T @ wanted[0], atol=0.15)
    np.testing.assert_allclose(mean, wanted[1], atol=0.05)


def test_features_are_three_evenly_spaced_layers_of_the_clean_image_at_unit_size():
    def network(x, time, labels, span):
        pair = [jnp.concatenate([x, 0 * x + time[0] * layer], -1) for layer in range(1, 13)]
        return diffusion.Output(x, hidden=tuple(pair))

    x = jnp.array([1.0, -1.0]).reshape(1, 1, 2, 1) / 3
    found = diffusion.FeatureMatching().features(network, diffusion.Process(), x, jnp.zeros(1, int))
    assert set(found) == {f"{kind}_{n}" for kind in ("tokens", "pooled") for n in (4, 8, 12)}
    np.testing.assert_allclose(found["tokens_4"] / 2**0.5, [[0.6, 0.8], [-0.6, 0.8]], atol=1e-6)
    np.testing.assert_allclose(found["pooled_4"] / 2**0.5, [[0, 0.8]], atol=1e-6)


def test_a_unet_gives_each_level_of_its_encoder():
    network = nn.UNet(width=8, multipliers=(1, 2), blocks_per_level=1, attention_levels=())
    inputs = jnp.zeros((1, 8, 8, 1)), jnp.zeros(1), jnp.zeros(1, int)
    output, _ = jax.eval_shape(network.init_with_output, jax.random.key(0), *inputs)
    assert [each.shape for each in output.hidden] == [(1, 8, 8, 8), (1, 4, 4, 16)]


@pytest.mark.parametrize("bad", [{"weight": -1}, {"weight": np.nan}, {"decay": 1}])
def test_settings_out_of_range_are_refused(bad):
    with pytest.raises(UserError, match="weight of 0 or more, and a decay"):
        diffusion.FeatureMatching(**bad)
