"""What opening a source says: the summary, the splits, and the warnings."""

import numpy as np
import pytest
from PIL import Image

from diffuse.data import open_dataset
from diffuse.errors import UserError


def test_a_clean_source_gives_the_summary_alone(write_folder, pictures, capsys):
    paths = ["train/cat/0.png", "train/dog/0.png", "val/dog/0.png"]
    contents = {path: pictures[0].clip(3, 200) for path in paths}
    folder = write_folder(contents | {"README.md": b"", "LICENSE.txt": b""})
    open_dataset(folder)
    assert capsys.readouterr().err == (
        f"Data      {folder}: 2 images of 6×8×3, 2 classes (cat, dog)\n"
        "          split train (not val); fields image, label; values 3 to 200\n"
    )


@pytest.mark.parametrize(
    ("paths", "classes"),
    [
        ("train2017/0.png train2017/1.png val2017/2.png", ""),
        (
            "x_train/x_train/a/0.png x_train/x_train/b/1.png x_test/x_test/b/2.png x_pred/3.png",
            "ab",
        ),
        ("TrainingSet/a/0.png TrainingSet/b/1.png testset/b/2.png", "ab"),
        ("train/a/0.png train/b/1.png hold-out/b/2.png", "ab"),
        ("trainA/0.png trainB/1.png testB/2.png", "AB"),
        ("a/train/0.png b/train/1.png b/eval/2.png", "ab"),
        ("train_images/0.png train_images/1.png test_images/2.png train_masks/0.png", ""),
    ],
)
def test_split_folders_by_other_names(lay_out, pictures, assert_holds, paths, classes):
    folder = lay_out(paths)
    assert_holds(open_dataset(folder), pictures[:2], [0, 1] if classes else None, classes)
    assert_holds(
        open_dataset(folder, split="val"), pictures[2:3], [1] if classes else None, classes
    )


def test_classes_with_such_words_stay_classes(lay_out):
    dataset = open_dataset(lay_out("bullet_train/0.png cat/0.png test_tube/0.png"))
    assert dataset.info.class_names == ("bullet_train", "cat", "test_tube")


@pytest.mark.parametrize(
    ("paths", "warning"),
    [
        ("train/0.png unlabeled/0.png", "1 other split of {}: unlabeled."),
        ("train/0.png val/0.png cover.png", "1 file of {}: cover.png."),
        ("0.png train.csv", "1 file of {}: train.csv."),
        ("images/0.png masks/0.png masks/1.png", "1 file of {}: masks/1.png."),
    ],
)
def test_what_is_unread_is_warned_of(write_folder, pictures, capsys, paths, warning):
    folder = write_folder({p: b"" if ".csv" in p else pictures[0, ..., 0] for p in paths.split()})
    open_dataset(folder)
    assert warning.format(folder) in capsys.readouterr().err


def test_an_animation_is_warned_of(write_folder, pictures, encode, capsys):
    data = encode(pictures[0], "GIF", save_all=True, append_images=[Image.fromarray(pictures[1])])
    open_dataset(write_folder({"0.gif": data}))
    assert "is an animation" in capsys.readouterr().err


def test_arrays_say_their_range_and_what_was_not_read(tmp_path, capsys):
    images = np.full((2, 4, 4), 4095, np.uint16)
    np.savez(tmp_path / "a.npz", x_train=images, x_test=images, species=[0, 1])
    open_dataset(tmp_path / "a.npz")
    said = capsys.readouterr().err
    for text in ("a.npz: species.", "split train (not test)", "white 4,095"):
        assert text in said


def test_a_class_that_is_not_named_in_utf8(write_tar, pictures):
    path = write_tar("a.tar", {"caf\udce9/0.png": pictures[0], "tea/0.png": pictures[1]})
    with pytest.raises(UserError, match=r"caf\\udce9.* is not UTF-8"):
        open_dataset(path)
