"""Folders, and zips, which follow the same rules."""

import os
import shutil
import zipfile

import numpy as np
import pytest

from diffuse.data import MissingSplitError, decoding, open_dataset, storage
from diffuse.errors import UserError


def test_a_flat_folder_has_no_labels(store, pictures, assert_holds):
    source = store({"b.PNG": pictures[1], "a b.jpg": pictures[0], "花.dat": pictures[2]})
    assert_holds(open_dataset(source), pictures[:3])
    with pytest.raises(MissingSplitError):
        open_dataset(source, split="val")


def test_class_folders_sort_as_numbers_and_clutter_is_passed_over(store, pictures, assert_holds):
    clutter = [".hidden.png", "2/._a.png", "__MACOSX/2/a.png", ".ipynb_checkpoints/a.png"]
    contents = {"10/a.png": pictures[0], "2/a.png": pictures[1], "2/more/b.png": pictures[2]}
    contents |= dict.fromkeys(clutter, pictures[3])
    contents |= dict.fromkeys(["2/Thumbs.db", "notes/read me.txt", "LICENSE"], b"BM is no image")
    assert_holds(open_dataset(store(contents)), pictures[:3], [1, 0, 0], ["2", "10"])


def test_splits_share_the_class_numbers_of_training(store, pictures, assert_holds):
    paths = ["Train/cat/0.png", "Train/dog/0.png", "valid/dog/0.png", "test/0.png"]
    source = store(dict(zip(paths, pictures, strict=False)))
    assert_holds(open_dataset(source), pictures[:2], [0, 1], ["cat", "dog"])
    assert_holds(open_dataset(source, split="val"), pictures[2:3], [1], ["cat", "dog"])
    assert_holds(open_dataset(source, split="test"), pictures[3:4])


def test_train_is_a_class_among_other_vehicles(store, pictures, assert_holds):
    source = store({"bus/0.png": pictures[0], "train/0.png": pictures[1]})
    assert_holds(open_dataset(source), pictures[:2], [0, 1], ["bus", "train"])


def test_a_cover_picture_is_left_out_with_a_warning(write_folder, pictures, assert_holds, capsys):
    paths = ["train/a/0.png", "train/b/0.png", "cover.png"]
    source = write_folder(dict(zip(paths, pictures, strict=False)))
    assert_holds(open_dataset(source), pictures[:2], [0, 1], ["a", "b"])
    assert "cover.png" in capsys.readouterr().err


def test_a_mostly_flat_folder_with_a_subfolder_is_unclear(write_folder, pictures):
    source = write_folder(dict(zip(["0.png", "1.png", "more/2.png"], pictures, strict=False)))
    with pytest.raises(UserError, match="Put every image in a class folder"):
        open_dataset(source)


def test_channels_come_from_the_files(write_folder, pictures, assert_holds, encode):
    grey = pictures[:2, ..., :1]
    folder = write_folder({"0.png": grey[0, ..., 0], "1.gif": encode(grey[1, ..., 0], "GIF")})
    assert_holds(open_dataset(folder), grey)
    write_folder({"2.png": pictures[2]})
    assert_holds(open_dataset(folder), np.concatenate([grey.repeat(3, -1), pictures[2:3]]))
    luma = open_dataset(folder, channels=1)[2]["image"][..., 0]
    np.testing.assert_allclose(luma, pictures[2] @ [0.299, 0.587, 0.114], atol=0.51)


def test_mixed_sizes_need_an_image_size(write_folder, pictures):
    folder = write_folder({"0.png": pictures[0], "1.png": pictures[1, :, 1:7]})
    with pytest.raises(UserError, match=r"6x8 and 1\.png.* is 6x6.*--image_size"):
        open_dataset(folder)
    images = open_dataset(folder, image_size=6).read([0, 1])["image"]
    np.testing.assert_array_equal(images, pictures[:2, :, 1:7])


def test_unreadable_images_are_named_or_skipped(store, pictures, encode, assert_holds, capsys):
    photo = encode(np.tile(pictures[0], (9, 9, 1)), "JPEG")
    contents = {"a/0.png": pictures[0], "a/cut.jpg": photo[:-300], "b/1.png": pictures[1]}
    source = store(contents | {"b/empty.png": b"", "b/page.jpg": b"<html>"})
    with pytest.raises(UserError, match=r"(?s)cut\.jpg.*empty\.png.*page\.jpg.*on_error=skip"):
        open_dataset(source)
    dataset = open_dataset(source, on_error="skip")
    assert_holds(dataset, pictures[:2], [0, 1], ["a", "b"])
    assert dataset.info.skipped == 3
    assert "Skipped 3" in capsys.readouterr().err


