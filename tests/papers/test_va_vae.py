"""VA-VAE as its authors store it, against diffusers' network with the same random weights."""

import pickle
import re

import numpy as np
import pytest
import safetensors.numpy
from tiny_vae import write_tiny_vae

import diffuse
from diffuse.cli.main import main
from diffuse.models.autoencoders import open_codec
from diffuse.pretrained import hub
from diffuse.pretrained.vae import va_vae

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
MEAN, STD = np.linspace(-1, 1, 8, dtype="f4"), np.linspace(0.5, 3, 8, dtype="f4")


def ldm_name(name):
    for old, new in {
        r"mid_block\.resnets\.(\d)": lambda at: f"mid.block_{int(at[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"up_blocks\.(\d)": lambda at: f"up.{1 - int(at[1])}",
        r"samplers\.0": "sample",
        r"to_out\.0": "proj_out",
        "_blocks|to_|group_|conv_(?=norm)": "",
        "resnets": "block",
        "attentions": "attn",
        "conv_shortcut": "nin_shortcut",
    }.items():
        name = re.sub(old, new, name)
    return name


@pytest.fixture(scope="module")
def released(torch, tmp_path_factory):
    """A folder like the authors', beside `peer`, the same weights as diffusers stores them."""
    root = tmp_path_factory.mktemp("va_vae")
    write_tiny_vae(root / "peer", (32, 64), 8, attends=True, norm_num_groups=32)
    stored = safetensors.numpy.load_file(root / "peer/diffusion_pytorch_model.safetensors")
    state = {
        ldm_name(name): torch.tensor(x[..., None, None] if x.ndim == 2 else x)
        for name, x in stored.items()
    }
    assert {"decoder.up.1.attn.1.proj_out.bias", "encoder.down.0.downsample.conv.bias"} < {*state}
    state |= {"loss.logvar": torch.zeros(()), "linear_proj.weight": torch.ones(3, 8, 1, 1)}
    (root / "files").mkdir()
    torch.save({"epoch": 3, "state_dict": state}, root / "files/vavae.pt")
    statistics = {"mean": MEAN, "std": STD}
    statistics = {key: torch.tensor(x).reshape(1, 8, 1, 1) for key, x in statistics.items()}
    torch.save(statistics, root / "files/latents_stats.pt")
    return root / "files"


def test_it_equals_diffusers_and_travels_with_an_imported_model(
    torch, released, references, tmp_path
):
    diffusers = pytest.importorskip("diffusers", reason="needs diffusers, from the `peers` extra")
    peer = diffusers.AutoencoderKL.from_pretrained(released.parent / "peer").requires_grad_(False)
    posterior = peer.encode(torch.tensor(IMAGES / 127.5 - 1).float().movedim(-1, 1)).latent_dist
    mean, std, pixels = (
        x.movedim(1, -1).numpy()
        for x in (posterior.mean, posterior.std, peer.decode(posterior.mean).sample)
    )
    weights, codec = references / "lightningdit/weights.safetensors", released / "vavae.pt"
    assert main(["import", str(weights), str(tmp_path / "model"), f"--codec={codec}"]) == 0
    imported = diffuse.load(tmp_path / "model").description
    assert imported.image_shape == (8, 8, 3) and imported.codec.source.endswith("model/codec")
    sent = pickle.loads(pickle.dumps(open_codec(str(released))))
    for codec in (sent, imported.codec, open_codec(str(tmp_path / "model/codec"))):
        np.testing.assert_allclose(codec.encode(IMAGES), (mean, std), atol=1e-4)
        np.testing.assert_allclose(codec.normalise(mean), (mean - MEAN) / STD, atol=1e-5)
        np.testing.assert_allclose(codec.decode((mean - MEAN) / STD), pixels, atol=1e-4)


def test_its_statistics_may_lie_elsewhere_but_must_fit(released, references, tmp_path, capsys):
    (tmp_path / "alone.pt").symlink_to(released / "vavae.pt")
    weights = references / "lightningdit/weights.safetensors"
    command = ["import", str(weights), str(tmp_path / "model"), f"--codec={tmp_path}/alone.pt"]
    assert main(command) == 2 and "no " + str(tmp_path) in capsys.readouterr().err
    command.append(f"--statistics={tmp_path}/own.safetensors")
    for mean, std, message in [(MEAN[:4], STD[:4], "for 4 channels"), (MEAN, 0 * STD, "positive")]:
        safetensors.numpy.save_file({"mean": mean, "std": std}, tmp_path / "own.safetensors")
        assert main(command) == 2 and message in capsys.readouterr().err
    safetensors.numpy.save_file({"mean": MEAN + 1, "std": STD}, tmp_path / "own.safetensors")
    assert main(command) == 0
    codec = diffuse.load(tmp_path / "model").description.codec
    np.testing.assert_allclose(codec.normalise(MEAN), -1 / STD, atol=1e-6)


def test_the_released_one_is_described_without_a_download(monkeypatch):
    monkeypatch.delattr(hub, "locate")
    assert open_codec(va_vae.RELEASED).latent_shape((256, 256, 3)) == (16, 16, 32)


@pytest.mark.parametrize(
    ("file", "message"),
    [("rae/decoder.safetensors", "--format=rae_decoder"), ("dit_tiny.pt", "not a KL autoencoder")],
)
def test_other_files_are_told_apart(references, file, message):
    with pytest.raises(diffuse.UserError, match=message):
        open_codec(str(references / file))
