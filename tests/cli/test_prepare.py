import numpy as np
import pytest
from PIL import Image
from tiny_vae import write_tiny_vae

from diffuse.cli.main import main
from diffuse.data import open_dataset
from diffuse.data.latents import check_codec
from diffuse.errors import UserError
from diffuse.models.autoencoders import open_codec
from diffuse.models.serialising import describe
from diffuse.pretrained.dinov2 import PatchTokens

IMAGES = np.random.default_rng(0).integers(256, size=(3, 8, 12, 3), dtype=np.uint8)
CROPS = IMAGES[:, :, 2:10]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for image, name in zip(IMAGES, ["10/a.png", "2/a.png", "2/b.png"], strict=True):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def prepare(*arguments):
    return main(["prepare", *arguments])


def test_a_npz_is_in_sorted_path_order():
    assert prepare("photos", "out.npz", "--image_size=8x10") == 0
    with np.load("out.npz") as saved:
        assert set(saved) == {"images", "labels", "class_names"}
        np.testing.assert_array_equal(saved["images"], IMAGES[:, :, 1:11])
        assert saved["class_names"][saved["labels"]].tolist() == ["10", "2", "2"]


def test_an_unreadable_image_stops_it_or_is_counted(photos, tmp_path, capsys):
    (photos / "2" / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    assert prepare("photos", "out") == 2
    assert "2/broken.jpg" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [photos]
    assert prepare("photos", "out", "--on_error=skip", "--channels=1") == 0
    assert "3 examples in 2 classes (image 8x12x1); 1 skipped" in capsys.readouterr().err
    assert open_dataset("out").info.skipped == 1


@pytest.mark.parametrize("arguments", [("photos", "photos/"), ("photos", "a.npy"), ("typo", "out")])
def test_bad_paths_leave_nothing(arguments, photos, tmp_path):
    assert prepare(*arguments) == 2
    assert list(tmp_path.iterdir()) == [photos]


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("a.npz", "link.npz"),
        ("link.npz", "photos/../a.npz"),
        ("set", "set/train"),
        ("photos", "photos/2/a.jpg"),
    ],
)
def test_what_is_read_is_never_replaced(tmp_path, source, out):
    assert prepare("photos", "a.npz") == prepare("photos", "set/train") == 0
    (tmp_path / "link.npz").symlink_to("a.npz")
    Image.fromarray(IMAGES[0]).save("photos/2/a.jpg")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert prepare(source, out, "--masks=grid:2") == 2
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_latents_belong_to_the_weights_and_not_to_their_folder(tmp_path):
    write_tiny_vae(tmp_path / "vae")
    assert prepare("photos", "out", "--image_size=8", "--codec=vae") == 0
    (tmp_path / "vae").rename(tmp_path / "moved")
    prepared, codec = open_dataset("out"), open_codec("moved")
    batch = prepared.read(range(3), flipped=True)
    for field, expected in zip(["mean", "std"], codec.encode(CROPS[:, :, ::-1]), strict=True):
        np.testing.assert_allclose(batch[field], expected, atol=1e-5)
    check_codec(prepared.info, describe(codec), codec)
    write_tiny_vae(tmp_path / "other", seed=1)
    other = open_codec("other")
    with pytest.raises(UserError, match="another codec"):
        check_codec(prepared.info, describe(other), other)


def test_features(dinov2_small):
    spec = f"{dinov2_small}@28"
    assert prepare("photos", "out", "--image_size=8", f"--features={spec}", "--no_flips") == 0
    prepared, encoder = open_dataset("out"), PatchTokens(spec)
    batch = prepared.read(range(3))
    np.testing.assert_array_equal(batch["image"], CROPS)
    np.testing.assert_allclose(batch["features"], encoder(CROPS), rtol=1e-3, atol=1e-3)
    assert prepared.info.features == encoder.name
