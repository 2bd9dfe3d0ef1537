"""The papers' checkpoints as their authors wrap them, at other sizes, and with wrong flags."""

import argparse

import flax.serialization
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import diffuse
from diffuse import diffusion
from diffuse.cli.main import main
from diffuse.convert import official_dit
from diffuse.convert.papers import import_checkpoint
from diffuse.nn.embeddings import position_table, rope_angles
from diffuse.pretrained.vae.va_vae import VAVAE


@pytest.fixture
def tensors(references):
    return lambda name: safetensors.numpy.load_file(references / name / "weights.safetensors")


def assert_same_weights(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found.params, expected.params)


def test_training_checkpoints_give_the_average_and_their_settings(
    torch, references, tensors, tmp_path
):
    def read(name, key, args, rename=lambda name: name, **flags):
        right = {rename(name): torch.tensor(x) for name, x in tensors(name).items()}
        wrong = {name: x + 1 for name, x in right.items()}
        saved = {
            "model": wrong,
            "model_ema2": wrong,
            key: right,
            "args": argparse.Namespace(**args),
        }
        torch.save(saved | {"optimizer": {"state": {0: wrong}}}, tmp_path / f"{name}.pth")
        model = import_checkpoint(tmp_path / f"{name}.pth", **flags)
        assert_same_weights(
            model, import_checkpoint(references / name / "weights.safetensors", **flags)
        )
        return model.description

    jit = read("jit", "model_ema1", {"model": "JiT-B/16", "noise_scale": 2.0, "t_eps": 0.1})
    assert (jit.process.path.noise_scale, jit.process.velocity_floor) == (2.0, 0.1)

    def legacy(name):
        return "module." + name.replace("blocks.2.", "decoder_blocks.0.")

    args = {"model": "SiT-XL/2", "path_type": "cosine", "prediction": "v"}
    repa = read("repa", "ema", args, legacy, num_heads=4)
    assert repa.process == diffusion.Process(diffusion.CosinePath())


@pytest.mark.parametrize("form", ["npz", "msgpack", "orbax"])
def test_meanflow_is_read_from_a_training_state(references, tmp_path, form):
    flat = dict(np.load(references / "meanflow/weights.npz"))
    right, path = traverse_util.unflatten_dict(flat, sep="/"), tmp_path / "checkpoint_7"
    state = {"params": jax.tree.map(np.zeros_like, right), "ema_params": right, "step": 7}
    if form == "npz":
        np.savez(path := tmp_path / "a.npz", **traverse_util.flatten_dict(state, sep="/"))
    elif form == "msgpack":
        path.write_bytes(flax.serialization.msgpack_serialize(state))
    else:
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path, jax.device_put(state))
    found = import_checkpoint(path, "meanflow", num_heads=4)
    assert_same_weights(found, import_checkpoint(references / "meanflow/weights.npz", num_heads=4))
    assert found.description.shape == (32, 32, 4)


def test_a_size_that_was_given_holds_the_noise_to_it(references):
    model = import_checkpoint(references / "meanflow/weights.npz", num_heads=4, image_size=128)
    with pytest.raises(diffuse.UserError, match=r"needs \(1, 16, 16, 4\)"):
        model.sample(noise=np.zeros((1, 8, 8, 4)))


def tables(side, width, head_size, *ropes):
    angles = rope_angles(side, side, head_size).repeat(2, axis=1)
    waves = {f"{at}.freqs_{f.__name__}": f(angles) for at in ropes for f in (np.cos, np.sin)}
    return waves | {"pos_embed": position_table(side, side, width).reshape(1, -1, width)}


def description_of(tmp_path, tensors, **flags):
    contiguous = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}
    safetensors.numpy.save_file(contiguous, tmp_path / "a.safetensors")
    return import_checkpoint(tmp_path / "a.safetensors", **flags).description


def test_lightningdit_at_32_channels_gets_its_autoencoder(tensors, tmp_path):
    stored = tensors("lightningdit") | tables(16, 64, 32, "feat_rope")
    stored["x_embedder.proj.weight"] = np.ones((64, 32, 1, 1))
    stored |= {
        "final_layer.linear.weight": np.ones((32, 64)),
        "final_layer.linear.bias": np.ones(32),
    }
    stored |= {f"blocks.{i}.attn.{x}_norm.weight": np.ones(32) for i in (0, 1) for x in "qk"}
    found = description_of(tmp_path, stored)
    assert (found.codec.source, found.image_shape) == (VAVAE().source, (256, 256, 3))
    assert (found.network.heads, found.network.qk_norm, found.sampler.steps) == (2, True, 249)


def test_jit_scales_its_noise_with_the_image(tensors, tmp_path):
    stored = tensors("jit") | {"net.pos_embed": tables(128, 64, 4)["pos_embed"]}
    found = description_of(tmp_path, stored, in_context_start=2)
    assert (found.image_shape, found.network.prefix_from) == ((512, 512, 3), 2)
    assert found.process.path == diffusion.LinearPath(noise_scale=2.0)


