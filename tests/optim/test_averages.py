import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from diffuse import UserError, optim
from diffuse.optim import averages
from diffuse.optim.newton_schulz import orthogonalised


def averaged(average, trajectory):
    """Returns the average after each update. `trajectory[0]` is the initial weight."""

    def advance(value, step):
        value = averages.update(average, value, trajectory[step], step)
        return value, value

    return jax.lax.scan(advance, averages.start(trajectory[0]), jnp.arange(1, len(trajectory)))[1]


def test_ema_starts_from_the_weights_in_float32():
    history = averaged(optim.EMA(0.9999, warm_up=False), jnp.array([1] + [2] * 1000, jnp.bfloat16))
    assert history.dtype == jnp.float32
    assert history[-1] == pytest.approx(2 - 0.9999**1000, rel=1e-4)


def test_warm_up_and_half_life():
    assert averaged(optim.EMA(0.9999), jnp.array([0.0, 1.0]))[0] == pytest.approx(1 - 2 / 11)
    assert optim.EMA(0.99).rate(jnp.array(10**6)) == pytest.approx(0.01)
    half_life = optim.HalfLifeEMA(steps=100)
    assert half_life.rate(jnp.array(1)) == 1
    assert (1 - half_life.rate(jnp.array(201))) ** 10 == pytest.approx(0.5, rel=1e-4)
    assert (1 - half_life.rate(jnp.array(10**6))) ** 100 == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("length", [0.05, 0.2])
def test_power_average_has_the_relative_length_asked_for(length):
    time = jnp.linspace(0, 1, 4001)
    mean, square = (averaged(optim.PowerEMA(length), time**power)[-1] for power in (1, 2))
    assert np.sqrt(square - mean**2) == pytest.approx(length, rel=0.01)


def test_snapshots_rebuild_a_length_that_was_never_tracked():
    walk = jnp.asarray(np.random.default_rng(0).normal(size=(2001, 8)).cumsum(0), jnp.float32)
    tracked = {length: averaged(optim.PowerEMA(length), walk) for length in (0.05, 0.1, 0.15)}
    snapshots = [(step, length) for step in range(100, 2001, 100) for length in (0.05, 0.1)]
    weights = averages.mixing_weights(*zip(*snapshots, strict=True), 2000, 0.15)
    rebuilt = sum(w * tracked[s][step - 1] for w, (step, s) in zip(weights, snapshots, strict=True))
    wanted = tracked[0.15][-1]
    assert np.abs(rebuilt - wanted).max() < 0.02 * np.abs(tracked[0.1][-1] - wanted).max()


def test_impossible_averages_are_refused():
    with pytest.raises(UserError, match=r"0\.288"):
        optim.PowerEMA(0.5)
    with pytest.raises(UserError, match="below 1"):
        optim.EMA(1.0)


def test_schedules():
    trapezoid = optim.trapezoid(2.0, 100, warm_up=0.1, cool_down=0.5)
    assert [trapezoid(step) for step in (0, 9, 50, 75, 99)] == pytest.approx([0.2, 2, 2, 1, 0.04])
    assert optim.trapezoid(2.0, 1)(0) == 2
    edm2 = optim.inverse_root(1.0, warm_up_steps=10, decay_from=100)
    assert [edm2(step) for step in (4, 50, 400)] == pytest.approx([0.5, 1, 0.5])


def muon_updates(optimizer):
    """Three updates of wide, square, tall and convolution weights, some of one shape."""
    random = np.random.default_rng(0)
    shapes = {"a": (8, 32), "b": (8, 32), "c": (8, 8), "d": (24, 8), "e": (3, 3, 2, 4), "f": (5,)}

    def tree():
        # Like real gradients, these are far from full rank.
        return {
            name: (random.normal(size=s) * np.geomspace(1, 1e-3, s[-1]) + 1).astype("f4")
            for name, s in shapes.items()
        }

    params, update = tree(), jax.jit(optimizer.update)
    state = optimizer.init(params)
    for _ in range(3):
        updates, state = update(tree(), state, params)
    return updates, state, update.lower(params, state, params).compile().as_text()


@pytest.mark.parametrize("turbo", [False, True])
def test_muon_gives_the_updates_and_state_of_optax_with_no_loop(turbo):
    def layout(x):
        numbers = optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)
        return numbers if x.ndim > 1 else None

    plain = optax.contrib.muon(
        0.1,
        ns_steps=3 if turbo else 5,
        preconditioning="aol" if turbo else "frobenius",
        beta=0.9,
        weight_decay=0.1,
        adam_b2=0.99,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(layout, params),
    )
    *wanted, looped = muon_updates(plain)
    *found, program = muon_updates(optim.muon(0.1, weight_decay=0.1, turbo=turbo, dtype="float32"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, wanted)
    assert " while(" in looped and " while(" not in program


@pytest.mark.parametrize("turbo", [False, True])
def test_muon_in_bfloat16_is_as_exact_as_optax_in_bfloat16(turbo):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(rows, 64)))[0] for rows in (64, 256))
    gradient = jnp.float32(left * np.geomspace(1, 0.01, 64) @ right.T)
    exact, rounded = (
        orthogonalised(gradient, turbo, dtype) for dtype in (jnp.float32, jnp.bfloat16)
    )
    plain = optax.contrib.scale_by_muon(
        ns_steps=3 if turbo else 5, beta=0, preconditioning="aol" if turbo else "frobenius"
    )
    theirs, _ = plain.update(gradient.astype("bfloat16"), plain.init(gradient.astype("bfloat16")))
    assert rounded.dtype == jnp.float32 and theirs.dtype == jnp.bfloat16
    error, their_error = (
        np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (rounded, theirs)
    )
    assert 0 < error < min(1.25 * their_error, 0.1)


@pytest.mark.parametrize("turbo", [False, True])
def test_muon_evens_out_hidden_matrices_and_leaves_embeddings_to_adam(turbo):
    gradient = jnp.diag(jnp.array([1.0, 0.3, 0.1, 0.05])) @ jnp.linalg.qr(jnp.eye(4) + 0.5)[0]
    tree = {"block_0": {"kernel": gradient}, "label": {"embedding": gradient}}
    optimizer = optim.muon(1.0, turbo=turbo)
    updates, _ = jax.jit(optimizer.update)(tree, optimizer.init(tree), tree)
    singular = np.linalg.svd(updates["block_0"]["kernel"], compute_uv=False)
    assert singular.max() / singular.min() < 2
    embedding = updates["label"]["embedding"]
    np.testing.assert_allclose(embedding / np.abs(embedding).max(), -np.sign(gradient), atol=1e-3)
