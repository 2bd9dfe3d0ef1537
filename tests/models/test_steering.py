"""Measurements and rewards, against the exact answers for Gaussian data."""

import dataclasses
import functools

import forked
import gaussian
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported_models import with_random_weights
from gaussian import COVARIANCE, MEANS, SHAPE
from tiny_vae import write_tiny_vae

import diffuse
from diffuse import conditions, diffusion, kinds, operators
from diffuse.models import inference, sample_request, steering, tracing
from diffuse.models.description import Description
from diffuse.models.missing import MissingValues
from diffuse.nn import DiT
from diffuse.pretrained.vae import StableDiffusionVAE, autoencoder_kl

MATRIX, MEASURED, EXACT = gaussian.random_problem()
EXACTLY = {"solver": "heun", "steps": 128}
MODEL = gaussian.float_model()


def linear(matrix):
    return lambda x: x.reshape(len(x), -1) @ matrix.T


def assert_exact(model, exact, *arguments, **settings):
    found = gaussian.moments(functools.partial(model.restore, *arguments, **EXACTLY, **settings))
    assert max(gaussian.errors(found, exact)) < 0.02


@pytest.mark.parametrize("name", ["flow", "edm", "ddpm"])
def test_a_linear_operator_and_a_linear_reward_give_the_exact_moments(name):
    assert np.max(list(gaussian.steering_errors(name).values())) < 0.02


def test_the_default_solver_samples_the_posterior():
    x = MODEL.restore(MEASURED, linear(MATRIX), 0.1, 4000, batch_size=2000).reshape(-1, 16)
    mean, covariance = gaussian.errors((x.mean(axis=0), np.cov(x.T)), EXACT)
    assert mean < 0.02 and covariance < 0.1  # Sampling alone leaves 5% in the covariance.


def test_an_imported_models_solver_is_the_plain_one():
    model = gaussian.float_model("ddpm")
    variants = (("ddpm", diffusion.SchedulerDDPM(clip=0.01, variance=1)),)
    sampler = dataclasses.replace(model.description.sampler, variants=variants)
    imported = diffuse.Model(dataclasses.replace(model.description, sampler=sampler), model.params)
    found = imported.restore(MEASURED, linear(MATRIX), 0.001, solver="ddpm")
    np.testing.assert_allclose(MATRIX @ found.ravel(), MEASURED, atol=0.005)


def test_the_units_of_each_measured_value_do_not_matter():
    units = np.float32([1e-8, 1, 1e8, 1e-3, 1, 1e5])
    assert_exact(MODEL, EXACT, MEASURED * units, linear(MATRIX * units[:, None]), 0.1 * units)
    exact = gaussian.posterior(MATRIX, MEASURED, 0)
    assert_exact(MODEL, exact, MEASURED * 1e-9, linear(MATRIX * np.float32(1e-9)))


def test_nan_is_a_value_that_was_not_measured():
    exact = gaussian.posterior(MATRIX[2:], MEASURED[2:], 0.1)
    assert_exact(MODEL, exact, [np.nan, np.nan, *MEASURED[2:]], linear(MATRIX), 0.1)


def test_both_parts_of_a_complex_value_count_and_masked_ones_do_not():
    operator = operators.Fourier([0, 1, 1, 0])
    matrix = np.asarray(operator(np.eye(16).reshape(16, *SHAPE))).reshape(16, 16).T
    noise = np.random.default_rng(0).normal(0, 0.1, (16, 2)) @ [1, 1j]
    measured = matrix @ gaussian.draws(1, 0.3).ravel() + noise
    parts = (np.concatenate([x.real, x.imag]) for x in (matrix, measured))
    assert_exact(MODEL, gaussian.posterior(*parts, 0.1), measured.reshape(SHAPE), operator, 0.1)