def test_rae_of_one_width_has_no_projection(tensors, tmp_path):
    stored = tensors("rae")
    wide = {name: x for name, x in stored.items() if name.startswith(("blocks.2", "blocks.3"))}
    stored |= {f"blocks.{int(name[7]) - 2}{name[8:]}": x for name, x in wide.items()}
    for name in [name for name in stored if name.startswith(("s_", "t_embedder.mlp", "y_"))]:
        shape = [64 if side == 32 else side for side in stored.pop(name).shape]
        stored |= {} if "projector" in name else {name: np.ones(shape)}
    with pytest.raises(diffuse.UserError, match="Give that as --head_depth"):
        description_of(tmp_path, stored | tables(4, 64, 16, "enc_feat_rope"))
    model = import_checkpoint(tmp_path / "a.safetensors", head_depth=2)
    assert (model.description.network.depth, model.description.network.head_depth) == (2, 2)
    np.testing.assert_array_equal(model.params["head_condition"]["kernel"], np.eye(64))


@pytest.mark.parametrize(("paper", "out"), [("rae", "grid.png"), ("lightningdit", "images.npz")])
def test_latents_without_their_decoder_are_no_pictures(references, tmp_path, capsys, paper, out):
    assert main(["import", f"{references}/{paper}/weights.safetensors", f"{tmp_path}/model"]) == 0
    assert main(["sample", f"{tmp_path}/model", "--steps=1", f"--out={tmp_path}/{out}"]) == 2
    assert "imported without its decoder" in capsys.readouterr().err


@pytest.mark.parametrize("width", [384, 768, 1024, 1152, 1280, 2048])
def test_the_released_widths_have_the_usual_swiglu(width):
    assert official_dit.mlp_ratio(width, int(2 / 3 * 4 * width), swiglu=True) == 4


def test_the_velocity_has_jits_floor_and_noise_scale():
    process = diffusion.Process(diffusion.LinearPath(2.0), diffusion.Data(), velocity_floor=0.05)
    t, x, predicted = np.float32([[0.02, 0.5], [1, 2], [3, -1]])
    parts = process.separate(x, t, diffusion.Output(predicted))
    np.testing.assert_allclose(process.velocity(parts, t), (x - predicted) / [0.05, 0.5], 1e-5)
    np.testing.assert_allclose(process.noised(predicted, x, t), (1 - t) * predicted + 2 * t * x)
    np.testing.assert_allclose(process.path.time_at(2 * t / (1 - t)), t, 1e-5)


@pytest.mark.parametrize(
    ("file", "flags", "message"),
    [
        ("repa/weights.safetensors", "--format=sit", "Give --format=repa"),
        ("jit/weights.safetensors", "--format=lightningdit", "Give --format=jit"),
        ("dit_tiny.pt", "--format=jit", "no 4-axis tensor x_embedder.proj1.weight"),
        ("rae/weights.safetensors", "--num_heads=4", "TRUNK,HEAD"),
        ("rae/weights.safetensors", "--num_heads=4,2", "show 2 heads at width 32"),
        ("rae/weights.safetensors", "--noise_scale=2", "are for JiT"),
        ("rae/weights.safetensors", "--head_depth=1", "show 2 blocks in the head"),
        ("rae/weights.safetensors", "--scaling_factor=1", "is for a diffusers pipeline"),
        ("rae/weights.safetensors", "--time_shift=0", "above 0"),
        ("jit/weights.safetensors", "--in_context_start=3", "blocks are 0 to 2"),
        ("jit/weights.safetensors", "--statistics=a.pt", "is for a VA-VAE"),
        ("meanflow/weights.npz", "--num_heads=4 --image_size=24", "patches of 2"),
        ("meanflow", "--format=meanflow", "not a Flax checkpoint"),
        ("rae/decoder.safetensors", "--format=rae", "Give --format=rae_decoder"),
        ("rae/decoder.safetensors", "--format=rae_decoder", "--statistics=stat.pt"),
        (
            "rae/decoder.safetensors",
            "--format=rae_decoder --num_heads=4 --statistics=dit_tiny.pt",
            "of shape (24, 4, 4)",
        ),
    ],
)
def test_a_mistake_is_named(references, tmp_path, monkeypatch, capsys, file, flags, message):
    monkeypatch.chdir(references)
    assert main(["import", file, str(tmp_path / "model"), *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_another_kind_of_rope_is_refused(tensors, tmp_path):
    stored = tensors("lightningdit")
    stored["feat_rope.freqs_sin"] = stored["feat_rope.freqs_sin"][::-1]
    with pytest.raises(diffuse.UserError, match="freqs_sin is not RoPE"):
        description_of(tmp_path, stored)
