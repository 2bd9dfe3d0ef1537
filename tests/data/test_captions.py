"""Captions in every layout, and as people save them."""

import contextlib
import json
import shutil
import tracemalloc
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath

from diffuse import data
from diffuse.data import in_memory
from diffuse.data.captions import collect
from diffuse.data.field_statistics import FieldSurvey
from diffuse.data.readers import caption_files
from diffuse.errors import UserError

FAMILY = "👩‍👩‍👧 ที่นี่ 猫 می‌خواهم"
CAPTIONS = [('a "café", at night', FAMILY), ("None", "NA", "007"), ()]
TABLE = f'a.png,"a ""café"", at night"\nb.png,None\nb.png,NA\na.png,{FAMILY}\nb.png,007\nc.png,\n'


def captioned(source, **options):
    return data.open_dataset(source, extra_fields=["text"], **options)


def captions_of(dataset):
    texts = dataset.read(range(len(dataset)), fields=["text"])["text"]
    assert texts.shape == (len(dataset),)
    return texts.tolist()


def lines(texts):
    return "".join(f"{text}\n" for text in texts)


@pytest.fixture
def beside(write_folder, pictures):
    """Writes a.png, b.png and c.png, and these files."""

    def beside(files, name="images"):
        files = {k: v.encode() if isinstance(v, str) else v for k, v in files.items()}
        images = {f"{stem}.png": picture for stem, picture in zip("abc", pictures, strict=False)}
        return write_folder(images | files, name)

    return beside


@pytest.fixture
def parquet(tmp_path, pictures, encode):
    def parquet(**columns):
        images = [{"bytes": encode(picture)} for picture in pictures[:3]]
        pq.write_table(pa.table({"image": images} | columns), tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    return parquet


def test_every_layout_gives_the_same(beside, parquet, write_tar, pictures, tmp_path, capsys):
    sidecars = {f"{n}.txt": lines(own).encode() for n, own in zip("ab", CAPTIONS, strict=False)}
    records = [{"file_name": f"{n}.png", "Text": t} for n, t in zip("abc", CAPTIONS, strict=True)]
    folders = [
        beside(sidecars, "txt"),
        beside({"metadata.csv": f"file_name,CAPTION\n{TABLE}"}, "csv"),
        beside({"metadata.jsonl": lines(map(json.dumps, reversed(records)))}, "jsonl"),
        beside({f"{r['file_name'][0]}.json": json.dumps(r) for r in records}, "json"),
    ]
    members = [{path.name: path.read_bytes() for path in folder.iterdir()} for folder in folders]
    padded = [own + ("",) * (3 - len(own)) for own in CAPTIONS]
    np.savez(tmp_path / "a.npz", images=pictures[:3], texts=padded)
    sources = [
        *folders,
        *(shutil.make_archive(str(folder), "zip", tmp_path, folder.name) for folder in folders),
        *(write_tar(f"{n}.tar", files) for n, files in enumerate(members)),
        parquet(text=[*CAPTIONS[:2], None]),
    ]
    fingerprints = set()
    for source in [*sources, tmp_path / "a.npz"]:
        dataset = captioned(source)
        assert captions_of(dataset) == CAPTIONS, source
        assert (dataset.read(range(3))["image"] == pictures[:3]).all()
        warning, _, summary = capsys.readouterr().err.splitlines()
        assert f"1 of the 3 images of {source} has no caption" in warning
        assert "; 5 captions" in summary
        assert summary.endswith("(1 image without)")
        fingerprints |= {dataset.info.fingerprint} if source in sources else set()
    assert len(fingerprints) == 1


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("a.txt", lambda text: text.encode("utf-8-sig")),
        ("a.txt", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
        ("a.txt", lambda text: text.replace("\n", "\r")),
        ("a.txt", lambda text: "\n" + text.replace("\n", " \t\n\n  ") + text),
        ("a.txt", lambda text: unicodedata.normalize("NFD", text.strip())),
        ("a.TXT", str),
        ("A.txt", str),
        ("a.png.txt", str),
        ("a.caption", str),
    ],
)
def test_text_files_as_editors_save_them(beside, name, spell):
    dataset = captioned(beside({name: spell(lines(CAPTIONS[0]))}))
    assert captions_of(dataset) == [CAPTIONS[0], (), ()]


