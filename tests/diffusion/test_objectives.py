import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse import UserError, diffusion

KEY = jax.random.key(0)
FLOW = diffusion.Process()
EDM = diffusion.Process(diffusion.EDMPath(), diffusion.Preconditioned(), diffusion.LogNoiseClock())
DATA, NOISE = np.random.default_rng(0).normal(size=(2, 6, 2, 2, 3)).astype("f4")
LABELS = np.array([0, 1, 2, 0, 1, 2])


class Holder(nn.Module):
    """Gives an objective the module that its own parameters need."""

    work: object

    @nn.compact
    def __call__(self):
        return self.work()


def test_preconditioned_error_is_edms_weighted_denoiser_loss():
    sigma = np.array([0.01, 0.1, 0.5, 1, 10, 70], "f4")

    def network(x, time, labels, span=None):
        return diffusion.Output(jnp.sin(x) + time[:, None, None, None])

    loss = diffusion.Denoising().at(network, EDM, DATA, LABELS, jnp.asarray(sigma), NOISE).loss
    s = sigma[:, None, None, None].astype(float)
    x, n = DATA + s * NOISE, np.hypot(s, 0.5)
    denoised = 0.25 / n**2 * x + s * 0.5 / n * (np.sin(x / n) + np.log(s) / 4)
    expected = (n**2 / (s * 0.5) ** 2 * (denoised - DATA) ** 2).mean((1, 2, 3))
    np.testing.assert_allclose(loss, expected, rtol=1e-4)


def test_learned_weight_settles_at_the_logarithm_of_the_error():
    t = jnp.array([0.1, 5.0])
    error = jnp.array([0.5, 2.0])
    holder = Holder(lambda: diffusion.LearnedWeight()(EDM, t, error))
    gradient = jax.grad(lambda p: holder.apply(p).sum())

    def descend(_, params):
        return jax.tree.map(lambda p, g: p - 0.5 * g, params, gradient(params))

    params = jax.lax.fori_loop(0, 500, descend, holder.init(KEY))
    np.testing.assert_allclose(holder.apply(params), 1 + np.log(error), atol=1e-3)


def test_direction_loss_ignores_length():
    t = jnp.full(6, 0.5)

    def extra(factor):
        def network(x, time, labels, span=None):
            return diffusion.Output(factor * (NOISE - DATA))

        losses = diffusion.Denoising(direction_weight=2).at(network, FLOW, DATA, LABELS, t, NOISE)
        return losses.loss - losses.logs["mse"]

    np.testing.assert_allclose(extra(3.0), 0, atol=1e-4)
    np.testing.assert_allclose(extra(-1.0), 4, atol=1e-4)


def test_labels_drop_to_the_class_after_the_last():
    batch = diffusion.Batch(jnp.zeros(20_000), jnp.zeros(20_000, int), null_label=7)
    labels = diffusion.drop_labels(batch, 0.1, KEY)
    assert set(labels.tolist()) == {0, 7}
    assert (labels == 7).mean() == pytest.approx(0.1, abs=0.01)


def test_time_densities():
    logits = jax.scipy.special.logit(diffusion.LogitNormalTimes(-0.4, 1.5, 3)(FLOW, KEY, 50_000))
    assert (logits.mean(), logits.std()) == pytest.approx((-0.4 + np.log(3), 1.5), abs=0.03)
    logs = jnp.log(diffusion.LogNormalNoise()(EDM, KEY, 50_000))
    assert (logs.mean(), logs.std()) == pytest.approx((-1.2, 1.2), abs=0.03)
    chain = diffusion.Process(diffusion.DiscretePath(steps=4))
    assert set(diffusion.DiscreteTimes()(chain, KEY, 100).tolist()) == {0.25, 0.5, 0.75, 1}


def exact_average_velocity(x, t, labels, span):
    """For unit Gaussian data, whose flow scales x by the deviation of x_t."""
    t, span = t[:, None, None, None], span[:, None, None, None]
    shrink = jnp.hypot(1 - (t - span), t - span) / jnp.hypot(1 - t, t)
    return diffusion.Output(x * (1 - shrink) / span)


def test_meanflow_target_is_met_by_the_true_average_velocity():
    t, end = jnp.linspace(0.5, 0.95, 6), jnp.linspace(0.0, 0.4, 6)
    # The pair that x_t expects, so that its velocity is the marginal one and leaves no residue.
    s = t[:, None, None, None]
    data, noise = DATA * (1 - s), DATA * s
    batch = diffusion.Batch(data, LABELS, 3)

    def error(network):
        return diffusion.MeanFlow().between(network, FLOW, batch, t, end, noise).logs["mse"]

    def instantaneous(x, t, labels, span):
        s = t[:, None, None, None]
        return diffusion.Output(x * (2 * s - 1) / ((1 - s) ** 2 + s**2))

    assert error(exact_average_velocity).max() < 1e-9
    assert error(instantaneous).min() > 1e-3