def test_a_reward_a_label_and_a_condition_make_the_prior_of_a_series_in_its_own_units():
    vector = conditions.Vector(mean=(0.0,), std=(1.0,))
    fields = {"shape": (16, 1), "kind": kinds.Series(), "conditions": (vector,)}
    model, slope = gaussian.float_model(mean=100.0, std=10.0, **fields), MATRIX[0] - MATRIX[1]
    measured, given = 100 * MATRIX.sum(axis=1) + 10 * MEASURED, {"labels": ["a"], "vectors": [0.5]}
    given |= {"reward": linear(slope), "reward_scale": 0.8} | EXACTLY

    def restore(noise):
        found = model.restore(measured, linear(MATRIX), 1, noise=noise.reshape(-1, 16, 1), **given)
        return (found - 100) / 10

    exact = gaussian.posterior(MATRIX, MEASURED, 0.1, MEANS[0] + 0.5 + 8 * COVARIANCE @ slope)
    assert max(gaussian.errors(gaussian.moments(restore), exact)) < 0.02


@dataclasses.dataclass(frozen=True)
class Doubling(diffusion.Pixels):
    def latent_shape(self, image_shape):
        return SHAPE

    def decode(self, x):
        return x.repeat(2, axis=1).repeat(2, axis=2) / 2


def test_a_latent_model_is_measured_through_its_decoder():
    model = gaussian.model(shape=(8, 8, 1), codec=Doubling())

    def operator(x):
        return linear(MATRIX)(4 * x[:, ::2, ::2] - 2)

    def restore(noise):
        job = steering.plan(model.description, MEASURED, operator, 0.1)
        request = sample_request.make_request(model.description, None, {})
        request = sample_request.null_classes(request)
        ((x, _),) = job.batches(model, request, model.sampler(**EXACTLY), None, 17, 0, noise, None)
        return x

    assert max(gaussian.errors(gaussian.moments(restore), EXACT)) < 0.02


def test_an_autoencoders_weights_are_arguments_and_its_gradient_is_right(tmp_path):
    codec = StableDiffusionVAE(str(write_tiny_vae(tmp_path, widths=(8,))))
    network = DiT(width=8, depth=1, heads=1)
    model = with_random_weights(Description(network, diffusion.Process(), (4, 4, 3), codec=codec))
    (reward,) = steering.rewarding(model.description, lambda x: x.mean(axis=(1, 2, 3)), 1)
    assert sum(map(np.size, jax.tree.leaves(reward))) > 1000
    x = np.random.default_rng(0).normal(size=(1, *model.description.shape)).astype(np.float32)
    np.testing.assert_allclose(255 * model.decode(x), model.to_images(x), atol=0.501)
    value, slope = jax.jit(jax.value_and_grad(lambda x: reward.reward(x).sum()))(x)
    rise = model.decode(x + 0.01 * slope / np.linalg.norm(slope)).mean() - value
    assert rise == pytest.approx(0.01 * np.linalg.norm(slope), rel=0.05)


def test_a_gradient_passes_straight_through_a_codebook():
    codes, x = jnp.array([[0.0], [1.0]]), jnp.full((1, 1, 1, 1), 0.8)
    found = jax.value_and_grad(lambda x: autoencoder_kl._quantise(x, codes).sum())(x)
    assert [float(part.sum()) for part in found] == [1, 1]


def test_decode_undoes_encode():
    images = np.uint8([0, 255, 7, 128] * 4).reshape(1, *SHAPE)
    model = gaussian.model(pixel_margin=0.15)
    np.testing.assert_allclose(model.decode(model.encode(images)), images / 255, atol=1e-6)
    gaps = np.eye(4, dtype=bool)[..., None]
    model = gaussian.float_model(mean=100.0, std=10.0, missing=MissingValues.of(gaps))
    np.testing.assert_array_equal(model.decode(np.ones((1, *SHAPE)))[0], np.where(gaps, 100, 110))


def test_rows_repeat_in_turn_whatever_the_batch_and_bytes_are_pixels():
    model, known = gaussian.model(pixel_margin=0.15), np.eye(4, dtype=bool)
    images = np.uint8([60, 200])[:, None, None, None] * np.ones(SHAPE, np.uint8)
    found = model.restore(images, operators.Mask(known), num=5, batch_size=5)
    assert found.dtype == np.uint8
    assert np.abs(found[:, known] - np.array([60, 200, 60, 200, 60])[:, None, None]).max() <= 1
    assert found[1::2, ~known].mean() > found[::2, ~known].mean() + 80
    alone = model.restore(images / 255, operators.Mask(known), num=5, batch_size=1)
    assert np.abs(found - alone.astype(int)).max() <= 1


