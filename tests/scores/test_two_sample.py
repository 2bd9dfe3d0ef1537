import numpy as np
import pytest
from scipy import stats

from diffuse.data.sources.toy_points import two_moons
from diffuse.errors import UserError
from diffuse.scores import compare
from diffuse.scores.two_sample import c2st, sliced_wasserstein


def moons(count, seed):
    return two_moons(count, np.random.RandomState(seed))[0]


def test_the_sliced_distance_of_a_shift_and_of_a_gain_is_known():
    x = np.random.default_rng(0).normal([1e4, 0, 0], [1, 1e-3, 50], (2000, 3))
    shifted = x + [0.3, 0, 0.4] * x.std(axis=0)
    assert sliced_wasserstein(x, shifted) == pytest.approx(0.5 / 3**0.5)
    assert sliced_wasserstein(x, 2 * x - x.mean(axis=0)) == pytest.approx(1)
    assert sliced_wasserstein(x, np.tile(x, (3, 1))) == 0
    # Quantiles of (-1, 1) and (-1, 0, 1) differ by 1 for a third of the way.
    assert sliced_wasserstein([[-1], [1]] * 2, [[-1], [0], [1]] * 2) == pytest.approx(3**-0.5)


def test_the_classifier_comes_near_the_best_accuracy_there_is():
    x, y = np.random.default_rng(0).normal(size=(2, 2000, 3))
    assert c2st(x, y + np.eye(3)[0]) == pytest.approx(stats.norm.cdf(0.5), abs=0.02)
    real, fake = moons(4000, 0), moons(6000, 1)
    assert c2st(real, fake) == pytest.approx(0.5, abs=0.015)
    # No rule tells normal noise of std 1 from that of std √2 more often than 58.3%.
    blurred = fake + np.random.default_rng(0).normal(0, 0.05, fake.shape)
    assert 0.555 < c2st(real, blurred) < 0.6


def test_sixty_rows_tell_a_gaussian_from_the_data_and_not_the_data_from_itself():
    same = [c2st(moons(60, seed), moons(500, seed + 10)) for seed in range(6)]
    assert np.mean(same) == pytest.approx(0.5, abs=0.04)
    real = moons(60, 0)
    gaussian = np.random.default_rng(0).multivariate_normal(real.mean(0), np.cov(real.T), 500)
    assert c2st(real, gaussian) > 0.65


def test_missing_cells_do_not_give_the_data_away():
    real, fake = (np.c_[moons(1000, seed), np.full(1000, 7.0)] for seed in (0, 1))
    real[np.random.default_rng(0).random(real.shape) < 0.2] = np.nan
    assert c2st(real, fake) == pytest.approx(0.5, abs=0.03)
    assert sliced_wasserstein(real, fake) < 0.08
    assert c2st(real, fake + np.array([0, 0.3, 0])) > 0.65


def test_arrays_and_paths_get_their_kinds_scores_beside_real_datas(tmp_path):
    real, fake = moons(400, 0).astype("f"), moons(100, 1).astype("f") + 0.2
    np.save(tmp_path / "real.npy", real)
    found = compare.score(real, fake, kind="points")
    assert found == compare.score(tmp_path / "real.npy", fake, kind="points")
    assert found["sliced_wasserstein"] == pytest.approx(sliced_wasserstein(real, fake), rel=1e-4)
    assert found["c2st"] > 0.7 and found["c2st_real"] == pytest.approx(0.5, abs=0.08)
    assert found["floor"].startswith("100 of the reference's examples against 300 others")

    series = np.random.default_rng(0).normal(size=(200, 16, 1))
    found = compare.score(series, 2 * series, kind="series")
    assert found["spectrum_error_time"] == pytest.approx(np.log(4), rel=1e-4)
    assert 0 < found["spectrum_error_time_real"] < 0.2 and 0 < found["histogram_error_real"] < 0.1


@pytest.mark.parametrize(
    ("fake", "flags", "message"),
    [
        (np.zeros((9, 4, 2)), {"metric": "fd"}, "no argument 'metric'. Did you mean 'metrics'"),
        (
            np.zeros((9, 4, 3)),
            {"kind": "series"},
            "^`fake` has 3 channels",
        ),
        (np.zeros((3, 4, 2)), {"kind": "series", "floats": True, "metrics": "c2st"}, "one has 3"),
    ],
)
def test_bad_arguments_are_named(fake, flags, message):
    with pytest.raises(UserError, match=message):
        compare.score(np.random.default_rng(0).normal(size=(9, 4, 2)), fake, **flags)