@pytest.mark.parametrize("steps", [1, 3])
def test_flow_map_is_exact_in_any_number_of_steps(steps):
    denoise = diffusion.guidance.NetworkDenoiser(exact_average_velocity, FLOW, LABELS)
    times = np.linspace(1, 0.5, steps + 1)
    noise = jnp.asarray(NOISE)
    x = diffusion.sample(denoise, FLOW, diffusion.FlowMap(), times, noise, lambda _: noise)
    np.testing.assert_allclose(x, NOISE * np.sqrt(0.5), atol=1e-5)


def test_meanflow_guidance_and_adaptive_weight():
    labels, t = np.array([0, 1, 2, 3, 1, 2]), jnp.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.9])
    objective = diffusion.MeanFlow(omega=2, kappa=0.25, guidance_interval=(0, 0.8))

    def losses(offset):
        def network(x, time, labels, span):
            return diffusion.Output(0 * x + labels[:, None, None, None] + offset)

        return objective.between(network, FLOW, diffusion.Batch(DATA, labels, 3), t, t, NOISE)

    own, velocity = labels[:, None, None, None], NOISE - DATA
    target = 2 * velocity + 0.25 * own - 1.25 * 3
    target[[3, 5]] = velocity[[3, 5]]  # A dropped label, and a time outside the interval.
    error = ((own - target) ** 2).sum((1, 2, 3))
    np.testing.assert_allclose(losses(0.0).logs["mse"] * 12, error, rtol=1e-5)
    slope = jax.jacobian(lambda offset: losses(offset).loss)(0.0)
    np.testing.assert_allclose(slope, 2 * (own - target).sum((1, 2, 3)) / (error + 0.01), rtol=1e-4)


def test_alignment_rewards_the_cosine_with_the_chosen_block():
    hidden = tuple(jax.random.normal(jax.random.key(i), (6, 2, 2, 4)) for i in range(3))

    def network(x, time, labels, span=None):
        return diffusion.Output(x, hidden=hidden)

    def holder(features, block=2):
        objective = diffusion.Aligned(block=block, weight=0.5, projector_width=8)
        return Holder(
            lambda: objective(network, FLOW, diffusion.Batch(DATA, LABELS, 3, features), KEY)
        )

    params = holder(jnp.ones((6, 2, 2, 5))).init(KEY)
    projected = hidden[1]
    for index, layer in enumerate(params["params"].values()):
        projected = projected @ layer["kernel"] + layer["bias"]
        projected = nn.silu(projected) if index < 2 else projected
    for sign in (1, -1):
        losses = holder(sign * 3 * projected).apply(params)
        np.testing.assert_allclose(losses.loss, losses.logs["mse"] - 0.5 * sign, atol=1e-4)
    with pytest.raises(UserError, match="3 blocks"):
        holder(projected, block=4).init(KEY)


def test_spatial_alignment_convolves_and_normalises_each_images_tokens():
    hidden, features = np.random.default_rng(1).normal(2, 3, (2, 6, 3, 4, 5)).astype("f4")
    objective, batch = diffusion.Aligned(block=1, spatial=True), diffusion.Batch(DATA, LABELS, 3)

    def network(x, *_):
        return diffusion.Output(x, hidden=(jnp.asarray(hidden),))

    holder = Holder(lambda: objective(network, FLOW, batch._replace(features=features), KEY))
    losses, params = holder.init_with_output(KEY)
    kernel, padded = params["params"]["projector"]["kernel"], np.pad(hidden, 1)[1:-1, ..., 1:-1]
    projected = sum(padded[:, i : i + 3, j : j + 4] @ kernel[i, j] for i, j in np.ndindex(3, 3))
    tokens = features.reshape(6, 12, 5)
    target = (tokens - 0.6 * tokens.mean(1, keepdims=True)) / tokens.std(1, keepdims=True)
    a, b = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (projected, target))
    expected = (a.reshape(b.shape) * b).sum(-1).mean(-1)
    np.testing.assert_allclose(losses.logs["alignment"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("objective", "process", "reason"),
    [
        (diffusion.Hybrid(), FLOW, "DiscretePath"),
        (diffusion.Hybrid(), diffusion.Process(diffusion.DiscretePath()), "learn_variance"),
        (diffusion.MeanFlow(), EDM, "Velocity"),
        (diffusion.MeanFlow(kappa=0.5, label_dropout=0), FLOW, "null class"),
        (diffusion.Aligned(), FLOW, "train_ds.features"),
    ],
)
def test_pairings_that_cannot_work_give_the_reason(objective, process, reason):
    with pytest.raises(UserError, match=reason):
        objective(lambda x, *_: diffusion.Output(x), process, diffusion.Batch(DATA, LABELS, 3), KEY)
