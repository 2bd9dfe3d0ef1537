"""On unit Gaussians, guidance moves a class's mean to scale·mean, so every flow is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse import UserError, diffusion
from diffuse.diffusion.network import CLASS, guidance_in

MEANS = jnp.array([-0.7, 0.4, 0.0])  # Of two classes, and of the null class.
LABELS = np.array([0, 1, 2, 0, 1, 0])
T, END = jnp.linspace(0.5, 0.95, 6), jnp.linspace(0.0, 0.4, 6)
SCALE = jnp.array([1.0, 2.0, 3.0, 4.0, 1.5, 2.5])
DATA, NOISE = np.random.default_rng(0).normal(size=(2, 6, 2, 2, 3)).astype("f4")
PROCESSES = [
    diffusion.Process(parameterization=p) for p in (diffusion.Velocity(), diffusion.Data())
]


def column(values):
    return values[:, None, None, None]


def velocity(x, t, mean):
    return (2 * t - 1) / ((1 - t) ** 2 + t**2) * (x - (1 - t) * mean) - mean


def exact(process):
    def network(x, time, labels, span=None):
        mean = column(MEANS[labels[CLASS]] / (1 - guidance_in(labels)[:, 0]))
        t = column(time)
        average = instant = velocity(x, t, mean)
        if span is not None:
            end = t - column(span)
            shrink = jnp.hypot(1 - end, end) / jnp.hypot(1 - t, t)
            average = (x - (1 - end) * mean - shrink * (x - (1 - t) * mean)) / (t - end)
        main, other = (process.target(x - t * v, x + (1 - t) * v, time) for v in (average, instant))
        return diffusion.Output(main, auxiliary=other)

    return network


def errors(process, data, noise, interval=(0.0, 1.0)):
    batch, bounds = diffusion.Batch(data, LABELS, 2), tuple(jnp.full(6, t) for t in interval)
    steps = T, END, noise, SCALE, bounds
    return diffusion.ImprovedMeanFlow().between(exact(process), process, batch, *steps).logs


def expected_pair():
    """The pair that x_t expects, so that its velocity is the marginal one."""
    return column(MEANS[LABELS]) + DATA * column(1 - T), DATA * column(T)


@pytest.mark.parametrize("process", PROCESSES)
def test_the_true_guided_flow_has_no_error(process):
    assert max(error.max() for error in errors(process, *expected_pair()).values()) < 1e-9


@pytest.mark.parametrize("process", PROCESSES)
def test_a_long_step_adds_no_variance_to_that_of_flow_matching(process):
    x = process.noised(DATA, NOISE, T)
    residue = velocity(x, column(T), column(MEANS[LABELS])) - (NOISE - DATA)
    for error in errors(process, DATA, NOISE).values():
        np.testing.assert_allclose(error, (residue**2).mean((1, 2, 3)), rtol=1e-4)


def test_the_target_is_not_guided_outside_the_interval():
    found = errors(PROCESSES[0], *expected_pair(), interval=(0.0, 0.7))["auxiliary_mse"]
    push = (SCALE - 1) * velocity(0, T, MEANS[LABELS])
    np.testing.assert_allclose(found, np.where(T > 0.7, push**2, 0), atol=1e-5)


def test_scales_are_log_uniform_and_only_long_steps_have_an_interval():
    count, seen = 4000, []

    def network(x, time, labels, span=None):
        if span is not None:
            seen.append(np.asarray(guidance_in(labels)))
        return diffusion.Output(x, auxiliary=x)

    batch = diffusion.Batch(jnp.zeros((count, 1, 1, 1)), jnp.zeros(count, int), 2)
    diffusion.ImprovedMeanFlow(largest_guidance=4)(network, PROCESSES[0], batch, jax.random.key(0))
    (told,), quartiles = seen, [0.25, 0.5, 0.75]
    powers = -np.log(1 - told[:, 0]) / np.log(4)
    np.testing.assert_allclose(np.quantile(powers, quartiles), quartiles, atol=0.03)
    assert not told[: count // 2, 1:].any()
    for margin in told[count // 2 :, 1:].T:
        np.testing.assert_allclose(np.quantile(2 * margin, quartiles), quartiles, atol=0.04)


def test_a_network_with_one_head_is_refused():
    batch = diffusion.Batch(DATA, LABELS, 2)
    with pytest.raises(UserError, match="auxiliary_after"):
        diffusion.ImprovedMeanFlow()(
            lambda x, *_: diffusion.Output(x), PROCESSES[0], batch, jax.random.key(0)
        )
