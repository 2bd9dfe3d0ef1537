import argparse
import json

import numpy as np
import pytest
import safetensors.numpy
from official_checkpoints import official_tensors

import diffuse
from diffuse.cli.main import main

pytestmark = pytest.mark.end_to_end


def command(*arguments):
    return main([str(argument) for argument in arguments])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def sample_reference(references, model, tmp_path, *flags):
    reference = np.load(references / "dit.npz")
    np.save(tmp_path / "noise.npy", reference["noise"])
    labels = ",".join(map(str, reference["label"]))
    inputs = f"--noise={tmp_path}/noise.npy", f"--labels={labels}"
    assert command("sample", model, f"--out={tmp_path}/x.npy", *inputs, *flags) == 0
    return np.load(tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("format", "file", "key", "flags"),
    [
        ("dit", "dit_tiny.pt", "ddim10", "--solver=ddim --steps=10"),
        (
            "dit",
            "dit_tiny.safetensors",
            "ddim10_cfg4_three_channels",
            "--solver=ddim --steps=10 --guidance=4 --guidance_channels=3",
        ),
        ("sit", "dit_tiny.safetensors", "euler8", "--solver=euler --steps=8"),
        ("sit", "dit_tiny.pt", "heun8", "--solver=heun --steps=8"),
    ],
)
def test_samples_equal_the_official_codes(references, tmp_path, format, file, key, flags):
    source, model = references / file, tmp_path / "model"
    assert command("import", source, model, f"--format={format}", "--num_heads=4") == 0
    found = sample_reference(references, model, tmp_path, *flags.split())
    assert_close(found, np.load(references / f"{format}.npz")[key])


@pytest.mark.parametrize("layout", ["ema", "model", "chosen", "wrapped"])
def test_training_checkpoints_give_the_same_samples(references, torch, tmp_path, layout):
    right = torch.load(references / "dit_tiny.pt")
    wrong = {name: torch.zeros_like(tensor) for name, tensor in right.items()}
    args = argparse.Namespace(model="DiT-S/2", num_classes=10, image_size=64, vae="mse")
    saved, flags = {
        "ema": ({"model": wrong, "ema": right, "opt": {"state": {}}}, []),
        "model": ({"model": right}, []),
        "chosen": ({"model": right, "ema": wrong}, ["--weights=model"]),
        "wrapped": ({"ema": {f"module._orig_mod.{name}": x for name, x in right.items()}}, []),
    }[layout]
    torch.save({**saved, "args": args}, tmp_path / "a.pt")
    assert command("import", tmp_path / "a.pt", tmp_path / "model", "--num_heads=4", *flags) == 0
    found = sample_reference(
        references, tmp_path / "model", tmp_path, "--solver=ddim", "--steps=10"
    )
    assert_close(found, np.load(references / "dit.npz")["ddim10"])
    record = json.loads((tmp_path / "model/model.json").read_text())
    assert record["codec"]["source"] == "stabilityai/sd-vae-ft-mse"
    assert record["image_shape"] == [64, 64, 3]


def diffusers_dit(torch, tensors, heads, side, patch, channels, classes, outputs, depth):
    """Loads official tensors into diffusers' DiT, which repeats the embedders in every block."""
    diffusers = pytest.importorskip("diffusers", reason="needs diffusers, from the `peers` extra")
    peer = diffusers.DiTTransformer2DModel(
        num_attention_heads=heads,
        attention_head_dim=tensors["pos_embed"].shape[-1] // heads,
        in_channels=channels,
        out_channels=outputs * channels,
        num_layers=depth,
        sample_size=side,
        patch_size=patch,
        num_embeds_ada_norm=classes,
        norm_eps=1e-6,
    )
    names = {
        "pos_embed.proj": "x_embedder.proj",
        "proj_out_1": "final_layer.adaLN_modulation.1",
        "proj_out_2": "final_layer.linear",
    }
    state = {}
    for index, block in enumerate(peer.transformer_blocks):
        ours, theirs = f"transformer_blocks.{index}", f"blocks.{index}"
        names |= {
            f"{ours}.norm1.emb.timestep_embedder.linear_1": "t_embedder.mlp.0",
            f"{ours}.norm1.emb.timestep_embedder.linear_2": "t_embedder.mlp.2",
            f"{ours}.norm1.emb.class_embedder": "y_embedder",
            f"{ours}.norm1.linear": f"{theirs}.adaLN_modulation.1",
            f"{ours}.attn1.to_out.0": f"{theirs}.attn.proj",
            f"{ours}.ff.net.0.proj": f"{theirs}.mlp.fc1",
            f"{ours}.ff.net.2": f"{theirs}.mlp.fc2",
        }
        for kind in ("weight", "bias"):
            parts = np.split(tensors[f"{theirs}.attn.qkv.{kind}"], 3)
            state |= {f"{ours}.attn1.to_{n}.{kind}": x for n, x in zip("qkv", parts, strict=True)}
        # diffusers spaces its time frequencies by 127, and the official code by 128.
        block.norm1.emb.time_proj.downscale_freq_shift = 0
    for new, old in names.items():
        state |= {new + n.removeprefix(old): x for n, x in tensors.items() if n.startswith(old)}
    peer.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    return peer.eval()


