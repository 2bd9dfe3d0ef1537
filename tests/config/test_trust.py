"""A run from someone else runs none of their code without `--allow_imports`."""

import json
import shutil

import pytest
import reference_run
import tiny

import diffuse
from diffuse.cli.main import main
from diffuse.config import changes, run_config
from diffuse.config.config_files import shipped_names


def plant(folder, names, witness):
    for name in names:
        (folder / "modules" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "modules" / name).write_text(f"open({str(witness)!r}, 'w').close()\n")
    (folder / "modules/copies.json").write_text(json.dumps({"format_version": 1, "files": names}))


def test_every_shipped_config_is_made_of_building_blocks():
    for name in shipped_names("configs"):
        assert run_config.foreign_code(changes.as_json(diffuse.load_config(name))) == [], name


@pytest.mark.parametrize(
    "node",
    [
        {"__qualname__": "os:getcwd"},
        {"__qualname__": "diffuse.utils.files:os.getcwd"},
        {"__const__": "diffuse.runs.record.subprocess.run"},
        {"__qualname__": "diffuse.utils.files:write_text"},
        {"__qualname__": "diffuse:load_config"},
        {"__qualname__": "diffuse.training:Trainer.train"},
        {"__qualname__": "kauldron.konfig:resolve"},
        {"__qualname__": "numpy:load"},
        {"__const__": "diffuse.__main__:main"},
        {"__qualname__": "diffuse.tasks:StoredModel", "source": "x", "allow_imports": True},
        {"__qualname__": "diffuse.training:description_of", "0": "x", "1": "network", "2": True},
    ],
    ids=lambda node: next(iter(node.values())),
)
def test_a_name_is_judged_by_what_it_leads_to(node):
    assert len(run_config.foreign_code({"aux": {"more": [node]}})) == 1


def test_resuming_imports_no_copy_and_calls_nothing_that_is_not_trusted(tmp_path, capsys):
    run, witness = reference_run.copy(tmp_path / "run"), tmp_path / "ran"
    plant(run, ["diffuse/__init__.py", "sklearn.py", "helper.py"], witness)
    assert main(["train", f"--resume={run}", "--eval_names=fid"]) == 0

    config = json.loads((run / "config.json").read_text())
    config["aux"]["note"] = {"__qualname__": "diffuse.utils.files:os.mkdir", "0": str(witness)}
    (run / "config.json").write_text(json.dumps(config))
    assert main(["train", f"--resume={run}", "--eval_names=fid"]) == 2
    assert "pass --allow_imports" in capsys.readouterr().err
    assert not witness.exists()


def test_training_adapters_from_python_runs_nothing_of_the_base(tmp_path):
    base, witness = shutil.copytree(reference_run.folder(), tmp_path / "base"), tmp_path / "ran"
    plant(base, ["diffuse/__init__.py"], witness)
    overrides = {"aux.base": base, "num_train_steps": 1, "evals": {}}
    model = diffuse.train("lora", workdir=tmp_path / "run", overrides=overrides)
    assert model.description == diffuse.load(tmp_path / "run", allow_imports=True).description
    assert model.description.objective == tiny.trainer(tmp_path / "other").model.objective
    assert not witness.exists()
