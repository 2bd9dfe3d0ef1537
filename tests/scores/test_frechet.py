import tracemalloc

import numpy as np
import pytest
import scipy.linalg

from diffuse.scores.frechet import Frechet, Moments, MomentStream


def streamed(features, parts=10, batch=700):
    stream = MomentStream(len(features), parts)
    for start in range(0, len(features), batch):
        stream.add(features[start : start + batch])
    return stream.result()


def distance(real, fake):
    return Frechet(Moments.of(real)).distance(Moments.of(fake))


def test_the_reference_distances(references):
    reference = np.load(references / "metrics.npz")
    real, fake = reference["real"], reference["fake"]
    assert distance(real, fake) == pytest.approx(reference["frechet"], rel=1e-9)
    for pair in [(real, fake[:20]), (fake[:20], real)]:
        assert distance(*pair) == pytest.approx(reference["frechet_first_20_fake"], rel=1e-6)


def test_it_agrees_with_scipys_matrix_root():
    generator = np.random.default_rng(0)
    real, fake = generator.normal(size=(2, 200, 12)) @ generator.normal(size=(2, 12, 12))
    a, b = np.cov(real.T), np.cov(fake.T)
    expected = np.sum((real.mean(0) - fake.mean(0)) ** 2)
    expected += np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert distance(real, fake) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("count", [2, 10, 300])
def test_a_set_is_at_zero_from_itself_whatever_its_rank(count):
    for seed in range(10):
        features = np.random.default_rng(seed).normal(size=(count, 50))
        assert 0 <= distance(features, features) < 1e-9


def test_constant_features_differ_by_their_means():
    assert distance(np.zeros((5, 4)), np.full((5, 4), 3.0)) == 36


def test_a_float32_stream_with_a_huge_mean_keeps_float64_accuracy():
    features = (1e6 + np.random.default_rng(0).normal(size=(10_000, 4))).astype(np.float32)
    moments = streamed(features)
    assert moments.count == 10_000
    np.testing.assert_allclose(moments.mean, features.astype(np.float64).mean(0), rtol=1e-14)
    np.testing.assert_allclose(moments.covariance, np.cov(features.T), atol=1e-9)


def test_a_stream_does_not_keep_its_features():
    stream = MomentStream(200_000, 10)
    tracemalloc.start()
    for _ in range(200):
        stream.add(np.ones((1000, 32)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 200_000 * 32 * 8


@pytest.mark.parametrize(("count", "width"), [(1000, 8), (60, 48)])
def test_the_spread_predicts_the_std_over_fresh_samples(count, width):
    generator = np.random.default_rng(0)
    frechet = Frechet(Moments.of(generator.normal(size=(2000, width))))
    draws = [0.3 + 1.2 * generator.normal(size=(count, width)) for _ in range(60)]
    # Sorted, like a folder of classes: consecutive parts would differ far too much.
    draws = [streamed(draw[np.argsort(draw[:, 0])]) for draw in draws]
    actual = np.std([frechet.distance(draw) for draw in draws], ddof=1)
    assert 0.75 < np.mean([frechet.spread(draw) for draw in draws]) / actual < 1.5
