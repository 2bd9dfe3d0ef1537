import matplotlib
import numpy as np
import pytest

from diffuse import kinds, pictures, pixels, plots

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


def test_slices_cross_the_middle_at_their_true_aspect():
    volume = np.zeros((1, 4, 6, 8, 1), np.uint8)
    volume[0, 2, -1, -1], volume[0, -1, 3, 0], volume[0, 0, 0, 4] = 1, 2, 3
    side, front, top = (view[0, ..., 0] for view in pictures.slices(volume, (3.0, 1.0, 0.5)))
    # The sides are 12, 6 and 4 mm, at 8 pixels each.
    assert (side.shape, front.shape, top.shape) == ((32, 48), (32, 96), (48, 96))
    assert (side[0, -1], front[-1, -1], top[-1, 0]) == (1, 2, 3)


def test_a_film_strip_runs_from_the_first_frame_to_the_last():
    clip = np.arange(15, dtype=np.uint8).reshape(1, 15, 1, 1, 1)
    (strip,) = kinds.Video().columns("sample", clip, None)
    assert strip.tiles[0, 0, ::49, 0].tolist() == list(range(0, 15, 2))


def test_a_curve_holds_its_peak_and_shades_its_gap():
    series = np.zeros((10, 1))
    series[2], series[6:8] = 9, np.nan
    lane = plots.curves(series, pictures.Scale((0.0,), (1.0,)))[:-1, 54:]
    steps = lane[:, 16::33].astype(int)  # The middle of each of them.
    is_shaded = (steps == pictures.MISSING).all(axis=(0, 2))
    assert np.flatnonzero(is_shaded).tolist() == [6, 7]
    # The lane runs from -3 to 9, within margins of 4%.
    depths = steps[..., 0].argmin(axis=0) / 64
    assert depths[[0, 2, 9]] == pytest.approx([0.73, 0.04, 0.73], abs=0.03)


def test_missing_values_have_a_colour_of_their_own_and_no_say_in_the_scale():
    (column,) = pictures.columns("x", np.float32([[[[1], [np.nan], [3]]]]))
    assert column.ends == ("-1", "5") and tuple(column.tiles[0, 0, 1]) == pictures.MISSING


def test_a_scatter_has_both_sets_on_the_same_axes_in_their_classes_colours():
    def where(picture, colour):
        shade = 255 * (0.2 + 0.8 * np.array(matplotlib.colors.to_rgb(colour)))
        return np.argwhere(np.abs(picture - shade).max(axis=-1) < 3).mean(axis=0)

    data = np.array([[0.0, 0], [2, 4]]), np.array([0, 1])
    samples = np.array([[1.0, 2], [2, 4]]), np.array([0, 1])
    picture = plots.scatter({"data": data, "samples": samples}, ("$", "b"), ("one", "two"))
    left, right = np.split(picture[:400], 2, axis=1)
    low, high = where(left, "C0"), where(left, "C1")
    assert low[0] > high[0] + 200 and low[1] < high[1] - 200
    np.testing.assert_allclose(where(right, "C0"), (low + high) / 2, atol=1.5)


def test_a_class_map_of_a_series_lines_up_with_its_curves():
    colours = np.uint8([[[255, 0, 0], [0, 0, 255]]])
    (band,) = kinds.Series().input_columns("mask", colours)
    (curve,) = kinds.Series().columns("sample", np.float32([[[0], [np.nan]]]), None)
    is_gap = (curve.tiles[0, 5] == pictures.MISSING).all(axis=-1)
    assert np.count_nonzero(is_gap != (band.tiles[0, 5] == [0, 0, 255]).all(axis=-1)) <= 1
