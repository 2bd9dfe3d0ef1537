"""Masks from folders, arrays and recipes, and through `diffuse prepare`."""

import shutil

import numpy as np
import pytest
from PIL import Image
from skimage import segmentation

from diffuse import UserError, data
from diffuse.cli.main import main


@pytest.fixture
def ids():
    return np.random.default_rng(1).integers(5, size=(12, 6, 8), dtype=np.uint8)


def everything(dataset, **options):
    return dataset.read(range(len(dataset)), **options)


@pytest.mark.parametrize("layout", ["{kind}/{split}/{name}", "{split}/{kind}/{name}"])
def test_a_parallel_folder_gives_masks_and_is_not_a_class(write_folder, pictures, ids, layout):
    contents = {}
    for i in range(6):
        place = {"split": "train" if i < 4 else "val", "name": f"{'ab'[i % 2]}/{i}"}
        contents[layout.format(kind="images", **place) + ".bmp"] = pictures[i]
        contents[layout.format(kind="masks", **place) + ".png"] = ids[i]
    folder = write_folder(contents)
    for source in (folder, shutil.make_archive(folder, "zip", folder)):
        for split, rows in {"train": [0, 2, 1, 3], "val": [4, 5]}.items():
            dataset = data.open_dataset(source, split=split)
            assert dataset.info.class_names == ("a", "b")
            np.testing.assert_array_equal(everything(dataset)["image"], pictures[rows])
            np.testing.assert_array_equal(everything(dataset)["mask"], ids[rows])


def test_masks_is_a_class_when_no_images_folder_lies_beside_it(write_folder, pictures):
    dataset = data.open_dataset(
        write_folder({"hats/0.png": pictures[0], "masks/0.png": pictures[1]}, "shop")
    )
    assert dataset.info.class_names == ("hats", "masks") and dataset.info.masks is None


def test_palette_deep_and_colour_masks_keep_their_objects(write_folder, encode, pictures, ids):
    palette = Image.fromarray(ids[0])
    palette.putpalette([9, 9, 9] * 256)
    colours = np.array([[0, 0, 0], [0, 0, 1], [0, 9, 0], [7, 0, 0], [7, 0, 1]], np.uint8)
    stored = [encode(palette), ids[1] * np.uint16(256), colours[ids[2]], colours[ids[3] % 4 + 1]]
    contents = {f"images/{i}.png": pictures[i] for i in range(4)}
    folder = write_folder(contents | {f"masks/{i}.png": mask for i, mask in enumerate(stored)})
    expected = [ids[0], ids[1] * np.uint16(256), ids[2], ids[3] % 4 + 1]
    np.testing.assert_array_equal(everything(data.open_dataset(folder))["mask"], expected)


@pytest.mark.parametrize("size", [16, (12, 30), 90])
def test_masks_follow_the_crop_and_the_flip(write_folder, size):
    y, x = np.indices((75, 105), np.uint8)
    contents = {"images/0.png": np.dstack([y, x, x]), "masks/0.png": y * np.uint16(256) + x}
    dataset = data.open_dataset(write_folder(contents), image_size=size)
    batch = dataset.read([0, 0], flipped=np.array([False, True]))
    # Image and mask both say where each pixel came from.
    origins = np.stack(np.divmod(batch["mask"].astype(int), 256), axis=-1)
    pixel = 75 / max(batch["mask"].shape[1], batch["mask"].shape[2] * 75 / 105)
    assert np.abs(origins - batch["image"][..., :2]).max() <= max(pixel / 2, 1)
    np.testing.assert_array_equal(batch["mask"][1], batch["mask"][0, :, ::-1])


def test_bad_masks_are_named_or_skipped(write_folder, encode, pictures, ids):
    contents = {f"images/{i}.png": pictures[i] for i in range(4)}
    masks = {"0.png": ids[0], "1.png": ids[1, :4], "2.jpg": encode(ids[2], "JPEG")}
    folder = write_folder(contents | {f"masks/{name}": mask for name, mask in masks.items()})
    message = r"(?s)1\.png.*4x8, and the image is 6x8.*2\.png.*as PNG.*3\.png.*no file"
    with pytest.raises(UserError, match=message):
        data.open_dataset(folder)
    kept = data.open_dataset(folder, on_error="skip")
    np.testing.assert_array_equal(everything(kept)["mask"], ids[:1])
    misnamed = write_folder(contents | {"masks/first.png": ids[0]}, "misnamed")
    with pytest.raises(UserError, match="Name each mask as its image"):
        data.open_dataset(misnamed)


