"""The generated scenes."""

import hashlib

import numpy as np
import pytest
from scipy import ndimage

from diffuse import UserError
from diffuse.data import open_dataset


def objects(dataset, count):
    """Yields each object's scene number, its pixels' colours, and its mask cut to its box."""
    batch = dataset.read(range(count))
    for scene, (image, mask) in enumerate(zip(batch["image"], batch["mask"], strict=True)):
        for number, box in enumerate(ndimage.find_objects(mask), 1):
            yield scene, image[mask == number], mask[box] == number


def test_masks_mark_three_whole_tetrominoes_of_one_colour_each():
    scenes = open_dataset("scenes")
    batch = scenes.read(range(100))
    np.testing.assert_array_equal(batch["mask"] > 0, batch["image"].any(-1))
    found = list(objects(scenes, 100))
    assert len(found) == 300
    for _, colours, shape in found:
        assert shape.sum() == 4 * 5**2 and ndimage.label(shape)[1] == 1
        assert len(np.unique(colours > 0, axis=0)) == 1
    assert len({(shape.shape, shape.tobytes()) for *_, shape in found}) == 19


def test_objects_share_colours_and_touch():
    scenes = open_dataset("scenes", image_size=24)
    colours = np.array([(c[0] > 0) @ (1, 2, 4) for _, c, _ in objects(scenes, 500)]).reshape(-1, 3)
    sharing = np.mean([len(set(row)) < 3 for row in colours])
    assert sharing == pytest.approx(1 - 5 / 6 * 4 / 6, abs=0.07)
    assert min(ndimage.label(mask)[1] for mask in scenes.read(range(50))["mask"]) < 3


def test_scenes_are_the_same_in_every_release():
    batch = open_dataset("scenes", image_size=24).read(range(8))
    content = hashlib.sha256(batch["image"].tobytes() + batch["mask"].tobytes())
    assert content.hexdigest()[:16] == "a68ccd4fb95686b1"


def test_test_scenes_and_other_seeds_differ_and_a_smaller_count_is_a_prefix():
    def pictures(spec, split="train"):
        return [i.tobytes() for i in open_dataset(spec, split=split).read(range(50))["image"]]

    assert len({*pictures("scenes"), *pictures("scenes", "val"), *pictures("scenes:seed=1")}) == 150
    assert pictures("scenes:count=50") == pictures("scenes")
    assert pictures("scenes:count=5", "test") == pictures("scenes", "val")
    assert len(open_dataset("scenes:count=50")) == 50


def test_the_label_names_the_shape_of_every_object():
    scenes = open_dataset("scenes:one_shape,block=1", image_size=8)
    labels = scenes.read(range(40))["label"]
    for scene, _, shape in objects(scenes, 40):
        wide = shape if shape.shape[0] < shape.shape[1] else shape.T
        columns = "".join(map(str, wide.sum(0)))
        middle = "T" if wide.all(1).any() else "S"
        name = {"1111": "I", "22": "O", "211": "L", "112": "L", "121": middle}[columns]
        assert scenes.info.class_names[labels[scene]] == name
    assert open_dataset("scenes").info.class_names == ()


def test_sizes_and_angles_vary_only_when_asked():
    def shapes(spec):
        return [shape for *_, shape in objects(open_dataset(spec, image_size=70), 20)]

    areas = [shape.sum() / 400 for shape in shapes("scenes:resize")]
    assert 0.3 < min(areas) < 0.45 and 0.85 < max(areas) < 1.1
    turned = shapes("scenes:rotate")
    np.testing.assert_allclose([shape.sum() for shape in turned], 400, rtol=0.05)
    assert len({shape.tobytes() for shape in turned}) > 50


def test_a_folder_of_the_same_name_gets_a_note(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scenes").mkdir()
    assert len(open_dataset("scenes")) == 60_000
    assert "write ./scenes" in capsys.readouterr().err


@pytest.mark.parametrize(
    "spec, message",
    [
        ("scenes:color=2", "Did you mean 'colours'"),
        ("scenes:colours=7", "from 1 to 6"),
        ("scenes:count=many", "whole number"),
        ("scenes:rotate=0", "takes no value"),
        ("scenes:objects=9", "do not fit in 35x35"),
    ],
)
def test_bad_options_are_refused(spec, message):
    with pytest.raises(UserError, match=message):
        open_dataset(spec)