def on_four_devices(expected):
    jax.config.update("jax_num_cpu_devices", 4)
    found = MODEL.restore([MEASURED, -MEASURED], linear(MATRIX), 0.1, 6, reward=linear(MATRIX[0]))
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_four_devices_sample_what_one_does():
    found = MODEL.restore([MEASURED, -MEASURED], linear(MATRIX), 0.1, 6, reward=linear(MATRIX[0]))
    ended = forked.run(forked.Call(on_four_devices, found))
    assert ended.status == 0, ended.output


def test_new_values_of_the_same_shape_compile_nothing(caplog):
    def both(factor, steps):
        operator, reward = jax.jit(linear(factor * MATRIX)), linear(factor * MATRIX[0])
        restored = MODEL.restore(factor * MEASURED, operator, factor / 10, steps=steps)
        return restored, MODEL.sample(1, reward=reward, reward_scale=2 / factor, steps=steps)

    first = both(np.float32(1), 32)
    with jax.log_compiles():
        again, _ = both(np.float32(4), 32), both(np.float32(3), 20)
        jax.jit(lambda: 0)()  # It shows that compiling is heard.
    assert caplog.text.count("Compiling") == 1
    np.testing.assert_allclose(again, first, atol=1e-3)


def test_an_array_that_is_changed_in_place_is_read_again():
    for matrix in (MATRIX.copy(), MATRIX.astype(float)):
        operator = linear(matrix)
        first = MODEL.restore(MEASURED, operator, 0.1)
        matrix *= -1
        np.testing.assert_allclose(MODEL.restore(-MEASURED, operator, 0.1), first, atol=1e-3)


def test_functions_that_differ_share_no_program():
    def with_slope(slope):
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (x, None), lambda _, g: (g * slope,))
        return function

    def nested(matrix):
        return lambda x: jax.jit(linear(matrix))(x)

    functions = [nested(MATRIX), nested(2 * MATRIX), lambda x: 0.1 * x, lambda x: 0.1000001 * x]
    functions += [with_slope(np.full(SHAPE, slope, np.float32)) for slope in (1, 2)]
    assert len({tracing.trace(function, SHAPE).program for function in functions}) == 6


def guided_once(method, **settings):
    """Returns the prediction at t = 0.5 with and without guidance, and the Jacobian."""
    process, x, t = MODEL.description.process, jnp.asarray(gaussian.draws(1)), jnp.asarray(0.5)
    job = steering.plan(MODEL.description, MEASURED, linear(MATRIX), 0.1, method, 2.0)
    guidance = job.posterior.replace(observed=job.measured, **settings)
    plain = inference.guided(MODEL.description, MODEL.params, jnp.array([2]), MODEL.sampler())
    guided = dataclasses.replace(plain, wrappers=[guidance])
    step = diffusion.Step(t, jnp.asarray(0.25), jnp.zeros_like(x), 4)

    @jax.jit
    def outcomes():
        ends = [diffusion.DDPM().step(f, process, x, None, step)[0] for f in (plain, guided)]
        return plain(x, t).data, guided(x, t).data, ends[1] - ends[0]

    return [np.ravel(found) for found in outcomes()]


def test_diffpir_is_the_papers_minimiser():
    plain, guided, _ = guided_once("diffpir")
    weight = 2.0 * 0.1**2 * np.eye(16)
    expected = np.linalg.solve(MATRIX.T @ MATRIX + weight, MATRIX.T @ MEASURED + weight @ plain)
    np.testing.assert_allclose(guided, expected, atol=1e-4)


def test_dps_subtracts_the_gradient_of_the_norm_after_a_step():
    plain, _, shift = guided_once("dps", times=np.float32([1, 0.75, 0.5, 0.25, 0]))
    jacobian, error = (
        2 * COVARIANCE @ np.linalg.inv(COVARIANCE + np.eye(16)),
        MATRIX @ plain - MEASURED,
    )
    expected = -2.0 * jacobian @ MATRIX.T @ error / np.linalg.norm(error)
    np.testing.assert_allclose(shift, expected, atol=1e-4)


