import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse import UserError
from diffuse.nn import DiT
from diffuse.nn.embeddings import TimeEmbedding, rope_angles, rope_table
from diffuse.nn.transformer import Block, BlockInputs

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RANDOM.bit_generator.state = np.random.PCG64(0).state


def shapes(network, *inputs):
    return jax.eval_shape(network.init, jax.random.key(0), *inputs)


def randomised(network, *inputs):
    """A new DiT outputs zeros, which would pass any comparison."""
    return jax.tree.map(
        lambda s: RANDOM.normal(0, 0.3, s.shape).astype("f4"), shapes(network, *inputs)
    )


def inputs(shape):
    return RANDOM.normal(size=shape).astype("f4"), np.full(shape[0], 0.4, "f4"), np.arange(shape[0])


@pytest.mark.parametrize(
    ("size", "count"),
    [("S", 32_865_056), ("B", 130_315_808), ("L", 457_840_672), ("XL", 674_834_720)],
)
def test_parameter_counts_are_the_papers(size, count):
    network = DiT(size, patch=2, learn_variance=True, num_classes=1000, null_class=True)
    params = shapes(network, *inputs((1, 32, 32, 4)))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def test_initialisation_is_the_papers():
    network, given = DiT(patch=4, width=64, depth=1, heads=2, num_classes=50), inputs((2, 8, 8, 3))
    output, variables = jax.jit(network.init_with_output)(jax.random.key(0), *given)
    params = variables["params"]
    assert not output.prediction.any()
    assert not params["block_0"]["modulation"]["kernel"].any()
    assert params["label"]["embedding"].std() == pytest.approx(0.02, rel=0.05)
    assert params["patches"]["kernel"].std() == pytest.approx(np.sqrt(2 / (48 + 64)), rel=0.05)


def test_lightning_block_follows_the_formulas():
    block = Block(2, rms_norm=True, swiglu=True, qk_norm=True)
    x, condition = RANDOM.normal(size=(1, 6, 16)), RANDOM.normal(size=(1, 1, 16))
    given = BlockInputs(condition, rope_table(rope_angles(2, 3, 8), jnp.float32))
    variables = randomised(block, x, given)
    p = variables["params"]

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def rms(layer, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * layer["scale"]

    def silu(x):
        return x / (1 + np.exp(-x))

    def rope(x):
        rates = 10000.0 ** (-4 * np.arange(2) / 8)
        angles = np.array([[*(r * rates), *(c * rates)] for r in range(2) for c in range(3)])
        return (x[..., 0::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)[:, None]

    tokens, attention = x.reshape(6, 16), p["attention"]
    m = dense(p["modulation"], silu(condition.ravel())).reshape(6, 16)
    qkv = dense(attention["qkv"], rms(p["attention_norm"], tokens) * (1 + m[1]) + m[0])
    q, k, v = qkv.reshape(6, 3, 2, 8).swapaxes(0, 1)
    q, k = rope(rms(attention["q_norm"], q)), rope(rms(attention["k_norm"], k))
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k.conj()).real / np.sqrt(8))
    mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    tokens = tokens + m[2] * dense(attention["out"], mixed.reshape(6, 16))
    halves = dense(p["mlp"]["first"], rms(p["mlp_norm"], tokens) * (1 + m[4]) + m[3])
    assert halves.shape[-1] == 2 * (8 * 16 // 3)
    tokens = tokens + m[5] * dense(p["mlp"]["second"], silu(halves[:, :42]) * halves[:, 42:])
    actual = jax.jit(block.apply)(variables, x, given)
    np.testing.assert_allclose(actual[0], tokens, atol=1e-4)


def test_a_block_takes_each_examples_own_subset_of_tokens_at_their_positions():
    block, rope = Block(2), rope_table(rope_angles(3, 4, 8), jnp.float32)
    x, condition = RANDOM.normal(size=(2, 4, 16)), RANDOM.normal(size=(2, 1, 16))
    variables, run = randomised(block, x, BlockInputs(condition)), jax.jit(block.apply)
    square = run(
        variables, x, BlockInputs(condition, rope_table(rope_angles(2, 2, 8), jnp.float32))
    )
    # RoPE sees only offsets, so any 2×2 square of the larger grid gives the same. A row does not.
    found = run(
        variables, x, BlockInputs(condition, rope[0][np.array([[6, 7, 10, 11], [4, 5, 6, 7]])])
    )
    np.testing.assert_allclose(found[0], square[0], atol=1e-4)
    assert np.abs(found[1] - square[1]).max() > 0.01


def test_the_head_sees_the_input_afresh_and_the_trunk_only_as_its_condition():
    network = DiT(
        width=8, depth=1, heads=1, head_depth=1, head_width=16, head_heads=2, num_classes=2
    )
    x, time, labels = inputs((2, 4, 6, 1))
    variables = randomised(network, x, time, labels)
    predict = jax.jit(lambda *given: network.apply(*given).prediction)
    assert (
        np.abs(predict(variables, x, time, labels) - predict(variables, x, time, 1 - labels)).max()
        > 1e-3
    )

    variables["params"]["head_condition"]["kernel"][:] = 0
    cut = predict(variables, x, time, labels)
    np.testing.assert_array_equal(cut, predict(variables, x, time + 0.3, 1 - labels))
    # With no position table in the head, moving the patches moves the output.
    moved = predict(variables, np.roll(x, 2, axis=2), time, labels)
    np.testing.assert_allclose(moved, np.roll(cut, 2, axis=2), atol=1e-5)
    assert cut.std() > 0.1


def test_bfloat16_keeps_float32_weights_and_outputs_and_stays_close():
    exact, given = DiT(width=16, depth=1, heads=2, dtype="float32"), inputs((2, 4, 4, 3))
    fast = exact.clone(dtype="bfloat16")
    variables = randomised(fast, *given)
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes(fast, *given))} == {np.dtype("f4")}
    wanted, actual = (jax.jit(network.apply)(variables, *given) for network in (exact, fast))
    assert (actual.prediction.dtype, actual.hidden[0].dtype) == (jnp.float32, jnp.bfloat16)
    assert 0 < np.abs(actual.prediction - wanted.prediction).max() < 0.05 * wanted.prediction.max()


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (DiT(patch=(2, 2, 2)), r"patch is \(2, 2, 2\), .* \(6, 8, 1\).* or 2 of them"),
        (DiT(patch=0), "patch is 0"),
        (DiT(patch=(2, 1.5)), "whole number"),
        (DiT(width=50, heads=3), "multiple of 12"),
        (DiT("XXL"), "'XL'"),
        (DiT(prefix_tokens=4, prefix_from=12), "blocks are 0 to 11"),
    ],
)
def test_sizes_that_do_not_fit_are_named(network, reason):
    with pytest.raises(UserError, match=reason):
        shapes(network, *inputs((1, 6, 8, 1)))


