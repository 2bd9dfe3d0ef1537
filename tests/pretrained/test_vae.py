import pickle

import jax
import numpy as np
import pytest
import safetensors.numpy
from tiny_vae import write_tiny_vae

from diffuse.errors import UserError
from diffuse.pretrained import hub, vae
from diffuse.pretrained.vae import StableDiffusionVAE, autoencoder_kl

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 8, 12, 3), np.uint8)
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def diffusers(torch):
    return pytest.importorskip("diffusers", reason="needs diffusers, from the `peers` extra")


def assert_equals_diffusers(torch, peer, codec, shift, scale):
    def nhwc(tensor):
        return tensor.detach().movedim(1, -1).numpy()

    posterior = peer.encode(torch.tensor(IMAGES / 127.5 - 1).float().movedim(-1, 1)).latent_dist
    mean, std = codec.encode(IMAGES)
    assert mean.shape[1:] == codec.latent_shape(IMAGES.shape[1:])
    for found, expected in [
        (mean, nhwc(posterior.mean)),
        (std, nhwc(posterior.std)),
        (codec.normalise(mean), (nhwc(posterior.mean) - shift) * scale),
        (codec.decode(codec.normalise(mean)), nhwc(peer.decode(posterior.mean).sample)),
    ]:
        assert np.ptp(expected) > 0.1
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_the_released_autoencoder_equals_diffusers(torch, diffusers, sd_vae):
    peer, codec = diffusers.AutoencoderKL.from_pretrained(sd_vae), StableDiffusionVAE(sd_vae)
    image = np.asarray(jax.image.resize(IMAGES[:1] / 1, (1, 16, 24, 3), "linear"), np.uint8)
    assert codec.pinned().sha256 == StableDiffusionVAE("stabilityai/sd-vae-ft-mse").pinned().sha256
    mean, std = codec.encode(image)
    with torch.no_grad():
        posterior = peer.encode(torch.tensor(image / 127.5 - 1).float().movedim(-1, 1)).latent_dist
        expected = posterior.mean, posterior.std, peer.decode(posterior.mean).sample
    found = mean, std, codec.decode(codec.normalise(mean))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            ours, theirs.movedim(1, -1), atol=3e-4 * theirs.abs().max().item()
        )


def test_large_batches_and_images_are_decoded_in_parts(tmp_path, monkeypatch):
    codec = StableDiffusionVAE(str(write_tiny_vae(tmp_path)))
    x = np.random.default_rng(0).normal(size=(2, *codec.latent_shape((8, 12, 3)))).astype("f4")
    whole, decode, sizes = codec.decode(x), autoencoder_kl.decode, []
    expected = jax.nn.dot_product_attention(*[x.reshape(2, -1, 1, x.shape[-1])] * 3)
    monkeypatch.setattr(vae, "_PIXELS_ON_A_CPU", 2 * 8 * 12)
    monkeypatch.setattr(
        autoencoder_kl, "decode", lambda *given: sizes.append(len(given[2])) or decode(*given)
    )
    found = codec.decode(np.concatenate([x, x[::-1]]))
    assert sizes == [2, 2]
    np.testing.assert_allclose(found, np.concatenate([whole, whole[::-1]]), atol=1e-5)
    monkeypatch.setattr(autoencoder_kl, "_MOST_LOGITS", expected.shape[1] ** 2 // 5 + 1)
    in_turns = autoencoder_kl._attention(*[x.reshape(expected.shape)] * 3)
    np.testing.assert_allclose(in_turns, expected, atol=1e-6)


def test_it_equals_diffusers_on_the_tiny_folder(torch, diffusers, tmp_path):
    folder = write_tiny_vae(tmp_path)
    peer, report = diffusers.AutoencoderKL.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_equals_diffusers(torch, peer, StableDiffusionVAE(str(folder)), 0, 0.5)


def test_it_equals_diffusers_on_a_pipeline_with_a_shift_and_a_bin_file(torch, diffusers, tmp_path):
    torch.manual_seed(0)
    peer = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8, 16, 16],
        layers_per_block=2,
        latent_channels=6,
        norm_num_groups=2,
        scaling_factor=1.5,
        shift_factor=0.2,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    for parameter in peer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    peer.save_config(tmp_path / "vae")
    torch.save(peer.state_dict(), tmp_path / "vae/diffusion_pytorch_model.bin")
    assert_equals_diffusers(torch, peer, StableDiffusionVAE(str(tmp_path)), 0.2, 1.5)