def test_a_strong_concave_reward_does_not_overshoot():
    def reward(x):
        return -((x.mean(axis=(1, 2, 3)) - 0.5) ** 2) / 2

    row = np.full((1, 16), 1 / 16)
    tilt = functools.partial(MODEL.sample, labels=["a"], reward=reward, reward_scale=1e4, steps=128)
    exact = gaussian.posterior(row, [0.5], 0.01, MEANS[0])
    assert max(gaussian.errors(gaussian.moments(tilt), exact)) < 0.02
    np.testing.assert_array_equal(MODEL.sample(reward=reward, reward_scale=0), MODEL.sample())


def test_a_one_step_model_takes_many_and_a_distilled_one_is_refused():
    model = gaussian.float_model("flow", "flow_map", 1)
    tilt = functools.partial(model.sample, labels=["a"], reward=linear(MATRIX[0]), reward_scale=8)
    expected = MEANS[0] + 8 * COVARIANCE @ MATRIX[0]
    np.testing.assert_allclose(gaussian.moments(tilt)[0], expected, atol=0.01)
    distilled = gaussian.float_model(objective=diffusion.Consistency())
    with pytest.raises(diffuse.UserError, match=r"distilled.*restoring"):
        distilled.restore(MEASURED, linear(MATRIX))
    with pytest.raises(diffuse.UserError, match=r"distilled.*a reward"):
        distilled.sample(reward=linear(MATRIX[0]))


def test_a_measurement_in_the_wrong_units_is_pointed_out(capsys):
    model = gaussian.model(pixel_margin=0.15)
    for value, is_wrong in (0.5, False), (128.0, True):
        model.restore(value * np.eye(4), operators.Mask(np.eye(4, dtype=bool)), num=5, batch_size=5)
        assert ("pixels from 0 to 1" in capsys.readouterr().err) == is_wrong


def on_the_host(x):
    return jax.pure_callback(
        np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential"
    )


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        (np.fft.fft2, {}, "not differentiable, since JAX cannot trace it"),
        (lambda x: x[x > 0], {}, "not differentiable, since JAX cannot trace it"),
        (on_the_host, {}, "not differentiable"),
        (lambda x: x > 0, {}, "not differentiable: it returns bool"),
        (jnp.round, {}, "its gradient is zero"),
        (jnp.log, {}, "The operator gives NaN"),
        (lambda x: jnp.sqrt(x - x), {}, "The gradient of the operator gives NaN"),
        (lambda x: x[0], {}, "with a row for each example"),
        (lambda x: (x, x), {}, "returns a tuple"),
        (lambda x: x @ MATRIX, {}, "fails on a batch of shape"),
        ("blur", {}, "must be a JAX function"),
        (lambda x: x[:, 0], {}, r"`measured` has shape \(6,\), and the operator returns"),
        (linear(MATRIX), {"measured": MEASURED * 1j}, "is complex"),
        (linear(MATRIX), {"measured": MEASURED * np.inf}, "finite"),
        (linear(MATRIX), {"measured": MEASURED * np.nan}, "all NaN"),
        (linear(MATRIX), {"noise_std": -1}, "at least 0"),
        (linear(MATRIX), {"noise_std": [1, 2]}, "`noise_std` has shape"),
        (linear(MATRIX), {"method": "dsp"}, "Did you mean 'dps'"),
        (linear(MATRIX), {"strength": 2}, "has no `strength`"),
        (linear(MATRIX), {"iterations": 0}, "whole number"),
        (linear(MATRIX), {"noise_sd": 0.1}, "no argument `noise_sd`.*Did you mean 'noise_std'"),
        (linear(MATRIX), {"reward": lambda x: x}, "one real number for each example"),
        (linear(MATRIX), {"reward_scale": 2}, "Give `reward` too"),
        (
            lambda x: jnp.log(linear(MATRIX)(x) + 1),
            {"measured": MEASURED - 9},
            "outside the data's",
        ),
    ],
)
def test_bad_input_names_its_cause(operator, arguments, message):
    with pytest.raises(diffuse.UserError, match=message):
        MODEL.restore(**{"measured": MEASURED, "operator": operator} | arguments)
