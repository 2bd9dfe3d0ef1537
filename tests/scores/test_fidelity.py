import numpy as np
import pytest
from skimage import metrics

from diffuse.scores.fidelity import FidelityStream

RANDOM = np.random.default_rng(0)


def test_bytes_score_as_in_scikit_image():
    truths = RANDOM.integers(20, 200, (5, 9, 12, 3), np.uint8)
    samples = (truths + RANDOM.integers(-20, 40, truths.shape)).astype(np.uint8)
    stream = FidelityStream(0, 255)
    stream.add(samples[:4], truths[:4])
    stream.add(samples[4:], truths[4:])
    pairs = zip(samples, truths, strict=True)
    assert stream.result() == pytest.approx(
        {
            "psnr": metrics.peak_signal_noise_ratio(truths, samples),
            "ssim": np.mean([metrics.structural_similarity(*p, channel_axis=-1) for p in pairs]),
        }
    )


def test_each_float_channel_counts_by_its_own_range():
    low, span = np.array([1e5, 0]), np.array([10, 1e-3])
    truths = low + span * RANDOM.uniform(size=(400, 4, 6, 2))
    stream = FidelityStream(low, low + span)
    stream.add(truths + RANDOM.normal(0, 0.01 * span, truths.shape), truths)
    assert stream.result()["psnr"] == pytest.approx(40, abs=0.1)


def test_copied_pixels_do_not_raise_the_score_of_the_hidden_ones():
    truths, hidden = np.zeros((2, 10, 10, 1)), np.zeros((2, 10, 10), bool)
    hidden[0, :2] = True
    stream = FidelityStream(0, 1)
    stream.add(truths + 0.1 * hidden[..., None], truths, hidden)
    scores = stream.result()
    found = [scores[name] for name in ("psnr", "psnr_hidden", "hidden_fraction")]
    assert found == pytest.approx([30, 20, 0.1])


@pytest.mark.parametrize("shape", [(3,), (9, 2), (3, 5, 4, 1)])
def test_examples_of_any_rank_have_a_psnr_and_those_with_neighbours_an_ssim(shape):
    truths, stream = RANDOM.uniform(size=(2, *shape)), FidelityStream(0, 1)
    stream.add(truths + 0.01, truths)
    ssim = {"ssim": 1} if len(shape) > 1 else {}
    assert stream.result() == pytest.approx({"psnr": 40} | ssim, rel=1e-3)


def test_missing_values_count_in_neither_score():
    truths = RANDOM.uniform(size=(2, 12, 20, 2))
    samples, holed = truths + RANDOM.normal(0, 0.1, truths.shape), truths.copy()
    holed[:, :, 12:] = np.nan
    cropped, whole = FidelityStream(0, 1), FidelityStream(0, 1)
    cropped.add(samples[:, :, :12], truths[:, :, :12])
    whole.add(samples, holed)
    assert whole.result() == pytest.approx(cropped.result())
