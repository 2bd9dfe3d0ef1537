"""The columns of CSV and Parquet files, as points and as series."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from diffuse.data import open_dataset
from diffuse.data.readers import arrays, csv_text
from diffuse.errors import UserError

BIRDS = "species,bill,mass\nGentoo,46.5,5100\nAdélie,39.1,NA\nAdélie,NA,NA\nGentoo,-0.25,1250\n"
VALUES = [[46.5, 5100], [39.1, np.nan], [-0.25, 1250]]


@pytest.fixture
def table(tmp_path):
    def table(text, name="a.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return open_dataset(tmp_path / name, **{"kind": "points"} | options)

    return table


def values_of(dataset):
    return dataset.read(range(len(dataset)))["image"]


@pytest.mark.parametrize(
    "text",
    [
        BIRDS,
        BIRDS.replace(",", ";").replace(".", ","),
        BIRDS.replace(",", "\t").replace("NA", "").encode("utf-16"),
        BIRDS.replace(",", "  "),
        ("\ufeff" + BIRDS.replace("\n", "\r\n")),
        "Birds of 2009\n\n" + BIRDS.replace("\nG", "\n,mm,g\nG", 1) + ",,\nTotal,85.35,6350\n",
        BIRDS.replace("5100", '"5,100.0"').replace("1250", '"1,250"').replace("NA", "n/a"),
        BIRDS.replace("\nGentoo,-", "\nspecies,bill,mass\ngentoo ,−"),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(BIRDS.splitlines())),
    ],
)
def test_a_table_is_read_however_it_was_saved(table, text):
    dataset = table(text, label_column="species")
    np.testing.assert_array_equal(values_of(dataset), np.float32(VALUES), strict=True)
    assert dataset.read(range(3))["label"].tolist() == [1, 0, 1]
    assert dataset.info.class_names == ("Adélie", "Gentoo")
    assert dataset.info.kind.channel_names == ("bill", "mass")


def test_parquet_gives_the_same_examples(table, tmp_path):
    birds = {"species": ["Gentoo", "Adélie", "Adélie", "Gentoo"], "bill": [46.5, 39.1, None, -0.25]}
    pq.write_table(pa.table(birds | {"mass": [5100, None, None, 1250]}), tmp_path / "a.parquet")
    options = {"kind": "points", "columns": "mass,bill", "label_column": "species"}
    dataset = open_dataset(tmp_path / "a.parquet", **options)
    np.testing.assert_array_equal(values_of(dataset), np.float32(VALUES)[:, ::-1])
    assert dataset.info.fingerprint == table(BIRDS, **options).info.fingerprint


@pytest.mark.parametrize("header", ["", "0,1\n", "x0,x1\n"])
def test_a_bare_table_keeps_its_first_row(table, header, monkeypatch):
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(csv_text, "_CELLS_AT_ONCE", 4)
    assert values_of(table(header + "1,2\n3,4\n5,6\n")).tolist() == [[1, 2], [3, 4], [5, 6]]


def test_splits_labels_and_vectors_are_no_channels(table, tmp_path):
    text = "a,label,heat,split\n1,7,0.5,train\n2,10,1.5,test\n3,10,2.5,train\n"
    options = {"vector_columns": "heat", "extra_fields": ["vector"]}
    expected = {"image": [[2]], "label": [1], "vector": [[1.5]]}
    np.testing.assert_equal(table(text, split="val", **options).read([0]), expected)
    assert values_of(table(text, **options)).tolist() == [[1], [3]]
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/train.csv").write_text("a,label\n1,cat\n3,dog\n")
    (tmp_path / "parts/test.csv").write_text("label,a\ndog,2\n")
    held_out = open_dataset(tmp_path / "parts", kind="points", split="val")
    np.testing.assert_equal(held_out.read([0]), {"image": [[2]], "label": [1]})


@pytest.mark.parametrize("form", ["{}", "2024-03-{:02}", "{:02}.03.2024 12:00", "03/{:02}/2024"])
def test_no_window_crosses_a_gap_in_time(table, form):
    days = [1, 2, 3, 4, 6, 7, 8]
    text = "time,heat\n" + "".join(f"{form.format(d)},{d if d != 2 else ''}\n" for d in days)
    windows = values_of(table(text, kind="series", length=3, stride=1))[..., 0]
    np.testing.assert_array_equal(windows, [[1, np.nan, 3], [np.nan, 3, 4], [6, 7, 8]])


def test_each_sample_of_a_table_is_a_series(table):
    text = "sample,step,x0,label\n0,0,1,b\n0,1,2,b\n1,0,3,a\n1,1,4,a\n"
    batch = table(text, kind="series").read([0, 1])
    np.testing.assert_equal(batch, {"image": [[[1], [2]], [[3], [4]]], "label": [1, 0]})


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (BIRDS, {"columns": "bil"}, r"a\.csv has no column 'bil'\. Did you mean 'bill'"),
        (BIRDS, {"columns": "species"}, "holds text, such as 'Gentoo'"),
        (BIRDS.replace("39.1", "39.l"), {}, r"a\.csv, line 3: bill is '39\.l'"),
        (BIRDS.replace("46.5", "46.S"), {}, r"a\.csv, line 2: bill is '46\.S'"),
        (BIRDS.replace("39.1", "inf"), {}, "line 3: bill is inf"),
        (BIRDS.replace("39.1", "39,1"), {}, "line 3 has 4 cells"),
        (BIRDS[:-8], {}, "line 5 has 2 cells.*cut short"),
        ("a;b\n1.250;2\n", {}, "write 1.2500 or 1250"),
        ("name\nAda\n", {}, "no column of numbers"),
        (BIRDS, {"kind": "images"}, "Use --cfg=points"),
        (BIRDS, {"kind": "series"}, "one recording of 4 steps"),
        ("t,a\n3,1\n2,1\n1,1\n", {"kind": "series", "length": 2}, "Sort it by time"),
        ("id,t,a\n1,0,1\n2,0,1\n1,1,1\n", {"kind": "series"}, "Sort its rows by sequence"),
    ],
)
def test_a_bad_table_is_named(table, text, options, message):
    with pytest.raises(UserError, match=message):
        table(text, **options)
