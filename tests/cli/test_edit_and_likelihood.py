"""The two commands that take images, on models whose answers are known."""

import json

import gaussian
import numpy as np
import pytest
from official_checkpoints import import_micro_model
from PIL import Image

import diffuse
from diffuse import conditions, pixels
from diffuse.cli.main import main
from diffuse.models import export

pytestmark = pytest.mark.end_to_end
IMAGES = pixels.to_bytes(gaussian.draws(3))
RIGHT = np.tile(np.arange(4) >= 2, (4, 1))
VECTORS = np.float32([[0.3], [-0.3], [0]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edit")
    vector = conditions.Vector(mean=(0.0,), std=(1.0,))
    models = {
        "bytes": gaussian.model(),
        "floats": gaussian.float_model(std=8.0, conditions=(vector,)),
        "maps": gaussian.model(conditions=(conditions.ClassMap(shape=(4, 4), ids=(0, 1)),)),
    }
    for name, model in models.items():
        export.write(model, folder / name, {})
    for name, image in zip((1, 2, 10), IMAGES, strict=True):
        pixels.write_png(folder / "pictures" / f"{name}.png", image)
    Image.fromarray(RIGHT).save(folder / "mask.png")
    np.save(folder / "images.npy", IMAGES)
    np.save(folder / "small.npy", IMAGES[:, :2, :2])
    maps = np.arange(3).repeat(16).reshape(3, 4, 4) % 2
    np.savez(
        folder / "data.npz", images=IMAGES, labels=[0, 0, 1], class_names=["b", "a"], masks=maps
    )
    np.savez(folder / "other.npz", images=IMAGES, labels=[0, 0, 1], class_names=["cat", "a"])
    np.savez(folder / "fields.npz", images=8 * gaussian.draws(3), vectors=VECTORS)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def load(name):
    return diffuse.load(name, allow_imports=True)


def edited(tmp_path, *arguments):
    assert main(["edit", *arguments, "--allow_imports", f"--out={tmp_path}/out.npz"]) == 0
    return np.load(tmp_path / "out.npz")


def likelihood(capsys, *arguments):
    assert main(["likelihood", *arguments, "--allow_imports", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "count", "labels"),
    [
        (["pictures/1.png", "--num=3"], 1, [2, 2, 2]),
        (["pictures"], 3, [2, 2, 2]),
        (["images.npy", "--labels=b,a"], 3, [1, 0, 1]),
        (["data.npz"], 3, [1, 1, 0]),
        (["data.npz", "--ignore_labels"], 3, [2, 2, 2]),
        (["other.npz"], 3, [2, 2, 2]),
    ],
)
def test_edit_reads_each_kind_of_input_with_its_labels(tmp_path, arguments, count, labels):
    found = edited(tmp_path, "bytes", *arguments, "--mask=mask.png", "--seed=4")
    assert found["arr_1"].tolist() == labels
    named = None if 2 in labels else labels
    expected = load("bytes").edit(IMAGES[:count], named, 4, mask=RIGHT, num=3)
    np.testing.assert_array_equal(found["arr_0"], expected, strict=True)


def test_edit_takes_class_maps_from_the_data_and_the_mask_from_the_flag(tmp_path):
    found = edited(tmp_path, "maps", "data.npz", "--mask=mask.png")["arr_0"]
    maps = np.load("data.npz")["masks"]
    np.testing.assert_array_equal(
        found, load("maps").edit(IMAGES, [1, 1, 0], mask=RIGHT, source=maps)
    )


def test_edit_upscales(tmp_path):
    found = edited(tmp_path, "bytes", "small.npy", "--upscale=2", "--strength=0.8")["arr_0"]
    assert np.abs(found.reshape(3, 2, 2, 2, 2, 1).mean((2, 4)) - IMAGES[:, :2, :2]).max() <= 0.5


def test_a_grid_of_edits_names_the_null_class(tmp_path):
    command = "edit bytes images.npy --strength=0 --show_classes --allow_imports"
    assert main([*command.split(), f"--out={tmp_path}/grid.png"]) == 0
    tiles = pixels.with_class_names(IMAGES, [2, 2, 2], ("a", "b", "no class"))
    np.testing.assert_array_equal(Image.open(tmp_path / "grid.png"), pixels.grid(tiles)[..., 0])


def test_edit_runs_a_dit_through_its_autoencoder(tmp_path):
    model = import_micro_model(tmp_path / "model")
    shape = diffuse.load(model).description.image_shape
    images = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    mask = np.tri(*shape[:2], -shape[0] // 2, dtype=bool)
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "mask.npy", mask)
    flags = f"--mask={tmp_path}/mask.npy", "--labels=1", "--steps=2"
    found = edited(tmp_path, str(model), f"{tmp_path}/x.npy", *flags)["arr_0"]
    np.testing.assert_array_equal(found[:, ~mask], images[:, ~mask])
    assert (found != images)[:, mask].mean() > 0.9


def test_likelihood_gives_each_files_value_and_their_mean(capsys):
    record = likelihood(capsys, "bytes", "pictures")
    nats = load("bytes").log_likelihood(IMAGES)
    np.testing.assert_allclose(record["per_image"], -nats / (16 * np.log(2)))
    assert record["files"] == ["1.png", "2.png", "10.png"]
    assert record["bits_per_dim"] == pytest.approx(np.mean(record["per_image"]))
    assert record["standard_error"] == pytest.approx(np.std(record["per_image"]) / 2**0.5)
    assert main(["likelihood", "bytes", "pictures", "--allow_imports"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"{record['bits_per_dim']:.4f} ±" in lines[0]
    assert lines[3].endswith(record["files"][np.argmax(record["per_image"])])
    assert likelihood(capsys, "bytes", "data.npz", "--num=1")["standard_error"] is None


def test_likelihood_of_floats_takes_the_datas_own_vectors(capsys):
    record = likelihood(capsys, "floats", "fields.npz")
    nats = load("floats").log_likelihood(8 * gaussian.draws(3), vectors=VECTORS)
    np.testing.assert_allclose(record["per_image"], -nats / (16 * np.log(2)))
    given = likelihood(capsys, "floats", "fields.npz", "--vector=3")
    assert given["bits_per_dim"] > record["bits_per_dim"] + 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("edit bytes images.npy --out=x.npz", "Say what to change"),
        ("edit bytes images.npy --strength=1 --out=images.npy", "overwrite the input"),
        ("edit bytes none.png --strength=1 --out=x.npz", "no file or folder none.png"),
        ("edit bytes pictures --upscale=2 --out=x.npz", "this model takes 2×2×1"),
        ("edit bytes data.npz --upscale=2 --out=x.npz", "to enlarge 2 times"),
        ("edit bytes images.npy --mask=small.npy --out=x.npz", "`mask` has shape"),
        ("edit bytes images.npy --strength=1 --source=pictures --out=x.npz", "no use for `source`"),
        ("edit maps images.npy --mask=mask.png --out=x.npz", "needs a class map"),
        ("likelihood bytes small.npy", "takes 4×4×1 images"),
        ("likelihood bytes images.npy --steps=0", "at least one step"),
        ("likelihood bytes images.npy --num=0", "at least 1"),
        ("likelihood bytes images.npy --split=val", "has no splits"),
        ("likelihood floats images.npy", "needs `vectors`"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(folder, capsys, command, message):
    assert main([*command.split(), "--allow_imports"]) == 2
    assert message in capsys.readouterr().err
    assert not (folder / "x.npz").exists()