@pytest.mark.parametrize(
    "table",
    [
        'file_name,text\na.png,"one, two"\nb.png,"é\nthree"\n',
        '\ufeffFile Name;Text\r\na.png;one, two\r\nb.png;"é\r\nthree"\r\n',
        'My captions\n\nCaption\tfile\none, two\tA.PNG\n\t\n"é\nthree"\tb\n'.encode("utf-16"),
        'file_name,text\na.png,one, two\nb.png,"é\nthree"\n'.encode("cp1252"),
    ],
)
def test_tables_as_spreadsheets_save_them(beside, table):
    dataset = captioned(beside({"metadata.csv": table}))
    assert captions_of(dataset) == [("one, two",), ("é\nthree",), ()]
    assert dataset.info.class_names == ()


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"a.txt": "x", "c.txt": " \n"}, "have no caption (b.png, c.png)"),
        ({f"{stem}.txt": "x" for stem in "abcd"}, ": d.txt."),
        ({"a.txt": ""}, "are all empty"),
        ({"metadata.csv": "file,text\na.png,x\nb,x\nc,x\nd.png,y"}, "not there, such as 'd.png'"),
        ({"metadata.csv": "file,text\na.png,x,y"}, "its caption is read as 'x, y'"),
        ({"metadata.csv": "file,text\na.png,x", "a.txt": "y"}, ": a.txt."),
        ({"metadata.csv": "file,text,caption\na.png,x,y"}, "1 column of metadata.csv: text."),
    ],
)
def test_doubts_are_warned_of(beside, capsys, files, warning):
    captioned(beside(files))
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.txt": "é x".encode("utf-16-le")}, {}, "a.txt .* Save it as UTF-8"),
        (
            {"a.txt": "x", "b (1).txt": "x"},
            {},
            r"b.png has no caption, .* b \(1\).txt has no image",
        ),
        ({"metadata.csv": "file,text\na.png,x\nd.png,y"}, {}, "caption for d.png has no image"),
        ({"metadata.csv": 'file,text\na.png,"x\nb.png,y\n'}, {}, "a.png runs on into .* b.png"),
        ({"metadata.csv": "file,text,split\na.png,x,y,train"}, {}, "line 2 has more cells"),
        ({"metadata.jsonl": '{"file": "a.png", "text": {"en": "x"}}'}, {}, "line 1: .* a dict"),
        ({"metadata.jsonl": '{"file": "a.png", "text": [71, 1]}'}, {}, "a list of numbers"),
        ({"metadata.csv": "file,text\na.png,x"}, {"caption_column": "alt"}, "are file, text"),
        ({"a.txt": "x"}, {"caption_column": "alt"}, "no table to take 'alt'"),
        ({}, {"caption_template": "a {}"}, "no classes to put in"),
        ({}, {"caption_template": "a {label}"}, "with {} where the class name goes"),
        ({}, {}, "has no captions.*NAME.txt.*caption_template='a photo of {}'"),
    ],
)
def test_bad_captions(beside, files, options, message):
    with pytest.raises(UserError, match=message):
        captions_of(captioned(beside(files), **options))


@pytest.mark.parametrize("texts", [np.array(["x", "y"], object), ["x"], [1, 2]])
def test_bad_arrays(tmp_path, pictures, texts):
    np.savez(tmp_path / "a.npz", images=pictures[:2], texts=texts)
    with pytest.raises(UserError, match=r"Save np.array\(captions, dtype=str\), of shape \(2,\)"):
        captioned(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("公園で寝ている猫の写真", "shift_jis"), ("Кошка спит на диване", "cp1251")],
)
def test_captions_in_a_national_encoding(beside, text, encoding):
    table = f"file_name,text\na.png,{text}\n"
    for name, content in {"a.txt": text, "metadata.csv": table}.items():
        assert captions_of(captioned(beside({name: content.encode(encoding)}, name)))[0] == (text,)


def test_a_caption_keeps_its_line_breaks_if_its_json_file_has_it_whole(write_tar, pictures):
    sample = {"0.png": pictures[0], "0.txt": b"A harbour\r\nat dawn"}
    path = write_tar("a.tar", sample | {"0.json": b'{"caption": "A harbour\\nat dawn"}'})
    assert captions_of(captioned(path)) == [("A harbour\nat dawn",)]
    assert captions_of(captioned(path, caption_column="txt")) == [("A harbour", "at dawn")]


def test_captions_under_other_names(beside, parquet, tmp_path):
    expected, columns = [("x",), ("y",), ("z",)], {"file_name": ["a.png", "b.png", "c.png"]}
    assert captions_of(captioned(parquet(txt=list("xyz")))) == expected
    pq.write_table(pa.table(columns | {"text": list("xyz")}), beside({}) / "metadata.parquet")
    assert captions_of(captioned(tmp_path / "images")) == expected
    folder = beside({"captions.csv": "image,caption\na.png,x\nb.png,y\nc.png,z"}, "other")
    assert captions_of(captioned(folder)) == expected


def test_a_setting_that_nothing_reads_is_refused(beside):
    with pytest.raises(UserError, match="caption_template is set, and nothing reads"):
        data.open_dataset(beside({}), caption_template="x")


def test_a_named_column(beside, parquet):
    expected = [("x",), ("7",), ()]
    folder = beside({"metadata.csv": "file,Alt text\na.png,x\nb.png,7\nc.png,\n"})
    dataset = captioned(folder, caption_column="alt text")
    assert captions_of(dataset) == expected
    assert dataset.info.class_names == ()
    path = parquet(text=list("abc"), Alt=pa.array(["x", "7", None]).dictionary_encode())
    assert captions_of(captioned(path, caption_column="alt")) == expected
    with pytest.raises(UserError, match="Those that it has are text, Alt"):
        captioned(path, caption_column="image")


