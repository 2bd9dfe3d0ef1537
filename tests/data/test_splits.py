"""Held-out images stay out of training, however the data marks them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath

from diffuse.data import MissingSplitError, in_memory, open_dataset
from diffuse.errors import UserError

FLAT = "0.png 1.png 2.png"


@pytest.fixture
def assert_last_is_held_out(pictures):
    def check(source):
        for split, rows in {"train": [0, 1], "val": [2], "all": [0, 1, 2]}.items():
            dataset = open_dataset(source, split=split)
            found = dataset.read(range(len(dataset)))["image"]
            assert sorted(image.tobytes() for image in found) == sorted(map(bytes, pictures[rows]))

    return check


@pytest.mark.parametrize(
    "paths",
    [
        "cat/0.png dog/0.png val/0.png",
        "cat/0.png dog/0.png Test_Set/dog/0.png",
        "0.png 1.png validation/2.png",
        "a/0.png b/0.png a/test/0.png",
        "train_001.png train_002.png test_001.png",
        "001.png 002.png val-img-001.png",
        "cat_train_1.png dog_train_1.png cat_test_1.png",
        "train_0a3f9c.png train_b77e01.png test_9cd4ab.png",
        "cat/train_1.png dog/train_1.png dog/test_1.png",
    ],
)
def test_names_of_folders_and_files(lay_out, assert_last_is_held_out, paths):
    assert_last_is_held_out(lay_out(paths))


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,split\n0.png,train\n1.png,Ｔraining\n2.png,TEST"},
        {"labels.csv": "file;label;Usage\n0.png;a;Training\n1.png;b;Training\n2.png;b;PublicTest"},
        {"metadata.csv": "file,fold\n0.png,\n1.png,\n2.png,val"},
        {"index.tsv": "id\tis_valid\n0\tFalse\n1\tFalse\n2\tTrue"},
        {
            "metadata.jsonl": "\n".join(
                json.dumps({"image": f"{n}.png", "is_train": n < 2}) for n in range(3)
            )
        },
        {"train.csv": "image\n0.png\n1.png", "test.csv": "image\n2.png"},
        {"lists/train.txt": "0\n1\n", "lists/val.txt": "2\n"},
        {"test.txt": "2.png\n"},
        {f"{n}.json": json.dumps({"split": "train" if n < 2 else "val"}) for n in range(3)},
    ],
)
def test_tables_lists_and_sidecars(lay_out, assert_last_is_held_out, files):
    assert_last_is_held_out(lay_out(FLAT, files))


@pytest.mark.parametrize("kind", ["column", "class_label", "paths", "npz", "items"])
def test_parquet_and_arrays(tmp_path, pictures, encode, assert_last_is_held_out, kind):
    names, path = ["train", "train", "test"], tmp_path / "a.parquet"
    if kind == "items":
        items = [{"image": pictures[n], "split": name} for n, name in enumerate(names)]
        with in_memory.saved(items, epath.Path(tmp_path), None) as saved:
            return assert_last_is_held_out(saved)
    cells = [
        {"bytes": encode(pictures[n]), "path": f"{name}_{n}.png"} for n, name in enumerate(names)
    ]
    columns = {"column": {"split": names}, "class_label": {"split": [1, 1, 0]}}.get(kind, {})
    features = {"split": {"_type": "ClassLabel", "names": ["test", "train"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    images = cells if kind == "paths" else [cell["bytes"] for cell in cells]
    table = pa.table(
        {"image": images} | columns, metadata=metadata if kind == "class_label" else None
    )
    pq.write_table(table, path)
    if kind == "npz":
        np.savez(path := tmp_path / "a.npz", images=pictures[:3], split=names)
    assert_last_is_held_out(path)
    assert not open_dataset(path).info.class_names


@pytest.mark.parametrize(
    ("paths", "numbers"),
    [
        ("cat/0.png dog/0.png val/dog/0.png", [1]),
        ("cat/0.png dog/0.png val/0.png", None),
        ("train/cat/0.png train/dog/0.png val/images/0.png", None),
        ("train/images/cat/0.png train/images/dog/0.png val/dog/0.png", [1]),
    ],
)
def test_held_out_classes_are_those_of_training(lay_out, pictures, assert_holds, paths, numbers):
    source, names = lay_out(paths), ["cat", "dog"]
    assert_holds(open_dataset(source), pictures[:2], [0, 1], names)
    assert_holds(
        open_dataset(source, split="val"), pictures[2:3], numbers, names if numbers else ()
    )


def test_a_held_out_class_that_training_lacks(lay_out, pictures, assert_holds):
    source = lay_out("train/a/0.png train/b/0.png val/b/0.png val/c/0.png")
    with pytest.raises(UserError, match="class 'c', which the training split lacks"):
        open_dataset(source, split="val")
    assert_holds(open_dataset(source, split="val", on_error="skip"), pictures[2:3], [1], "ab")


@pytest.mark.parametrize(
    "paths",
    [
        "beaker/0.png test_tube/test_tube_1.png train/train_1.png",
        "cat.png test.png test_tube.png train_station.png",
        "invalid/0.png valid/0.png",
        "val_1.png val_2.png",
    ],
)
def test_words_that_mark_no_split(lay_out, paths):
    source = lay_out(paths)
    assert len(open_dataset(source)) == len(paths.split())
    with pytest.raises(MissingSplitError):
        open_dataset(source, split="val")


@pytest.mark.parametrize("paths", ["bullet_train/0.png test_tube/0.png", "mask/0.png train/0.png"])
def test_folders_that_may_be_splits_or_classes(lay_out, pictures, assert_holds, paths):
    with pytest.raises(UserError, match=r"splits or classes.*label_column=folders"):
        open_dataset(source := lay_out(paths))
    names = [path.split("/")[0] for path in paths.split()]
    assert_holds(open_dataset(source, label_column="folders"), pictures[:2], [0, 1], names)


def test_train_is_a_class_if_the_held_out_folder_has_its_siblings(lay_out, pictures, assert_holds):
    source = lay_out("bus/0.png train/0.png val/bus/0.png val/train/0.png")
    assert_holds(open_dataset(source), pictures[:2], [0, 1], ["bus", "train"])
    assert_holds(open_dataset(source, split="val"), pictures[2:4], [0, 1], ["bus", "train"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.csv": "file,split\n0.png,0\n1.png,0\n2.png,1"}, "no 'train' split, only 0, 1"),
        ({"metadata.csv": "file,split\n0.png,train\n1.png,\n2.png,val"}, "1.png has no split"),
        ({"metadata.csv": "file,split\n0.png,train\n1.png,train\n2.png,"}, "2.png has no split"),
        ({"train.txt": "0.png\n1.png\n2.png", "val.txt": "2.png"}, "2.png in the split val, and"),
    ],
)
def test_unclear_splits_name_the_option(lay_out, files, message):
    with pytest.raises(UserError, match=f"{message}.*--split=all"):
        open_dataset(source := lay_out(FLAT, files))
    assert len(open_dataset(source, split="all")) == 3


def test_arrays_of_indices_are_refused(tmp_path, pictures):
    np.savez(path := tmp_path / "a.npz", images=pictures, train_idx=[0, 1], test_idx=[2])
    with pytest.raises(UserError, match=r"`test_idx`.*--split=all"):
        open_dataset(path)
    assert len(open_dataset(path, split="all")) == 12
