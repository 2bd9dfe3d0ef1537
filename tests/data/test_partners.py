"""Masks and paired images are no examples, and line up with their own."""

import json

import numpy as np
import pytest
from PIL import Image

from diffuse.data import open_dataset
from diffuse.errors import UserError

IDS = np.random.default_rng(1).integers(3, size=(2, 6, 8), dtype=np.uint8)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.png", "{}_mask.png"),
        ("{}.jpg", "{}-masklabel.png"),
        ("image_{}.png", "mask_{}.png"),
        ("photos/{}.png", "annotations/{}.png"),
        ("train_images/{}.png", "train_labels/{}.png"),
        ("images/{}.png", "masks/{}_mask.png"),
        ("cells/{}.png", "cells_mask/{}.png"),
    ],
)
def test_masks_are_no_examples(store, pictures, assert_holds, image, mask):
    files = {image.format(n): pictures[n] for n in range(2)}
    source = store(files | {mask.format(n): IDS[n] for n in range(2)})
    assert_holds(open_dataset(source), pictures[:2])
    np.testing.assert_array_equal(open_dataset(source, masks="data").read([0, 1])["mask"], IDS)


@pytest.mark.parametrize(("image", "mask"), [("{}_sat.png", "{}_mask.png"), ("{}.jpg", "{}.png")])
def test_masks_are_known_by_their_few_colours(write_folder, pictures, assert_holds, image, mask):
    files = {image.format(n): pictures[n] for n in range(2)}
    folder = write_folder(files | {mask.format(n): IDS[n] for n in range(2)})
    assert_holds(open_dataset(folder), pictures[:2])
    assert len(open_dataset(folder, all_images=True)) == 4


@pytest.mark.parametrize(
    "paths",
    [
        "face/0.png face_mask/0.png",
        "mask/0.png no_mask/0.png",
        "hat/0.png mask/mask_0.png",
        "mask_0.png nomask_0.png",
    ],
)
def test_photos_of_masks_stay_examples(lay_out, pictures, paths):
    np.testing.assert_array_equal(open_dataset(lay_out(paths)).read([0, 1])["image"], pictures[:2])


def test_a_file_with_a_row_of_its_own_is_an_example(lay_out, pictures, assert_holds):
    source = lay_out("0.png 0_mask.png", {"labels.csv": "0.png,bare\n0_mask.png,masked"})
    assert_holds(open_dataset(source), pictures[:2], [0, 1], ["bare", "masked"])


def test_a_label_column_may_name_masks(lay_out, pictures, assert_holds):
    files = {"b/0.png": IDS[0], "b/1.png": IDS[1]}
    table = "label,image\nb/1.png,a/0.png\nb/0.png,a/1.png"
    source = lay_out("a/0.png a/1.png", files | {"metadata.csv": table})
    assert_holds(open_dataset(source), pictures[:2])
    np.testing.assert_array_equal(open_dataset(source, masks="data")[0]["mask"], IDS[1])


def test_pictures_that_differ_only_in_their_endings_are_refused(write_folder, pictures):
    with pytest.raises(UserError, match=r"0\.jpg and 0\.png.*--all_images"):
        open_dataset(write_folder({"0.jpg": pictures[0], "0.png": pictures[1]}))


@pytest.mark.parametrize(
    ("name", "keys", "folders"),
    [
        ("train.jsonl", "image conditioning_image text", "images conditioning_images"),
        ("prompt.json", "target source prompt", "target source"),
    ],
)
def test_controlnet_layouts(lay_out, pictures, assert_holds, name, keys, folders):
    paths = [f"{folder}/{n}.png" for folder in folders.split() for n in range(2)]
    rows = [
        dict(zip(keys.split(), [paths[n], paths[3 - n], str(n)], strict=True)) for n in range(2)
    ]
    lines = (json.dumps(row, sort_keys=True) for row in rows)
    source = lay_out(" ".join(paths), {name: "\n".join(lines)})
    assert_holds(open_dataset(source), pictures[:2])
    batch = open_dataset(source, extra_fields=["source", "text"]).read([0, 1])
    np.testing.assert_array_equal(batch["source"], pictures[[3, 2]])
    assert batch["text"].tolist() == [("0",), ("1",)]


@pytest.mark.parametrize("field", ["mask", "source"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1)])
def test_a_partner_follows_its_image_s_exif_turn(
    write_folder, encode, pictures, field, orientation, turns
):
    exif, grey = Image.Exif(), pictures[0, ..., 0]
    exif[0x0112] = orientation
    for is_stored in True, False:
        partner = grey if is_stored else np.rot90(grey, turns)
        folder = write_folder({"images/0.png": encode(grey, exif=exif), f"{field}s/0.png": partner})
        options = {"extra_fields": [field]}
        if orientation == 3:  # The sizes cannot tell.
            with pytest.raises(UserError, match=r"EXIF orientation 3.*--turn_masks"):
                open_dataset(folder, **options)
            options["turn_masks"] = is_stored
        example = open_dataset(folder, **options)[0]
        np.testing.assert_array_equal(example[field].squeeze(), np.rot90(grey, turns))
        np.testing.assert_array_equal(example["image"].squeeze(), np.rot90(grey, turns))
