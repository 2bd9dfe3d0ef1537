"""Float data on its way out of `diffuse sample`, and into `diffuse score`."""

import json

import jax
import numpy as np
import pytest
import tifffile
from etils import epath
from PIL import Image

import diffuse
from diffuse import conditions, data, diffusion, nn, pictures
from diffuse.cli import sample_files
from diffuse.cli.main import main
from diffuse.data.readers.npy import open_solver_output
from diffuse.models import export
from diffuse.models.description import Description
from diffuse.scores.neighbours import memorisation

MEAN, STD = np.array([5000, 0]), np.array([1000, 1e-3])
UNIT = np.random.default_rng(0).normal(size=(200, 8, 8, 2))
UNIT = (UNIT - UNIT.mean(axis=(0, 1, 2))) / UNIT.std(axis=(0, 1, 2))


@pytest.fixture(autouse=True)
def real(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("real.npz", UNIT)


def save(name, standardised):
    np.savez(name, (MEAN + STD * standardised).astype(np.float32))
    return name


def scored(capsys, *arguments):
    assert main(["score", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_float_model_writes_the_datas_units_to_all_but_a_npy(capsys):
    described = Description(
        nn.DiT(patch=4, width=8, depth=1, heads=1, num_classes=2, null_class=True),
        diffusion.Process(),
        (8, 8, 2),
        ("a", "b"),
        diffusion.Standardised((5000.0, 0.0), (1000.0, 1e-3)),
        diffusion.Sampler(steps=2),
        conditions=(conditions.Vector(mean=(0.0,), std=(1.0,)),),
    )
    shapes = jax.eval_shape(described.init_params, jax.random.key(0))
    model = diffuse.Model(described, jax.tree.map(lambda p: np.full(p.shape, 0.1, "f"), shapes))
    export.write(model, "model", {})
    for out in ("a.npz", "folder", "a.png --show_classes", "a.npy"):
        assert main(f"sample model --vector=1 --num=5 --out={out}".split()) == 0
        assert ("own units" in capsys.readouterr().err) == (out == "a.npy")
    expected = model.sample(5, vectors=[1])
    np.testing.assert_array_equal(np.load("a.npz")["arr_0"], expected, strict=True)
    tiffs = np.stack([tifffile.imread(f"folder/00000{n}.tif") for n in range(5)])
    np.testing.assert_array_equal(tiffs, expected, strict=True)
    read_back = data.open_dataset("folder", floats=True).read(range(5))["image"]
    np.testing.assert_array_equal(read_back, expected, strict=True)
    assert scored(capsys, "real.npz", "folder")["fd"] == scored(capsys, "real.npz", "a.npz")["fd"]
    np.testing.assert_allclose(np.load("a.npy"), (expected - MEAN) / STD, atol=1e-5)
    decoded = open_solver_output(epath.Path("a.npy")).take(np.arange(5))
    np.testing.assert_allclose(decoded, expected, rtol=1e-5, atol=1e-9)
    cards = pictures.cards(pictures.columns("sample", expected, described.scale))
    named = cards.named(np.full(5, 2), ("a", "b")).grid(cards.per_row(5))
    np.testing.assert_array_equal(Image.open("a.png"), named)


@pytest.mark.parametrize("channels", [1, 3, 4, 7])
def test_any_number_of_channels_is_written_exactly_and_drawn(channels):
    images = np.random.default_rng(0).normal(0, 1e4, (5, 3, 6, channels)).astype(np.float32)
    scale = pictures.Scale.of(images)
    for name in ("folder", "a.png"):
        batches = ((images[i : i + 2], np.zeros(2)[: 5 - i]) for i in range(0, 5, 2))
        sample_files.write(epath.Path(name), batches, 5, sample_files.Contents(scale))
    found = np.atleast_3d(tifffile.imread("folder/000004.tif"))
    np.testing.assert_array_equal(found, images[4], strict=True)
    whole = pictures.cards(pictures.columns("sample", images, scale)).grid()
    np.testing.assert_array_equal(Image.open("a.png"), whole)


def test_bytes_keep_more_channels_than_a_png_holds():
    images = np.arange(2 * 3 * 4 * 6, dtype=np.uint8).reshape(2, 3, 4, 6)
    sample_files.write(epath.Path("folder"), [(images, np.zeros(2))], 2)
    np.testing.assert_array_equal(tifffile.imread("folder/000001.tif"), images[1], strict=True)


@pytest.mark.parametrize("shift", [(0.5, 0), (0, 0.5), (0, 0.002)])
def test_channels_count_alike_and_nothing_is_rounded(capsys, shift):
    result = scored(capsys, "real.npz", save("fake.npz", UNIT + shift))
    assert result["fd"] == pytest.approx(64 * max(shift) ** 2, rel=1e-2)
    assert result["fd_name"] == "fd_pixels_8" and "standardised" in result["floats"]
    np.testing.assert_allclose(result["channel_std"], STD, rtol=1e-5)


def test_saved_statistics_keep_the_scale(capsys):
    direct = scored(capsys, "real.npz", save("fake.npz", 2 * UNIT), "--save=saved.npz")
    saved = scored(capsys, "saved.npz", "fake.npz")
    assert (saved["fd"], saved["channel_mean"]) == (direct["fd"], direct["channel_mean"])
    assert main(["score", "fake.npz", "--save=other.npz"]) == 0
    assert main(["score", "saved.npz", "other.npz"]) == 2
    assert "standardised by its own statistics" in capsys.readouterr().err


def test_floats_in_the_range_of_pictures_are_rounded_only_if_that_loses_nothing(capsys):
    values = 0.5 + 1e-4 * UNIT
    np.savez("low.npz", values + 0.001)
    np.savez("high.npz", values + 0.0011)
    for flag in "--floats", "--features=pixels":
        assert scored(capsys, "low.npz", "high.npz", flag)["fd"] == pytest.approx(128, rel=1e-2)
    assert main(["score", "low.npz", "high.npz"]) == 2
    assert "Add --floats to keep them, or --features" in capsys.readouterr().err
    for name in "samples.npz", "samples":
        sample_files.write(epath.Path(name), [(np.float32(values + 0.0011), np.zeros(200))], 200)
        assert scored(capsys, "low.npz", name)["fd"] == pytest.approx(128, rel=1e-2)
    np.savez("bytes.npz", np.rint(128 + 20 * UNIT).astype("f") / 255)
    assert "floats" not in scored(capsys, "bytes.npz", "high.npz", "--features=pixels")


def test_samples_of_any_shape_say_what_they_hold(capsys):
    images = np.random.default_rng(0).normal(280, 5, (16, 16, 16, 16)).astype("f")
    contents = sample_files.Contents(pictures.Scale.of(images), class_names=("7", "1"))
    np.savez("fields.npz", images=images, layout="NHWC")
    for name in "cube.npz", "cube":
        sample_files.write(epath.Path(name), [(images, np.arange(16) % 2)], 16, contents)
        assert scored(capsys, "fields.npz", name, "--features=pixels@1")["fd"] < 1e-6
    assert main(["prepare", "cube.npz", "prepared.npz", "--floats"]) == 0
    prepared = np.load("prepared.npz")
    np.testing.assert_array_equal(prepared["images"], images)
    assert prepared["class_names"][prepared["labels"][:2]].tolist() == ["7", "1"]


def test_rounding_in_a_constant_channel_does_not_count(capsys):
    np.savez("flat.npz", np.float32([0, 0.3] + UNIT * [5, 0]))
    np.savez("near.npz", np.float32([0, 0.3] + UNIT * [5, 1e-7]))
    result = scored(capsys, "flat.npz", "near.npz", "--metrics=fd,spectrum_error")
    assert result["fd"] < 1e-6 and result["spectrum_error"] < 1e-6


@pytest.mark.parametrize("others", ["", ",fd"])
def test_histograms_and_spectra_are_metrics(capsys, others):
    names = f"--metrics=spectrum_error,histogram_error{others}"
    result = scored(capsys, "real.npz", save("fake.npz", 2 * UNIT), names)
    assert result["spectrum_error"] == pytest.approx(np.log(4), rel=1e-5)
    assert result["histogram_error"] == pytest.approx(np.abs(UNIT).mean(), rel=1e-2)
    assert ("fd" in result) == bool(others)


def test_samples_in_other_units_are_scored_only_on_request(capsys):
    np.save("standardised.npy", UNIT)
    assert main(["score", "real.npz", "standardised.npy"]) == 2
    assert "If both are in the same units, add --floats" in capsys.readouterr().err
    assert scored(capsys, "real.npz", "standardised.npy", "--floats")["fd"] > 1e5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("real.npz real.npz --features=inception", "read 8-bit pictures"),
        ("real.npz real.npz --metrics=is", "needs Inception's logits"),
        ("real.npz bytes.npz", "add --floats"),
        ("bytes.npz real.npz", "add --floats"),
        ("features.npy real.npz", "Give the real data itself"),
        ("real.npz features.npy --metrics=spectrum_error", "Give the images themselves"),
        ("real.npz --save=saved.npz --save_images=3", "8-bit images"),
    ],
)
def test_what_has_no_meaning_is_refused(capsys, arguments, message):
    np.savez("bytes.npz", np.ones(UNIT.shape, np.uint8))
    np.save("features.npy", UNIT.reshape(200, -1))
    assert main(["score", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_copy_must_agree_in_the_small_channel_too():
    training = data.open_dataset("real.npz", floats=True)
    samples = training.read(range(4))["image"]
    samples[2:, ..., 1] = samples[:2, ..., 1]
    found = memorisation(samples, training)
    assert found.fraction == 0.5 and list(found.nearest[:2, 0]) == [0, 1]
