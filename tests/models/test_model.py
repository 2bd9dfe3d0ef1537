"""What people build on a model: denoising, noising and inverting, against exact answers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffuse
from diffuse import diffusion
from diffuse.models.description import Description
from diffuse.models.sample_request import label_numbers
from diffuse.nn import DiT
from diffuse.utils import runtime

SHAPE, STD = (4, 4, 1), 0.3
MEANS = np.array([-0.2, 0.4, 0.1], np.float32)  # Of two classes, and of the null class.
PROCESSES = {
    "flow": (diffusion.Process(), diffusion.UniformGrid(shift=0.7)),
    "vp": (diffusion.Process(diffusion.VPPath(), diffusion.V()), diffusion.UniformGrid()),
    "edm": (
        diffusion.Process(diffusion.EDMPath(), diffusion.Preconditioned()),
        diffusion.KarrasGrid(),
    ),
    "ddpm": (
        diffusion.Process(diffusion.DiscretePath(), diffusion.Noise()),
        diffusion.RespacedGrid(),
    ),
}
IMAGES = np.random.default_rng(0).integers(30, 220, size=(5, *SHAPE), dtype=np.uint8)


def posterior_mean(process, x, t, mean):
    alpha, sigma = process.path.scales(jnp.reshape(t, (-1, 1, 1, 1)))
    return mean + alpha * STD**2 * (x - alpha * mean) / ((alpha * STD) ** 2 + sigma**2)


class Exact(nn.Module):
    """The best network for Gaussian data."""

    process: diffusion.Process
    num_classes: int = 2
    null_class: bool = True

    def __call__(self, scaled, t, labels, *, train=False):
        process, wide = self.process, t[:, None, None, None]
        x = scaled / process.parameterization.input_scale(process.path, wide)
        mean = jnp.asarray(MEANS)[labels][:, None, None, None]
        alpha, sigma = process.path.scales(wide)
        noise = sigma * (x - alpha * mean) / ((alpha * STD) ** 2 + sigma**2)
        return diffusion.Output(process.target(posterior_mean(process, x, t, mean), noise, t))


def exact(name="flow", solver="euler", **fields):
    process, grid = PROCESSES[name]
    sampler = diffusion.Sampler(solver, 24, grid, diffusion.Guidance(3.0))
    return diffuse.Model(
        Description(Exact(process), process, SHAPE, ("a", "b"), sampler=sampler, **fields), {}
    )


@pytest.mark.parametrize("name", PROCESSES)
def test_denoise_gives_the_posterior_mean_at_each_examples_time(name):
    model, t = exact(name), jnp.linspace(0.1, 0.6, 5)
    x, process = model.add_noise(IMAGES, t), model.description.process
    strong, weak = (posterior_mean(process, x, t, MEANS[label]) for label in (1, 2))
    np.testing.assert_allclose(model.denoise(x, t, ["b"]), strong, atol=1e-4)
    np.testing.assert_allclose(model.denoise(x, t), weak, atol=1e-4)
    np.testing.assert_allclose(model.denoise(x, t, [1], guidance=2), 2 * strong - weak, atol=1e-4)
    np.testing.assert_allclose(model.denoise(x, 0, [1]), x, atol=1e-3)


def test_add_noise_mixes_the_image_as_it_was_trained_on():
    model, noise = exact(pixel_margin=0.25), np.full((2, *SHAPE), 2.0)
    images = np.stack([np.full(SHAPE, value, np.uint8) for value in (0, 51)])
    found = model.add_noise(images, 0.2, noise=noise)[:, 0, 0, 0]
    np.testing.assert_allclose(found, [0.8 * -1.25 + 0.4, 0.8 * -0.6 + 0.4], atol=1e-6)


def test_a_dits_denoiser_has_both_kinds_of_derivative():
    network = DiT(patch=2, width=8, depth=1, heads=1, num_classes=2, null_class=True)
    description = Description(network, diffusion.Process(), SHAPE, ("a", "b"))
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    params = jax.tree.map(lambda leaf: random.normal(0, 0.2, leaf.shape).astype("f"), shapes)
    model = diffuse.Model(description, params)
    x, along, probe = random.normal(size=(3, 2, *SHAPE)).astype("f")

    def total(x, t, labels=(1,)):
        return (probe * model.denoise(x, t, labels)).sum()

    measured = (total(x + 0.01 * along, 0.501) - total(x - 0.01 * along, 0.499)) / 0.02
    _, forward = jax.jvp(total, (x, 0.5), (along, 0.1))
    of_x, of_t = jax.jit(jax.grad(total, (0, 1)))(x, 0.5, jnp.array([1]))
    assert float(forward) == pytest.approx(float(measured), rel=0.01)
    assert float((of_x * along).sum() + 0.1 * of_t) == pytest.approx(float(forward), rel=1e-3)


@pytest.mark.parametrize("name", PROCESSES)
def test_invert_finds_the_noise_that_draws_an_image(name):
    model = exact(name)
    noise = model.invert(IMAGES, [0, 1], batch_size=2)
    again = model.sample(noise=noise, labels=[0, 1], solver="heun", guidance=1)
    assert np.abs(again - IMAGES.astype(int)).max() <= 1
    # The exact flow of Gaussian data standardises it.
    standard = (IMAGES / 127.5 - 1 - MEANS[np.arange(5) % 2, None, None, None]) / STD
    assert np.abs(noise - standard).mean() < 0.15 * np.abs(standard).mean()


@pytest.mark.parametrize(
    ("solver", "is_stochastic"),
    [
        ("heun", False),
        ("ddim", False),
        ("dpmpp_2m", False),
        ("dpmpp_2m_sde", True),
        ("churn", True),
    ],
)
def test_start_noise_is_said_not_to_fix_a_stochastic_solvers_picture(solver, is_stochastic, capsys):
    exact(solver=solver).batches(1, noise=np.zeros((1, *SHAPE)))
    assert ("does not fix" in capsys.readouterr().err) == is_stochastic


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.denoise(IMAGES, 0.5), "`encode` and `add_noise`"),
        (lambda m: m.denoise(IMAGES / 255, 500), "from 0, the data, to 1"),
        (lambda m: m.denoise(IMAGES / 255, [0.1, 0.2]), "one for each of 5"),
        (lambda m: m.invert(IMAGES[:, :2]), r"uint8 batch of \(4, 4, 1\)"),
        (lambda m: m.invert(IMAGES.astype(float)), "as uint8"),
        (lambda m: m.invert(IMAGES, solver="ddpm"), "cannot be undone"),
        (lambda m: m.invert(IMAGES, solver="dpmpp_2m"), "cannot be undone"),
        (lambda m: m.sample(2, guidance=1e39), "NaN or infinity"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(diffuse.UserError, match=message):
        call(exact())


def test_typed_numbers_may_not_mix_names_and_positions():
    names = tuple(map(str, range(1, 11)))
    assert (
        label_numbers(["1", "2"], names).tolist() == label_numbers([0, 1], names).tolist() == [0, 1]
    )
    assert label_numbers(["0", "1"], ("10", "20")).tolist() == [0, 1]
    with pytest.raises(diffuse.UserError, match="1 is the name of a class, and 0 can only be"):
        label_numbers(["0", "1", "2"], names)


@pytest.mark.parametrize("cores", [2, 3])
def test_cores_that_share_a_batch_draw_what_one_core_draws(cores, monkeypatch):
    def drawn(cores):
        monkeypatch.setattr(runtime, "usable_cores", lambda: cores)
        return exact(solver="ddpm").sample(10, [0, 1, 1], seed=3, batch_size=7).astype(int)

    alone = drawn(1)
    assert len(np.unique(alone, axis=0)) == 10
    np.testing.assert_allclose(drawn(cores), alone, atol=1)
