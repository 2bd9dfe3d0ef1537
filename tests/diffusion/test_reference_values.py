"""The numbers that DiT's, SiT's and EDM's own code gave. See also `test_import.py`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from diffuse import diffusion
from diffuse.convert.papers import import_checkpoint
from diffuse.diffusion.guidance import NetworkDenoiser
from diffuse.optim import averages


def assert_matches(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.fixture(scope="module")
def dit(references):
    model = import_checkpoint(references / "dit_tiny.safetensors", "dit", num_heads=4)
    return model, dict(np.load(references / "dit.npz"))


def hybrid_loss(model, params, values, steps):
    description = model.description
    inputs = values["clean"], values["label"], (steps + 1) / 1000, values["noise"]
    return diffusion.Hybrid().at(description.bind(params), description.process, *inputs)


def test_forward_pass(dit):
    model, values = dit
    network = jax.jit(model.description.bind(model.params))
    time = values["forward_t"].astype(np.float32)
    output = network(values["forward_x"], time, values["forward_label"])
    joined = np.concatenate([output.prediction, output.variance], axis=-1)
    np.testing.assert_allclose(joined, values["forward_out"], rtol=0, atol=1e-4)


def test_hybrid_loss(dit):
    model, values = dit
    losses = jax.jit(lambda t: hybrid_loss(model, model.params, values, t))(values["loss_t"])
    assert_matches(losses.logs["mse"], values["loss_mse"])
    assert_matches(losses.logs["vb"], values["loss_vb"])
    assert_matches(losses.loss, values["loss_mse"] + values["loss_vb"])


def test_eight_adamw_updates(dit):
    model, values = dit
    optimizer = optax.adamw(1e-3, weight_decay=0)

    def update(state, steps):
        params, moments = state
        mean_loss = jax.value_and_grad(lambda p: hybrid_loss(model, p, values, steps).loss.mean())
        loss, gradient = mean_loss(params)
        updates, moments = optimizer.update(gradient, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    steps = np.broadcast_to(values["adam_t"], (8, len(values["clean"])))
    _, losses = jax.lax.scan(update, (model.params, optimizer.init(model.params)), steps)
    assert_matches(losses, values["adam_losses"], 1e-3)


def test_respaced_ddpm_with_learned_variance(dit):
    model, values = dit
    process = model.description.process
    times = diffusion.RespacedGrid()(process, 10)
    assert sorted(np.round(times[:-1] * 1000 - 1)) == sorted(values["respaced10_t"])
    denoise = NetworkDenoiser(model.description.bind(model.params), process, values["label"])
    step_noise = jnp.asarray(values["ddpm10_step_noise"])
    samples = diffusion.sample(
        denoise,
        process,
        diffusion.DDPM(),
        times,
        jnp.asarray(values["noise"]),
        step_noise.__getitem__,
    )
    assert_matches(samples, values["ddpm10"])


@pytest.mark.parametrize(
    ("key", "path"), [("loss_linear", diffusion.LinearPath()), ("loss_gvp", diffusion.CosinePath())]
)
def test_sit_loss(references, dit, key, path):
    model = import_checkpoint(references / "dit_tiny.pt", "sit", num_heads=4)
    values = dict(dit[1]) | dict(np.load(references / "sit.npz"))
    process = dataclasses.replace(model.description.process, path=path)
    network = model.description.bind(model.params)
    loss = jax.jit(lambda *inputs: diffusion.Denoising().at(network, process, *inputs).loss)
    assert_matches(
        loss(values["clean"], values["label"], 1 - values["loss_t"], values["noise"]), values[key]
    )


def test_edm_heun(references):
    values = np.load(references / "edm.npz")
    process = diffusion.Process(
        diffusion.EDMPath(), diffusion.Preconditioned(), diffusion.LogNoiseClock()
    )
    noise = jnp.asarray(values["noise"], jnp.float32)
    means = values["means"].reshape(len(values["means"]), -1)

    def denoise(x, sigma, end=None):
        variance = 0.1**2 + sigma**2
        offsets = x.reshape(len(x), 1, -1) - means
        shares = jax.nn.softmax(-(offsets**2).sum(-1) / (2 * variance))
        noise = (sigma / variance * (shares[..., None] * offsets).sum(1)).reshape(x.shape)
        return diffusion.Prediction(x - sigma * noise, noise)

    times = diffusion.KarrasGrid()(process, 18)
    samples = diffusion.sample(denoise, process, diffusion.Heun(), times, noise, lambda _: noise)
    assert_matches(samples, values["heun18"])


def test_post_hoc_weights(references):
    values = np.load(references / "edm.npz")
    lengths = np.atleast_1d(values["target_std"])
    snapshots = values["snapshot_step"], values["snapshot_std"]
    weights = np.stack([averages.mixing_weights(*snapshots, 8000, s) for s in lengths], axis=-1)
    assert_matches(weights.reshape(values["target_weights"].shape), values["target_weights"])
    exponents = [averages.power_exponent(length) for length in lengths]
    assert_matches(exponents, np.atleast_1d(values["exponent_of_target_std"]))
