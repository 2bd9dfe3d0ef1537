import json
import math
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from diffuse.errors import UserError
from diffuse.pretrained import hub
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.pretrained.features.extractors import open_extractor

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def transformers(torch):
    return pytest.importorskip("transformers", reason="needs the `peers` extra")


def random_images(count, height, width, channels=3):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, channels), np.uint8)


def tiny_model(torch, transformers, folder, kind="Dinov2", **options):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = getattr(transformers, f"{kind}Config")(
        image_size=70, patch_size=14, **sizes, **options
    )
    model = getattr(transformers, f"{kind}Model")(config).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def repa_tokens(torch, model, images, pixels, antialias=True):
    """REPA resizes the position table before it loads the model. RAE leaves that to the model."""
    side, embeddings = pixels // 14, model.embeddings
    if antialias:
        table = embeddings.position_embeddings.detach()
        grid = table[:, 1:].mT.unflatten(2, (math.isqrt(table.shape[1] - 1), -1))
        grid = torch.nn.functional.interpolate(grid, side, mode="bicubic", antialias=True)
        embeddings.position_embeddings.data = torch.cat([table[:, :1], grid.flatten(2).mT], 1)
    x = torch.from_numpy((images / np.float32(255) - MEAN) / STD).permute(0, 3, 1, 2)
    x = torch.nn.functional.interpolate(x, pixels, mode="bicubic")
    with torch.no_grad():
        tokens = model(x).last_hidden_state[:, -side * side :]
    return tokens.reshape(len(images), side, side, -1).numpy()


@pytest.mark.parametrize(
    ("kind", "options", "pixels"),
    [
        ("Dinov2", {"qkv_bias": False}, 70),
        ("Dinov2", {"use_swiglu_ffn": True}, 98),
        ("Dinov2WithRegisters", {"num_register_tokens": 4}, 28),
    ],
)
def test_variants_match_transformers(torch, transformers, tmp_path, kind, options, pixels):
    model = tiny_model(torch, transformers, tmp_path, kind, **options)
    images = random_images(2, 40, 50)
    encoder = PatchTokens(f"{tmp_path}@{pixels}")
    expected = repa_tokens(torch, model, images, pixels)
    np.testing.assert_allclose(encoder(images), expected, atol=1e-4)
    assert encoder.shape == expected.shape[1:]


def test_rae_tokens_drop_the_final_gain_and_bias(torch, transformers, tmp_path):
    model = tiny_model(torch, transformers, tmp_path)
    model.layernorm.weight = model.layernorm.bias = None
    grey = random_images(2, 28, 28, 1)
    encoder = PatchTokens(f"{tmp_path}@28", affine=False)
    expected = repa_tokens(torch, model, grey.repeat(3, -1), 28, antialias=False)
    np.testing.assert_allclose(encoder(jnp.asarray(grey)), expected, atol=1e-4)
    assert len(pickle.dumps(encoder)) < 1000


def test_the_real_small_model_matches_transformers(torch, transformers, dinov2_small):
    model = transformers.AutoModel.from_pretrained(dinov2_small).eval()
    images = random_images(1, 256, 256)
    for antialias in (False, None):
        expected = repa_tokens(torch, model, images, 224, antialias is None)
        found = PatchTokens("dinov2-small", antialias=antialias)(images)
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_scoring_features_are_the_class_token_after_pillows_resize(torch, transformers, tmp_path):
    from PIL import Image

    model = tiny_model(torch, transformers, tmp_path)
    images = random_images(2, 64, 64)
    small = np.stack([Image.fromarray(image).resize((28, 28), Image.BICUBIC) for image in images])
    x = torch.from_numpy((small / np.float32(255) - MEAN) / STD).permute(0, 3, 1, 2)
    expected = model(x).pooler_output.detach().numpy()
    features = open_extractor(f"{tmp_path}@28")(images)["pooled"]
    np.testing.assert_allclose(features, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("spec", "name", "shape"),
    [
        ("dinov2-small@56", "dinov2_small_56", (4, 4, 384)),
        ("facebook/dinov2-giant", "dinov2_giant_224", (16, 16, 1536)),
        ("dinov2-with-registers-base", "dinov2_with_registers_base_224", (16, 16, 768)),
    ],
)
def test_official_models_are_described_without_a_download(monkeypatch, spec, name, shape):
    monkeypatch.delattr(hub, "locate")
    assert (PatchTokens(spec).name, PatchTokens(spec).shape) == (f"{name}_antialiased", shape)
    assert PatchTokens(spec, antialias=False).name == name
    assert PatchTokens(spec, affine=False).name == f"{name}_no_affine"


def test_bad_input_names_the_fix(tmp_path):
    images = random_images(1, 14, 14)
    with pytest.raises(UserError, match="such as 56 or 70"):
        PatchTokens("dinov2-small@64")(images)
    with pytest.raises(UserError, match="1 or 3 channels"):
        PatchTokens("dinov2-small")(random_images(1, 14, 14, 4))
    with pytest.raises(UserError, match=r"no config\.json"):
        PatchTokens(str(tmp_path))(images)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "dinov2", "patch_size": 14}))
    with pytest.raises(UserError, match="has no weights"):
        PatchTokens(str(tmp_path))(images)
    (tmp_path / "model.safetensors").write_bytes(b"\x10" + bytes(7) + b"{cut short")
    with pytest.raises(UserError, match="damaged"):
        PatchTokens(str(tmp_path))(images)
