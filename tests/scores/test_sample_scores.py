import tracemalloc

import numpy as np
import pytest
import scipy.special
from scipy.spatial.distance import cdist

from diffuse.scores.extraction import InceptionScoreStream
from diffuse.scores.manifolds import kernel_distance, manifold_scores


def inception_score(logits, **options):
    stream = InceptionScoreStream(len(logits), **options)
    for batch in np.array_split(logits, 7):
        stream.add(batch)
    return stream.result()


@pytest.mark.parametrize("block", [2048, 97])
def test_the_reference_values(references, block):
    reference = np.load(references / "metrics.npz")
    real, fake = reference["real"], reference["fake"]
    assert kernel_distance(real, fake) == pytest.approx(reference["kid"], rel=1e-9)
    names = ("precision", "recall", "density", "coverage")
    expected = {name: reference[f"{name}_k3"].item() for name in names}
    assert manifold_scores(real, fake, 3, block=block) == pytest.approx(expected, rel=1e-9)


def test_subsets_estimate_the_whole_sets_kernel_distance():
    real, fake = np.random.default_rng(0).normal(size=(2, 1200, 8))
    fake = np.sort(fake + 0.5, axis=0)
    xx, yy, xy = ((a @ b.T / 8 + 1) ** 3 for a, b in [(real, real), (fake, fake), (real, fake)])
    whole = (xx + yy)[~np.eye(1200, dtype=bool)].mean() - 2 * xy.mean()
    assert kernel_distance(real, fake) == pytest.approx(whole, rel=1e-10)
    assert kernel_distance(real, fake, subset_size=100) == pytest.approx(whole, rel=0.1)


@pytest.mark.parametrize("block", [2, 16])
def test_ties_fall_as_they_do_in_exact_arithmetic(block):
    real, fake = np.random.default_rng(0).integers(0, 5, (2, 40, 3))
    real_radii, fake_radii = (np.sort(cdist(x, x))[:, 3] for x in (real, fake))
    across = cdist(fake, real)
    expected = {
        "precision": (across <= real_radii).any(1).mean(),
        "recall": (across <= fake_radii[:, None]).any(0).mean(),
        "density": (across < real_radii).sum(1).mean() / 3,
        "coverage": (across < real_radii).any(0).mean(),
    }
    scores = manifold_scores(0.1 * real + 7.3, 0.1 * fake + 7.3, 3, block=block)
    assert scores == pytest.approx(expected)


def test_a_shuffled_copy_scores_one():
    real = np.random.default_rng(0).normal(size=(300, 64)).astype(np.float32)
    assert set(manifold_scores(real, real[::-1], 5, block=128).values()) == {1.0}


def test_no_whole_distance_matrix_is_held():
    real, fake = np.random.default_rng(0).normal(size=(2, 3000, 4))
    tracemalloc.start()
    manifold_scores(real, fake, 3, block=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * 3000**2 * 8


def test_the_inception_score_follows_its_definition():
    logits = 2 * np.random.default_rng(0).normal(size=(100, 9))
    p = scipy.special.softmax(logits, axis=1)
    expected = np.exp(np.mean(np.sum(p * np.log(p / p.mean(0)), axis=1)))
    assert inception_score(logits) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("labels", [np.arange(2001) // 501, np.arange(2001) % 4])
def test_the_inception_score_counts_classes_in_any_order(labels):
    assert inception_score(1000 * np.eye(4)[labels], chunk_size=500) == pytest.approx(4, rel=0.01)
