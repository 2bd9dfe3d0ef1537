"""Gaussian data has an exact denoiser and an exact flow, which every pairing must follow."""

import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse import UserError, diffusion
from diffuse.diffusion.guidance import Autoguidance, ClassifierFree, Clipping, NetworkDenoiser
from diffuse.diffusion.sampling import SOLVERS

MEAN, DEVIATION = 0.3, 0.6
PATHS = [
    diffusion.LinearPath(),
    diffusion.CosinePath(),
    diffusion.VPPath(),
    diffusion.DiscretePath(),
    diffusion.EDMPath(),
]
TARGETS = [
    diffusion.Velocity(),
    diffusion.Noise(),
    diffusion.Data(),
    diffusion.V(),
    diffusion.Preconditioned(),
]


def name(value):
    return type(value).__name__


def exact_denoiser(process):
    """The best possible network, in the process's own units. A label shifts its mean."""

    def network(scaled, t, labels, span=None):
        t, mean = t[:, None], MEAN + labels[:, None]
        x = scaled / process.parameterization.input_scale(process.path, t)
        alpha, sigma = process.path.scales(t)
        surprise = (x - alpha * mean) / ((alpha * DEVIATION) ** 2 + sigma**2)
        data, noise = mean + alpha * DEVIATION**2 * surprise, sigma * surprise
        return diffusion.Output(process.target(data, noise, t[:, 0]))

    return lambda labels: NetworkDenoiser(network, process, labels)


def draw(process, solver, times, noise, denoise=None):
    def step_noise(index):
        return jax.random.normal(jax.random.fold_in(jax.random.key(1), index), noise.shape)

    denoise = denoise or exact_denoiser(process)(np.zeros(len(noise), int))
    run = jax.jit(lambda z: diffusion.sample(denoise, process, solver, times, z, step_noise))
    return np.asarray(run(noise))


def fine_grid(process, steps):
    is_edm = isinstance(process.path, diffusion.EDMPath)
    return (diffusion.KarrasGrid() if is_edm else diffusion.UniformGrid())(process, steps)


@pytest.mark.parametrize(("path", "target"), list(itertools.product(PATHS, TARGETS)), ids=name)
def test_every_path_and_target_carries_each_quantile_to_the_datas(path, target):
    process, noise = diffusion.Process(path, target), np.linspace(-2, 2, 9, dtype="f4")[:, None]
    samples = draw(process, diffusion.Heun(), fine_grid(process, 200), noise)
    np.testing.assert_allclose(samples, MEAN + DEVIATION * noise, atol=0.01)


@pytest.mark.parametrize("path", [PATHS[0], PATHS[3], PATHS[4]], ids=name)
@pytest.mark.parametrize(
    "solver",
    [key for key in SOLVERS if key not in ("heun", "flow_map") and "unmask" not in key],
)
def test_every_solver_recovers_the_distribution(path, solver):
    process = diffusion.Process(path)
    noise = np.random.default_rng(0).normal(size=(20_000, 1)).astype("f4")
    samples = draw(process, SOLVERS[solver], fine_grid(process, 400), noise)
    assert samples.mean() == pytest.approx(MEAN, abs=0.015)
    assert samples.std() == pytest.approx(DEVIATION, abs=0.015)


@pytest.mark.parametrize("path", [PATHS[0], PATHS[2]], ids=name)
@pytest.mark.parametrize(
    ("solver", "order"), [("euler", 1), ("ddim", 1), ("heun", 2), ("dpmpp_2m", 2)]
)
def test_order_of_convergence(path, solver, order):
    process, start, end = diffusion.Process(path), 0.8, 0.1

    def spread(t):
        alpha, sigma = path.scales(jnp.asarray(t))
        return alpha * MEAN, jnp.hypot(alpha * DEVIATION, sigma)

    with jax.enable_x64():
        noise = np.array([[1.5]])
        (mean, width), (end_mean, end_width) = spread(start), spread(end)
        exact = end_mean + end_width * (noise * path.start_deviation(start) - mean) / width
        coarse, fine = (
            abs(draw(process, SOLVERS[solver], np.linspace(start, end, steps + 1), noise) - exact)
            for steps in (128, 256)
        )
        assert np.log2(coarse / fine).item() == pytest.approx(order, abs=0.15)


def final_variance(process, solver, times, start_scale=1.0):
    """A step is affine in its noises, so unit inputs give the variance with no sampling error."""
    units = jnp.eye(len(times) + 1)[..., None]
    bound, first = exact_denoiser(process)(np.zeros(len(units), int)), start_scale * units[0]
    out = diffusion.sample(bound, process, solver, times, first, lambda i: units[i + 1])
    return float(((out[:-1] - out[-1]) ** 2).sum())


@pytest.mark.parametrize("solver", [diffusion.EulerMaruyama(), diffusion.DDPM()], ids=name)
def test_stochastic_solvers_have_weak_order_one(solver):
    # On the cosine path, Euler-Maruyama's first-order error nearly cancels for this data.
    process = diffusion.Process(diffusion.LinearPath())

    def variance_error(steps):
        times = diffusion.UniformGrid()(process, steps)
        return abs(final_variance(process, solver, times) - DEVIATION**2)

    assert np.log2(variance_error(64) / variance_error(128)) == pytest.approx(1, abs=0.15)


