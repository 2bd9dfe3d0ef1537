import dataclasses
import json
import pickle
import shutil

import numpy as np
import pytest
import tiny_dinov2
import tiny_t5
from safetensors.numpy import load_file, save_file
from tiny_vae import write_tiny_vae

import diffuse
from diffuse import data
from diffuse.cli.main import main
from diffuse.data import latents
from diffuse.errors import UserError
from diffuse.models import serialising
from diffuse.models.autoencoders import open_codec
from diffuse.models.rae import RepresentationAutoencoder
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.pretrained.text.t5 import T5
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.runs import checkpoints
from diffuse.utils import files

NAME = "owner/model"
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
# How to write each family, describe it, and run it; and a setting that changes its results.
FAMILIES = {
    "vae": (
        write_tiny_vae,
        StableDiffusionVAE,
        lambda codec: codec.encode(IMAGES)[0],
        {"scaling_factor": 2.0},
    ),
    "dinov2": (
        tiny_dinov2.write,
        lambda source: PatchTokens(f"{source}@28"),
        lambda teacher: teacher(IMAGES),
        {"layer_norm_eps": 0.1},
    ),
    "t5": (
        tiny_t5.write,
        T5,
        lambda encoder: encoder.opened().encode(["a red circle"], 8)[0],
        {"layer_norm_epsilon": 0.1},
    ),
}
each_family = pytest.mark.parametrize(
    ("write", "kind", "result", "setting"), FAMILIES.values(), ids=FAMILIES
)


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def nudge(folder, name):
    """Changes one tensor as a little fine-tuning would."""
    (path,) = folder.glob("*.safetensors")
    tensors = load_file(path)
    save_file(tensors | {name: tensors[name] + np.float32(1e-4)}, path)


def reloaded(part):
    return pickle.loads(pickle.dumps(part))


@each_family
def test_other_weights_or_settings_in_the_folder_are_refused(
    tmp_path, write, kind, result, setting
):
    unpinned = kind(str(write(tmp_path)))
    part = unpinned.pinned()
    np.testing.assert_array_equal(result(reloaded(part)), result(unpinned))
    change(tmp_path / "config.json", _name_or_path="elsewhere", sample_size=9)
    assert reloaded(unpinned).pinned() == part and not part.revision
    for swap in (
        lambda: change(tmp_path / "config.json", **setting),
        lambda: write(tmp_path, seed=1),
    ):
        swap()
        with pytest.raises(UserError, match="that the model was made with: its hash is"):
            result(reloaded(part))
        assert np.isfinite(result(reloaded(unpinned))).all()


@each_family
def test_a_hub_model_keeps_its_revision(stand_in, write, kind, result, setting):
    write(stand_in.root / NAME)
    assert kind(NAME).pinned(download=False) == kind(NAME) and stand_in.requests == []
    part, expected = kind(NAME).pinned(), result(kind(NAME))
    assert part.revision == stand_in.commit(NAME) and kind(NAME).pinned(download=False) == part
    write(stand_in.root / NAME, seed=1)
    stand_in.use_cache("elsewhere")
    assert not np.allclose(result(kind(NAME)), expected)
    np.testing.assert_array_equal(result(reloaded(part)), expected)
    with pytest.raises(UserError, match="no longer has the revision b"):
        result(dataclasses.replace(part, revision="b" * 40))


def test_the_hashes_never_change(tmp_path):
    """Stored models hold them. T5's is that of the releases that knew no other."""
    found = {
        name: kind(str(write(tmp_path / name))).pinned()
        for name, (write, kind, *_) in FAMILIES.items()
    }
    hashes = [*(part.sha256 for part in found.values()), found["t5"].config_sha256]
    assert [value[:16] for value in hashes] == [
        "12f64c3b61a0abe3",
        "892e5c3caf00491d",
        "8fdafce81873a5b1",
        "e2d7bbcfae58941c",
    ]


