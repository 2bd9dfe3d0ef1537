"""Trains a micro RAE through the commands, on a random DINOv2 and eight pictures."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import diffuse
from diffuse import pixels
from diffuse.cli.main import main
from diffuse.models.autoencoders import open_codec
from diffuse.models.rae import RepresentationAutoencoder
from diffuse.nn import ViTDecoder
from diffuse.pretrained.dinov2 import PatchTokens

WIDTH = 16
IMAGES = np.random.default_rng(0).integers(0, 256, (9, 2, 2, 1), np.uint8).repeat(4, 1).repeat(6, 2)
TRAINED_ON = IMAGES[1:]


def write_dinov2_without_blocks(folder):
    rng = np.random.default_rng(0)
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 5, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 14, 14),
        "layernorm.weight": (WIDTH,),
        "layernorm.bias": (WIDTH,),
    }
    tensors = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    tensors["embeddings.patch_embeddings.projection.weight"] /= 50
    config = {"model_type": "dinov2", "patch_size": 14, "hidden_size": WIDTH}
    config |= {"num_hidden_layers": 0, "num_attention_heads": 1}
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def train(root, config, **fields):
    fields |= {"aux.data": root / "images.npy", "aux.image_size": (8, 12), "aux.batch_size": 8}
    fields |= {"aux.encoder": f"{root}/dino@28", "train_ds.cache": False}
    flags = [f"--cfg.{name}={value}" for name, value in fields.items()]
    assert main(["train", f"--cfg={config}", f"--workdir={root / config}", *flags]) == 0
    return root / config


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    root = tmp_path_factory.mktemp("rae")
    write_dinov2_without_blocks(root / "dino")
    np.save(root / "images.npy", IMAGES)
    fields = {"model.network.width": 16, "model.network.depth": 1, "model.noise": 0.05}
    fields |= {"aux.learning_rate": 0.02, "train_ds.hold_out": 1, "train_ds.picking": "even"}
    return train(root, "rae_decoder", num_train_steps=100, **fields)


def test_the_codec_standardises_tokens_and_redraws_the_images(decoder):
    codec = open_codec(str(decoder))
    tokens, deviation = codec.encode(TRAINED_ON)
    plain = np.asarray(PatchTokens(f"{decoder.parent}/dino@28", affine=False)(TRAINED_ON))
    np.testing.assert_array_equal(tokens, plain)
    assert deviation is None and tokens.shape[1:] == codec.latent_shape((8, 12, 1))
    latents = jax.jit(codec.normalise)(tokens)
    expected = (plain - plain.mean(axis=0)) / np.sqrt(plain.var(axis=0) + 1e-5)
    np.testing.assert_allclose(latents, expected, atol=0.05)
    wanted = pixels.to_unit_range(TRAINED_ON)
    assert np.abs(codec.decode(latents) - wanted).mean() < 0.2 * np.abs(wanted).mean()


def test_the_evaluator_reports_the_held_out_psnr(decoder):
    codec = open_codec(str(decoder))
    drawn = pixels.to_bytes(codec.decode(codec.normalise(codec.encode(IMAGES[:1])[0])))
    expected = -10 * np.log10(np.mean((drawn / 255 - IMAGES[:1] / 255) ** 2))
    rows = [json.loads(line) for line in (decoder / "metrics.jsonl").read_text().splitlines()]
    assert [row["psnr"] for row in rows if "psnr" in row] == [pytest.approx(expected, abs=0.2)]


def test_an_exported_decoder_is_the_same_codec(decoder, tmp_path):
    assert main(["export", str(decoder), str(tmp_path / "export")]) == 0
    x = np.random.default_rng(0).normal(size=(8, 2, 2, WIDTH)).astype(np.float32)
    found, expected = (open_codec(str(path)).decode(x) for path in (tmp_path / "export", decoder))
    np.testing.assert_array_equal(found, expected)


def test_a_dit_trains_in_that_space_and_its_export_stands_alone(decoder, tmp_path):
    copy = shutil.copytree(decoder, tmp_path / "decoder")
    fields = {"model.network.width": 16, "model.network.head_width": 16, "model.network.depth": 1}
    fields |= {"aux.decoder": copy, "aux.sample_steps": 1, "aux.features": "pixels"}
    fields |= {"evals.samples.num_samples": 4, "aux.eval_samples": 4, "aux.guidance": 1}
    run = train(decoder.parent, "rae", num_train_steps=2, **fields)
    expected = diffuse.load(run).sample(4)
    assert expected.shape == (4, 8, 12, 1) and expected.std() > 10
    assert main(["export", str(run), str(tmp_path / "export")]) == 0
    shutil.rmtree(copy)
    np.testing.assert_array_equal(diffuse.load(tmp_path / "export").sample(4), expected)


def test_what_the_decoder_was_not_trained_for_is_refused(decoder):
    with pytest.raises(diffuse.UserError, match="decodes to 8×12×1 images, and these are 8×8×3"):
        open_codec(str(decoder)).latent_shape((8, 8, 3))
    with pytest.raises(diffuse.UserError, match="not of dinov2-base"):
        RepresentationAutoencoder(str(decoder), "dinov2-base").latent_shape((8, 12, 1))
    with pytest.raises(diffuse.UserError, match="for reconstruction, not for generation"):
        diffuse.load(decoder)


def test_a_named_encoder_gives_the_shape_before_the_decoder_exists():
    codec = RepresentationAutoencoder("runs/not_trained", "dinov2-base@112")
    assert codec.latent_shape((64, 64, 3)) == (8, 8, 768)
    with pytest.raises(diffuse.UserError, match="train it first"):
        codec.encode(IMAGES)


def test_tokens_must_tile_the_image():
    with pytest.raises(diffuse.UserError, match="3×3 tokens do not tile 256×256"):
        ViTDecoder().init(jax.random.key(0), np.zeros((1, 3, 3, 8)))
