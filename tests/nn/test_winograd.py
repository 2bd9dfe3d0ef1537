import jax
import numpy as np

from diffuse.nn import winograd


def directly(x, kernel):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def test_it_and_its_derivatives_equal_the_plain_convolution():
    rng, shapes = np.random.default_rng(0), [(2, 4, 8, 3), (3, 3, 3, 5)] * 2
    x, kernel, *changes = (rng.normal(size=shape).astype(np.float32) for shape in shapes)

    def results(convolve):
        y, change = jax.jvp(convolve, (x, kernel), tuple(changes))
        return y, change, *jax.vjp(convolve, x, kernel)[1](change)

    found, expected = jax.jit(lambda: (results(winograd.convolve), results(directly)))()
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())