def test_captions_change_neither_labels_nor_other_fingerprints(beside):
    table = "file,class,text\na.png,cat,x\nb.png,dog,y\nc.png,cat,{}\n"
    one, other = (beside({"metadata.csv": table.format(n)}, n) for n in "zw")
    plain = data.open_dataset(one).info
    assert (plain.class_names, plain.fields) == (("cat", "dog"), ("image", "label"))
    assert plain.fingerprint == data.open_dataset(other).info.fingerprint
    assert plain == captioned(one).with_captions(None).info
    assert captioned(one).info.fingerprint != captioned(other).info.fingerprint


def test_a_template_fills_the_gaps(write_folder, pictures, capsys):
    files = {"cat/0.png": pictures[0], "cat/1.png": pictures[1], "{dog}/2.png": pictures[2]}
    folder = write_folder(files | {"cat/1.txt": b"asleep"})
    dataset = captioned(folder, caption_template="a {}.")
    assert captions_of(dataset) == [("a cat.",), ("asleep",), ("a {dog}.",)]
    assert "3 captions from .txt files, and the template for 2\n" in capsys.readouterr().err
    assert dataset.info.fingerprint != captioned(folder, caption_template="{}").info.fingerprint
    unlabelled = captioned("scenes:count=2", caption_template="blocks")
    assert captions_of(unlabelled) == [("blocks",)] * 2


def test_captions_stay_with_their_images_when_others_are_skipped(write_folder, pictures):
    files = {f"{n}.png": pictures[n] for n in (0, 2, 3, 4)} | {"1.png": b"broken"}
    files |= {f"{n}.txt": b"%d" % n for n in range(4)} | {"4.txt": b"\x81\0\x8d\0\0\1"}
    files["labels.csv"] = b"file,label\n1.png,a\n2.png,a\n3.png,b\n4.png,b\n"
    assert captions_of(captioned(write_folder(files), on_error="skip")) == [("2",), ("3",), ()]


def test_shards_that_share_keys_and_splits_that_differ(write_tar, write_folder, pictures):
    for n, name in enumerate(["train-0", "train-1", "val-0"]):
        sample = {"k.cls": b"1", "k.rgb.png": pictures[n], "k.txt": name.encode()}
        shards = write_tar(f"shards/{name}.tar", sample).parent
    assert captions_of(captioned(shards)) == [("train-0",), ("train-1",)]
    files = {"train/0.png": pictures[0], "train/metadata.csv": b"file,text\n0.png,x"}
    folder = write_folder(files | {"val/0.png": pictures[1], "val/0.txt": b"val-0"})
    for source in shards, folder:
        assert captions_of(captioned(source, split="val")) == [("val-0",)]


def test_many_files_are_read_once_until_one_changes(beside, monkeypatch):
    monkeypatch.setattr(caption_files, "_FILES_WORTH_CACHING", 1)
    captioned(folder := beside({"b.txt": "é".encode("cp1252")}))
    with monkeypatch.context() as patch:
        patch.delattr(caption_files._Sidecars, "_parse")
        assert captions_of(captioned(folder)) == [(), ("é",), ()]
    (folder / "b.txt").write_text("new")
    assert captions_of(captioned(folder)) == [(), ("new",), ()]


@pytest.mark.parametrize("kind", ["mapping", "items"])
def test_captions_from_python(pictures, tmp_path, kind):
    given = [list(CAPTIONS[0]), "one", None, float("nan")]
    items = [{"image": pictures[n], "caption": own} for n, own in enumerate(given)]
    source = items if kind == "items" else {"images": pictures[:4], "texts": given}
    with in_memory.saved(source, epath.Path(tmp_path), None) as path:
        assert captions_of(captioned(path)) == [CAPTIONS[0], ("one",), (), ()]


def test_captions_follow_subsets_batches_and_transforms():
    whole = captioned("synthetic:2x2x1:9", masks="grid:2", floats=True)
    dataset = whole.subset([5, 7, 2, 3]).subset([-1, 0, 1])
    survey, expected = FieldSurvey(dataset), [(f"noise of shade {n}",) for n in (3, 5, 7)]
    assert survey.example("text") == expected[0]
    assert np.concatenate(list(survey.batches("text"))).tolist() == expected

    def shout(example, random):
        return example | {"text": [text.upper() for text in example["text"]]}

    options = {"batch_size": 7, "seed": 0, "flip": True}
    with contextlib.closing(data.batches(dataset, transform=shout, **options)) as stream:
        batch = next(stream)
    assert batch["text"].tolist() == [(f"NOISE OF SHADE {n}",) for n in batch["label"]]


def test_stored_captions_take_a_few_bytes_of_memory_each():
    count = 20_000
    tracemalloc.start()
    stored = collect((f"{n}\t".ljust(400, "x"), "é") for n in range(count))
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 20 * count
    assert peak < 2 * 2**20
    assert stored.read(np.array([12_345])) == [("12345\t".ljust(400, "x"), "é")]
    assert stored.counts.tolist() == [2] * count
