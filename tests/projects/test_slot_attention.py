"""Slot Attention against the papers' formulas, and the invariances that define ISA."""

import functools

import jax
import numpy as np
import pytest
from flax import linen
from scipy import special

from diffuse import UserError, nn
from diffuse.projects.slots.slot_attention import INVARIANCES, Frames, coordinates

SIDE, SLOTS, WIDTH = 9, 3, 8
GRID = np.asarray(coordinates(SIDE, SIDE))
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(2, SIDE**2, 5)).astype(np.float32)
START = Frames(
    RNG.uniform(-0.5, 0.5, (2, SLOTS, 2)).astype(np.float32),
    RNG.uniform(0.1, 0.3, (2, SLOTS, 2)).astype(np.float32),
    RNG.uniform(-0.2, 0.2, (2, SLOTS)).astype(np.float32),
)


def start(invariance):
    return Frames(*START[: INVARIANCES.index(invariance)])


def randomised(module, *inputs):
    keys = dict.fromkeys(["params", "slots"], jax.random.key(0))
    shapes, rng = jax.eval_shape(lambda: module.init(keys, *inputs)), np.random.default_rng(1)
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


@functools.cache
def attention(invariance):
    module = nn.SlotAttention(SLOTS, WIDTH, hidden=6, iterations=2, invariance=invariance)
    variables = randomised(module, FEATURES, GRID)
    return variables["params"], functools.partial(jax.jit(module.apply), variables)


def norm(x, scale=1, bias=0):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * scale + bias


def dense(x, kernel, bias=0):
    return x @ kernel + bias


def mlp(x, p):
    return dense(dense(norm(x, **p["norm"]), **p["up"]).clip(0), **p["down"])


def turned(offsets, angles):
    """Rᵀ·offset, with R acting on (x, y)."""
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    return (offsets[..., ::-1] @ rotations)[..., ::-1]


def by_the_papers(p, features, position, scale, angle):
    """One image, with a key and a value built for every pair of slot and cell."""
    if position is None:
        ramps = (GRID + 1) / 2
        features = mlp(features + dense(np.hstack([ramps, 1 - ramps]), **p["position"]), p["mix"])
    inputs = [dense(norm(features, **p["input_norm"]), **p[name]) for name in ("key", "value")]
    slots, angles = p["slots"], np.zeros(SLOTS) if angle is None else angle
    for is_last in (False, False, True):
        keys, values = inputs
        if position is not None:
            f, relative = p["placed"], turned(GRID - position[:, None], angles)
            relative /= 1 if scale is None else 5 * scale[:, None]
            placed = (norm(x + dense(relative, f["position"], f["position_bias"])) for x in inputs)
            hidden = (dense(x, f["up"], f["up_bias"]).clip(0) for x in placed)
            keys, values = (dense(x, f["down"], f["down_bias"]) for x in hidden)
        queries = dense(norm(slots, **p["slot_norm"]), **p["query"])
        weights = special.softmax((queries[:, None] * keys).sum(-1) / WIDTH**0.5, axis=0)
        weights /= weights.sum(-1, keepdims=True)
        if position is not None:
            position = weights @ GRID
        if angle is not None:
            c = np.array([np.cov(GRID.T, aweights=w, ddof=0) for w in weights])
            angle = angles = np.arctan(2 * c[:, 0, 1] / (c[:, 1, 1] - c[:, 0, 0])) / 2
        if scale is not None:
            squares = turned(GRID - position[:, None], angles) ** 2
            scale = np.sqrt((weights[..., None] * squares).sum(1))
        if not is_last:
            updates = (weights[..., None] * values).sum(1)
            slots = np.asarray(GRU({"params": p["gru"]}, slots, updates)[0])
            slots = slots + mlp(slots, p["mlp"])
    return slots, Frames(position, scale, angle)


GRU = jax.jit(linen.GRUCell(WIDTH).apply)


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=5e-4), found, expected)


@pytest.mark.parametrize("invariance", INVARIANCES)
def test_each_form_follows_the_papers_formulas(invariance):
    params, run = attention(invariance)
    found, first = jax.tree.map(
        lambda a: np.asarray(a)[1], (run(FEATURES, GRID, start(invariance)), start(invariance))
    )
    assert_close(found, by_the_papers(params, FEATURES[1], *first))


