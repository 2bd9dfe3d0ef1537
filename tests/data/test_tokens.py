"""Whole numbers and text as tokens."""

import numpy as np
import pytest
import tokenizers

from diffuse import UserError, data, kinds
from diffuse.data.sources import sums

TEXT = "to be, or\nnot to bé\n"
ROWS = np.arange(24).reshape(6, 4) % 7


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(source, kind="tokens", **options):
    found = data.open_dataset(source, kind=kind, **options)
    return found, found.read(range(len(found)))["image"]


def texts(source, **options):
    found, tokens = opened(source, **options)
    return [found.info.kind.decode(row) for row in tokens]


@pytest.mark.parametrize(
    "saved", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig"), TEXT.encode("utf-16")]
)
def test_text_is_windows_with_a_length_and_else_padded_lines(saved, tmp_path):
    (tmp_path / "a.txt").write_bytes(saved)
    assert texts("a.txt", length=8) == [TEXT[:8], TEXT[8:16]]
    assert texts("a.txt", length=8, stride=5) == [TEXT[:8], TEXT[5:13], TEXT[10:18]]
    assert texts("a.txt") == TEXT.splitlines()


def test_a_folder_gives_splits_classes_and_one_vocabulary(tmp_path):
    lines = {"train/cats/a": "tom\nfelix\n", "train/dogs/a": "rex\n", "test/dogs/a": "fido\n"}
    for name, text in lines.items():
        (tmp_path / "pets" / name).parent.mkdir(parents=True)
        (tmp_path / "pets" / f"{name}.txt").write_text(text)
    (train, tokens), (val, _) = opened("pets"), opened("pets", split="val")
    assert (texts("pets"), texts("pets", split="val")) == (["tom", "felix", "rex"], ["fido"])
    assert train.read([0, 1, 2])["label"].tolist() == [0, 0, 1] and val[0]["label"] == 1
    assert train.info.kind == val.info.kind
    assert train.info.kind.counts(tokens).tolist() == [4, 5, 4]


def test_a_tokenizer_travels_in_the_kind_and_its_unknown_words_are_refused(tmp_path):
    words = {word: n for n, word in enumerate(["[UNK]", "to", "be", "or", "not"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.save("tokenizer.json")
    (tmp_path / "a.txt").write_text("to be or\nnot to be")
    found, tokens = opened("a.txt", kinds.Tokens(tokenizer="."), length=3)
    (tmp_path / "tokenizer.json").unlink()
    assert tokens.tolist() == [[1, 2, 3], [4, 1, 2]] and found.info.kind.vocabulary_size == 5
    assert found.info.kind.decode(tokens[1]) == "not to be"
    with pytest.raises(UserError, match="holds 'maybe', which is outside the vocabulary"):
        found.info.kind.encode("to maybe")


def test_every_form_of_array_gives_the_same_tokens(tmp_path):
    np.save("floats.npy", ROWS.astype(np.float32))
    np.save("long.npy", ROWS.ravel().astype(np.uint16))
    np.savetxt("rows.txt", ROWS)
    (tmp_path / "each").mkdir()
    for index, row in enumerate(ROWS):
        np.save(f"each/{index}.npy", row)
    for source in ROWS, "floats.npy", "rows.txt", "long.npy", "each":
        found, tokens = opened(source, length=4 if str(source) == "long.npy" else None)
        np.testing.assert_array_equal(tokens, ROWS.astype(np.int32), strict=True)
        assert found.info.kind == kinds.Tokens(7)


def test_a_netcdf_variable_holds_tokens():
    xarray = pytest.importorskip("xarray")
    assert (opened(xarray.Dataset({"ids": (("example", "position"), ROWS)}))[1] == ROWS).all()


@pytest.mark.parametrize("out", ["shards", "a.npz"])
def test_prepared_text_keeps_its_vocabulary_and_refuses_another(out, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    data.prepare(opened("a.txt", length=8)[0], tmp_path / out)
    assert texts(out) == [TEXT[:8], TEXT[8:16]]
    with pytest.raises(UserError, match="numbered by another vocabulary"):
        opened(out, kinds.Tokens(20, "abcdefghijklmnopqrst"))


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        (ROWS - 1, "tokens", "the token -1, which is negative"),
        (ROWS / 2, "tokens", "the token 0.5, which is not a whole number"),
        (np.where(ROWS, ROWS, np.nan), "tokens", "the token nan, which is not a whole number"),
        (ROWS * 10**9, "tokens", "the token 6000000000, which is outside the vocabulary"),
        (ROWS, kinds.Tokens(5), "the token 6, which is outside the vocabulary"),
        (ROWS.ravel(), "tokens", "Say how many make an example, with aux.length"),
        (ROWS.reshape(2, 3, 4), "tokens", r"an example has the shape \(3, 4\)"),
    ],
)
def test_what_is_no_token_is_refused(values, kind, message):
    with pytest.raises(UserError, match=message):
        opened(values, kind)


def test_sums_are_right_and_none_that_is_held_out_trains():
    train, val = texts("sums:count=3000"), texts("sums", split="val")
    assert all(map(sums.is_right, train + val)) and len(set(train + val)) == 5000
    assert not sums.is_right("123+456=0578")
    found, tokens = opened("sums:count=50,labels")
    names = np.array(found.info.class_names)[found.read(range(50))["label"]]
    assert ((names == "large") == (tokens[:, 8] == found.info.kind.encode("1"))).all()
