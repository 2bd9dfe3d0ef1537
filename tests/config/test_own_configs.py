"""Configs that users write, copy and come back to."""

import json
import shutil
import textwrap

import pytest
import tiny
from kauldron import konfig

import diffuse
from diffuse import migrations
from diffuse.config import changes, links
from diffuse.config.config_files import shipped_names
from diffuse.config.resolving import resolve
from diffuse.config.run_config import stored_config


def written(folder, *lines):
    body = "\n    ".join(["cfg = load_config('dit')", *lines, "return cfg"])
    text = f"from diffuse import load_config\ndef get_config():\n    {body}\n"
    (folder / "mine.py").write_text(textwrap.dedent(text))
    return diffuse.load_config(folder / "mine.py")


def test_a_copied_config_builds_on_the_copy_of_its_parent(tmp_path, capsys):
    copy = shutil.copytree(tiny.ROOT / "configs", tmp_path / "copied")
    base = copy / "base.py"
    base.write_text(base.read_text().replace("cfg.seed = 0", "cfg.seed = 5"))
    for name in ("flow", "cifar10/edm", "finetune"):
        assert diffuse.load_config(copy / f"{name}.py").seed == 5
    assert f"note: flow.py builds on {base}" in capsys.readouterr().err
    assert diffuse.load_config("flow").seed == 0 and not capsys.readouterr().err


def test_a_config_may_have_the_name_of_the_one_that_it_builds_on(tmp_path):
    written(tmp_path, "cfg.seed = 3")
    assert diffuse.load_config((tmp_path / "mine.py").rename(tmp_path / "dit.py")).seed == 3


def test_a_field_takes_another_type_than_it_had(tmp_path):
    cfg = written(tmp_path, "cfg.aux.image_size = (32, 48)")
    assert resolve(cfg).model.image_shape == (32, 48, 1)
    cfg.aux.image_size = 8
    assert resolve(cfg).model.image_shape == (8, 8, 1)


def test_a_mistyped_top_level_field_gets_the_nearest_name(tmp_path):
    with pytest.raises(
        diffuse.UserError, match=r"cfg.num_train_step. Did you mean 'num_train_steps'"
    ):
        resolve(written(tmp_path, "cfg.num_train_step = 5"))
    with pytest.raises(diffuse.UserError, match="has no model"):
        resolve(diffuse.load_config("base"))


def test_an_aux_field_that_nothing_reads_is_named(tmp_path, capsys):
    with pytest.raises(diffuse.UserError, match=r"aux\.lr\. Did you mean 'learning_rate'"):
        links.check_all_are_read(written(tmp_path, "cfg.aux.lr = 1e-4"), ())
    fixed_solver = written(tmp_path, "cfg.model.sampler = {'solver': 'euler'}")
    with pytest.raises(diffuse.UserError, match=r"aux\.solver, so setting it would change nothing"):
        links.check_all_are_read(fixed_solver, ["aux.solver"])
    capsys.readouterr()
    for name in shipped_names("configs"):
        links.check_all_are_read(diffuse.load_config(name), ())
    assert not capsys.readouterr().err


def test_defaults_positions_and_import_paths_are_no_change():
    import diffuse.training  # Only what is imported is looked up.

    then = changes.as_json(diffuse.load_config("dit"))
    now = json.loads(json.dumps(then))
    now["model"]["network"] |= {"__qualname__": "diffuse.nn.dit:DiT", "qk_norm": False}
    now["model"]["process"]["clock"] = {"__qualname__": "diffuse.diffusion:LinearClock", "0": 1e3}
    now["evals"]["fid"]["__qualname__"] = "diffuse.training.sample_evaluators:Scores"
    del now["model"]["process"]["path"]
    now = migrations.config(now)
    assert changes.differences(then, now) == []

    now["model"]["network"]["qk_norm"] = True
    now["model"]["process"]["clock"] = {"__qualname__": "diffuse.diffusion:LogNoiseClock"}
    found = {change.path: change.old for change in changes.differences(then, now)}
    assert found == {
        "model.network.qk_norm": False,
        "model.process.clock": "diffuse.diffusion:LinearClock",
    }


def store(folder, name, with_links=True):
    cfg = diffuse.load_config(name, {"workdir": str(folder)})
    (folder / "config.json").write_text(cfg.to_json())
    found = {"links": links.find(cfg)} if with_links else {}
    (folder / "run.json").write_text(json.dumps({"format_version": 1, **found}))


def test_a_stored_config_follows_overrides_as_its_file_would(tmp_path):
    store(tmp_path, "dit")
    overrides = {"num_train_steps": 7, "aux.batch_size": 4, "aux.guidance": 5.0, "aux.data": "x"}
    expected = diffuse.load_config("dit", overrides | {"workdir": str(tmp_path)})
    stored = stored_config(tmp_path, overrides)
    assert changes.differences(changes.as_json(stored), changes.as_json(expected)) == []


@pytest.mark.parametrize(("name", "with_links"), [("dit", False), ("imagenet/detcon", True)])
def test_a_stored_config_refuses_an_override_that_it_could_not_follow(tmp_path, name, with_links):
    store(tmp_path, name, with_links)
    with pytest.raises(diffuse.UserError, match=r"--cfg.train_ds.batch_size"):
        stored_config(tmp_path, {"aux.batch_size": 4})
    if with_links:  # Its warm-up is a part of its length.
        with pytest.raises(diffuse.UserError, match="computed from the run's length"):
            stored_config(tmp_path, {"num_train_steps": 7})
    longer = stored_config(tmp_path, {"num_train_steps": 7}, accept_changes=with_links)
    schedule = longer.schedules["learning_rate"]
    assert (schedule.get("steps") or schedule.decay_steps) == 7


def test_every_way_of_reading_a_field_is_seen_and_the_config_stays_as_it_was():
    cfg = konfig.ConfigDict({"num_train_steps": 8, "aux": dict.fromkeys("abcde", 1)})
    cfg.by_root, cfg.by_owner, cfg.shared = cfg.ref.aux.a, cfg.aux.ref.b, cfg.aux.get_ref("c")
    cfg.by_closure = konfig.ref_fn(lambda: 2 * cfg.aux.d)()
    cfg.warm_up = konfig.ref_fn(lambda steps: steps // 4, cfg.ref.num_train_steps)
    before = cfg.to_json()
    copies = {"aux.a": [("by_root",)], "aux.b": [("by_owner",)], "aux.c": [("shared",)]}
    assert links.find(cfg) == copies | {"aux.e": []}
    assert cfg.to_json() == before
