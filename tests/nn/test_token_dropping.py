import itertools

import first_updates
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse import UserError
from diffuse.nn import DiT, token_dropping
from diffuse.nn.embeddings import rope_angles, rope_table
from diffuse.nn.transformer import Block, BlockInputs

KEY = jax.random.key(0)


def with_random_weights(network, *inputs):
    random, shapes = np.random.default_rng(0), jax.eval_shape(network.init, KEY, *inputs)
    return jax.tree.map(lambda s: random.normal(0, 0.3, s.shape).astype("f4"), shapes)


def test_a_quarter_is_one_patch_of_each_square_and_each_is_as_likely():
    kept = np.asarray(token_dropping.choose(KEY, 2000, (4, 6), 0.75))
    squares = kept // 6 // 2 * 3 + kept % 6 // 2
    assert (np.sort(squares) == np.arange(6)).all()
    np.testing.assert_allclose(np.bincount(kept.ravel()) / 2000, 0.25, atol=0.04)


@pytest.mark.parametrize(
    ("grid", "dropout", "count"), [((7, 7), 0.6, 20), ((9,), 0.99, 1), ((2, 3, 5), 0.5, 15)]
)
def test_any_grid_keeps_distinct_patches_and_each_in_turn(grid, dropout, count):
    kept = np.asarray(token_dropping.choose(KEY, 200, grid, dropout))
    assert {len(set(row)) for row in kept.tolist()} == {count}
    assert set(kept.ravel()) == set(range(np.prod(grid)))


def test_kept_tokens_attend_only_to_each_other_from_their_own_positions():
    tokens, block = np.random.default_rng(0).normal(size=(2, 7, 8)).astype("f4"), Block(2)
    rope = rope_table(np.pad(rope_angles(2, 3, 4), [(1, 0), (0, 0)]), jnp.float32)
    inputs = BlockInputs(tokens[:, :1], rope)
    weights = with_random_weights(block, tokens, inputs)

    def run(tokens, inputs):
        return [jax.jit(block.apply)(weights, tokens, inputs)]

    (found,) = token_dropping.on_kept(run, tokens, inputs, jnp.array([[4, 0], [2, 5]]), 1)
    for example, rows in enumerate([[0, 1, 5], [0, 3, 6]]):
        wanted = tokens[example].copy()
        alone = BlockInputs(tokens[example, None, :1], rope[:, rows])
        wanted[rows] = run(tokens[example, None, rows].swapaxes(0, 1), alone)[0][0]
        np.testing.assert_allclose(found[example], wanted, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"prefix_tokens": 2, "prefix_from": 2, "scan": True, "remat": True}]
)
def test_only_training_drops_tokens_and_only_in_the_middle_blocks(options):
    dense = DiT(patch=1, width=8, depth=4, heads=2, rope=True, **options)
    sparse = dense.clone(token_dropout=0.75)
    given = np.random.default_rng(1).normal(size=(3, 4, 4, 1)), np.full(3, 0.4), np.zeros(3, int)
    weights = with_random_weights(dense, *given)

    def output(network, train):
        apply = jax.jit(network.apply, static_argnames="train")
        return apply(weights, *given, train=train, rngs={"dropout": KEY})

    whole, dropped = output(dense, True), output(sparse, True)
    np.testing.assert_array_equal(output(sparse, False).prediction, whole.prediction)
    np.testing.assert_allclose(dropped.hidden[0], whole.hidden[0], atol=1e-5)
    changed = [(a != b).any(-1) for a, b in itertools.pairwise(dropped.hidden)]
    assert [each.sum((1, 2)).tolist() for each in changed] == [[4] * 3, [4] * 3, [16] * 3]
    assert (changed[0] == changed[1]).all() and (changed[0][0] != changed[0][1]).any()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"token_dropout": 1.0}, "from 0 to below 1"),
        ({"depth": 2}, "depth 2. Set sparse_blocks"),
        ({"sparse_blocks": (1, 3)}, "before its last block"),
        ({"sparse_blocks": 2}, r"\(first, last\)"),
    ],
)
def test_a_route_that_cannot_work_is_refused(options, reason):
    network = DiT(**{"width": 8, "depth": 4, "heads": 2, "token_dropout": 0.5} | options)
    with pytest.raises(UserError, match=reason):
        jax.eval_shape(network.init, KEY, jnp.zeros((1, 4, 4, 1)), jnp.zeros(1), jnp.zeros(1, int))


@pytest.mark.parametrize("config", ["imf", "repa", "text"])
def test_the_sparse_block_learns_under_other_objectives_and_conditions(config, tmp_path):
    trainer = first_updates.small_trainer(config, tmp_path)
    network = trainer.model.network.clone(depth=3, token_dropout=0.5)
    trainer = trainer.replace(model=trainer.model.clone(network=network))
    fresh, losses, last = first_updates.measure(trainer)
    gates = "params.net.block_1.modulation.kernel"
    assert np.isfinite(losses).all() and last["collections.skipped_updates.total"] == 0
    assert last[gates].any() and not fresh[gates].any()


@pytest.mark.parametrize("scan", [False, True])
def test_dropout_zeroes_each_branch_of_each_block_on_its_own_and_only_in_training(scan):
    plain = DiT(patch=1, width=16, depth=3, heads=2, scan=scan)
    given = np.random.default_rng(1).normal(size=(8, 8, 8, 1)), np.full(8, 0.4), np.zeros(8, int)
    weights, network = with_random_weights(plain, *given), plain.clone(dropout=0.5)
    apply = jax.jit(
        lambda net, train: net.apply(weights, *given, train=train, rngs={"dropout": KEY}),
        static_argnums=(0, 1),
    )
    np.testing.assert_array_equal(apply(network, False).prediction, apply(plain, False).prediction)
    first, second = (a == b for a, b in itertools.pairwise(apply(network, True).hidden))
    found = [first.mean(), second.mean(), (first & second).mean()]
    np.testing.assert_allclose(found, [1 / 4, 1 / 4, 1 / 16], atol=0.02)