def test_the_fingerprint_follows_the_masks(write_folder, pictures, ids):
    def fingerprint(mask, **options):
        folder = write_folder({"images/0.png": pictures[0], "masks/0.png": mask})
        return data.open_dataset(folder, **options).info.fingerprint

    assert fingerprint(ids[0]) == fingerprint(ids[0], masks="auto")
    assert len({fingerprint(ids[0]), fingerprint(ids[1]), fingerprint(ids[1], masks="grid:2")}) == 3


def test_arrays_hold_masks(tmp_path, pictures, ids):
    np.savez(tmp_path / "a.npz", images=pictures, masks=ids.astype(int) + 300)
    found = everything(data.open_dataset(tmp_path / "a.npz", image_size=6))["mask"]
    np.testing.assert_array_equal(found, ids[..., 1:7] + np.uint16(300), strict=True)
    for name, (masks, message) in {
        "b": (ids[1:], "shape"),
        "c": (ids - 1.0, "float64"),
        "d": (-ids.astype(int), "from 0"),
    }.items():
        np.savez(tmp_path / f"{name}.npz", images=pictures, masks=masks)
        with pytest.raises(UserError, match=message):
            data.open_dataset(tmp_path / f"{name}.npz")


def test_a_grid_has_more_ids_than_a_byte():
    mask = data.open_dataset("synthetic:40x60x1", masks="grid:20")[0]["mask"]
    np.testing.assert_array_equal(mask, np.arange(400).reshape(20, 20).repeat(2, 0).repeat(3, 1))


@pytest.mark.parametrize("out", ["shards", "arrays.npz"])
def test_prepare_stores_felzenszwalb_segments(tmp_path, monkeypatch, out):
    images = everything(data.open_dataset("fashion_mnist").subset(range(6)))["image"]
    source, out, recipe = tmp_path / "images.npy", tmp_path / out, "felzenszwalb:200:10"
    np.save(source, images)
    expected = np.array([segmentation.felzenszwalb(i, 200, min_size=10) for i in images])
    assert expected.max() > 3
    live = data.open_dataset(source, masks=recipe)
    np.testing.assert_array_equal(everything(live, flipped=True)["mask"], expected[..., ::-1])

    assert main(["prepare", str(source), str(out), f"--masks={recipe}"]) == 0
    monkeypatch.setattr(segmentation, "felzenszwalb", None)  # Stored masks need no more of it.
    stored = data.open_dataset(out, masks="auto" if out.suffix else recipe)
    np.testing.assert_array_equal(everything(stored)["mask"], expected)
    np.testing.assert_array_equal(everything(stored, flipped=True)["mask"], expected[..., ::-1])


def test_recipes_are_checked_and_auto_fits_the_image_size():
    assert (
        data.open_dataset("synthetic:400x400x3", masks="auto").info.masks
        == "felzenszwalb:1000:1000"
    )
    assert data.open_dataset("synthetic:40x40x3", masks="auto").info.masks == "felzenszwalb:100:10"
    with pytest.raises(UserError, match="has no masks"):
        data.open_dataset("synthetic:4x4x3", masks="data")
    with pytest.raises(UserError, match="as in grid:4"):
        data.open_dataset("synthetic:4x4x3", masks="grid:0")


def test_masks_made_on_shards_with_stored_flips_are_mirrored(tmp_path):
    source, options = (
        data.open_dataset("synthetic:4x5x3").subset([0, 1]),
        {"features_name": "pixels"},
    )
    data.prepare(source, tmp_path / "out", features=lambda images: images[..., :1], **options)
    shards = data.open_dataset(tmp_path / "out", masks="grid:2")
    batch = shards.read([1, 1], flipped=np.array([False, True]))
    assert batch["mask"][:, 0].tolist() == [[0, 0, 0, 1, 1], [1, 1, 0, 0, 0]]
    np.testing.assert_array_equal(batch["features"][1], source[1]["image"][:, ::-1, :1])
