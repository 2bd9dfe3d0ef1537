"""Classes come only from what is named as a label, and none is lost."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from diffuse.data import open_dataset
from diffuse.errors import UserError

FLAT = "0.png 1.png 2.png 3.png"


def table(header, cells):
    return "\n".join([header, *(f"{n}.png,{cell}" for n, cell in enumerate(cells.split()))])


@pytest.mark.parametrize("head", ["id", "url", "score", "species"])
def test_another_column_gives_classes_only_if_chosen(lay_out, pictures, assert_holds, head):
    source = lay_out(FLAT, {"metadata.csv": table(f"file_name,text,{head}", "x,b y,a z,b w,a")})
    assert_holds(open_dataset(source), pictures[:4])
    assert_holds(open_dataset(source, label_column=head), pictures[:4], [1, 0, 1, 0], "ab")
    with pytest.raises(UserError, match="no column 'kind'"):
        open_dataset(source, label_column="kind")


@pytest.mark.parametrize(
    "files",
    [
        {"labels.csv": table("file,species", "b a b a")},
        {
            "train.csv": table("image,class", "b a b a"),
            "sample_submission.csv": table("id,label", "c"),
        },
        {"train.txt": table("", "b a b a").replace(",", " ")},
        {
            "labels.json": json.dumps(
                [{"file": f"{n}.png", "label": [c]} for n, c in enumerate("baba")]
            )
        },
        {f"{n}.cls": label for n, label in enumerate("baba")},
        {f"{n}.json": json.dumps({"label": label}) for n, label in enumerate("baba")},
    ],
)
def test_labels_are_found(lay_out, pictures, assert_holds, files):
    assert_holds(open_dataset(source := lay_out(FLAT, files)), pictures[:4], [1, 0, 1, 0], "ab")
    assert_holds(open_dataset(source, label_column="none"), pictures[:4])


@pytest.mark.parametrize(
    "files",
    [
        {"labels.csv": table("file,id", "1 2 3 4")},
        {"metadata.csv": table("", "w x y z")},
        {"metadata.csv": table("file,label", "0.5 0.25 0.5 1")},
    ],
)
def test_a_column_that_may_not_be_classes_is_refused(lay_out, pictures, assert_holds, files):
    with pytest.raises(UserError, match="--label_column=NAME"):
        open_dataset(source := lay_out(FLAT, files))
    assert_holds(open_dataset(source, label_column="none"), pictures[:4])
    assert len(open_dataset(source, label_column="2").info.class_names) >= 3


def test_ids_that_look_like_file_names_do_not_move_labels(lay_out, pictures, assert_holds):
    source = lay_out("0.png 1.png", {"metadata.csv": "id,file_name,label\n0,1.png,a\n1,0.png,b"})
    assert_holds(open_dataset(source), pictures[:2], [1, 0], "ab")


def test_folders_that_agree_with_a_list_keep_their_names(lay_out, pictures, assert_holds):
    source = lay_out("cat/0.png dog/1.png", {"train.txt": "cat/0.png 7\ndog/1.png 3"})
    assert_holds(open_dataset(source), pictures[:2], [0, 1], ["cat", "dog"])


def test_a_table_of_boxes_gives_no_classes(lay_out, pictures, assert_holds):
    source = lay_out("0.png 1.png", {"boxes.csv": "file,class\n0.png,a\n0.png,b\n1.png,a"})
    assert_holds(open_dataset(source), pictures[:2])


@pytest.mark.parametrize(
    ("paths", "classes"),
    [
        ("00000/00000.png 01000/01000.png", ""),
        ("00000/img00000007.png 00001/img00001002.png", ""),
        ("part1/a.png part2/a.png", ""),
        ("shard_0/a/0.png shard_1/b/0.png", "ab"),
        ("0/0.png 1/1.png", "01"),
    ],
)
def test_numbered_shards_are_no_classes(lay_out, pictures, assert_holds, paths, classes):
    assert_holds(
        open_dataset(source := lay_out(paths)), pictures[:2], [0, 1] if classes else None, classes
    )
    names = [path.split("/")[0] for path in paths.split()]
    assert_holds(open_dataset(source, label_column="folders"), pictures[:2], [0, 1], names)


def test_padded_numbers_may_be_either(lay_out):
    with pytest.raises(UserError, match=r"classes, or only shards.*label_column=folders"):
        open_dataset(lay_out("00000/0.png 00001/0.png"))


@pytest.mark.parametrize("keys", ["img.v1.0 img.v1.1 img.v2.0", "a a.1 a.2"])
def test_keys_that_hold_dots(store, pictures, assert_holds, keys):
    files = {}
    for n, key in enumerate(keys.split()):
        files |= {f"{key}.png": pictures[n], f"{key}.cls": b"%d" % n}
    order = np.argsort([f"{key}.png" for key in keys.split()])
    assert_holds(open_dataset(store(files)), pictures[order], order, "012")


@pytest.mark.parametrize("kind", ["null", "parquet", "npz", "tar"])
def test_a_missing_label_stops_or_is_skipped(
    tmp_path, write_tar, encode, pictures, assert_holds, kind
):
    labels, path = [1, None if kind == "null" else -1, 0], tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": [encode(p) for p in pictures[:3]], "label": labels}), path)
    if kind == "npz":
        np.savez(path := tmp_path / "a.npz", images=pictures[:3], labels=labels)
    elif kind == "tar":
        members = {f"{n}.cls": b"%d" % label for n, label in enumerate(labels)}
        path = write_tar("a.tar", members | {f"{n}.png": pictures[n] for n in range(3)})
    with pytest.raises(
        UserError, match=r"(?s)1\b.* has no label.*label_column=none.*on_error=skip"
    ):
        open_dataset(path)
    assert_holds(open_dataset(path, on_error="skip"), pictures[[0, 2]], [1, 0], "01")
    assert_holds(open_dataset(path, label_column="none"), pictures[:3])


def test_many_images_beside_the_class_folders_are_refused(lay_out):
    source = lay_out("a/0.png a/1.png a/2.png b/0.png b/1.png 0.png 1.png 2.png 3.png")
    with pytest.raises(UserError, match=r"0\.png has no label"):
        open_dataset(source)
    assert len(open_dataset(source, label_column="none")) == 9


def test_a_label_column_that_the_data_cannot_offer():
    with pytest.raises(UserError, match="does not offer"):
        open_dataset("synthetic:2x2x1:3", label_column="kind")
