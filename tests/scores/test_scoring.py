import concurrent.futures
import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.special

from diffuse.data import Dataset, open_dataset
from diffuse.errors import UserError
from diffuse.pretrained.features import inception
from diffuse.pretrained.features.extractors import Inception, PixelFeatures, open_extractor
from diffuse.scores import reference, scoring
from diffuse.scores.extraction import ImageStream, choose
from diffuse.scores.manifolds import kernel_distance, manifold_scores
from diffuse.scores.reference import Reference
from diffuse.scores.statistics import Statistics, read_statistics
from diffuse.utils import files

PIXELS = open_extractor("pixels@4")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def fashion():
    return open_dataset("fashion_mnist")


@pytest.fixture(scope="module")
def real(fashion):
    return fashion.subset(range(300))


@pytest.fixture(scope="module")
def fake(fashion):
    return fashion.read(range(300, 500))["image"] // 4 * 3


@pytest.fixture
def extractions(monkeypatch):
    """Counts the images that pass through pixel features."""
    sizes, original = [], PixelFeatures.__call__
    monkeypatch.setattr(
        PixelFeatures, "__call__", lambda s, x: sizes.append(len(x)) or original(s, x)
    )
    return sizes


@pytest.fixture
def small_inception(monkeypatch):
    """The canonical extractor with pixels in place of its network, so nothing is downloaded."""

    def outputs(self, images):
        pooled = PIXELS(images)["pooled"][:, :16] * (self.provenance.preprocessing == "adm" or 2)
        return {"pooled": pooled, "spatial": pooled[:, :5] ** 2, "logits": 9 * pooled[:, :7]}

    monkeypatch.setattr(inception, "WIDTH", 16)
    monkeypatch.setattr(Inception, "outputs", ("pooled", "spatial", "logits"))
    monkeypatch.setattr(Inception, "__call__", outputs)
    return open_extractor("inception")


def score(real, *arguments, **options):
    real = real if isinstance(real, Reference) else Reference(real)
    return scoring.score(real, *arguments, **options)


def whole(images):
    return ImageStream([images], len(images))


def never_drawn(count=50):
    return ImageStream((pytest.fail("A sample was drawn.") for _ in range(1)), count)


def rows(images):
    images = images.read(range(len(images)))["image"] if isinstance(images, Dataset) else images
    return PIXELS(images)["pooled"].astype(np.float64)


def frechet(x, y):
    a, b = np.cov(x.T), np.cov(y.T)
    root = scipy.linalg.sqrtm(a @ b).real
    return np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(a + b - 2 * root)


def test_exactly_the_count_is_scored_whatever_the_batches(real, fake):
    def batches():
        yield from np.split(fake[:180], [1, 70, 75])
        pytest.fail("A batch was drawn after the count was reached.")

    metrics = ["fd", "kid", "precision", "recall", "density", "coverage"]
    scores = score(real, ImageStream(batches(), 150), PIXELS, metrics=metrics, k=4)
    x, y = rows(real), rows(fake[:150])
    expected = {"fd_pixels_4": frechet(x, y), "kid": kernel_distance(x, y)}
    expected |= manifold_scores(x, y, 4) | {"real_count": 300, "fake_count": 150, "k": 4}
    scalars = {name: x for name, x in scores.scalars.items() if not name.endswith("_real")}
    assert 0 < scalars.pop("fd_pixels_4_spread") < scalars["fd_pixels_4"] / 2
    assert scalars == pytest.approx(expected, rel=1e-5)


def test_inception_gives_fid_sfid_and_the_inception_score(real, fake, small_inception):
    scalars = score(real, whole(fake), small_inception, metrics=["fd", "sfid", "is"]).scalars
    x, y = rows(real), rows(fake)
    p = scipy.special.softmax(9 * y[:, :7], axis=1)
    assert scalars["fid"] == pytest.approx(frechet(x, y), rel=1e-5)
    assert scalars["sfid"] == pytest.approx(frechet(x[:, :5] ** 2, y[:, :5] ** 2), rel=1e-5)
    assert scalars["is"] == pytest.approx(np.exp(np.sum(p * np.log(p / p.mean(0))) / len(p)))


