"""JAX's operations in onnxruntime, each mapped over a batch of free size as a sampler's are."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from jax import lax

from diffuse import UserError

try:
    import onnxruntime

    from diffuse.convert.onnx_export import graph, lowering
except ModuleNotFoundError:  # A skip of the whole file would count even where it is not chosen.
    pytestmark = pytest.mark.skip(reason="needs the `onnx` extra")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 4, 6, 2)).astype(np.float32)
KERNEL = RANDOM.normal(size=(3, 2, 2, 4)).astype(np.float32)
LAYOUT = "NHWC", "HWIO", "NHWC"


def places(x):
    """Some lie outside an axis of 4 or 6."""
    return (x[:, :3, 0] * 3).astype(np.int32)


def numbers(x):
    tiny = x * 1e-6
    return [
        *(jnp.expm1(tiny) * 1e6, jnp.log1p(tiny) * 1e6, jnp.expm1(x), jnp.log1p(abs(x))),
        *(jnp.arctan2(x, x[::-1]), lax.erf_inv(jnp.tanh(x)), lax.erfc(x), jnp.cbrt(x), 2**x),
        *(x**3, (abs(x) + 1) ** -2, x % 0.7, jnp.round(x * 4), lax.round(x * 4), nn.softplus(x)),
        *(lax.clamp(-1.0, x, 0.5), jnp.isfinite(1 / x.round()), jnp.nan_to_num(jnp.log(x))),
        *(places(x) // 2, places(x) % 3, jnp.maximum(x > 0, x < -1), nn.gelu(x, False)),
    ]


def shapes(x):
    return [
        *(jnp.tile(x, (2, 1, 3)), x.repeat(2, 1), x[::-1, 1::2], *jnp.split(x, [1], 1), *x),
        *(lax.pad(x, 2.0, [(1, -1, 2), (0, 2, 0), (-1, 0, 1)]), jnp.roll(x, 2, 1)),
        *(jnp.pad(x, 1, "reflect"), jnp.stack([x, -x], 2), lax.reshape(x, (8, 6), (2, 0, 1))),
        *(jax.image.resize(x, (7, 3, 2), method) for method in ("nearest", "bilinear")),
    ]


def indexing(x):
    at, start = places(x), places(x)[0, 0]
    return [
        *(x[at], x[:, at], x[at, at], x[at, :, at % 2], jnp.asarray(X)[at], x[:1][at]),
        *(jnp.take(x, at, 1, fill_value=9), jnp.take_along_axis(x[..., 0], at % 6, 1)),
        lax.dynamic_slice(x, (start, 1, 0), (2, 3, 2)),
        lax.dynamic_update_slice(x, -x[:2, :3], (start, start, 0)),
        *(x.at[1:3, 2].set(5), x.at[at].add(1), x.at[:, at[0]].max(x[:, :3]), x.at[start].set(0)),
        jnp.interp(x, np.linspace(-1, 1, 9), np.arange(9.0) ** 2),
    ]


def reductions(x):
    return [
        *(x.sum(()), x.prod(2), x.max((0, 2)), x.min(), x.argmax(1), x.argmin(0), x.var(1)),
        *((x > 0).any(2), (x > -1).all(0), x.cumsum(1), lax.cumsum(x, 0, reverse=True)),
        *(jnp.sort(x, 1), jnp.argsort(x.round(), 1), *lax.top_k(x[..., 0], 2)),
        *(nn.avg_pool(x, (2, 3), (2, 1), "SAME"), nn.max_pool(x, (3, 2), (1, 2), "SAME")),
    ]


def products(x):
    def conv(x, kernel, *settings, **named):
        return lax.conv_general_dilated(
            x[None], kernel, *settings, **named, dimension_numbers=LAYOUT
        )

    return [
        *(jnp.einsum("abc,dbc->cad", x, x), jnp.einsum("abc,dabc->d", x, X), X[0, 0] @ x[0].T),
        *(
            conv(x, KERNEL, (2, 1), "SAME"),
            conv(x, KERNEL, (1, 1), [(2, -1), (0, 1)], (2, 1), (1, 2)),
        ),
        conv(x, KERNEL[:, :, :1], (1, 1), "VALID", feature_group_count=2),
        lax.conv_transpose(x[None], KERNEL, (2, 3), "SAME"),
    ]


def control(x):
    def scanned(reverse):
        return lax.scan(lambda c, row: (c * row + x[0], c.sum()), x[1], x, reverse=reverse)

    def switched(index, y):
        return lax.switch(index, [jnp.sin, lambda y: y + x, jnp.negative], y)

    return [
        *(*scanned(False), *scanned(True), lax.fori_loop(0, 4, switched, x)),
        lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] * 2, s[1] + x), (1, x))[1],
        *(jax.checkpoint(jnp.sin)(x), jax.grad(lambda y: nn.relu(y * y[0]).sum())(x)),
    ]


def random(x):
    key = jax.random.fold_in(jax.random.key(2**32 - 5), places(x)[0, 0] + 20)
    first, second = jax.random.split(key)
    return [
        *(jax.random.normal(first, (500,)), jax.random.uniform(second, (3, 5))),
        *(jax.random.categorical(first, x), jax.random.randint(second, (9,), 0, 100)),
    ]


def session_of(function, path):
    inputs = {"x": jax.ShapeDtypeStruct((graph.BATCH, *X.shape[1:]), np.float32)}
    lowering.write(
        lambda _, given: jax.vmap(function)(given["x"]), (), inputs, "y", epath.Path(path)
    )
    return onnxruntime.InferenceSession(path)


@pytest.mark.parametrize(
    "family", [numbers, shapes, indexing, reductions, products, control, random]
)
def test_operations_give_what_jax_gives(family, tmp_path):
    def joined(x):
        return jnp.concatenate([part.astype(np.float32).ravel() for part in family(x)])

    session, expected = session_of(joined, tmp_path / "a.onnx"), jax.jit(jax.vmap(joined))(X)
    ends = np.cumsum([part.size for part in jax.eval_shape(family, X[0])])
    for count in (1, 3):
        (found,) = session.run(None, {"x": X[:count]})
        parts = (np.split(np.asarray(y[:count]), ends[:-1], 1) for y in (found, expected))
        for number, pair in enumerate(zip(*parts, strict=True)):
            np.testing.assert_allclose(*pair, rtol=2e-5, atol=5e-6, err_msg=f"result {number}")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: lax.lgamma(x), "`lgamma`, which the model uses at .*test_onnx_lowering.py"),
        (lambda x: jnp.fft.rfft(x).real, "`fft`"),
        (lambda x: jax.pure_callback(np.sin, x, x, vmap_method="expand_dims"), "`pure_callback`"),
        (
            lambda x: lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x),
            "`while` with a condition that differs between examples",
        ),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(function, message, tmp_path):
    with pytest.raises(UserError, match=message):
        session_of(function, tmp_path / "a.onnx")
