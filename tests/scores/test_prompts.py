import dataclasses
import tracemalloc

import numpy as np
import pytest
import tiny_siglip

from diffuse.errors import UserError
from diffuse.pretrained.features.siglip import Siglip
from diffuse.reports.ranking import Criterion
from diffuse.scores import prompts
from diffuse.scores.prompts import Pairs

IMAGES = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
# Some repeat more often than others, and there are more than one batch holds.
CAPTIONS = [f"a {number**2 % 37}" for number in range(40)]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return Siglip(tiny_siglip.write(tmp_path_factory.mktemp("siglip")), "--siglip")


def pairs(images, captions, fingerprint=None):
    return Pairs(np.array_split(images, 7), captions, fingerprint)


def test_the_streamed_scores_are_those_of_the_whole_matrix(network):
    found = prompts.score_prompts(pairs(~IMAGES, CAPTIONS), pairs(IMAGES, CAPTIONS), network)
    expected = {}
    for side, images in ("", IMAGES), ("_real", ~IMAGES):
        matrix = tiny_siglip.similarities(network, images, CAPTIONS)
        expected[f"siglip{side}"] = np.diag(matrix).mean()
        expected[f"siglip{side}_spread"] = np.diag(matrix).std(ddof=1) / np.sqrt(40)
        expected[f"siglip_shuffled{side}"] = matrix[np.not_equal.outer(CAPTIONS, CAPTIONS)].mean()
    assert found.values == pytest.approx(expected, abs=1e-6)
    assert found.provenance == network.provenance and not found.warnings


def test_a_caption_is_embedded_once_for_both_sides_however_it_is_spelt(network, monkeypatch):
    batches, embed = [], network.embed_tokens
    monkeypatch.setattr(network, "embed_tokens", lambda ids: batches.append(ids) or embed(ids))
    shouted = [f"{caption.upper()}!" for caption in CAPTIONS]
    found = prompts.score_prompts(pairs(IMAGES, shouted), pairs(IMAGES, CAPTIONS), network).values
    assert sum(len(np.unique(ids, axis=0)) for ids in batches) == len(set(CAPTIONS)) == 19
    assert found["siglip"] == found["siglip_real"]


def test_blank_captions_are_left_out_and_long_ones_counted(network):
    captions = [" ", "a " * 8, "a " * 7, "", *CAPTIONS[4:]]
    found, kept = prompts.score_prompts(None, pairs(IMAGES, captions), network), np.r_[1:3, 4:40]
    assert (
        found.values
        == prompts.score_prompts(None, pairs(IMAGES[kept], np.take(captions, kept)), network).values
    )
    assert found.counts == {"fake_pairs": 38, "fake_captions_cut": 1}
    for words in "no siglip_real", "captions of 1 of the 38", "leaves out 2 of the samples":
        assert words in " ".join(found.warnings)
    with pytest.raises(UserError, match="needs 2 samples with captions"):
        prompts.score_prompts(None, pairs(IMAGES, ["a", *[""] * 39]), network)


def test_one_prompt_has_no_shuffled_score(network):
    found = prompts.score_prompts(None, pairs(IMAGES, ["a red circle"] * 40), network)
    assert set(found.values) == {"siglip", "siglip_spread"}


def test_real_pairs_are_cached_by_images_captions_and_weights(network, tmp_path):
    def real_score(real, network=network):
        return prompts.score_prompts(real, pairs(IMAGES, CAPTIONS), network).values["siglip_real"]

    real = pairs(~IMAGES, CAPTIONS, "these")
    first = real_score(real)
    assert real_score(dataclasses.replace(real, batches=[])) == first
    assert real_score(pairs(IMAGES, CAPTIONS, "others")) != first
    assert real_score(pairs(~IMAGES, CAPTIONS[::-1], "these")) != first
    assert real_score(real, Siglip(tiny_siglip.write(tmp_path, seed=1), "--siglip")) != first


def test_memory_holds_no_embedding_for_each_caption(network, monkeypatch):
    count, width = 2000, 4096
    for method in "embed_tokens", "embed_images":
        monkeypatch.setattr(network, method, lambda x: np.ones((len(x), width), np.float32))
    samples = Pairs([IMAGES] * (count // 40), [str(number) for number in range(count)])
    _ = network.provenance
    tracemalloc.start()
    prompts.score_prompts(None, samples, network)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count * width  # A quarter of their size as float32.


def test_higher_ranks_first():
    assert Criterion.parse("siglip").cost(0.12) < Criterion.parse("siglip").cost(0.08)