def test_dpm_solvers_sde_has_weak_order_two():
    process, start, end = diffusion.Process(), 0.8, 0.1

    def variance(t):
        return ((1 - t) * DEVIATION) ** 2 + t**2

    def variance_error(steps):
        scale = variance(start) ** 0.5 / process.path.start_deviation(start)
        times = np.linspace(start, end, steps + 1)
        return abs(final_variance(process, SOLVERS["dpmpp_2m_sde"], times, scale) - variance(end))

    with jax.enable_x64():
        assert np.log2(variance_error(128) / variance_error(256)) == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("path", PATHS, ids=name)
def test_the_first_step_of_dpm_solvers_sde_is_ddpms(path):
    process, noise = diffusion.Process(path), np.linspace(-2, 2, 9, dtype="f4")[:, None]
    times = process.time_range[1] * np.array([1, 0.6])
    actual, wanted = (draw(process, SOLVERS[key], times, noise) for key in ("dpmpp_2m_sde", "ddpm"))
    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def test_churn_adds_the_papers_noise_only_within_its_range():
    process, x, noise = diffusion.Process(diffusion.EDMPath()), jnp.ones(1), jnp.full(1, 2.0)

    class Stay(diffusion.Solver):
        def step(self, denoise, process, x, memory, step):
            return x, step.t

    def churned(sigma):
        step = diffusion.Step(jnp.float32(sigma), jnp.float32(0), noise, total=10)
        x_new, t = diffusion.Churn(Stay(), 2.5, 0.05, 50, 1.0).step(None, process, x, None, step)
        return x_new.item(), t.item()

    assert churned(4) == pytest.approx((1 + 2 * 3, 5))
    assert churned(60) == (1, 60)


@pytest.mark.parametrize(
    ("guidance", "t", "scales"),
    [
        (diffusion.Guidance(3), 0.5, [3, 3, 3, 3]),
        (diffusion.Guidance(3, channels=3), 0.5, [3, 3, 3, 1]),
        (diffusion.Guidance(3, interval=(0.2, 0.6)), 0.5, [3, 3, 3, 3]),
        (diffusion.Guidance(3, interval=(0.2, 0.6)), 0.7, [1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("same_network", [True, False])
def test_guidance_extrapolates_from_weak_to_strong(guidance, t, scales, same_network):
    process, t = diffusion.Process(), jnp.float32(t)
    bind = exact_denoiser(process)
    strong, weak = bind(jnp.array([1, 2])), bind(jnp.array([0, 0]))
    unlabelled = lambda x, t, _, span: weak.network(x, t, weak.labels, span)  # noqa: E731
    other = types.SimpleNamespace(process=process, bind=lambda params: unlabelled)
    wrapper = (
        ClassifierFree(guidance, {"label": 0})
        if same_network
        else Autoguidance(guidance, other, {})
    )
    x = jnp.arange(8.0).reshape(2, 4)
    guided, good, bad = wrapped(strong, wrapper)(x, t), strong(x, t), weak(x, t)
    for part in (0, 1):
        expected = bad[part] + np.array(scales) * (good[part] - bad[part])
        np.testing.assert_allclose(guided[part], expected, atol=1e-5)


def test_both_branches_of_one_network_run_in_one_batch():
    sizes = []

    def network(x, time, labels, span=None):
        sizes.append(len(x))
        return diffusion.Output(x)

    guidance = ClassifierFree(diffusion.Guidance(2), {"label": 1})
    denoise = NetworkDenoiser(network, diffusion.Process(), jnp.zeros(3, int), [guidance])
    denoise(jnp.ones((3, 1)), jnp.float32(0.5))
    assert sizes == [6]


def wrapped(plain, wrapper):
    def network(x, time, labels, span):
        return plain.network(x, time, labels["label"], span)

    return NetworkDenoiser(network, plain.process, plain.labels, [wrapper])


def test_clipping_keeps_the_parts_summing_to_the_input():
    process, x, t = diffusion.Process(), jnp.array([[4.0], [0.1]]), jnp.float32(0.4)
    denoise = exact_denoiser(process)(jnp.zeros(2, int))
    data, noise, *_ = wrapped(denoise, Clipping())(x, t)
    np.testing.assert_allclose(data[:, 0], [1, denoise(x, t).data[1, 0]])
    np.testing.assert_allclose(0.6 * data + 0.4 * noise, x, rtol=1e-6)


def test_grids():
    flow, chain = (
        diffusion.Process(),
        diffusion.Process(diffusion.DiscretePath(), diffusion.Noise()),
    )
    np.testing.assert_allclose(diffusion.UniformGrid(shift=3)(flow, 2), [1, 0.75, 0])
    np.testing.assert_allclose(diffusion.UniformGrid(last_step=0.04)(flow, 3), [1, 0.52, 0.04, 0])
    strided = diffusion.RespacedGrid(integer_stride=True)(chain, 4)
    np.testing.assert_allclose(strided * 1000 - 1, [750, 500, 250, 0, -1], atol=1e-9)
    with pytest.raises(UserError, match="DiscretePath"):
        diffusion.RespacedGrid()(flow, 10)
    with pytest.raises(UserError, match="1000 steps"):
        diffusion.RespacedGrid()(chain, 1001)


@pytest.mark.parametrize("path", PATHS, ids=name)
def test_time_at_inverts_the_noise_ratio(path):
    t = jnp.array([0.01, 0.3, 0.9]) * path.end
    alpha, sigma = path.scales(t)
    np.testing.assert_allclose(path.time_at(sigma / alpha), t, rtol=1e-4)