def test_an_oversized_entry_is_refused(store, pictures, monkeypatch):
    source = store({"a.png": pictures[0], "bomb.png": bytes(2**21)})
    monkeypatch.setattr(storage, "MAX_ENTRY_BYTES", 2**20)
    with pytest.raises(UserError, match=r"bomb\.png.*2 MiB, and the limit is 1 MiB"):
        open_dataset(source)


def test_zip_entries_are_read_and_never_written(tmp_path, pictures, encode, assert_holds):
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in" / "a.zip", "w") as archive:
        archive.writestr("../up.png", encode(pictures[0]))
    assert_holds(open_dataset(tmp_path / "in" / "a.zip"), pictures[:1])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.zip", "in"]


def test_zip_names_from_other_systems(tmp_path, pictures, encode, assert_holds):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("XXX\\0.png", encode(pictures[0]))
        archive.writestr("z\\0.png", encode(pictures[1]))
    path.write_bytes(path.read_bytes().replace(b"XXX", "e\u0301".encode()))
    assert_holds(open_dataset(path), pictures[[1, 0]], [0, 1], ["z", "é"])


def test_the_fingerprint_follows_content_and_not_place(write_folder, pictures, encode, tmp_path):
    def fingerprint(source, **options):
        return open_dataset(source, **options).info.fingerprint

    folder = write_folder({"a/0.bmp": encode(pictures[0], "BMP"), "b/0.png": pictures[1]})
    first = fingerprint(folder)
    assert fingerprint(shutil.make_archive(str(tmp_path / "moved"), "zip", folder)) == first
    others = {fingerprint(folder, image_size=4), fingerprint(folder, channels=1)}
    (folder / "b").rename(folder / "c")
    others.add(fingerprint(folder))
    write_folder({"a/0.bmp": encode(pictures[2], "BMP")})  # The same name and size.
    assert len({first, fingerprint(folder), *others}) == 5


def test_a_slow_check_is_remembered_until_a_file_changes(write_folder, pictures, monkeypatch):
    folder = write_folder({"0.png": pictures[0], "1.png": pictures[1]})
    monkeypatch.setattr(storage, "_SECONDS_WORTH_CACHING", 0)
    info = open_dataset(folder).info
    with monkeypatch.context() as patch:
        patch.delattr(decoding, "inspect")
        assert open_dataset(folder).info == info
    write_folder({"1.png": b"ruined"})
    with pytest.raises(UserError, match=r"1\.png"):
        open_dataset(folder)


def test_links_are_followed_but_not_in_circles(write_folder, pictures, assert_holds):
    folder, other = (
        write_folder({"a/0.png": pictures[0]}),
        write_folder({"0.png": pictures[1]}, "x"),
    )
    os.symlink(other, folder / "b")
    os.symlink(folder, folder / "a" / "loop")
    assert_holds(open_dataset(folder), pictures[:2], [0, 1], ["a", "b"])


@pytest.mark.parametrize(
    ("contents", "path", "message"),
    [
        ({"notes.txt": b""}, "", "holds no images"),
        ({"notes.txt": b""}, "typo", "There is no data at"),
        ({"notes.doc": b""}, "notes.doc", "is not a data set"),
        ({"notes.txt": b""}, "notes.txt", "is text. Use --cfg=tokens"),
        ({"a.zip": b"PK"}, "", r"Did you mean .*a\.zip"),
        ({"a.zip": b"PK"}, "a.zip", "damaged or cut short"),
    ],
)
def test_sources_without_images(write_folder, contents, path, message):
    with pytest.raises(UserError, match=message):
        open_dataset(write_folder(contents) / path)


def test_the_flower_photos(shared):
    flowers = open_dataset(shared / "data" / "flowers.zip", image_size=32)
    assert flowers.info.class_names == ("daisy", "dandelion", "roses", "sunflowers", "tulips")
    labels = flowers.read(range(len(flowers)), fields=["label"])["label"]
    assert np.bincount(labels).tolist() == [633, 898, 641, 699, 799]
    red, _, blue = flowers.read(np.flatnonzero(labels == 3)[:50])["image"].mean((0, 1, 2))
    assert red > blue + 30
