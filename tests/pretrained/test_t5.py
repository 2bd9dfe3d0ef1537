import json
import shutil

import numpy as np
import pytest
import tiny_t5
from safetensors.numpy import load_file, save_file

from diffuse import UserError
from diffuse.pretrained.text import t5, text_cache

TEXTS = ["a red circle", "Ein Bär, 猫 and 🙂!", "x", "one word after another, " * 30]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_t5.write(tmp_path_factory.mktemp("t5"))


def assert_matches(torch, folder, ids, mask, max_tokens):
    from transformers import T5EncoderModel

    with torch.no_grad():
        wanted = T5EncoderModel.from_pretrained(folder)(ids, mask).last_hidden_state.numpy()
    found = t5.open_encoder(folder).encode(TEXTS, max_tokens)
    assert [len(tokens) for tokens in found] == mask.sum(dim=1).tolist()
    for tokens, padded in zip(found, wanted, strict=True):
        np.testing.assert_allclose(tokens, padded[: len(tokens)], atol=1e-4)


def test_flan_t5_small_matches_transformers_on_a_padded_batch(torch, flan_t5_small):
    from transformers import AutoTokenizer

    options = {"padding": True, "truncation": True, "max_length": 144, "return_tensors": "pt"}
    batch = AutoTokenizer.from_pretrained(flan_t5_small)(TEXTS, **options)
    assert_matches(torch, flan_t5_small, batch.input_ids, batch.attention_mask, 144)
    assert t5.width_of("google/flan-t5-small") == t5.width_of(flan_t5_small)


def test_the_first_t5s_feed_forward_layer_matches_too(torch, tmp_path):
    folder = tiny_t5.write(tmp_path, feed_forward="relu")
    ids = [found.ids for found in t5.open_encoder(folder).tokenize(TEXTS, 16)]
    padded = torch.tensor([own + [0] * (16 - len(own)) for own in ids])
    assert_matches(torch, folder, padded, padded > 0, 16)


def test_what_is_cut_or_unknown_is_told(folder):
    whole, cut, odd = t5.open_encoder(folder).tokenize(["a red circle", "a a a a", "a 猫"], 4)
    assert (len(whole.ids), whole.is_cut, whole.unknown) == (4, False, ())
    assert (len(cut.ids), cut.ids[-1], cut.is_cut) == (4, 1, True)
    assert odd.unknown == ("猫",)


def test_a_texts_neighbours_change_no_bit(folder):
    encoder = t5.open_encoder(folder)
    among = encoder.encode([*TEXTS * 3, "a blue square"], 32)[-1]
    np.testing.assert_array_equal(among, encoder.encode(["a blue square"], 32)[0])


def test_the_hash_follows_the_encoder_and_not_its_files(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "shards")
    tensors = load_file(copy / "model.safetensors")
    (copy / "model.safetensors").unlink()
    save_file({"encoder.embed_tokens.weight": tensors.pop("shared.weight")}, copy / "1.safetensors")
    with pytest.raises(UserError, match="lacks the tensor"):
        t5.open_encoder(str(copy)).encode(["a"], 4)
    save_file(tensors | {"decoder.weight": np.ones(2)}, copy / "2.safetensors")
    other = tiny_t5.write(tmp_path / "other", seed=1)
    hashes = [t5.open_encoder(str(source)).sha256 for source in (folder, copy, other)]
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "clip"}, "must be a T5"), ({"feed_forward_proj": "gated-silu"}, "gated-silu")],
)
def test_other_models_are_refused(folder, tmp_path, change, message):
    config = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        t5.open_encoder(str(config.parent))


@pytest.fixture
def counted(folder, tmp_path, monkeypatch):
    """An encoder with an empty cache, and the texts that it has run on."""
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path))
    encoder, seen = t5.open_encoder(folder), []
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda texts, n: seen.extend(texts) or encode(texts, n))
    return encoder, seen


def test_each_distinct_text_is_encoded_once(counted):
    encoder, seen = counted
    first = text_cache.encoded(encoder, ["007", "7", "007"], 16)
    second = text_cache.encoded(encoder, ["猫", "7"], 16)
    assert seen == ["007", "7", "猫"]
    np.testing.assert_array_equal(first[1], second[1])
    np.testing.assert_allclose(first[2], encoder.encode(["007"], 16)[0], atol=2e-3)


def test_a_full_or_damaged_cache_changes_no_result(counted, tmp_path, monkeypatch, capsys):
    encoder, _ = counted
    texts = [f"the number {number}" for number in range(80)]
    monkeypatch.setattr(text_cache, "MOST_BYTES", 2**14)
    wanted = text_cache.encoded(encoder, texts, 16)
    (path,) = tmp_path.rglob("*.sqlite")
    assert path.stat().st_size <= 2**14 and "is full" in capsys.readouterr().err
    path.write_bytes(b"damaged" * 1000)
    np.testing.assert_array_equal(text_cache.encoded(encoder, texts, 16)[-1], wanted[-1])
