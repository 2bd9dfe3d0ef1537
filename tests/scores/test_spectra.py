import numpy as np
import pytest

from diffuse.pictures import Scale
from diffuse.scores import spectra

UNIT = Scale((0.0,), (1.0,))


def summary(images, scale=UNIT):
    return spectra.Summary.of(np.array_split(images, 3), scale)


def test_white_noise_has_its_variance_in_every_ring():
    noise = np.random.default_rng(0).normal([1e5, 0], [2, 3e-3], (1000, 9, 16, 2))
    found = summary(noise, Scale((1e5, 0.0), (1.0, 1e-3)))
    np.testing.assert_allclose(found.power, [[4, 9]] * 8, rtol=0.12)
    np.testing.assert_allclose(found.std, [2, 3], rtol=0.01)


def test_a_wave_lies_in_its_own_ring_along_either_side():
    rows, columns = np.mgrid[:8, :16]
    for wave in (rows / 4, columns / 4):
        power = summary(np.cos(2 * np.pi * wave)[None, ..., None]).power[:, 0]
        assert power.argmax() + 1 == 4 and np.delete(power, 3).max() < 1e-9


def test_the_errors_of_a_shift_and_of_a_gain_are_known():
    x = np.random.default_rng(0).normal(size=(300, 16, 16, 2))
    scale = Scale((0.0, 0.0), (1.0, 1000.0))
    real, fake = (summary(side * scale.std, scale) for side in (x, x * [1, 2] + [0.5, 0]))
    errors = spectra.errors(real, fake)
    np.testing.assert_allclose(errors["histogram_error"], [0.5, np.sqrt(2 / np.pi)], rtol=0.01)
    np.testing.assert_allclose(errors["spectrum_error"], [0, np.log(4)], atol=1e-9)


def test_each_axis_has_its_own_spectrum():
    noise = np.random.default_rng(0).normal(size=(400, 8, 16, 1))
    # The mean of two neighbours has cos²(πk/n) of the power, and half of it along other axes.
    found = summary((noise + np.roll(noise, 1, axis=2)) / 2)
    np.testing.assert_allclose(found.along[0], 0.5, rtol=0.05)
    np.testing.assert_allclose(
        found.along[1][:-1, 0], np.cos(np.pi * np.r_[1:8] / 16) ** 2, rtol=0.06
    )
    # Shuffling the rows of an example leaves each row's spectrum as it was.
    smooth = noise.cumsum(axis=1)
    errors = spectra.distances(smooth, smooth[:, [3, 7, 0, 5, 1, 6, 2, 4]], ("time", "width"))
    assert errors["spectrum_error_width"] < 1e-9 and errors["spectrum_error_time"] > 0.5


@pytest.mark.parametrize("gaps", ["scattered", "fixed", "both sides"])
def test_missing_values_make_no_difference_and_hide_none(gaps):
    random = np.random.default_rng(0)
    real, fake = 300 + random.normal(size=(2, 600, 32, 2)).cumsum(axis=2)
    rough = fake + random.normal(size=fake.shape)
    holed = [real, fake, rough] if gaps != "scattered" else [real]
    for rate, side in zip((0.2, 0.05, 0.05), holed, strict=False):
        side[np.s_[:, 5:12] if gaps == "fixed" else random.random(side.shape) < rate] = np.nan
    assert max(spectra.distances(real, fake).values()) < 0.1
    assert spectra.distances(real, rough)["spectrum_error"] > 0.4


def test_only_the_spectrum_sees_shuffled_pixels():
    smooth = np.random.default_rng(0).normal(size=(50, 8, 8, 1)).cumsum(1).cumsum(2) / 4
    shuffled = np.random.default_rng(0).permutation(smooth.ravel()).reshape(smooth.shape)
    errors = spectra.errors(summary(smooth), summary(shuffled))
    assert errors["histogram_error"] == 0 and errors["spectrum_error"] > 0.5


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_constant_and_far_out_channels_get_numbers_and_a_picture():
    real, fake = summary(np.zeros((3, 4, 4, 1))), summary(np.full((3, 4, 4, 1), 1e30))
    assert [error.item() for error in spectra.errors(real, real).values()] == [0, 0]
    assert spectra.errors(real, fake)["histogram_error"] == pytest.approx(1490, rel=0.01)
    assert spectra.picture(real, fake).std() > 10
