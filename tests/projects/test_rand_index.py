"""The foreground ARI against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from diffuse.projects.slots.rand_index import foreground_ari

RNG = np.random.default_rng(0)
TRUE = RNG.choice(np.uint16([0, 1, 2, 65535]), size=(300, 300))


@pytest.mark.parametrize(
    "true, predicted",
    [
        pytest.param(TRUE, RNG.integers(5, size=TRUE.shape), id="chance"),
        pytest.param(TRUE, np.where(RNG.random(TRUE.shape) < 0.2, 7, TRUE), id="noisy"),
        pytest.param(TRUE, TRUE % 2, id="merged"),
        pytest.param(TRUE, TRUE * 0, id="one_slot"),
        pytest.param(TRUE.clip(0, 1), TRUE * 0, id="one_object"),
        pytest.param(TRUE * 0, TRUE, id="no_foreground"),
    ],
)
def test_it_is_scikit_learns_index_without_the_background(true, predicted):
    expected = adjusted_rand_score(true[true > 0], predicted[true > 0])
    assert foreground_ari(true, predicted) == pytest.approx(expected, abs=1e-9)
