import json

import pytest

from diffuse.data import open_dataset
from diffuse.data.readers import file_tree
from diffuse.errors import UserError

CLEAN = "file_name,label\na.png,cat\nb c.png,élan\nd.png,cat\n"
SPELLINGS = {
    "clean": CLEAN.encode(),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "excel_hint": ("sep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n")).encode("cp1252"),
    "byte_order_mark": CLEAN.encode("utf-8-sig"),
    "utf16_tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "old_mac_lines": CLEAN.replace("\n", "\r").encode(),
    "letter_case": "File Name,LABEL\nA.PNG,cat\nb C.png,élan\nd.png,CAT\n".encode(),
    "typing_slips": CLEAN.replace("a.png,cat", "a.png,ｃａｔ.").replace(" ", "\xa0").encode(),
    "empty_rows": ("\n,\n" + CLEAN.replace("\n", "\n,\n\n")).encode(),
    "title": ("Pets; 2024, first try\n\n" + CLEAN).encode(),
    "no_header": CLEAN.split("\n", 1)[1].encode(),
    "padding": CLEAN.replace(",", " , ").encode(),
    "other_columns": "n,label,file\n1,cat,./a.png\n2,élan,C:\\pets\\b c.png\n3,cat,d\n".encode(),
}


@pytest.fixture
def labelled(write_folder, pictures):
    images = dict(zip(["a.png", "b c.png", "d.png"], pictures, strict=False))
    return lambda data, name="labels.csv": write_folder(images | {name: data})


@pytest.mark.parametrize("name", ["labels.csv", "Metadata.CSV"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_tables_as_spreadsheets_save_them(labelled, pictures, assert_holds, spelling, name):
    dataset = open_dataset(labelled(SPELLINGS[spelling], name))
    assert_holds(dataset, pictures[:3], [0, 1, 0], ["cat", "élan"])


def test_numbers_in_a_table_are_names_as_folders_are(labelled, pictures, assert_holds):
    dataset = open_dataset(labelled("a.png,1.0E+01\nb c.png,2.0\nd.png,２\n".encode()))
    assert_holds(dataset, pictures[:3], [1, 0, 0], ["2", "10"])


def test_images_named_like_their_labels(write_folder, pictures, assert_holds):
    contents = {f"{n}.png": pictures[n] for n in range(3)}
    folder = write_folder(contents | {"labels.csv": b"label,id\n1,0\n1,1\n0,2\n"})
    assert_holds(open_dataset(folder), pictures[:3], [1, 1, 0], ["0", "1"])


def test_captions_are_not_classes(labelled, pictures, assert_holds):
    captions = b'file_name,text\na.png,"A cat, asleep"\nb c.png,A dog\nd.png,A cow\n'
    assert_holds(open_dataset(labelled(captions, "metadata.csv")), pictures[:3])


@pytest.mark.parametrize(
    ("labels", "numbers", "names"),
    [([["00001/b.png", 0], ["00000/a.png", 2]], [2, 0], "012"), (None, None, "")],
)
def test_edm_labels_outrank_folders(write_folder, pictures, assert_holds, labels, numbers, names):
    contents = {"00000/a.png": pictures[0], "00001/b.png": pictures[1]}
    folder = write_folder(contents | {"dataset.json": json.dumps({"labels": labels}).encode()})
    assert_holds(open_dataset(folder), pictures[:2], numbers, names)


def test_each_split_may_have_its_own_table(write_folder, pictures, assert_holds):
    contents = dict(zip(["train/0.png", "train/1.png", "val/0.png"], pictures, strict=False))
    contents |= {"train/metadata.csv": b"0.png,a\n1.png,b", "val/metadata.csv": b"0.png,b"}
    assert_holds(open_dataset(write_folder(contents), split="val"), pictures[2:3], [1], "ab")


def test_an_image_without_a_label_stops_or_is_skipped(labelled, pictures, assert_holds, capsys):
    folder = labelled(b"file,label\ngone.png,x\na.png,x\nb c.png,#REF!\nd.png,y\n")
    with pytest.raises(UserError, match=r"b c\.png has no label"):
        open_dataset(folder)
    dataset = open_dataset(folder, on_error="skip")
    assert_holds(dataset, pictures[[0, 2]], [0, 1], "xy")
    assert dataset.info.skipped == 1
    assert "gone.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("labels.csv", b"a.png,cat\na.png,dog\n", "line 2: a.png is labelled 'dog'"),
        ("labels.csv", b"file,label\nz.png,cat\n", "names none of the images"),
        ("labels.csv", b"file,age,kind\na.png,1,cat\n", "unclear which column"),
        ("labels.csv", b"file,label\na.png,shirt, red\n", "line 2 has more cells than the header"),
        ("metadata.jsonl", b'{"file_name": "a.png"}\n[1]', "line 2 is not a JSON object"),
        ("dataset.json", b'{"labels": [', "not valid JSON"),
        ("dataset.json", b'{"labels": [1, 2]}', "must be a list of"),
    ],
)
def test_bad_label_files(labelled, name, data, message):
    with pytest.raises(UserError, match=message):
        open_dataset(labelled(data, name))


def test_json_lines_give_what_the_same_rows_give_as_csv(labelled, pictures, assert_holds, capsys):
    rows = [("a.png", 10), ("b c.png", 2), ("d.png", 10)]
    lines = [json.dumps({"file_name": name, "label": n, "boxes": [1]}) for name, n in rows]
    dataset = open_dataset(labelled("\r\n\n".join(lines).encode(), "metadata.jsonl"))
    assert_holds(dataset, pictures[:3], [1, 0, 1], ["2", "10"])
    assert "1 column of metadata.jsonl: boxes" in capsys.readouterr().err


def test_an_empty_label_column_is_warned_of(labelled, pictures, assert_holds, capsys):
    assert_holds(open_dataset(labelled(b"file,label\na.png,\nb c.png,\nd.png,\n")), pictures[:3])
    assert "label column of labels.csv is empty" in capsys.readouterr().err


def test_a_comma_in_a_last_caption_moves_no_label(labelled, pictures, assert_holds):
    folder = labelled(b"file,label,text\na.png,x,\nb c.png,y,one,two\nd.png,x\n")
    assert_holds(open_dataset(folder), pictures[:3], [0, 1, 0], "xy")


def test_rows_that_share_a_base_name_take_linear_work(monkeypatch):
    folded, fold = [], file_tree.fold
    monkeypatch.setattr(file_tree, "fold", lambda text: folded.append(text) or fold(text))
    images = [f"all/s{n}/image.png" for n in range(300)]
    finder = file_tree.ImageFinder("", sorted(images))
    assert [finder.one(f"S{n}/image.png", "") for n in range(300)] == images
    assert len(folded) < 20 * len(images)
