"""Captions and a text encoder's output, through `diffuse prepare` and into training batches."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import tiny_t5

from diffuse import data, training
from diffuse.cli.main import main
from diffuse.conditions import Text
from diffuse.data import prepared_tokens
from diffuse.data.field_statistics import FieldSurvey
from diffuse.errors import UserError
from diffuse.models.serialising import describe
from diffuse.pretrained.text import t5

LONG = "a red circle in the top left"
CAPTIONS = [("a red circle", "猫\t🐈"), (), (LONG,), ("a  red circle",)]
DISTINCT = sorted(["a red circle", "猫 🐈", LONG])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_t5.write(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def folder(write_folder, pictures):
    texts = {f"{n}.txt": "\n".join(own).encode() for n, own in enumerate(CAPTIONS)}
    return write_folder({f"{n}.png": pictures[n] for n in range(4)} | texts)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(folder, out):
    return lambda *flags: main(["prepare", str(folder), str(out), *flags])


@pytest.fixture
def encoded(monkeypatch):
    """The texts that any encoder is run on."""
    seen, encode = [], t5.Encoder.encode

    def watched(self, texts, max_tokens):
        seen.extend(texts)
        return encode(self, texts, max_tokens)

    monkeypatch.setattr(t5.Encoder, "encode", watched)
    return seen


def captioned(source):
    return data.open_dataset(source, extra_fields=["text"])


def captions_in(source):
    return captioned(source).read(range(4))["text"].tolist()


def pipeline(source, text, **options):
    images = training.Images(source=str(source), batch_size=4, seed=0, **options)
    return images.with_conditions((text,))


def tokens(source, text, **options):
    with contextlib.closing(pipeline(source, text, **options).batches(0)) as batches:
        return np.stack([next(batches)["condition_text"] for _ in range(8)])


def test_shards_and_arrays_keep_captions(prepare, folder, out, capsys):
    assert prepare() == main(["prepare", str(out), f"{out}.npz"]) == 0
    assert "(image 6x8x3, 4 captions (1 image without))" in capsys.readouterr().err
    assert captions_in(out) == captions_in(f"{out}.npz") == CAPTIONS
    assert np.load(f"{out}.npz")["texts"][2].tolist() == [LONG, ""]
    assert json.loads((out / "prepared.json").read_text())["format_version"] == 3
    for opened in data.open_dataset, captioned:
        assert opened(out).info.fingerprint == opened(folder).info.fingerprint
    part = captioned(folder).subset([2, 0])
    prepared = data.prepare(part, f"{out}2")
    assert prepared.info == part.info
    assert prepared[1]["text"] == CAPTIONS[0]


def test_captions_are_added_repaired_and_replaced_without_new_shards(prepare, folder, out, capsys):
    assert prepare("--no_captions") == 0
    assert captioned(out).captions is None
    (shard,) = out.glob("shard-*")
    written = shard.stat().st_mtime_ns
    assert prepare() == 0
    (out / "captions.jsonl").write_text("[]\n" * 4)
    with pytest.raises(UserError, match="has changed since it was prepared"):
        captioned(out)
    assert prepare() == 0
    (folder / "1.txt").write_text("new")
    assert prepare() == 2
    assert "To replace only the captions" in capsys.readouterr().err
    assert captions_in(out) == CAPTIONS
    (out / "captions.jsonl").unlink()
    assert prepare() == 0
    assert captions_in(out)[1] == ("new",)
    assert shard.stat().st_mtime_ns == written


def test_training_on_stored_tokens_runs_no_encoder(prepare, folder, out, encoder, encoded, capsys):
    for _ in range(2):
        assert prepare(f"--text_encoder={encoder}", "--max_tokens=6") == 0
    assert sorted(encoded) == DISTINCT
    assert "1 of 4 captions are cut at 6 tokens" in capsys.readouterr().err
    moved, text = shutil.move(out, f"{out} moved"), Text(encoder=encoder, max_tokens=6)
    stored = tokens(moved, text)
    assert len(encoded) == 3
    assert "The data's tokens" not in capsys.readouterr().err
    np.testing.assert_array_equal(stored, tokens(folder, text), strict=True)
    assert sorted(encoded[3:]) == DISTINCT
    (fitted,) = pipeline(moved, text).model_conditions
    assert describe(fitted) == describe(pipeline(folder, text).model_conditions[0])


@pytest.mark.parametrize("max_tokens", [4, 16])
def test_another_limit_takes_only_the_whole_captions(
    prepare, folder, out, encoder, encoded, capsys, max_tokens
):
    prepare(f"--text_encoder={encoder}", "--max_tokens=6")
    stored = tokens(out, text := Text(encoder=encoder, max_tokens=max_tokens))
    assert LONG in encoded[3:]
    assert "a red circle" not in encoded[3:]
    assert "prepared with --max_tokens=6" in capsys.readouterr().err
    np.testing.assert_array_equal(stored, tokens(folder, text))


def test_another_encoder_is_noticed(prepare, folder, out, tmp_path, capsys):
    prepare(f"--text_encoder={tiny_t5.write(tmp_path / 't5')}")
    text = Text(encoder=tiny_t5.write(tmp_path / "t5", seed=1))
    np.testing.assert_array_equal(tokens(out, text), tokens(folder, text))
    assert "made by another text encoder" in capsys.readouterr().err


def test_tokens_are_repaired_and_reused(
    prepare, folder, out, encoder, encoded, capsys, monkeypatch
):
    monkeypatch.setattr(prepared_tokens, "_MIN_PER_SHARD", 1)
    prepare(flag := f"--text_encoder={encoder}")
    wanted = tokens(out, text := Text(encoder=encoder))
    (shard,) = out.glob("tokens-*/shard-00001.*")
    content = bytearray(shard.read_bytes())
    content[150] ^= 1
    shard.write_bytes(content)
    np.testing.assert_array_equal(tokens(out, text), wanted)
    assert capsys.readouterr().err.count("is damaged") == 1
    assert prepare(flag) == 0
    assert len(encoded) == 5

    (folder / "1.txt").write_text("a square")
    (out / "captions.jsonl").unlink()
    assert prepare(flag) == 0
    tokens(out, text)
    assert encoded[5:] == ["a square"]
    assert len(list(out.glob("tokens-*"))) == 1


def test_the_held_out_tokens_serve_too(prepare, out, encoder, encoded):
    flags = [f"--text_encoder={encoder}"]
    assert prepare(*flags) == main(["prepare", "synthetic:6x8x3", f"{out}/val", *flags]) == 0
    text = Text(encoder=encoder).for_data(FieldSurvey(captioned(out)))
    assert text.encode({"prompt": np.array(["noise of shade 0"])}).any()
    assert len(encoded) == 4


def test_bad_flags(prepare, folder, out, encoder, capsys):
    flag = f"--text_encoder={encoder}"
    for command, message in [
        ([folder, out, "--max_tokens=8"], "needs --text_encoder"),
        ([folder, out, flag, "--no_captions"], "Choose one"),
        ([folder, f"{out}.npz", flag], "name a folder"),
        (["scenes:count=2", out, flag], "no captions to encode"),
    ]:
        assert main(["prepare", *map(str, command)]) == 2
        assert message in capsys.readouterr().err
    assert not list(out.parent.glob("out*"))


def test_captions_survive_hold_out_and_the_cache(folder, encoder):
    text, options = Text(encoder=encoder), {"hold_out": 1, "flip": True, "masks": "grid:2"}
    images = pipeline(folder, text, **options)
    assert images.held_out[0]["text"] == CAPTIONS[3]
    assert images.dataset.read(range(3))["text"].tolist() == CAPTIONS[:3]
    cached = tokens(folder, text, cache=True, **options)
    np.testing.assert_array_equal(cached, tokens(folder, text, **options))


def test_training_needs_captions_or_a_template(encoder):
    with pytest.raises(UserError, match=r"has no captions\. Put a NAME\.txt .*caption_template"):
        pipeline("fashion_mnist", Text(encoder=encoder)).check()
    dataset = pipeline("fashion_mnist", Text(encoder=encoder), caption_template="a {}").dataset
    assert dataset[7]["text"] == (f"a {dataset.info.class_names[dataset[7]['label']]}",)
