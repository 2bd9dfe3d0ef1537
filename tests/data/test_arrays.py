import tracemalloc

import numpy as np
import pytest

from diffuse.data import MissingSplitError, open_dataset
from diffuse.data.readers import arrays
from diffuse.errors import UserError


@pytest.fixture
def saved(tmp_path):
    def saved(*arrays, **named):
        np.savez(tmp_path / "data.npz", *arrays, **named)
        return tmp_path / "data.npz"

    return saved


def test_the_embedded_data():
    dataset = open_dataset("fashion_mnist")
    assert dataset.info.image_shape == (28, 28, 1)
    assert dataset.info.class_names[dataset[0]["label"]] == "ankle-boot"
    assert np.bincount(dataset.read(range(10_000))["label"]).tolist() == [1000] * 10


def test_synthetic_data_is_repeatable_and_shows_its_class():
    dataset = open_dataset("synthetic:4x6x5:3")
    batch = dataset.read([2, 0, 1])
    assert batch["image"].shape == (3, 4, 6, 5) and batch["label"].tolist() == [2, 0, 1]
    assert batch["image"].mean((1, 2, 3)).argsort().tolist() == [1, 2, 0]
    np.testing.assert_array_equal(dataset[0]["image"], batch["image"][1])
    assert open_dataset("synthetic:4x4x1:0").info.class_names == ()
    with pytest.raises(UserError, match="synthetic:32x32x3:10"):
        open_dataset("synthetic:4x4")


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x / 255,
        lambda x: (x / 127.5 - 1).astype(np.float16),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16) * 257,
        np.asfortranarray,
    ],
)
def test_layouts_and_ranges_give_the_same_pixels(tmp_path, pictures, assert_holds, convert):
    np.save(tmp_path / "a.npy", convert(pictures))
    assert_holds(open_dataset(tmp_path / "a.npy"), pictures)


def test_any_number_of_channels(saved, pictures, assert_holds):
    assert_holds(open_dataset(saved(pictures[..., 0])), pictures[..., :1])
    bands = np.concatenate([pictures[:, :, :6]] * 3, -1)
    assert_holds(open_dataset(saved(bands)), bands)
    small = open_dataset(saved(bands), image_size=2).read([0])["image"]
    colour = open_dataset(saved(bands[..., :3]), image_size=2).read([0])["image"]
    np.testing.assert_array_equal(small, np.tile(colour, 3))
    with pytest.raises(UserError, match="9 channels"):
        open_dataset(saved(bands), channels=3)


def test_arrays_are_cropped_as_files_are(saved, pictures, write_folder, assert_holds):
    options = {"image_size": (3, 5), "channels": 1}
    folder = write_folder({f"{n:02}.png": image for n, image in enumerate(pictures)})
    expected = open_dataset(folder, **options).read(range(12))["image"]
    assert_holds(open_dataset(saved(pictures), **options), expected)


@pytest.mark.parametrize(
    ("labels", "names"),
    [([1, 0, 1], "01"), ([[1], [0], [1]], "01"), (np.eye(2)[[1, 0, 1]], "01"), ([*"bab"], "ab")],
)
def test_labels_in_a_sample_file(saved, pictures, assert_holds, labels, names):
    assert_holds(open_dataset(saved(pictures[:3], labels)), pictures[:3], [1, 0, 1], names)


def test_splits_in_one_file(saved, pictures, assert_holds):
    path = saved(x_train=pictures[:2], y_train=[0, 2], x_test=pictures[2:3], y_test=[1])
    assert_holds(open_dataset(path, split="val"), pictures[2:3], [1], "012")
    with pytest.raises(MissingSplitError):
        open_dataset(saved(pictures), split="val")


def test_an_ambiguous_layout_can_be_stated(saved, pictures, assert_holds):
    images = pictures[:, :3]
    with pytest.raises(UserError, match=r"layout .* is ambiguous"):
        open_dataset(saved(images))
    assert_holds(open_dataset(saved(images, layout="NCHW")), images.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (lambda x: {"images": x / 50 - 2.5}, "range .* is ambiguous"),
        (lambda x: {"images": x / 16}, "range .* is ambiguous"),
        (lambda x: {"images": x / 255 - 0.05}, "range .* is ambiguous"),
        (lambda x: {"images": np.where(x == x.max(), np.nan, x)}, "NaN"),
        (lambda x: {"images": x.reshape(12, -1)}, "must be NHW, NHWC or NCHW"),
        (lambda x: {"images": x[:0]}, "must be NHW, NHWC or NCHW"),
        (lambda x: {"images": x.astype(object)}, "pickled"),
        (lambda x: {"mu": x, "sigma": x}, "no array named 'images'"),
        (lambda x: {"images": x, "labels": [0]}, "12 images but 1 labels"),
        (lambda x: {"images": x[:1], "labels": [0.5]}, "whole number"),
        (lambda x: {"images": x[:1], "labels": [2], "class_names": [*"ab"]}, "from 0 to 1"),
    ],
)
def test_bad_arrays(saved, pictures, arrays, message):
    with pytest.raises(UserError, match=message):
        open_dataset(saved(**arrays(pictures)))


def test_a_cut_file_is_refused(tmp_path, pictures):
    path = tmp_path / "a.npy"
    np.save(path, pictures)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="cut short"):
        open_dataset(path)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_large_array_is_not_loaded(tmp_path, monkeypatch, save):
    images = np.zeros((400, 256, 256, 1), np.uint8)
    images[:, 0, 0, 0] = np.arange(400) % 251
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, images)
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 2**20)
    tracemalloc.start()
    batch = open_dataset(path).read([399, 0, 17])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(batch["image"], images[[399, 0, 17]])
    assert peak < images.nbytes / 2


def test_subsets(saved, pictures, assert_holds):
    dataset = open_dataset(saved(pictures))
    part = dataset.subset([5, 3, 9]).subset([2, 0])
    assert_holds(part, pictures[[9, 5]])
    assert len({d.info.fingerprint for d in (dataset, part, dataset.subset([5, 9]))}) == 3
    with pytest.raises(IndexError):
        part[2]


@pytest.mark.parametrize(
    "options", [{"image_size": 0}, {"image_size": "28"}, {"channels": 0}, {"on_error": "ignore"}]
)
def test_bad_options(options):
    with pytest.raises(UserError, match="must be"):
        open_dataset("fashion_mnist", **options)