def test_a_wide_autoencoder_takes_the_fast_convolution_and_equals_diffusers(
    torch, diffusers, tmp_path
):
    torch.manual_seed(0)
    peer = diffusers.AutoencoderKL(block_out_channels=[128], scaling_factor=1.0)
    peer.save_pretrained(tmp_path)
    codec = StableDiffusionVAE(str(tmp_path))
    latents = np.random.default_rng(0).normal(size=(1, 32, 32, 4)).astype("f4")
    expected = peer.decode(torch.tensor(latents).movedim(-1, 1)).sample.detach().movedim(1, -1)
    np.testing.assert_allclose(codec.decode(latents), expected, rtol=0, atol=1e-4)
    assert "winograd" in str(jax.make_jaxpr(codec.decode)(latents))
    image = np.random.default_rng(0).integers(256, size=(1, 32, 32, 3), dtype="u1")
    expected = peer.encode(torch.tensor(image / np.float32(127.5) - 1).movedim(-1, 1)).latent_dist
    mean = expected.mean.detach().movedim(1, -1)
    np.testing.assert_allclose(codec.encode(image)[0], mean, rtol=0, atol=1e-4)
    assert "winograd" in str(jax.make_jaxpr(codec.encode)(image))


def test_old_attention_names_give_the_same_latents(tmp_path):
    new, old = write_tiny_vae(tmp_path / "new"), write_tiny_vae(tmp_path / "old")
    tensors = safetensors.numpy.load_file(new / WEIGHTS)
    for a, b in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(a, b): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, old / WEIGHTS)
    found, expected = (StableDiffusionVAE(str(folder)).encode(IMAGES) for folder in (old, new))
    np.testing.assert_array_equal(found, expected)


def test_statistics_for_each_channel_need_no_weights(tmp_path):
    write_tiny_vae(tmp_path, latent_channels=2, latents_mean=[1, -1], latents_std=[2, 4])
    (tmp_path / WEIGHTS).unlink()
    codec = StableDiffusionVAE(str(tmp_path))
    np.testing.assert_allclose(jax.jit(codec.normalise)(np.array([5.0, 3.0])), [1, 0.5])
    with pytest.raises(UserError, match="has no weights"):
        codec.encode(IMAGES)


def test_the_well_known_names_need_no_download(monkeypatch):
    monkeypatch.delattr(hub, "locate")
    codec = StableDiffusionVAE("stabilityai/sd-vae-ft-mse")
    assert codec.latent_shape((256, 128, 3)) == (32, 16, 4)
    np.testing.assert_allclose(codec.normalise(np.ones(4)), 0.18215)


def test_a_pickled_codec_leaves_its_weights_behind(tmp_path):
    codec = StableDiffusionVAE(str(write_tiny_vae(tmp_path)))
    codec.encode(IMAGES)
    assert len(pickle.dumps(codec)) < 1000 and pickle.loads(pickle.dumps(codec)) == codec


@pytest.mark.parametrize(
    ("config", "images", "message"),
    [
        ({}, IMAGES[:, :7], "multiples of 2, not 7×12"),
        ({}, IMAGES[..., :1], "--channels=3"),
        ({}, IMAGES[:, 0], r"takes images, and these examples have the shape \(12, 3\)"),
        ({"_class_name": "VQModel"}, IMAGES, "VQModel, not diffusers' AutoencoderKL"),
        ({"act_fn": "relu"}, IMAGES, "asks for relu"),
        ({"layers_per_block": 2}, IMAGES, "lacks 'encoder.down_blocks.0.resnets.1"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, config, images, message):
    with pytest.raises(UserError, match=message):
        StableDiffusionVAE(str(write_tiny_vae(tmp_path, **config))).encode(images)