@pytest.mark.parametrize(
    ("width", "heads", "depth", "side", "patch", "channels", "classes", "outputs", "flags"),
    [
        (384, 6, 12, 16, 8, 4, 1000, 2, []),
        (24, 3, 3, 12, 4, 3, 2, 1, ["--num_heads=3"]),
    ],
)
def test_other_sizes_equal_an_independent_network(
    torch, tmp_path, width, heads, depth, side, patch, channels, classes, outputs, flags
):
    tensors = official_tensors(width, depth, patch, side, channels, classes + 1, outputs)
    peer = diffusers_dit(torch, tensors, heads, side, patch, channels, classes, outputs, depth)
    noise = np.random.default_rng(0).normal(size=(2, side, side, channels)).astype(np.float32)
    x, labels = torch.tensor(noise).movedim(-1, 1), torch.tensor([classes - 1, 0])
    for time in (0.0, 0.5):
        both = labels, torch.full((2,), classes)
        strong, weak = (peer(x, torch.full((2,), time), y).sample[:, :channels] for y in both)
        x = x + (weak + 2 * (strong - weak)) / 2

    source, model = tmp_path / "a.safetensors", tmp_path / "model"
    safetensors.numpy.save_file(tensors, source)
    np.save(tmp_path / "noise.npy", noise)
    assert command("import", source, model, "--format=sit", *flags) == 0
    settings = f"--solver=euler --steps=2 --guidance=2 --labels={classes - 1},0".split()
    paths = f"--noise={tmp_path}/noise.npy", f"--out={tmp_path}/x.npy"
    assert command("sample", model, *settings, *paths) == 0
    assert_close(np.load(tmp_path / "x.npy"), x.detach().movedim(1, -1).numpy())


def test_saved_arguments_choose_the_path_target_and_classes(torch, tmp_path):
    tensors = {name: torch.tensor(x).bfloat16() for name, x in official_tensors().items()}
    args = argparse.Namespace(model="SiT-B/2", path_type="GVP", prediction="noise", num_classes=4)
    torch.save({"ema": tensors, "args": args}, tmp_path / "a.pt")
    assert command("import", tmp_path / "a.pt", tmp_path / "model", "--num_heads=2") == 0
    model = diffuse.load(tmp_path / "model")
    process = model.description.to_json()["process"]
    assert process["path"]["type"] == "cosine_path"
    assert process["parameterization"]["type"] == "noise"
    assert model.class_names == ("0", "1", "2", "3")
    with pytest.raises(diffuse.UserError, match="without label dropping"):
        model.sample(guidance=2)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--format=dit", "Give --format=sit"),
        ("--path=linear", "its path is 'GVP'"),
        ("--prediction=velocity", "Leave out --prediction"),
    ],
)
def test_a_flag_that_the_saved_arguments_contradict_is_refused(
    torch, tmp_path, capsys, flag, message
):
    tensors = {name: torch.tensor(x) for name, x in official_tensors().items()}
    args = argparse.Namespace(model="SiT-B/2", path_type="GVP", prediction="noise")
    torch.save({"ema": tensors, "args": args}, tmp_path / "a.pt")
    arguments = "import", tmp_path / "a.pt", tmp_path / "model", "--num_heads=2"
    assert command(*arguments, flag) == 2 and message in capsys.readouterr().err
    assert command(*arguments, "--path=cosine") == 0


def test_an_official_width_at_another_depth_does_not_tell_the_heads(tmp_path, capsys):
    safetensors.numpy.save_file(official_tensors(384, 1), tmp_path / "a.safetensors")
    assert command("import", tmp_path / "a.safetensors", tmp_path / "model", "--format=dit") == 2
    assert "Give it with --num_heads" in capsys.readouterr().err


def test_what_is_read_is_never_overwritten(tmp_path, capsys):
    source = tmp_path / "in/model.safetensors"
    source.parent.mkdir()
    safetensors.numpy.save_file(official_tensors(), source)
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(source.parent)
    for out in (source, source.parent, tmp_path / "link", tmp_path):
        assert command("import", source, out, *FLAGS.split()) == 2
        assert "already exists" in capsys.readouterr().err
    assert source.read_bytes() == before


FLAGS = "--format=dit --num_heads=2"


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--num_heads=2", "Give --format=dit or --format=sit"),
        ({}, "--format=dit", "Give it with --num_heads"),
        ({}, "--format=dit --num_heads=3", "must divide the width"),
        ({}, f"{FLAGS} --num_classes=9", "--num_classes=3"),
        ({}, f"{FLAGS} --path=vp", "are for SiT"),
        ({}, f"{FLAGS} --weights=ema", "no weights under 'ema'"),
        ({}, f"{FLAGS} --codec=nowhere", "no folder nowhere"),
        ({"x_embedder.proj.weight": None}, FLAGS, "not an official DiT"),
        ({"blocks.0.mlp.fc2.bias": None}, FLAGS, "lacks blocks.0.mlp.fc2.bias"),
        ({"projectors.0.0.bias": np.ones(3)}, FLAGS, "also has projectors"),
        ({"t_embedder.mlp.2.bias": np.ones(3)}, FLAGS, "unexpected shape (3,)"),
        ({"t_embedder.mlp.2.bias": np.full(16, np.nan)}, FLAGS, "NaN"),
        ({"pos_embed": np.ones((1, 4, 16))}, FLAGS, "not the fixed table"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, capsys, changes, flags, message):
    tensors = {name: x for name, x in (official_tensors() | changes).items() if x is not None}
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    assert command("import", tmp_path / "a.safetensors", tmp_path / "model", *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]
