import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from etils import epath
from official_checkpoints import import_micro_model
from PIL import Image

import diffuse
from diffuse import pictures, pixels
from diffuse.cli import sample_files
from diffuse.cli.main import main
from diffuse.models.model import Model

pytestmark = pytest.mark.end_to_end
SOLVER = {"solver": "euler_maruyama", "steps": 2}
FLAGS = [f"--{name}={value}" for name, value in SOLVER.items()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return import_micro_model(tmp_path_factory.mktemp("sample") / "model")


def sample(model, out, *flags):
    return main(["sample", str(model), f"--out={out}", *FLAGS, *flags])


def floats(model, tmp_path, *flags):
    assert sample(model, tmp_path / "x.npy", *flags) == 0
    return np.load(tmp_path / "x.npy")


def test_every_kind_of_output_holds_the_same_samples(model, tmp_path):
    for name in ("folder", "a.png", "a.npz", "a.npy"):
        assert sample(model, tmp_path / name, "--num=7", "--batch_size=3", "--labels=2, 0") == 0
    expected = diffuse.load(model).sample(7, [2, 0], batch_size=3, **SOLVER)
    assert len(np.unique(expected, axis=0)) == 7
    archive, x = np.load(tmp_path / "a.npz"), np.load(tmp_path / "a.npy")
    np.testing.assert_array_equal(archive["arr_0"], expected, strict=True)
    np.testing.assert_array_equal(archive["arr_1"], [2, 0, 2, 0, 2, 0, 2])
    np.testing.assert_array_equal(pixels.to_bytes(x), expected)
    assert np.abs(x).max() > 1
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), pixels.grid(expected))
    found = [np.asarray(Image.open(path)) for path in sorted((tmp_path / "folder").iterdir())]
    np.testing.assert_array_equal(found, expected)


def test_a_grid_can_carry_class_names(model, tmp_path, capsys):
    flags = ["--num=5", "--batch_size=3", "--labels=2,0", "--show_classes"]
    assert sample(model, tmp_path / "a.png", *flags) == 0
    loaded = diffuse.load(model)
    images = loaded.sample(5, [2, 0], batch_size=3, **SOLVER)
    tiles = pictures.with_class_names(images, [2, 0, 2, 0, 2], loaded.class_names)
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), pixels.grid(tiles))
    assert sample(model, tmp_path / "a.npz", *flags) == 2
    assert "labels a grid" in capsys.readouterr().err


@pytest.mark.parametrize(("side", "zoom", "channels"), [(28, 3, 1), (1, 72, 5), (257, 1, 3)])
def test_any_class_names_can_be_told_apart_below_untouched_images(side, zoom, channels):
    names = ["Käse", "Kase", "猫", "犬", "", "\udcff", "a\nb\0", "x" * 99 + "1", "x" * 99 + "2"]
    images = np.random.default_rng(0).integers(256, size=(9, side, side, channels), dtype=np.uint8)
    tiles = pictures.with_class_names(images, range(9), names)
    np.testing.assert_array_equal(tiles[:, : side * zoom : zoom, ::zoom], images[..., :3])
    assert len(np.unique(tiles[:, side * zoom :], axis=0)) == len(names)
    same = pictures.with_class_names(images[[0, 0]], [0, 1], ["čaj", "caj"])
    np.testing.assert_array_equal(*same)


def test_an_image_depends_only_on_the_seed_and_its_index(model, tmp_path):
    few = floats(model, tmp_path, "--num=7", "--batch_size=3")
    np.testing.assert_allclose(floats(model, tmp_path, "--num=9")[:7], few, atol=1e-5)
    other = floats(model, tmp_path, "--num=7", "--batch_size=3", "--seed=1")
    assert np.abs(other - few).max(axis=(1, 2, 3)).min() > 0.1

    # A process of its own also shows that sampling starts without the heavy libraries.
    script = (
        "import sys, jax; from diffuse.cli.main import main; assert main() == 0; "
        "assert jax.device_count() == 4; "
        "assert not {'kauldron', 'tensorflow', 'torch'} & set(sys.modules)"
    )
    arguments = ["sample", model, f"--out={tmp_path}/four.npy", "--num=7", *FLAGS]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script, *arguments], env=environment, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "four.npy"), few, atol=1e-4)


