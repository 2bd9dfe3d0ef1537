"""Data that a Python program holds, read with no copy."""

import numpy as np
import pytest
from PIL import Image

from diffuse.data import open_dataset
from diffuse.errors import UserError

VALUES = np.random.default_rng(0).random((6, 2, 3, 4, 1), np.float32)


class Items:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index], index % 2


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("points", (24,)),
        ("series", (8, 3)),
        ("images", (4, 6, 1)),
        ("volumes", (2, 3, 4, 1)),
        ("video", (2, 3, 4, 1)),
    ],
)
@pytest.mark.parametrize("form", [Items, lambda values: {"images": values, "labels": [0, 1] * 3}])
def test_it_gives_what_its_file_would_and_is_not_copied(tmp_path, kind, shape, form):
    values = VALUES.reshape(6, *shape).copy()
    np.savez(tmp_path / "a.npz", images=values, labels=[0, 1] * 3)
    stored = open_dataset(tmp_path / "a.npz", kind=kind, floats=True)
    dataset = open_dataset(form(values), kind=kind, floats=True)
    assert dataset.info.fingerprint == stored.info.fingerprint
    values[4] = 7
    np.testing.assert_equal(dataset.read([4, 1]), {"image": values[[4, 1]], "label": [0, 1]})


def test_pillow_images_are_cropped_and_grey_stays_grey(pictures, assert_holds):
    grey = pictures[..., :1]
    images = [Image.fromarray(picture[..., 0]) for picture in grey]
    assert_holds(open_dataset(images, image_size=(6, 4)), grey[:, :, 2:6])


def test_masked_values_are_missing():
    masked = np.ma.masked_greater(VALUES, 0.9)
    found = open_dataset(masked, kind="volumes").read(range(6))["image"]
    np.testing.assert_array_equal(found, np.where(VALUES > 0.9, np.nan, VALUES))


def test_a_ragged_item_is_named():
    with pytest.raises(UserError, match=r"Item 1 of the data holds .*\(3, 1\)"):
        open_dataset([np.ones((4, 1)), np.ones((3, 1))], kind="series")
