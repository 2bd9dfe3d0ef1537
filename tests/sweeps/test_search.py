import math

import numpy as np
import pytest
import scipy.stats

from diffuse import UserError, search

RATE = {"rate": search.log_uniform(1e-5, 1e-1)}


def test_draws_follow_their_distributions_and_are_independent():
    space = RATE | {"decay": search.uniform(0.9999, 0.99999), "width": range(3)}
    rates, decays, widths = zip(*(p.values() for p in search.draw(3000, space)), strict=True)
    assert scipy.stats.kstest(np.log10(rates), scipy.stats.uniform(-5, 4).cdf).pvalue > 0.001
    assert scipy.stats.kstest(decays, scipy.stats.uniform(0.9999, 9e-5).cdf).pvalue > 0.001
    assert scipy.stats.chisquare(np.bincount(widths, minlength=3)).pvalue > 0.001
    assert abs(scipy.stats.spearmanr(rates, decays).statistic) < 0.1


def test_a_seed_s_points_never_change_since_they_name_run_folders():
    assert [point["rate"] for point in search.draw(3, RATE)] == [0.001312, 0.0003891, 0.04684]
    assert list(search.draw(3, RATE, seed=1)) != list(search.draw(3, RATE))


def test_more_points_or_fields_keep_the_earlier_values():
    larger = list(search.draw(9, {"width": [1, 2]} | RATE))
    assert [{"rate": point["rate"]} for point in larger[:4]] == list(search.draw(4, RATE))


@pytest.mark.parametrize(
    "make",
    [
        lambda: search.log_uniform(0, 1),
        lambda: search.uniform(2, 1),
        lambda: search.uniform(0, math.inf),
        lambda: list(search.draw(1, {"a": []})),
        lambda: list(search.draw(1, {"a": "abc"})),
        lambda: list(search.draw(1, {"a": 3})),
    ],
)
def test_bad_spaces_are_refused(make):
    with pytest.raises(UserError):
        make()