@pytest.mark.parametrize("remat", [False, True])
def test_scanned_blocks_give_the_same_outputs_and_gradients_from_the_same_weights(remat):
    plain = DiT(width=8, depth=3, heads=2, head_depth=2, head_width=16, head_heads=2, few_step=True)
    scanned, given = plain.clone(scan=True, remat=remat), inputs((2, 4, 4, 1))
    assert shapes(scanned, *given) == shapes(plain, *given)
    variables = randomised(plain, *given)

    def results(network):
        def loss(variables):
            output, change = jax.jvp(lambda x: network.apply(variables, x, *given[1:]), *tangent)
            return (output.prediction * change.prediction).mean() + output.hidden[1].mean(), output

        tangent = (given[:1],) * 2
        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(variables))

    for actual, wanted in zip(results(scanned), results(plain), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4 * max(np.abs(wanted).max(), 1))


def test_a_scan_holds_one_block_however_deep_the_network():
    def calls(depth, scan):
        network, given = DiT(width=8, depth=depth, heads=2, scan=scan), inputs((1, 4, 4, 1))
        lowered = jax.jit(network.apply).lower(shapes(network, *given), *given)
        return lowered.as_text().count("call @_apply")

    assert (calls(5, False), calls(5, True)) == (5, 1)


def test_each_block_starts_from_weights_of_its_own():
    params = jax.jit(DiT(width=8, depth=2, heads=2).init)(jax.random.key(0), *inputs((1, 4, 4, 1)))
    first, second = (params["params"][f"block_{i}"]["mlp"]["first"]["kernel"] for i in range(2))
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.2


EVERY_OPTION = {
    **dict.fromkeys(["rms_norm", "swiglu", "rope", "qk_norm", "few_step", "learn_variance"], True),
    **{"head_depth": 1, "head_width": 16, "head_heads": 2, "head_projection": False},
    **{"condition_silu": True, "fourier_time": True, "position_table": False, "rope_span": 16.0},
    **{"inner_bias": False, "final_layer_norm": True, "mlp_epsilon": 1e-5},
    **{"bottleneck": 3, "prefix_tokens": 2, "prefix_from": 1},
}


def test_every_option_works_with_a_caption_and_in_a_scan():
    plain = DiT(width=8, depth=3, heads=2, num_classes=2, **EVERY_OPTION)
    x, time, classes = inputs((2, 4, 6, 1))
    caption = RANDOM.normal(size=(2, 3, 5)).astype("f4")
    caption[..., -1] = 1
    labels = {"label": classes, "text": caption}
    variables = randomised(plain, x, time, labels)
    predict = jax.jit(plain.apply)
    wanted = predict(variables, x, time, labels)
    assert [each.shape for each in wanted.hidden] == [(2, 2, 3, 8)] * 3
    other = predict(variables, x, time, labels | {"text": caption[::-1]})
    assert np.abs(other.prediction - wanted.prediction).max() > 1e-3
    scanned = jax.jit(plain.clone(scan=True, remat=True).apply)(variables, x, time, labels)
    largest = np.abs(wanted.prediction).max()
    np.testing.assert_allclose(scanned.prediction, wanted.prediction, atol=1e-5 * largest)
    separate = plain.clone(embedders_per_block=True, dtype="bfloat16")
    assert shapes(separate, x, time, labels)["params"]["label"]["embedding"].shape == (2, 3 * 8)


def test_random_frequencies_of_time_are_never_trained():
    layer, time = TimeEmbedding(4, fourier=True), np.float32([0.3])
    slopes = jax.jit(jax.grad(lambda v: layer.apply(v, time).sum()))(randomised(layer, time))
    assert slopes["params"]["first"]["kernel"].any() and not slopes["params"]["frequencies"].any()
