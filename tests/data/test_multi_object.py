"""DeepMind's multi-object records, written here by TensorFlow in the published layouts."""

import numpy as np
import pytest

from diffuse import UserError
from diffuse.data import open_dataset


def write(path, images, ids, entities, *, axis=0, positions=True, compression="GZIP"):
    import tensorflow as tf  # Not while the tests are collected, since it takes seconds.

    def strings(array):
        return {"bytes_list": {"value": array.ravel().view("V1").tolist()}}

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for image, mask in zip(images, ids, strict=True):
            layers = np.stack([mask == i for i in range(entities)], axis) * np.uint8(255)
            features = {"image": strings(image), "mask": strings(layers)}
            if positions:
                features["x"] = {"float_list": {"value": [0.5] * entities}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path


def scenes(count, shape, entities):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, *shape), dtype=np.uint8)
    return images, rng.integers(entities, size=(count, *shape[:2]))


@pytest.mark.parametrize(
    "shape, entities, options",
    [
        pytest.param((35, 35, 3), 4, {}, id="tetrominoes"),
        pytest.param((35, 35, 3), 4, {"compression": ""}, id="unzipped"),
        pytest.param((64, 64, 1), 4, {"axis": 2}, id="binarized_dsprites"),
        pytest.param((64, 64, 3), 6, {"axis": 2}, id="coloured_dsprites"),
    ],
)
def test_records_give_images_and_ids(tmp_path, shape, entities, options):
    images, ids = scenes(3, shape, entities)
    dataset = open_dataset(write(tmp_path / "a.tfrecords", images, ids, entities, **options))
    batch = dataset.read([2, 0])
    assert len(dataset) == 3
    np.testing.assert_array_equal(batch["image"], images[[2, 0]])
    np.testing.assert_array_equal(batch["mask"], ids[[2, 0]])


def test_the_rooms_sky_floor_and_walls_are_background(tmp_path):
    images, ids = scenes(1, (64, 64, 3), 7)
    dataset = open_dataset(write(tmp_path / "a.tfrecords", images, ids, 7, positions=False))
    np.testing.assert_array_equal(dataset[0]["mask"], np.array([0, 0, 0, 0, 1, 2, 3])[ids[0]])


def test_clevr_gets_the_papers_crop(tmp_path):
    images, ids = scenes(1, (240, 320, 3), 11)
    path = write(tmp_path / "a.tfrecords", images, ids, 11)
    np.testing.assert_array_equal(open_dataset(path)[0]["image"], images[0, 29:221, 64:256])
    small = open_dataset(path, image_size=64)[0]["mask"]
    np.testing.assert_array_equal(small, ids[0, 30:221:3, 65:256:3])


@pytest.mark.parametrize("compression", ["GZIP", ""])
def test_damaged_and_foreign_records_are_refused(tmp_path, compression):
    path = write(tmp_path / "a.tfrecords", *scenes(3, (35, 35, 3), 4), 4, compression=compression)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match="cut short"):
        open_dataset(path)
    write(path, *scenes(1, (8, 8, 3), 4), 4, compression=compression)
    with pytest.raises(UserError, match="is not Tetrominoes"):
        open_dataset(path)