@pytest.mark.parametrize("invariance", INVARIANCES[1:])
def test_shifting_features_and_start_shifts_the_positions_and_keeps_the_slots(invariance):
    run, first, shift = attention(invariance)[1], start(invariance), np.float32([0.5, -0.25])
    slots, frames = run(FEATURES, GRID, first)
    moved = run(FEATURES, GRID + shift, first._replace(position=first.position + shift))
    assert_close(moved, (slots, frames._replace(position=frames.position + shift)))
    assert np.abs(run(FEATURES, GRID + shift, first)[0] - slots).max() > 0.01


def test_plain_slots_change_with_a_shift():
    run = attention("none")[1]
    assert (
        np.abs(run(FEATURES, GRID + 0.5, Frames())[0] - run(FEATURES, GRID, Frames())[0]).max()
        > 0.01
    )


@pytest.mark.parametrize(
    "invariance, factor", [("scale", (0.5, 1.5)), ("rotation", (1.5, 1.5)), ("translation", 1.5)]
)
def test_scaling_features_and_start_scales_the_frames_and_keeps_the_slots(invariance, factor):
    def scaled(frames):
        factors = np.float32(factor)
        scale = None if frames.scale is None else frames.scale * factors
        return frames._replace(position=frames.position * factors, scale=scale)

    run, first = attention(invariance)[1], start(invariance)
    slots, frames = run(FEATURES, GRID, first)
    found = run(FEATURES, GRID * np.float32(factor), scaled(first))
    if invariance == "translation":
        assert np.abs(found[0] - slots).max() > 0.01
    else:
        assert_close(found, (slots, scaled(frames)))


def test_turning_features_and_start_turns_the_frames_and_keeps_the_slots():
    def turn(points):
        return turned(points.reshape(1, -1, 2), [-0.1]).reshape(points.shape).astype(np.float32)

    def follow(frames):
        return Frames(turn(np.asarray(frames.position)), frames.scale, frames.angle + 0.1)

    # A long grid keeps the axes away from 45°, where they swap.
    run, grid = attention("rotation")[1], GRID * np.float32([0.3, 1])
    slots, frames = run(FEATURES, grid, START)
    assert_close(run(FEATURES, turn(grid), follow(START)), (slots, follow(frames)))


def test_frames_have_finite_gradients_for_a_point_a_disc_and_a_diagonal():
    weights = np.stack(
        [np.eye(SIDE**2)[3], np.full(SIDE**2, SIDE**-2), np.eye(SIDE).ravel() / SIDE]
    )

    def total(weights):
        frames = START.fitted(weights[None], GRID)
        return sum(part.sum() for part in frames), frames

    gradient, frames = jax.jit(jax.grad(total, has_aux=True))(weights)
    assert np.isfinite(gradient).all()
    np.testing.assert_allclose(np.abs(frames.angle[0]), [0, 0, np.pi / 4], atol=1e-5)


def test_sampled_slots_come_from_the_key():
    module = nn.SlotAttention(SLOTS, WIDTH, 6, iterations=1, invariance="none", sample_slots=True)
    run = functools.partial(
        jax.jit(module.apply), randomised(module, FEATURES, GRID), FEATURES, GRID
    )
    first, again, other = (run(rngs={"slots": jax.random.key(seed)})[0] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 0.1


def test_the_decoder_draws_a_slot_wherever_its_frame_is():
    decoder, shape = nn.BroadcastDecoder(width=8, depth=2, patch=2), (18, 18, 3)
    slots = FEATURES[:1, :1].repeat(2, axis=1)
    frames = Frames(np.float32([[[0, 0], [0.25, 0.5]]]))
    variables = randomised(decoder, slots, frames, shape)
    here, there = np.asarray(
        jax.jit(decoder.apply, static_argnums=3)(variables, slots, frames, shape)
    )[0]
    np.testing.assert_allclose(there[2:, 4:], here[:-2, :-4], atol=1e-5)
    assert np.abs(there - here).max() > 0.1


def test_bad_settings_are_refused():
    with pytest.raises(UserError, match="Did you mean 'rotation'"):
        nn.SlotAttention(invariance="rotate")
    with pytest.raises(UserError, match="do not tile 35×35"):
        randomised(nn.BroadcastDecoder(patch=2), FEATURES, Frames(), (35, 35, 3))
