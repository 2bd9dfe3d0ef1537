import numpy as np
import pytest
from scipy.spatial.distance import cdist

from diffuse import pixels
from diffuse.data import open_dataset, windows
from diffuse.errors import UserError
from diffuse.scores.neighbours import memorisation


@pytest.fixture(scope="module")
def fashion():
    return open_dataset("fashion_mnist")


def noisy(images):
    noise = np.random.default_rng(0).normal(scale=4, size=images.shape)
    return np.clip(images + noise, 0, 255).astype(np.uint8)


def test_noisy_and_mirrored_copies_are_found_and_new_images_are_not(fashion):
    training, sources = fashion.subset(range(600)), [5, 300, 599, 17]
    copies = noisy(fashion.read(sources)["image"])
    copies[2:] = copies[2:, :, ::-1]
    samples = np.concatenate([fashion.read(range(600, 636))["image"], copies])
    result = memorisation(samples, training, neighbours=3)
    assert result.fraction == 4 / 40
    assert result.nearest[36:, 0].tolist() == sources

    flat = training.read(range(600))["image"].reshape(600, -1)
    distances = np.minimum(
        *(cdist(x.reshape(40, -1), flat) for x in (samples, samples[:, :, ::-1]))
    )
    np.testing.assert_array_equal(result.nearest, distances.argsort(1)[:, :3])
    distances.sort(1)
    np.testing.assert_allclose(result.ratios, distances[:, 0] / distances[:, 9], rtol=1e-4)


def test_the_picture_leads_with_the_copy_beside_its_mirrored_source(fashion):
    training = fashion.subset(range(50))
    mirrored_boot = training.read([0], flipped=True)["image"]
    samples = np.concatenate([fashion.read([60])["image"], noisy(mirrored_boot)])
    picture = memorisation(samples, training, neighbours=1, rows=1).picture
    np.testing.assert_array_equal(picture, pixels.grid(np.stack([samples[1], mirrored_boot[0]]), 2))


@pytest.mark.parametrize("rows", [[0], [0, 1], [0] * 5 + list(range(50))])
def test_tiny_and_repetitive_training_sets(fashion, rows):
    samples = noisy(fashion.read([0, 70])["image"])
    assert (memorisation(samples, fashion.subset(rows)).ratios <= 1 / 3).tolist() == [True, False]


def test_an_exact_copy_counts_even_if_every_training_image_is_the_same(fashion):
    assert memorisation(fashion.read([3])["image"], fashion.subset([3] * 20)).fraction == 1


def test_samples_of_another_shape_are_refused(fashion):
    with pytest.raises(UserError, match=r"\(28, 28, 1\)"):
        memorisation(np.zeros((2, 32, 32, 1), np.uint8), fashion)


@pytest.mark.parametrize("width", [1, 2, 4])
def test_points_are_seldom_taken_for_copies_and_copies_are_found(tmp_path, width):
    random = np.random.default_rng(0)
    real, honest = random.normal(size=(2, 1000, width)).astype("f")
    np.save(tmp_path / "real.npy", real)
    training = open_dataset(str(tmp_path / "real.npy"), kind="points")
    fair = memorisation(honest, training).scalars
    assert max(fair["near_copy_share"], fair["near_copy_share_real"]) <= 0.015
    assert fair["closer_share"] == pytest.approx(0.5, abs=0.05)
    jitter = random.normal(0, {1: 1e-6, 2: 5e-4, 4: 0.02}[width], (100, width)).astype("f")
    copied = memorisation(real[:100] + jitter, training).scalars
    assert min(copied["near_copy_share"], copied["closer_share"]) > 0.95


def test_a_copy_is_found_at_any_step_of_a_recording_and_across_its_gaps(tmp_path):
    recording = np.random.default_rng(0).normal(size=(800, 1)).astype("f")
    samples = np.stack([recording[105:125] + 0.01, recording[300:320][::-1]])
    recording[110:113] = np.nan
    np.save(tmp_path / "real.npy", recording)
    whole = open_dataset(str(tmp_path / "real.npy"), kind="series", length=20)
    training, unseen = windows.sliding(whole.subset(range(30))), whole.subset(range(31, 40))
    found = memorisation(samples, training, unseen=unseen)
    assert (found.ratios <= found.limit).tolist() == [True, False] and found.nearest[0, 0] == 105