def test_dinov2_ranks_real_then_blurred_then_noise(fashion, dinov2_small):
    extractor, real = open_extractor("dinov2-small@56"), fashion.subset(range(64))
    held_out = fashion.read(range(64, 128))["image"]
    blurred = scipy.ndimage.gaussian_filter(held_out, (0, 1.5, 1.5, 0))
    noise = np.random.default_rng(0).integers(0, 256, held_out.shape, np.uint8)
    results = [score(real, whole(x), extractor).scalars for x in (held_out, blurred, noise)]
    first, second, third = (result["fd_dinov2_small_56"] for result in results)
    margin = 3 * max(result["fd_dinov2_small_56_spread"] for result in results)
    assert first + margin < second < third - margin


def test_the_cache_is_keyed_by_data_subset_and_extractor(real, extractions):
    def is_computed(*arguments):
        extractions.clear()
        reference.real_statistics(*arguments)
        return bool(extractions)

    cases = [
        (real, PIXELS),
        (real, PIXELS, 100, 0),
        (real, PIXELS, 100, 1),
        (real, open_extractor("pixels@2")),
        (real.subset(range(1, 300)), PIXELS),
    ]
    assert all(is_computed(*case) for case in cases)
    assert not any(is_computed(*case) for case in cases)
    for entry in files.cache_dir("statistics").iterdir():
        entry.write_bytes(entry.read_bytes()[:200])
    assert is_computed(real, PIXELS)
    assert not is_computed(real, PIXELS)


def test_an_entry_that_is_cut_or_garbled_anywhere_is_rebuilt(real, fake):
    def scored():
        few = Reference(real.subset(range(12)), count=6)
        return score(few, whole(fake[:4]), open_extractor("pixels@1"), metrics=["fd", "kid"])

    expected, entries = scored(), list(files.cache_dir("statistics").iterdir())
    assert len(entries) == 3  # The reference, the stand-ins, and what they score.
    for entry in entries:
        intact = entry.read_bytes()
        for place in range(0, len(intact), 23):
            garbled = bytearray(intact)
            garbled[place] ^= 0x11
            for damaged in (garbled, intact[:place]):
                entry.write_bytes(damaged)
                assert scored() == expected
        assert len(entry.read_bytes()) == len(intact)


def test_the_floor_is_unused_images_at_the_samples_count(real, fake, extractions):
    x, used = rows(real), choose(300, 200)
    unused = np.delete(x, used, axis=0)[choose(100, 60)]
    arguments = Reference(real, "train", count=200), whole(fake[:60]), PIXELS
    scores = score(*arguments, metrics=["fd", "recall"])
    assert scores.scalars["fd_pixels_4_real"] == pytest.approx(frechet(x[used], unused), rel=1e-5)
    assert scores.scalars["recall_real"] == manifold_scores(x[used], unused, 3)["recall"]
    assert scores.notes == {
        "split": "train",
        "floor": "60 unused images against the same reference",
    }
    extractions.clear()
    assert score(*arguments, metrics=["fd", "recall"]) == scores and extractions == [60]


@pytest.mark.parametrize(
    ("held_out", "note"),
    [
        (100, "100 val images against the same reference"),
        (90, "only 90 val images against the same reference, which inflates FD"),
    ],
)
def test_the_floor_takes_another_split(fashion, real, fake, small_inception, held_out, note):
    val = fashion.subset(range(900, 900 + held_out))
    sides = Reference(real, "train", {"val": val}, count=295), whole(fake[:100])
    scores = score(*sides, small_inception, metrics=["fd", "sfid", "is"])
    alone = score(
        Reference(real, count=295),
        ImageStream.of(val),
        small_inception,
        metrics=["fd", "sfid", "is"],
    )
    for name in ("fid", "sfid", "is"):
        assert scores.scalars[f"{name}_real"] == pytest.approx(alone.scalars[name], rel=1e-6)
    assert scores.notes["floor"] == note


