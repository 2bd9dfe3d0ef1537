"""Files come from a local server that stands in for the hub, through the real client."""

import json
import pathlib
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_dinov2
import tiny_siglip
import tiny_t5
from safetensors.numpy import load_file, save_file
from tiny_vae import write_tiny_vae

from diffuse.errors import UserError
from diffuse.pretrained import hub
from diffuse.pretrained.dinov2 import PatchTokens
from diffuse.pretrained.features.siglip import Siglip
from diffuse.pretrained.text import t5
from diffuse.pretrained.vae import StableDiffusionVAE

NAME = "owner/model"
IMAGES = np.random.default_rng(0).integers(0, 256, (1, 28, 28, 3), np.uint8)
# How to write each family, and what it computes. An autoencoder's hash covers all its values.
FAMILIES = {
    "vae": (write_tiny_vae, lambda source: StableDiffusionVAE(source).pinned().sha256),
    "t5": (tiny_t5.write, lambda source: t5.open_encoder(source).encode(["a red circle"], 8)[0]),
    "dinov2": (tiny_dinov2.write, lambda source: PatchTokens(f"{source}@28")(IMAGES)),
    "siglip": (tiny_siglip.write, lambda source: Siglip(source, "--siglip").embed_images(IMAGES)),
}
each_family = pytest.mark.parametrize(("write", "result"), FAMILIES.values(), ids=FAMILIES)


def weights_in(folder):
    (path,) = pathlib.Path(folder).glob("*.safetensors")
    return path, load_file(path)


def cache_file_by_file(*names):
    """As `from_pretrained` does, which leaves no list of the repository's files."""
    for name in names:
        huggingface_hub.hf_hub_download(NAME, name)


def cache_as_a_snapshot(*names):
    huggingface_hub.snapshot_download(NAME, allow_patterns=list(names))


each_cache = pytest.mark.parametrize("cache", [cache_file_by_file, cache_as_a_snapshot])


def test_a_folder_under_home_is_used_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "dino").mkdir()
    assert hub.locate("~/dino", ["config.json"]) == tmp_path / "dino"
    with pytest.raises(UserError, match="There is no folder ~/other"):
        hub.locate("~/other", ["config.json"])


@each_family
@each_cache
def test_a_complete_cache_needs_no_request(stand_in, write, result, cache):
    folder = pathlib.Path(write(stand_in.root / NAME))
    cache(*(path.name for path in folder.iterdir()))
    stand_in.requests.clear()
    np.testing.assert_array_equal(result(NAME), result(str(folder)))
    assert stand_in.requests == []


@each_family
@each_cache
def test_a_cached_half_precision_does_not_hide_the_full_one(stand_in, write, result, cache):
    folder = pathlib.Path(write(stand_in.root / NAME))
    expected, (path, tensors) = result(str(folder)), weights_in(folder)
    half = path.with_suffix(".fp16.safetensors")
    save_file({name: x.astype("f2") for name, x in tensors.items()}, half)
    cache(half.name, *(path.name for path in folder.glob("*.json")))
    np.testing.assert_array_equal(result(NAME), expected)


@each_cache
def test_offline_half_precision_is_read_only_if_it_is_known_to_be_all(stand_in, cache):
    folder = write_tiny_vae(stand_in.root / NAME)
    half = weights_in(folder)[0].rename(folder / "diffusion_pytorch_model.fp16.safetensors")
    cache(half.name, "config.json")
    with stand_in.offline():
        if cache is cache_file_by_file:
            with pytest.raises(UserError, match="not wholly cached"):
                StableDiffusionVAE(NAME).pinned()
    expected = StableDiffusionVAE(NAME).pinned()
    with stand_in.offline():
        assert StableDiffusionVAE(NAME).pinned() == expected


@each_family
@each_cache
def test_a_missing_shard_is_fetched(stand_in, write, result, cache):
    folder = pathlib.Path(write(stand_in.root / NAME))
    expected, (path, tensors) = result(str(folder)), weights_in(folder)
    places = {name: f"shard-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    path.with_suffix(".safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    path.unlink()
    cache("shard-0.safetensors", *(path.name for path in folder.glob("*.json")))
    with stand_in.offline(), pytest.raises(UserError, match=f"hf download {NAME} --revision"):
        result(NAME)
    stand_in.fetched.clear()
    np.testing.assert_array_equal(result(NAME), expected)
    assert stand_in.fetched == [f"{NAME}/shard-1.safetensors"]
    (folder / "shard-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks shard-1\.safetensors"):
        result(str(folder))


def test_a_pattern_is_completed_from_the_repositorys_list(stand_in):
    tiny_t5.write(stand_in.root / NAME)
    cache_as_a_snapshot("config.json")
    found = hub.locate(NAME, ["*.json"])
    assert sorted(path.name for path in found.iterdir()) == ["config.json", "tokenizer.json"]


@each_family
@pytest.mark.parametrize("form", ["bin", "bfloat16", "bfloat16 bin"])
def test_other_formats_give_the_same_result(torch, stand_in, tmp_path, write, result, form):
    folder = pathlib.Path(write(stand_in.root / NAME))
    path, tensors = weights_in(folder)
    rounded = {name: x.astype(jnp.bfloat16) for name, x in tensors.items()}
    save_file({name: x.astype("f4") for name, x in rounded.items()}, path)
    expected = result(str(shutil.copytree(folder, tmp_path / "float32")))
    save_file(rounded, path)
    if "bin" in form:
        dtype = torch.bfloat16 if "bfloat16" in form else torch.float32
        state = {name: torch.tensor(x.astype("f4")).to(dtype) for name, x in rounded.items()}
        torch.save(
            state, folder / ("pytorch_model.bin" if path.stem == "model" else f"{path.stem}.bin")
        )
        path.unlink()
    np.testing.assert_array_equal(result(NAME), expected)


def test_only_one_format_is_downloaded(stand_in):
    folder = pathlib.Path(tiny_t5.write(stand_in.root / NAME))
    for name in ("pytorch_model.bin", "model.fp16.safetensors"):
        (folder / name).write_text("large")
    t5.open_encoder(NAME)
    names = "config.json", "model.safetensors", "tokenizer.json"
    assert sorted(stand_in.fetched) == [f"{NAME}/{name}" for name in names]


@each_family
@pytest.mark.parametrize(
    ("mark", "message"),
    [(".gated", "is gated. Ask for access at .* `hf auth login`"), (".private", "is private, run")],
)
def test_a_model_that_needs_a_token_says_so(stand_in, write, result, mark, message):
    (pathlib.Path(write(stand_in.root / NAME)) / mark).touch()
    with pytest.raises(UserError, match=message):
        result(NAME)


def test_another_family_is_refused_before_its_weights_are_fetched(stand_in):
    folder = pathlib.Path(tiny_siglip.write(stand_in.root / NAME))
    (folder / "config.json").write_text('{"model_type": "clip"}')
    for family in ("t5", "dinov2", "siglip"):
        with pytest.raises(UserError, match=r"'clip'|no config\.json of a DINOv2"):
            FAMILIES[family][1](NAME)
    assert all(name.endswith(".json") for name in stand_in.fetched)
