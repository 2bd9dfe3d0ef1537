import matplotlib
import numpy as np
import pytest

from diffuse import pictures, pixels

LOW, MIDDLE, HIGH = matplotlib.colormaps["viridis"]([0.0, 0.5, 1.0], bytes=True)[:, :3]


def test_each_channel_has_one_scale_for_all_images():
    scale = pictures.Scale((300.0, 0.0), (10.0, 1e-3))
    images = np.array([[270, 0], [300, 1], [330, -3e-3]], np.float32)[:, None, None]
    first, second = pictures.columns("sample", images, scale)
    np.testing.assert_array_equal(first.tiles[:, 0, 0], [LOW, MIDDLE, HIGH])
    np.testing.assert_array_equal(second.tiles[:, 0, 0], [MIDDLE, HIGH, LOW])
    assert (first.title, first.ends, second.ends) == (
        "sample 0",
        ("270", "330"),
        ("-0.003", "0.003"),
    )


@pytest.mark.parametrize(("mean", "std"), [(101325.0, 0.1), (-1e-9, 1e-13), (0.0, 1e20)])
def test_the_ends_of_a_scale_can_be_told_apart_and_fit(mean, std):
    shown = pictures.columns("x", np.zeros((1, 2, 2, 1)), pictures.Scale((mean,), (std,)))
    ends = shown[0].ends
    assert [(float(end) - mean) / std for end in ends] == pytest.approx([-3, 3], abs=0.05)
    assert pictures.cards(shown).heading.shape[1] >= pixels.LETTER_WIDTH * max(map(len, ends))


def test_bytes_keep_their_colours_beside_floats():
    grey = pictures.columns("source", np.full((2, 8, 8, 1), 200, np.uint8))
    floats = pictures.columns("sample", np.zeros((2, 8, 8, 1), np.float32))
    cards = pictures.cards(grey + floats)
    np.testing.assert_array_equal(cards.images[1, 0, [0, -10]], [[200] * 3, MIDDLE])
    assert cards.grid(2).shape[1] == 2 * cards.heading.shape[1] + 3


def test_the_null_class_is_named():
    images = np.zeros((2, 8, 8, 1), np.uint8)
    null, named = pictures.with_class_names(images, [1, 0], ["(no class)"])
    np.testing.assert_array_equal(null, named)
    assert null.max() == 255