def test_with_few_other_images_the_floor_parts_the_reference(fashion, real, fake, small_inception):
    others = {"val": fashion.subset(range(900, 920)), "again": real}
    scores = score(
        Reference(real, "train", others), whole(fake[:100]), small_inception, metrics=["fd", "is"]
    )
    x, taken = rows(real), choose(300, 100)
    expected = frechet(np.delete(x, taken, axis=0), x[taken])
    assert scores.scalars["fid_real"] == pytest.approx(expected, rel=1e-5)
    assert scores.notes["floor"].startswith("100 of the reference's images against 200 others")
    assert scores.notes["floor"].endswith("none for is") and "is_real" not in scores.values


def test_where_there_is_no_floor_the_note_says_why(real, fake):
    moments = dataclasses.replace(reference.real_statistics(real, PIXELS), features=None)
    for side, cause in ((moments, "only moments"), (real.subset(range(3)), "too few")):
        scores = score(side, whole(fake), PIXELS)
        assert "fd_real" not in scores.values and cause in scores.notes["floor"]


def test_scorers_that_start_together_compute_the_statistics_once(real, extractions):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: reference.real_statistics(real, PIXELS, 200, 7), range(4)))
    together = extractions.copy()
    extractions.clear()
    reference.real_statistics(real, PIXELS, 200, 8)
    assert together == extractions != []


def test_a_huge_real_set_keeps_all_its_moments_and_some_rows(real, fake, monkeypatch):
    monkeypatch.setattr(reference, "MOST_KEPT_FEATURES", 40)
    scores = score(real, whole(fake), PIXELS, metrics=["fd", "recall"])
    assert scores.values["fd"] == pytest.approx(frechet(rows(real), rows(fake)), rel=1e-5)
    assert (scores.counts["real_count"], scores.counts["real_rows"]) == (300, 40)
    kept = reference.real_statistics(real, PIXELS).features
    positions = np.abs(kept[:, None] - rows(real)).sum(-1).argmin(1)
    np.testing.assert_allclose(kept, rows(real)[positions], atol=1e-6)
    assert len(set(positions)) == 40 and positions.max() > 200


def test_saved_statistics_score_as_their_images_do(real, fake, small_inception, tmp_path):
    reference.real_statistics(real, small_inception).save(tmp_path / "real.npz")
    saved, metrics = read_statistics(tmp_path / "real.npz"), ["fd", "sfid", "kid", "coverage"]
    direct = score(real, whole(fake), small_inception, metrics=metrics)
    assert score(saved, whole(fake), small_inception, metrics=metrics) == direct
    # pytorch-fid reads exactly these two arrays, without pickles.
    with np.load(tmp_path / "real.npz") as arrays:
        np.testing.assert_allclose(arrays["mu"][:], rows(real).mean(0), atol=1e-7)
        np.testing.assert_allclose(arrays["sigma"][:], np.cov(rows(real).T), atol=1e-7)


@pytest.mark.parametrize("change", [{"weights_sha256": "0" * 64}, {"preprocessing": "other"}])
def test_other_weights_or_preprocessing_are_refused_before_sampling(real, change):
    saved = reference.real_statistics(real, PIXELS)
    saved = dataclasses.replace(saved, provenance=dataclasses.replace(saved.provenance, **change))
    with pytest.raises(UserError, match="was made with"):
        score(saved, never_drawn(), PIXELS)


def test_pytorch_fid_files_set_the_convention(real, fake, small_inception, tmp_path):
    x, y = 2 * rows(real), 2 * rows(fake)
    np.savez_compressed(tmp_path / "theirs.npz", mu=x.mean(0), sigma=np.cov(x.T))
    saved = read_statistics(tmp_path / "theirs.npz")
    scores = score(saved, whole(fake), small_inception)
    assert scores.provenance.preprocessing == "pytorch-fid"
    assert scores.scalars["fid"] == pytest.approx(frechet(x, y), rel=1e-5)
    assert "real_count" not in scores.counts
    overruled = score(saved, whole(fake), open_extractor("inception@adm"))
    assert "is taken to use ADM's resize" in overruled.warnings[0]
    with pytest.raises(UserError, match="holds Inception statistics"):
        score(saved, never_drawn(), PIXELS)
    with pytest.raises(UserError, match="needed for sfid, kid"):
        score(saved, never_drawn(), small_inception, metrics=["fd", "sfid", "kid"])


