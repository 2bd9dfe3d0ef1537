import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import markdown_it
import numpy as np
import pytest
import tiny_t5
from hub_stand_in import serving
from official_checkpoints import import_micro_model
from tiny_vae import write_tiny_vae

import diffuse
from diffuse import pixels
from diffuse.cli.main import main
from diffuse.conditions import Text
from diffuse.diffusion import Process
from diffuse.models import export
from diffuse.models.description import Description
from diffuse.nn import DiT
from diffuse.pretrained.vae import StableDiffusionVAE

SETTINGS = {"num": 2, "solver": "euler", "steps": 1}


@pytest.fixture(scope="module")
def latent_model(tmp_path_factory):
    """A model whose autoencoder's own folder is gone, and the images that it should draw."""
    root = tmp_path_factory.mktemp("export")
    vae = write_tiny_vae(root / "vae")
    folder = import_micro_model(root / "model", f"--codec={vae}", channels=4)
    model = diffuse.load(folder)
    (batch,) = model.batches(2, sampler=model.sampler(solver="euler", steps=1))
    expected = pixels.to_bytes(StableDiffusionVAE(str(vae)).decode(batch.x))
    assert expected.shape == (2, *model.description.image_shape) == (2, 8, 8, 3)
    shutil.rmtree(vae)
    return folder, expected


def test_an_export_carries_all_that_it_needs(latent_model, tmp_path):
    folder, expected = latent_model
    assert main(["export", str(folder), str(tmp_path / "export")]) == 0
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    np.testing.assert_array_equal(diffuse.load(moved).sample(**SETTINGS), expected)
    assert sorted(os.listdir(moved)) == ["README.md", "codec", "model.json", "model.safetensors"]
    for name in ("README.md", "model.json"):
        assert str(folder.parent) not in (moved / name).read_text()


def test_an_export_carries_a_local_text_encoder(tmp_path):
    text = Text(encoder=tiny_t5.write(tmp_path / "t5"), width=tiny_t5.WIDTH)
    network = DiT(width=4, depth=1, heads=1)
    description = Description(network, Process(), (2, 2, 1), conditions=(text,))
    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    export.write(diffuse.Model(description, params), tmp_path / "export", {})
    expected = text.opened().encode(["a red circle"], 8)
    shutil.rmtree(tmp_path / "t5")
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    (loaded,) = diffuse.load(moved).description.conditions
    np.testing.assert_array_equal(loaded.opened().encode(["a red circle"], 8), expected)
    card = (moved / "README.md").read_text()
    assert "--prompt=" in card and "| Text encoder | ./text_encoder |" in card
    assert str(tmp_path) not in card + (moved / "model.json").read_text()


def test_an_export_overwrites_nothing(latent_model, tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert main(["export", str(latent_model[0]), str(tmp_path)]) == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert (tmp_path / "README.md").read_text() == "mine"


def test_class_names_stay_text_in_the_card(latent_model, tmp_path):
    names = ("<script>a</script> | {b}", "![c](https://example.org) `d`\n# e", "_f_ **g** h_i 猫")
    model = diffuse.load(latent_model[0])
    renamed = diffuse.Model(dataclasses.replace(model.description, class_names=names), model.params)
    export.write(renamed, tmp_path / "export", {})
    card = (tmp_path / "export/README.md").read_text()
    tokens = markdown_it.MarkdownIt().enable("table").parse(card)
    (cell,) = (token for token in tokens if token.content.startswith("3 ("))
    assert [(part.type, part.content) for part in cell.children] == [
        ("text", f"3 ({', '.join(names)})")
    ]
    assert diffuse.load(tmp_path / "export").class_names == names


def test_outside_code_is_imported_only_when_allowed(latent_model, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(latent_model[0], tmp_path / "model")
    record = json.loads((folder / "model.json").read_text())
    record["process"]["path"] = {"type": "my_own_path:Mine"}
    (folder / "model.json").write_text(json.dumps(record))
    (tmp_path / "my_own_path.py").write_text(
        "from diffuse.diffusion.paths import LinearPath\nclass Mine(LinearPath): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    arguments = ["export", str(folder), str(tmp_path / "export")]
    assert main(arguments) == 2
    assert "--allow_imports" in capsys.readouterr().err and "my_own_path" not in sys.modules
    assert main([*arguments, "--allow_imports"]) == 0


@pytest.mark.end_to_end
def test_models_and_autoencoders_come_from_a_hub(latent_model, tmp_path):
    folder, expected = latent_model
    owner = tmp_path / "served/owner"
    shutil.copytree(folder, owner / "bundled")
    shutil.copytree(folder / "codec", owner / "pipeline/vae")
    (owner / "pipeline/unet").mkdir()
    (owner / "pipeline/unet/diffusion_pytorch_model.safetensors").write_text("large")
    named = shutil.copytree(folder, owner / "named", ignore=shutil.ignore_patterns("codec"))
    (named / "model.json").write_text(
        (folder / "model.json").read_text().replace("./codec", "owner/pipeline")
    )
    script = """
from diffuse.cli.main import main
for name, status in ("bundled", 0), ("named", 0), ("absent", 2):
    flags = f"--out={name}.npz --num=2 --solver=euler --steps=1".split()
    assert main(["sample", f"owner/{name}", *flags]) == status
"""
    with serving(tmp_path / "served") as (address, fetched):
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("HF_")
        } | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
        subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
    for name in ("bundled", "named"):
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npz")["arr_0"], expected, atol=1)
    assert not [name for name in fetched if "unet" in name]