def test_a_tokenizers_rules_are_pinned_and_an_earlier_pin_still_holds(tmp_path):
    part = T5(tiny_t5.write(tmp_path)).pinned()
    change(tmp_path / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(UserError, match=r"tokenizer\.json has changed"):
        part.opened()
    assert T5(part.source, sha256=part.sha256).opened().sha256 == part.sha256


def test_a_copy_has_the_pin_of_its_original(tmp_path):
    vae = StableDiffusionVAE(str(write_tiny_vae(tmp_path / "a")), scaling_factor=3.0).pinned()
    text = T5(tiny_t5.write(tmp_path / "b")).pinned()
    for name, part in {"vae": vae, "t5": text.opened()}.items():
        (tmp_path / name).mkdir()
        part.copy_to(files.absolute(tmp_path / name))
    assert StableDiffusionVAE(f"{tmp_path}/vae").pinned().sha256 == vae.sha256
    assert dataclasses.replace(T5(f"{tmp_path}/t5").pinned(), source=text.source) == text
    write_tiny_vae(tmp_path / "a", seed=1)
    with pytest.raises(UserError, match="is not the autoencoder"):
        reloaded(vae).copy_to(files.absolute(tmp_path / "vae"))


def test_a_codec_that_was_stored_with_no_pin_is_unpinned():
    stored = {"type": "stable_diffusion_vae", "source": NAME}
    assert serialising.build(stored) == StableDiffusionVAE(NAME)


def test_an_import_is_pinned_and_samples_latents_with_no_download(stand_in, references, tmp_path):
    flags = "--format=dit", "--num_heads=4"
    assert main(["import", f"{references}/dit_tiny.pt", f"{tmp_path}/plain", *flags]) == 0
    assert (
        main(["sample", f"{tmp_path}/plain", "--num=1", "--steps=2", f"--out={tmp_path}/x.npy"])
        == 0
    )
    codec = diffuse.load(tmp_path / "plain").description.codec
    assert (len(codec.sha256), len(codec.revision), stand_in.requests) == (64, 40, [])

    folder = write_tiny_vae(stand_in.root / NAME)
    for name, source in {"named": NAME, "bundled": folder}.items():
        out = tmp_path / name
        assert (
            main(["import", f"{references}/dit_tiny.pt", str(out), *flags, f"--codec={source}"])
            == 0
        )
        codec = diffuse.load(out).description.codec
        assert codec.sha256 == StableDiffusionVAE(str(folder)).pinned().sha256
        assert codec.revision == stand_in.commit(NAME) * (name == "named")
    write_tiny_vae(tmp_path / "bundled/codec", seed=1)
    with pytest.raises(UserError, match="is not the autoencoder"):
        diffuse.load(tmp_path / "bundled").description.codec.decode(np.zeros((1, 8, 8, 4)))


@pytest.fixture
def decoder(references, tmp_path):
    """An imported decoder of RAE, beside its DINOv2."""
    save_file({"var": np.ones((24, 4, 4), "f4")}, tmp_path / "stat.safetensors")
    flags = ["--format=rae_decoder", f"--statistics={tmp_path}/stat.safetensors", "--num_heads=4"]
    flags += [f"--encoder={tiny_dinov2.write(tmp_path / 'dino')}@56"]
    assert main(["import", f"{references}/rae/decoder.safetensors", f"{tmp_path}/rae", *flags]) == 0
    return tmp_path / "rae"


def test_both_halves_of_an_rae_are_pinned(decoder, stand_in, tmp_path):
    codec = open_codec(str(decoder)).pinned()
    tokens = codec.encode(IMAGES)[0]
    expected = codec.decode(tokens)
    (stand_in.root / NAME).mkdir(parents=True)
    codec.copy_to(files.absolute(stand_in.root / NAME))
    shared = RepresentationAutoencoder(NAME).pinned()
    assert (shared.sha256, shared.revision) == (codec.sha256, stand_in.commit(NAME))

    tiny_dinov2.write(tmp_path / "dino", seed=1)
    for part in (reloaded(codec), open_codec(str(decoder))):
        with pytest.raises(UserError, match="is not the DINOv2"):
            part.encode(IMAGES)
    for folder in (decoder, stand_in.root / NAME):
        nudge(folder, "statistics.mean")
    with pytest.raises(UserError, match="is not the decoder"):
        reloaded(codec).decode(tokens)
    stand_in.use_cache("elsewhere")
    shutil.rmtree(tmp_path / "dino")
    np.testing.assert_array_equal(reloaded(shared).decode(tokens), expected)


def test_an_rae_takes_only_images(decoder):
    with pytest.raises(UserError, match=r"is for images, and these examples have the shape \(9, 2"):
        open_codec(str(decoder)).latent_shape((9, 2))


def test_a_decoders_run_may_train_on(tmp_path):
    np.save(tmp_path / "images.npy", IMAGES.repeat(2, axis=0))
    fields = {"aux.data": tmp_path / "images.npy", "aux.image_size": 16, "aux.batch_size": 2}
    fields |= {"aux.encoder": f"{tiny_dinov2.write(tmp_path / 'dino')}@28", "num_train_steps": 9}
    fields |= {"model.network.width": 16, "model.network.depth": 1, "train_ds.hold_out": 1}
    run, tokens = tmp_path / "run", np.ones((1, 2, 2, tiny_dinov2.WIDTH), np.float32)
    flags = [f"--cfg.{name}={value}" for name, value in fields.items()]
    assert main(["train", "--cfg=rae_decoder", f"--workdir={run}", "--stop_at=2", *flags]) == 0
    codec = open_codec(str(run)).pinned()
    expected = codec.decode(tokens)
    assert main(["train", f"--resume={run}", "--stop_at=4"]) == 0
    assert not np.allclose(open_codec(str(run)).decode(tokens), expected)
    np.testing.assert_array_equal(reloaded(codec).decode(tokens), expected)
    shutil.rmtree(checkpoints.checkpoint_folder(files.absolute(run), 2))
    with pytest.raises(UserError, match="It was the checkpoint of step 2"):
        reloaded(codec).decode(tokens)


def prepared(tmp_path, source, name, *, is_pinned):
    codec = open_codec(str(source))
    description = serialising.describe(codec)
    description = latents.record(description, codec) if is_pinned else description
    np.save(tmp_path / "images.npy", IMAGES)
    images = data.open_dataset(f"{tmp_path}/images.npy")
    return data.prepare(images, tmp_path / name, codec=codec, codec_description=description).info


def check(info, source):
    codec = open_codec(str(source))
    latents.check_codec(info, serialising.describe(codec), codec)


def test_shards_notice_another_encoder_in_the_same_folder(tmp_path):
    folder = write_tiny_vae(tmp_path / "vae")
    old, new = (prepared(tmp_path, folder, str(pin), is_pinned=pin) for pin in (False, True))
    assert old.fingerprint == new.fingerprint
    # Their latents are unscaled, and owe nothing to the decoder.
    change(folder / "config.json", scaling_factor=2.0)
    nudge(folder, "decoder.conv_out.bias")
    for info in (old, new):
        check(info, folder)
    nudge(folder, "encoder.conv_out.bias")
    with pytest.raises(UserError, match="vae does not encode as it did"):
        check(new, folder)
    write_tiny_vae(folder, seed=1)
    with pytest.raises(UserError, match="vae does not encode as it did"):
        check(old, folder)


def test_shards_keep_a_hub_codecs_revision_and_need_no_download(stand_in, tmp_path):
    write_tiny_vae(stand_in.root / NAME)
    info, first = prepared(tmp_path, NAME, "shards", is_pinned=True), open_codec(NAME).pinned()
    write_tiny_vae(stand_in.root / NAME, seed=1)
    stand_in.use_cache("elsewhere")
    stand_in.requests.clear()
    codec = latents.as_prepared(info, StableDiffusionVAE(NAME))
    latents.check_codec(info, serialising.describe(codec), codec)
    assert codec == first and stand_in.requests == []
    open_codec(NAME).pinned()
    with pytest.raises(UserError, match="does not encode as it did"):
        check(info, NAME)
