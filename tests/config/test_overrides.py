"""Overrides reach the fields that use them, and mistakes are named."""

import json
import textwrap

import pytest

import diffuse
from diffuse.config import changes
from diffuse.config.overrides import Typed


def loaded(**overrides):
    overrides = {path.replace("__", "."): value for path, value in overrides.items()}
    return changes.as_json(diffuse.load_config("dit", overrides))


def test_an_aux_field_reaches_every_user():
    cfg = loaded(aux__checkpoint_every=7, num_train_steps=Typed("1e3"))
    assert cfg["checkpointer"]["save_interval_steps"] == cfg["evals"]["samples"]["every"] == 7
    assert json.dumps(cfg["schedules"]["learning_rate"]["steps"]) == "1000"


@pytest.mark.parametrize(
    ("path", "text", "value"),
    [
        ("data", "2024", "2024"),
        ("data", "my photos, 1.zip", "my photos, 1.zip"),
        ("image_size", "(8,12)", [8, 12]),
        ("guidance", "3", 3.0),
        ("image_size", "None", None),
    ],
)
def test_typed_text_is_read_as_its_field_needs(path, text, value):
    found = loaded(**{f"aux__{path}": Typed(text)})["aux"][path]
    assert (found, type(found)) == (value, type(value))


def test_a_pattern_sets_every_match():
    cfg = changes.as_json(diffuse.load_config("dit", {"**.width": 48}))
    assert cfg["model"]["network"]["width"] == 48


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"aux.batch_sise": 8}, "Did you mean 'batch_size'"),
        ({"**.widht": 8}, "Did you mean 'width'"),
        ({"modle.network.width": 8}, "Did you mean 'model'"),
        ({"model.network.width": Typed("abc")}, "is a number"),
        ({"seed.x": 1}, "seed has no fields"),
    ],
)
def test_a_field_that_nothing_reads_is_refused(overrides, message):
    with pytest.raises(diffuse.UserError, match=message):
        diffuse.load_config("dit", overrides)


@pytest.mark.parametrize(
    ("spec", "folder"),
    [
        ("dit", "runs/dit"),
        ("configs/meanflow.py", "runs/meanflow"),
        ("imagenet/dit:B/4", "runs/imagenet/dit-B_4"),
    ],
)
def test_the_run_folder_follows_the_configs_own_name(spec, folder):
    assert diffuse.load_config(spec).workdir == folder


def test_an_error_in_a_config_shows_the_users_line(tmp_path):
    source = """\
        from diffuse import load_config
        def get_config():
            cfg = load_config("dit")
            cfg.seed = 1 // 0
        """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    with pytest.raises(diffuse.UserError, match=r"mine.py:4: ZeroDivision.*\n +cfg.seed = 1 // 0"):
        diffuse.load_config(tmp_path / "mine.py")