def test_autoguidance_and_its_interval(model, tmp_path):
    guide = import_micro_model(tmp_path / "guide", seed=1)
    flags = "--num=3", "--steps=1"
    strong, weak = (floats(folder, tmp_path, *flags) for folder in (model, guide))
    flags += f"--guide={guide}", "--guidance=3"
    guided = floats(model, tmp_path, *flags)
    np.testing.assert_allclose(guided, weak + 3 * (strong - weak), atol=1e-4)
    too_late = floats(model, tmp_path, *flags, "--guidance_interval=0,0.5")
    np.testing.assert_allclose(too_late, strong, atol=1e-5)


@pytest.mark.parametrize(("count", "channels"), [(1, 1), (2, 2), (10, 4), (16, 6)])
def test_the_streamed_grid_equals_one_made_whole(tmp_path, count, channels):
    images = np.random.default_rng(0).integers(0, 256, (count, 3, 5, channels), np.uint8)
    batches = ((images[i : i + 3], np.zeros(3)) for i in range(0, count, 3))
    sample_files.write(epath.Path(tmp_path / "streamed.png"), batches, count)
    pixels.write_png(tmp_path / "whole.png", pixels.grid(images))
    found, expected = (Image.open(tmp_path / name) for name in ("streamed.png", "whole.png"))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ["folder", "a.png", "a.npz", "a.npy"])
def test_writers_hold_a_small_part_of_what_they_write(tmp_path, name):
    batch = np.zeros((8, 96, 96, 3), np.uint8)
    tracemalloc.start()
    sample_files.write(
        epath.Path(tmp_path / name), ((batch.copy(), np.arange(8)) for _ in range(128)), 1024
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 * batch.nbytes / 3


@pytest.mark.parametrize("name", ["folder", "empty", "a.png", "a.npz"])
def test_an_interruption_leaves_things_as_they_were(model, tmp_path, monkeypatch, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.npz").write_text("earlier")
    to_images, calls = Model.to_images, iter(range(3))

    def interrupting(self, x):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return to_images(self, x)

    monkeypatch.setattr(Model, "to_images", interrupting)
    assert sample(model, tmp_path / name, "--num=7", "--batch_size=3") == 130
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.npz", "empty"]
    assert (tmp_path / "a.npz").read_text() == "earlier"


def test_a_folder_is_filled_only_while_empty(model, tmp_path, capsys):
    assert sample(model, tmp_path, "--num=3") == 0
    assert sample(model, tmp_path, "--num=2") == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["000000.png", "000001.png", "000002.png"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num=0", "at least 1"),
        ("--labels=3", "numbered 0 to 2"),
        ("--solver=huen", "Did you mean 'heun'"),
        ("--step=5", "leave out --step"),
        ("--out=a.jpg", "cannot be .jpg"),
        ("--noise=missing.npy", "does not exist"),
        ("--noise=text.npy", "not a whole .npy"),
        ("--noise=bytes.npy", "one float array"),
        ("--noise=nchw.npy", "needs (3, 4, 4, 3)"),
        ("--noise=nan.npy", "NaN"),
        ("--noise=nan.npy --num=5", "leave out --num"),
        ("--noise=nan.npy --out=nan.npy", "would overwrite"),
        ("--redraw=black", "goes with a --mask"),
        ("--vector_columns=mass", "must name each number"),
    ],
)
def test_bad_input_is_named(model, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.npy").write_text("1 2 3")
    np.save("bytes.npy", np.zeros((3, 4, 4, 3), np.uint8))
    np.save("nchw.npy", np.zeros((3, 3, 4, 4)))
    np.save("nan.npy", np.full((3, 4, 4, 3), np.nan))
    assert sample(model, "out.npz", *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert len(os.listdir()) == 4
