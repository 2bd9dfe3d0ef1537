"""A run knows its autoencoder and its base by hash, and those on the hub by revision too."""

import json
import shutil

import hub_stand_in
import huggingface_hub
import numpy as np
import pytest
import reference_run
import tiny
from released_runs import unpack
from tiny_vae import write_tiny_vae

import diffuse
from diffuse.cli.main import main
from diffuse.runs import checkpoints
from diffuse.utils import files


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(tiny.ROOT / "tests/fixtures/release_acf8ec6.zip", tmp_path)


def test_a_swapped_autoencoder_is_refused_and_a_moved_one_is_not(commands, capsys):
    assert main([*commands["latent"], "--workdir=run", "--stop_at=2"]) == 0
    before = diffuse.load("run").sample(2)
    shutil.move("vae", "moved")
    write_tiny_vae("vae", widths=(4, 4), seed=1)
    resume = ["train", "--resume=run"]
    for command in (resume, [*resume, "--eval_names=fid"], ["sample", "run", "--out=x.png"]):
        assert main(command) == 2
        assert "its hash is" in capsys.readouterr().err

    assert main([*resume, "--cfg.aux.codec=moved", "--stop_at=2"]) == 0
    np.testing.assert_array_equal(diffuse.load("run").sample(2), before)


def test_adapters_keep_the_commit_of_a_hub_model_with_its_own_autoencoder(
    commands, tmp_path, monkeypatch
):
    with hub_stand_in.as_the_hub(tmp_path, monkeypatch) as hub:
        repository = shutil.copytree("latent.export", hub.root / "owner/model")
        command = [*commands["lora"], "--cfg.aux.base=owner/model", "--workdir=run"]
        assert main([*command, "--stop_at=1"]) == 0
        before = diffuse.load("run").sample(2)
        base = json.loads((tmp_path / "run/model.json").read_text())["adapters"]["base"]
        assert base["source"] == "owner/model" and len(base["revision"]) == 40

        shutil.copy("dit.export/model.safetensors", repository)
        shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
        np.testing.assert_array_equal(diffuse.load("run").sample(2), before)
        assert main(["train", "--resume=run", "--stop_at=2"]) == 0


def test_a_finished_run_keeps_its_last_checkpoint_when_it_trains_on(tmp_path):
    run = reference_run.copy(tmp_path / "run")
    longer = "--cfg.num_train_steps=10", "--cfg.checkpointer.max_to_keep=1"
    assert reference_run.launch(run, *longer) == 0
    assert checkpoints.checkpoint_steps(files.absolute(run)) == [6, 10]
