"""Which examples a config trains on, and at what size, when the user has not said."""

import dataclasses
import pathlib
import runpy
import shutil

import numpy as np
import pytest
import tiny
from released_runs import unpack

import diffuse
from diffuse import training
from diffuse.cli.main import main
from diffuse.config.resolving import resolve
from diffuse.training import pipeline

RANDOM = np.random.default_rng(0)


@pytest.fixture
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(tiny.ROOT / "tests/fixtures/release_acf8ec6.zip", tmp_path)


def data_of(config, **overrides):
    paths = {name.replace("__", "."): value for name, value in overrides.items()}
    return resolve(diffuse.load_config(config, {"workdir": "new", **paths})).train_ds


def labels_in(dataset):
    return dataset.read(range(len(dataset)), fields=["label"])["label"]


@pytest.mark.parametrize("period", [2, 5, 10])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_hold_out_and_a_limit_take_from_every_class(tmp_path, period, is_sorted):
    labels = np.arange(1000) % period
    labels = np.sort(labels) if is_sorted else labels
    np.savez(tmp_path / "x.npz", images=np.zeros((1000, 4, 4, 1), np.uint8), labels=labels)
    images = training.Images(source=str(tmp_path / "x.npz"), batch_size=1, hold_out=None)
    limited = dataclasses.replace(images, hold_out=0, limit=100).dataset
    for tenth in (images.held_out, limited):
        counts = np.bincount(labels_in(tenth), minlength=period) * period / 100
        assert 0.3 <= counts.min() <= counts.max() <= 2
    assert len(images.dataset) == 900


@pytest.mark.parametrize("config", ["paired", "superres", "inpaint", "photos", "dit", "jit"])
def test_floats_keep_their_size_and_are_not_mirrored_unless_asked(tmp_path, config):
    values = RANDOM.normal(size=(20, 16, 16, 2)).astype("f")
    np.savez(tmp_path / "x.npz", images=values, sources=-values)
    given = {"aux__data": tmp_path / "x.npz", "train_ds__floats": True}
    data = data_of(config, **given)
    assert data.info.image_shape == (16, 16, 2) and not data.flips
    request = data_of(config, **given, aux__image_size=32, train_ds__flip=True)
    assert request.info.image_shape == (32, 32, 2) and request.flips


@pytest.mark.parametrize("config", ["finetune:photos", "lora"])
def test_a_base_decides_the_size_and_the_flips(released, config):
    values = RANDOM.normal(size=(20, 16, 16, 2)).astype("f")
    np.savez("large.npz", images=values, vectors=values[:, 0, 0])
    floats = data_of(config, aux__base="fields.export", aux__data="large.npz")
    assert floats.info.image_shape == (16, 16, 2) and not floats.flips
    assert not data_of(config, aux__base="text.export", aux__data="images.npz").flips
    photos = data_of(config, aux__base="dit.export", aux__data="synthetic:16x16x3:2")
    assert photos.info.image_shape == (8, 8, 3) and photos.flips == (config != "lora")


def test_a_student_trains_on_its_teachers_examples_from_any_folder(released, tmp_path, monkeypatch):
    (tmp_path / "dim.py").write_text("def darken(x, random): return x | {'image': x['image'] // 2}")
    monkeypatch.syspath_prepend(tmp_path)
    chosen = {
        "train_ds.hold_out": 7,
        "train_ds.flip": True,
        "train_ds.transform": {"__const__": "dim:darken"},
    }
    chosen |= {"aux.data": "images.npz", "evals": {}, "num_train_steps": 1}
    teacher = tiny.trainer(tmp_path / "teacher", chosen)
    teacher.train()

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    np.savez("images.npz", images=np.zeros((40, 8, 8, 3), np.uint8))
    base = {"aux__base": tmp_path / "teacher", "aux__batch_size": 8}
    with pytest.raises(diffuse.UserError, match="transform of its own"):
        data_of("distill", **base)
    student = data_of("distill", **base, aux__allow_imports=True)
    student.check()
    np.testing.assert_equal(next(iter(student)), next(iter(teacher.train_ds)))

    stored = dict(np.load(tmp_path / "images.npz"))
    np.savez(tmp_path / "images.npz", **stored | {"images": 255 - stored["images"]})
    with pytest.raises(diffuse.UserError, match="not the data that the base was trained on"):
        data_of("distill", **base, aux__allow_imports=True).check()


