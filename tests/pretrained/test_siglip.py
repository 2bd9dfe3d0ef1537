import json

import numpy as np
import pytest
import tiny_siglip
from PIL import Image

from diffuse.errors import UserError
from diffuse.pretrained.features.siglip import Siglip

AWKWARD = [
    *("", "?!", "  A Red/blue <b>square</b>,\tit's “fine”…", "Ünï café ΣΟΦΟΣ e\u0301 ﬁ ２"),
    *("猫の写真、かわいい。", "🎅🏻 👩‍👩‍👧", "a▁b\u00a0c", "word " * 63, "word " * 64),
]


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers", reason="needs the `peers` extra")


def test_the_real_model_matches_transformers_and_knows_colours(torch, transformers, siglip_base):
    pytest.importorskip("sentencepiece", reason="needs sentencepiece, from .ci/requirements.txt")
    processor = transformers.SiglipProcessor.from_pretrained(siglip_base)
    padded = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    network = Siglip(siglip_base, "--siglip")
    tokens = network.tokenize(AWKWARD)
    np.testing.assert_array_equal(tokens.ids, processor(text=AWKWARD, **padded)["input_ids"])
    assert list(np.flatnonzero(tokens.is_cut)) == [len(AWKWARD) - 1]

    # It is stretched along one side and shrunk along the other.
    image = np.random.default_rng(0).integers(200, 256, (60, 300, 3), np.uint8)
    image[15:45, 75:225] = 220, 20, 20
    captions = ["A red square.", "A blue square."]
    with torch.no_grad():
        model = transformers.SiglipModel.from_pretrained(siglip_base)
        expected = model(**processor(text=captions, images=[Image.fromarray(image)], **padded))
    seen, read = (
        network.embed_images(image[None]),
        network.embed_tokens(network.tokenize(captions).ids),
    )
    np.testing.assert_allclose(seen, expected.image_embeds, atol=1e-5)
    np.testing.assert_allclose(read, expected.text_embeds, atol=1e-5)
    right, wrong = read @ seen[0]
    assert right > wrong + 0.02


def test_another_size_matches_transformers_on_grey_images(torch, transformers, tmp_path):
    network = Siglip(tiny_siglip.write(tmp_path), "--siglip")
    grey = np.random.default_rng(0).integers(256, size=(3, 9, 30, 1), dtype=np.uint8)
    ids = network.tokenize(["a red circle", "", "a b c d e f g"]).ids
    processor = transformers.SiglipImageProcessorPil(size={"height": 14, "width": 14})
    given = processor([Image.fromarray(image[..., 0]) for image in grey], return_tensors="pt")
    with torch.no_grad():
        model = transformers.SiglipModel.from_pretrained(tmp_path)
        expected = model(input_ids=torch.from_numpy(ids).long(), **given)
    np.testing.assert_allclose(network.embed_images(grey), expected.image_embeds, atol=1e-5)
    np.testing.assert_allclose(network.embed_tokens(ids), expected.text_embeds, atol=1e-5)


def test_a_caption_cannot_spell_a_special_token(tmp_path):
    ids = Siglip(tiny_siglip.write(tmp_path), "--siglip").tokenize(["a </s> red", "a s red"]).ids
    np.testing.assert_array_equal(*ids)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", {"model_type": "siglip", "text_config": {"hidden_act": "relu"}}, "relu"),
        ("config.json", {"model_type": "siglip"}, "lacks the tensor"),
        ("tokenizer_config.json", {"tokenizer_class": "GemmaTokenizer"}, "SigLIP 2 is not"),
        ("preprocessor_config.json", {"resample": 2}, "resample 2"),
        ("processor_config.json", {"image_processor": {"image_std": [1, 1, 1]}}, "image_std"),
        ("tokenizer.json", None, "Copy in that of the model"),
        ("tokenizer.json", {}, "damaged"),
        ("model.safetensors", {}, "neither a PyTorch nor a safetensors file"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tmp_path, file, content, message):
    tiny_siglip.write(tmp_path)
    (tmp_path / file).write_text(json.dumps(content))
    if content is None:
        (tmp_path / file).unlink()
    with pytest.raises(UserError, match=message):
        _ = Siglip(str(tmp_path), "--siglip").provenance
