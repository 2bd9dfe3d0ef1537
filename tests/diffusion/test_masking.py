"""Masked diffusion, against the papers' formulas and a known distribution."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from diffuse import UserError, diffusion
from diffuse.diffusion.guidance import ClassifierFree, NetworkDenoiser

K, L = 3, 4
RANDOM = np.random.default_rng(0)
ALL = np.array(list(itertools.product(range(K), repeat=L)))
JOINT = RANDOM.dirichlet(np.full(len(ALL), 0.3))
PROCESS = diffusion.Masking(vocabulary_size=K)


def exact(x, time, labels, span=None):
    fits = ((x[:, None] == ALL) | (x[:, None] == K)).all(axis=-1)
    return diffusion.Output(
        jnp.log(jnp.einsum("bn,nlk->blk", fits * JOINT, np.eye(K)[ALL]) + 1e-20)
    )


def fixed(logits):
    return lambda x, time, labels, span=None: diffusion.Output(jnp.asarray(logits, jnp.float32))


def sampled(network, solver, steps, count, wrappers=(), times=None):
    def noise(index):
        return PROCESS.noise(jax.random.fold_in(jax.random.key(0), index), (count, L))

    denoise = NetworkDenoiser(network, PROCESS, jnp.zeros(count, int), wrappers)
    times = np.linspace(1, 0, steps + 1) if times is None else np.array(times)
    run = jax.jit(lambda: diffusion.sample(denoise, PROCESS, solver, times, noise(0), noise))
    return np.asarray(run()).astype(int)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_loss_is_that_of_md4_and_mdlm(schedule):
    process, t = diffusion.Masking(schedule, K), np.float32([0.001, 0.2, 0.5, 0.9, 0.999])
    logits, data = RANDOM.normal(size=(5, L, K)), RANDOM.integers(K, size=(5, L))
    noise = RANDOM.uniform(size=(5, L, 4)).astype(np.float32)
    noise[0, 0] = 0
    given = jnp.float32(data), jnp.zeros(5, int), jnp.asarray(t), jnp.asarray(noise)
    found = diffusion.MaskedCrossEntropy().at(fixed(logits), process, *given).loss

    def alpha(t):
        return 1 - t if schedule == "linear" else 1 - np.cos(np.pi / 2 * (1 - t))

    t = t.astype(float)
    log_p = np.take_along_axis(special.log_softmax(logits, -1), data[..., None], -1)[..., 0]
    masked_log_p = (log_p * (noise[..., 0] < 1 - alpha(t)[:, None])).sum(axis=1)
    # MD4 weighs by α′/(1 − α). MDLM weighs by σ′/(e^σ − 1), where α = e^−σ.
    md4 = (alpha(t + 1e-7) - alpha(t - 1e-7)) / 2e-7 / (1 - alpha(t)) * masked_log_p
    sigma_rate = (np.log(alpha(t - 1e-9)) - np.log(alpha(t + 1e-9))) / 2e-9
    mdlm = -masked_log_p * sigma_rate / np.expm1(-np.log(alpha(t)))
    np.testing.assert_allclose(found * L, md4, rtol=1e-3)
    np.testing.assert_allclose(found * L, mdlm, rtol=1e-3)


@pytest.mark.parametrize(
    ("schedule", "by_count"), [("linear", True), ("linear", False), ("cosine", False)]
)
def test_with_exact_conditionals_the_mean_loss_is_the_negative_log_likelihood(schedule, by_count):
    row, count = JOINT.argsort()[-10], 40_000
    batch = diffusion.Batch(jnp.tile(jnp.float32(ALL[row]), (count, 1)), jnp.zeros(count, int), 0)
    objective = diffusion.MaskedCrossEntropy(by_count=by_count)
    process = diffusion.Masking(schedule, K)
    loss = jax.jit(lambda: objective(exact, process, batch, jax.random.key(0)).loss)()
    assert L * loss.mean() == pytest.approx(-np.log(JOINT[row]), rel=0.01 if by_count else 0.04)


def test_a_step_for_each_token_samples_exactly_and_one_step_samples_the_marginals():
    marginals = np.einsum("n,nlk->lk", JOINT, np.eye(K)[ALL])
    independent = marginals[np.arange(L), ALL].prod(axis=1)
    assert np.abs(independent - JOINT).sum() / 2 > 0.3
    for steps, expected in (L, JOINT), (1, independent):
        found = sampled(exact, diffusion.Unmasking(), steps, 10_000) @ K ** np.arange(L)[::-1]
        assert np.abs(np.bincount(found, minlength=K**L) / 10_000 - expected).sum() / 2 < 0.05


def test_each_token_is_revealed_with_the_schedules_probability_or_the_surest_first():
    logits = np.tile(np.outer([1, 30, 0, 20], [1, 0, 0]), (4000, 1, 1))
    random = sampled(fixed(logits), diffusion.Unmasking(), 1, 4000, times=[1, 0.7])
    np.testing.assert_allclose((random != K).mean(axis=0), 0.3, atol=0.025)
    surest = sampled(fixed(logits), diffusion.Unmasking("confident"), 1, 4000, times=[1, 0.5])
    assert (surest == [K, 0, K, 0]).all()


def test_temperature_and_guidance_act_on_the_logits():
    strong, weak = np.array([1.0, 0.0, -0.5]), np.array([0.5, 0.0, 0.5])

    def network(x, time, labels, span=None):
        rows = jnp.where(labels["label"][:, None], weak, strong)
        return diffusion.Output(jnp.broadcast_to(rows[:, None], (*x.shape, K)))

    guidance = [ClassifierFree(diffusion.Guidance(2.0), {"label": 1})]
    found = sampled(network, diffusion.Unmasking(temperature=2.0), 2, 4000, guidance)
    expected = special.softmax((2 * strong - weak) / 2)
    np.testing.assert_allclose(np.bincount(found.ravel()) / found.size, expected, atol=0.015)
    assert not sampled(network, diffusion.Unmasking(temperature=0), 2, 8, guidance).any()
    with pytest.raises(UserError, match="The temperature is -1"):
        diffusion.Unmasking(temperature=-1)


def test_redrawing_keeps_an_exact_distribution_and_mends_poor_early_draws():
    def blind_at_first(x, time, labels, span=None):
        is_last = (x == K).sum(axis=1)[:, None, None] == 1
        return diffusion.Output(jnp.where(is_last, exact(x, time, labels).prediction, 0))

    def distance(network, solver):
        found = sampled(network, solver, 60, 6000) @ K ** np.arange(L)[::-1]
        return np.abs(np.bincount(found, minlength=K**L) / 6000 - JOINT).sum() / 2

    assert distance(exact, diffusion.Unmasking(redraw=True)) < 0.05
    assert distance(blind_at_first, diffusion.Unmasking(redraw=True)) < 0.06
    assert distance(blind_at_first, diffusion.Unmasking()) > 0.25


def test_redrawing_leaves_known_tokens_alone():
    start = jnp.float32([[2, K, 1, K], [2, 2, 2, 2]])
    denoise = NetworkDenoiser(fixed(np.tile([30, 0, 0], (2, L, 1))), PROCESS, jnp.zeros(2, int))

    def noise(index):
        return PROCESS.noise(jax.random.fold_in(jax.random.key(0), index), start.shape)

    solver, times = diffusion.Unmasking(redraw=True), np.linspace(1, 0, 30)
    found = diffusion.sample(denoise, PROCESS, solver, times, noise(0), noise, start=start)
    assert found.tolist() == [[2, 0, 1, 0], [2, 2, 2, 2]]
