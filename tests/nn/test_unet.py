import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffuse.errors import UserError
from diffuse.nn.unet import UNet

SMALL = dict(width=8, multipliers=[1, 2], blocks_per_level=1, num_classes=3, null_class=True)
X = np.random.default_rng(0).normal(size=(2, 4, 6, 5)).astype(np.float32)
TIME, LABELS = np.array([-0.7, 0.9], np.float32), np.array([1, 3])


def shapes(network, shape):
    x = jnp.zeros((2, *shape))
    return jax.eval_shape(network.init, jax.random.key(0), x, TIME, LABELS)["params"]


@pytest.fixture(scope="module")
def params():
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda leaf: rng.normal(0, 0.4, leaf.shape).astype(np.float32),
        shapes(UNet(**SMALL), X.shape[1:]),
    )


def predict(params, **fields):
    return jax.jit(UNet(**SMALL, **fields).apply)({"params": params}, X, TIME, LABELS).prediction


def test_the_default_has_the_papers_56_million_parameters():
    count = sum(leaf.size for leaf in jax.tree.leaves(shapes(UNet(), (32, 32, 3))))
    assert round(count / 1e6) == 56


def test_it_equals_the_architecture_written_out_in_pytorch(torch, params):
    f, p = torch.nn.functional, jax.tree.map(torch.tensor, params)

    def linear(x, p):
        return (x.movedim(1, -1) @ p["kernel"] + p["bias"]).movedim(-1, 1)

    def conv(x, p):
        return f.conv2d(x, p["kernel"].permute(3, 2, 0, 1), p["bias"], padding=1)

    def norm(x, p):
        return f.group_norm(x, x.shape[1] // 4, p["scale"], p["bias"], eps=1e-6)

    def block(x, p, resample=lambda x: x, attention=False):
        h = conv(resample(f.silu(norm(x, p["norm_0"]))), p["conv_0"])
        h = h + linear(c, p["condition"])[..., None, None]
        h = conv(f.silu(norm(h, p["norm_1"])), p["conv_1"])
        x = (h + (linear(resample(x), p["skip"]) if "skip" in p else x)) / 2**0.5
        if attention:
            q, k, v = linear(norm(x, p["norm_2"]), p["qkv"]).flatten(2).mT.chunk(3, -1)
            h = f.scaled_dot_product_attention(q, k, v).mT.reshape(x.shape)
            x = (x + linear(h, p["out"])) / 2**0.5
        return x

    angles = torch.tensor(TIME)[:, None] * 10_000 ** (-torch.arange(4) / 3)
    one_hot = torch.tensor([[0, 3**0.5, 0], [0, 0, 0]])
    c = torch.cat([angles.sin(), angles.cos()], 1) + linear(one_hot, p["label"])
    c = f.silu(linear(f.silu(linear(c, p["condition_0"])), p["condition_1"]))
    stem = conv(torch.tensor(X).movedim(-1, 1), p["stem"])
    fine = block(stem, p["encoder_0_0"])
    down = block(fine, p["down_1"], lambda x: f.avg_pool2d(x, 2))
    coarse = block(down, p["encoder_1_0"], attention=True)
    h = block(block(coarse, p["middle_0"], attention=True), p["middle_1"])
    h = block(torch.cat([h, coarse], 1), p["decoder_1_0"])
    h = block(torch.cat([h, down], 1), p["decoder_1_1"], attention=True)
    h = block(h, p["up_1"], lambda x: f.interpolate(x, scale_factor=2))
    h = block(torch.cat([h, fine], 1), p["decoder_0_0"])
    h = block(torch.cat([h, stem], 1), p["decoder_0_1"])
    expected = conv(f.silu(norm(h, p["final_norm"])), p["final"]).movedim(1, -1).numpy()

    np.testing.assert_allclose(predict(params), expected, atol=1e-4 * np.abs(expected).max())
    low = predict(params, dtype="bfloat16")
    assert low.dtype == np.float32
    assert 1e-4 < np.abs(low - expected).max() / np.abs(expected).max() < 0.1


def test_dropout_follows_its_key(params):
    @jax.jit
    def trained(seed):
        rngs = {"dropout": jax.random.key(seed)}
        return UNet(**SMALL).apply({"params": params}, X, TIME, LABELS, train=True, rngs=rngs)[0]

    np.testing.assert_array_equal(trained(0), trained(0))
    assert np.abs(trained(0) - trained(1)).max() > 0.01


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"attention_levels": [16]}, "level numbers"),
        ({"width": 7}, "even width"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        shapes(UNet(**fields), (28, 30, 1))


@pytest.mark.parametrize("shape", [(3,), (8, 8, 8, 8, 3)])
def test_examples_with_no_side_or_over_three_are_refused(shape):
    with pytest.raises(
        UserError, match=r"one to three sides .* Use an MLP for points, or else a DiT"
    ):
        shapes(UNet(), shape)