def test_an_adm_batch_gives_its_own_moments_and_its_images_rows(
    real, fake, small_inception, tmp_path
):
    x, y, some = rows(real), rows(fake), real.read(range(50))["image"]
    spatial = x[:, :5] ** 2
    moments = {"mu": x.mean(0), "sigma": np.cov(x.T)}
    moments |= {"mu_s": spatial.mean(0), "sigma_s": np.cov(spatial.T)}
    np.savez(tmp_path / "adm.npz", some.repeat(3, -1), **moments)
    saved = reference.open_side(str(tmp_path / "adm.npz"))
    scores = score(saved, whole(fake), small_inception, metrics=["fd", "sfid", "recall"])
    assert scores.values["fd"] == pytest.approx(frechet(x, y), rel=1e-5)
    assert scores.values["sfid"] == pytest.approx(frechet(spatial, y[:, :5] ** 2), rel=1e-5)
    assert scores.values["recall"] == manifold_scores(x[:50], y, 3)["recall"]
    assert scores.counts["real_rows"] == 50
    with pytest.raises(UserError, match="inception@adm"):
        score(saved, never_drawn(), open_extractor("inception@pytorch-fid"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"diffuse": json.dumps({"format_version": 99})}, "Upgrade diffuse"),
        ({"sigma": np.eye(3)}, "damaged"),
        ({"mu": np.array([0, np.nan])}, "NaN"),
    ],
)
def test_bad_statistics_files(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **{"mu": np.zeros(2), "sigma": np.eye(2)} | arrays)
    with pytest.raises(UserError, match=message):
        read_statistics(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("change", "count", "message"),
    [
        (lambda x: x, 201, "1 of them never came"),
        (lambda x: x / 255, 200, "Quantise"),
        (lambda x: x[:, :20], 200, "28×28 pixels, and the other side has 20×28"),
        (lambda x: x.repeat(3, -1), 200, "16 wide, and the other side's are 48"),
        (lambda x: x, 1, "at least 2 samples"),
    ],
)
def test_bad_samples(real, fake, change, count, message):
    with pytest.raises(UserError, match=message):
        score(real, ImageStream([change(fake)], count), PIXELS)


def test_latent_shards_ask_for_a_reference(real):
    latents = real.subset(range(10))
    image = real.info.spec["image"]
    latents.info = dataclasses.replace(latents.info, spec={"mean": image}, encoded_image=image)
    with pytest.raises(UserError, match="original images as the reference"):
        score(latents, never_drawn(), PIXELS)


@pytest.mark.parametrize(
    ("count", "metric", "expected"),
    [(8, "fd", "singular"), (500, "fd", "biased"), (500, "kid", "steady"), (10_000, "fd", None)],
)
def test_too_few_samples_warn(count, metric, expected):
    features = np.random.default_rng(0).normal(size=(10_000, 8))
    sides = map(Statistics.of_features, [features[: 2 * count], features[:count] + 1])
    warnings = score(*sides, None, metrics=[metric]).warnings
    assert [expected in warning for warning in warnings] == ([True] if expected else [])


def test_kid_is_never_negative_and_says_when_its_estimate_is():
    same = Statistics.of_features(np.random.default_rng(0).normal(size=(50, 8)))
    scores = score(same, same, None, metrics=["kid"])
    assert scores.values["kid"] == 0 <= scores.values["kid_real"]
    assert "estimate is -0." in scores.warnings[0]


def test_scoring_loads_neither_kauldron_nor_tensorflow():
    code = (
        "import sys, diffuse.scores.compare, diffuse.scores.neighbours;"
        "print(sorted({'kauldron', 'tensorflow', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