def test_a_student_of_an_earlier_release_s_run_leaves_out_what_that_held_out(released):
    student = data_of("distill", aux__base="paired")
    student.check()
    held_out = student.held_out.read(range(4))["image"]
    np.testing.assert_array_equal(held_out, np.load("images.npz")["images"][::10])


def test_a_student_takes_every_setting_of_the_data():
    listed = runpy.run_path(str(tiny.ROOT / "configs/distill.py"))["AS_THE_TEACHERS"]
    assert set(listed) == {*pipeline.SETTINGS, "source", "fingerprint", "transform"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cfg=distill", "--cfg.aux.base=dit.export"], "--cfg.aux.data=PATH"),
        (["--cfg=distill", "--cfg.aux.base=distill"], "distilling it again has no meaning"),
        (["--cfg=lora", "--cfg.aux.base=distill"], "adapters on it has no meaning"),
        (["--cfg=finetune", "--cfg.aux.base=distill"], "fine-tuning it has no meaning"),
    ],
)
def test_what_has_no_meaning_for_a_base_is_refused(released, flags, message, capsys):
    assert main(["train", *flags, "--dry_run"]) == 2
    assert message in capsys.readouterr().err


def test_a_fine_tune_does_not_go_on_from_another_base(released, capsys):
    command = ["train", *tiny.flags("tuned")[1:7], "--cfg=finetune", "--workdir=tuned"]
    command += ["--cfg.aux.base=dit_v1", "--cfg.aux.data=images.npz", "--cfg.evals={}"]
    assert main([*command, "--stop_at=1"]) == 0
    shutil.rmtree("dit_v1")
    shutil.copytree("photos", "dit_v1")
    for again in (command, ["train", "--resume=tuned"]):
        assert main(again) == 2
        assert "was trained with another base" in capsys.readouterr().err


def test_a_run_within_its_data_does_not_train_on_its_own_pictures(released):
    shutil.copytree("dit", "table/runs/dit")
    pathlib.Path("table/runs/dit/samples").mkdir(exist_ok=True)
    shutil.copy("table/0.png", "table/runs/dit/samples/2.png")
    assert len(data_of("dit", aux__data="table", train_ds__split="all").dataset) == 20
    assert main(["train", "--cfg=dit", "--cfg.aux.data=table", "--workdir=table", "--dry_run"]) == 2


def test_held_out_images_with_no_labels_get_the_null_class(released):
    for row, folder in enumerate(["train/cat", "train/dog", "val", "val"]):
        pathlib.Path("pets", folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(f"table/{row}.png", f"pets/{folder}")
    trainer = resolve(diffuse.load_config("inpaint", {"aux.data": "pets", "workdir": "new"}))
    assert trainer.evals["samples"].request.classes_at(np.arange(2)).tolist() == [2, 2]


@pytest.mark.parametrize("command", [["likelihood"], ["edit", "--strength=0.5", "--out=x.png"]])
def test_a_student_is_not_taken_for_a_denoiser(released, command, capsys):
    assert main(["export", "distill", "student"]) == 0
    assert main([*command[:1], "student", "source.npy", *command[1:]]) == 2
    assert "This model was distilled" in capsys.readouterr().err


def test_vector_columns_are_stored_and_matched_by_name(released):
    rows = [f"{row}.png,{row % 3},{100 + row}" for row in range(20)]
    pathlib.Path("table/metadata.csv").write_text("\n".join(["file_name,mass,spin", *rows]))
    given = {"aux__data": "table", "train_ds__vector_columns": ("mass", "spin")}
    (vector,) = data_of("fields", **given).model_conditions
    assert vector.columns == ("mass", "spin") and vector.mean[1] > 100
