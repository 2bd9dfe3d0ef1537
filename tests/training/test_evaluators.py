"""An evaluator gives no score to what is not a number, and no stored score to what has changed."""

import importlib
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest
import tiny
from kauldron import konfig
from PIL import Image
from released_runs import unpack

import diffuse
from diffuse import pictures, pixels, training
from diffuse.cli.main import main
from diffuse.runs import metrics
from diffuse.utils import files

FIXTURE = tiny.ROOT / "tests/fixtures/release_7ca1773.zip"
STEP = 6


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    trainer = tiny.trainer(tmp_path_factory.mktemp("run"), {"train_ds.hold_out": 50})
    return trainer, trainer.train()[0]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The first release's paused runs, and the commands that made them."""
    monkeypatch.chdir(tmp_path)
    return unpack(FIXTURE, tmp_path)


def attached(trainer, evaluator, name):
    return trainer.replace(evals={name: evaluator}).evals[name]


def write_images(path, seed):
    np.savez(path, np.random.default_rng(seed).integers(256, size=(12, 8, 8, 1), dtype=np.uint8))


def test_a_row_names_its_split_and_gives_what_real_images_score(trained, capsys):
    trainer, state = trained
    row = trainer.evals["fid"].evaluate(state, STEP)
    assert 0 < row["fd_pixels_2_real"] < row["fd_pixels_2"] / 3
    assert f"fd_pixels_2_real {row['fd_pixels_2_real']:.5g}" in (out := capsys.readouterr().out)
    assert "split train, floor 32 unused images against the same reference" in out
    for changes, split, floor in [
        ({"num_real": None}, "train", "32 held_out images"),
        ({"held_out": True}, "held_out", "32 train images"),
    ]:
        notes = trainer.evals["fid"].replace(**changes).measure(state, STEP).notes
        assert notes["split"] == split and notes["floor"].startswith(floor)


def test_a_grid_carries_class_names_only_when_asked(trained):
    trainer, state = trained
    plain = trainer.evals["samples"]
    model = plain.model(state, STEP)
    images = np.concatenate(list(plain.images(model)))
    np.testing.assert_array_equal(plain.measure(state, STEP).picture, pixels.grid(images, 10))
    named = plain.replace(show_classes=True)
    tiles = pictures.with_class_names(images, np.arange(60) % 10, model.class_names)
    np.testing.assert_array_equal(named.measure(state, STEP).picture, pixels.grid(tiles, 10))
    assert "show_classes" not in plain.settings() and named.recorded(STEP) is None


@pytest.mark.parametrize("name", ["fid", "samples", "memorisation"])
def test_samples_that_are_nan_end_the_command(trained, capsys, name):
    run = trained[0].workdir
    before = metrics.read(run)
    flags = ["--cfg.train_ds.hold_out=50", "--cfg.aux.guidance=1e39", f"--eval_names={name}"]
    assert tiny.launch(run, *flags) == 2
    assert "NaN" in capsys.readouterr().err and metrics.read(run) == before


@pytest.mark.parametrize(
    ("run", "evaluator"),
    [
        ("dit", training.HeldOutLoss(num_examples=2, noise_levels=(1.0,))),
        ("rae_decoder", training.Reconstructions()),
        ("isa", training.Segmentation(num_examples=2)),
        ("detcon", training.NearestNeighbours(num_train=16, num_test=4)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_weights_that_are_nan_get_no_score(released, run, evaluator):
    stored = json.loads(pathlib.Path(run, "config.json").read_text())
    cfg = konfig.ConfigDict(stored)
    cfg.train_ds.hold_out = 2
    trainer = konfig.resolve(cfg)
    state = jax.tree.map(lambda x: np.full(x.shape, np.nan, np.float32), trainer.state_shapes)
    with pytest.raises(diffuse.UserError, match="NaN or infinity"):
        attached(trainer, evaluator, "nan").evaluate(state, 2)
    assert all(row["collection"] != "nan" for row in metrics.read(trainer.workdir))


@pytest.mark.parametrize("kind", ["images", "statistics", "memorisation"])
def test_new_content_at_the_same_path_gets_a_new_score(trained, tmp_path, kind):
    trainer, state = trained
    images, saved = tmp_path / "images.npz", tmp_path / "saved.npz"
    base = trainer.evals["memorisation" if kind == "memorisation" else "fid"]

    def evaluator(seed):
        write_images(images, seed)
        assert main(["score", str(images), "--features=pixels@2", f"--save={saved}"]) == 0
        return base.replace(real=str(saved if kind == "statistics" else images), num_samples=32)

    first = evaluator(0).evaluate(state, STEP)
    assert evaluator(0).recorded(STEP)["fingerprints"] == first["fingerprints"]
    assert evaluator(1).recorded(STEP) is None
    second = evaluator(1).evaluate(state, STEP)
    assert kind == "memorisation" or second["fd_pixels_2"] != first["fd_pixels_2"]
    assert evaluator(1).recorded(STEP) and not evaluator(0).recorded(STEP)


def test_changed_validation_images_get_a_new_held_out_loss(trained, tmp_path):
    def loss(level):
        for split in ("train", "val"):
            for label in range(10):
                (folder := tmp_path / "data" / split / str(label)).mkdir(
                    parents=True, exist_ok=True
                )
                Image.new("L", (8, 8), level * (split == "val")).save(folder / "0.png")
        trainer = tiny.trainer(tmp_path, {"aux.data": str(tmp_path / "data")})
        evaluator = attached(trainer, training.HeldOutLoss(noise_levels=(1.0,)), "loss")
        return evaluator.evaluate(trained[1], STEP)["held_out_loss"]

    assert loss(120) < loss(250)


def test_a_guide_that_trained_on_gets_a_new_score(trained, tmp_path):
    trainer, state = trained
    shutil.copytree(trainer.workdir, guide := tmp_path / "guide")
    evaluator = trainer.evals["fid"].replace(guide=str(guide))
    newest = max((guide / "checkpoints").glob(f"*{STEP}"))
    newest.rename(tmp_path / "later")
    evaluator.evaluate(state, STEP)
    assert evaluator.recorded(STEP)
    (tmp_path / "later").rename(newest)
    assert evaluator.recorded(STEP) is None
    shutil.rmtree(guide)
    assert evaluator.recorded(STEP)


def test_other_feature_weights_at_the_same_path_get_a_new_score(trained, released):
    trainer, state = trained

    def evaluator():
        return trainer.evals["fid"].replace(features="dino@28", num_real=32)

    evaluator().evaluate(state, STEP)
    assert evaluator().recorded(STEP)
    path = pathlib.Path("dino/model.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + np.float32(0.123).tobytes())
    assert evaluator().recorded(STEP) is None


def test_an_edited_evaluator_measures_again(trained, tmp_path, monkeypatch, capsys):
    trainer, state = trained
    monkeypatch.syspath_prepend(tmp_path)

    def evaluator(value):
        (tmp_path / "own_evaluator.py").write_text(
            "from diffuse import training\n"
            "class Own(training.Evaluator):\n"
            f"    def measure(self, state, step): return training.Result({{'x': {value}}})\n"
        )
        module = importlib.reload(importlib.import_module("own_evaluator"))
        return attached(trainer, module.Own(), "own")

    assert evaluator("1").evaluate(state, STEP)["x"] == 1
    assert evaluator("(1)").recorded(STEP)
    assert evaluator("1 + 1").evaluate(state, STEP)["x"] == 2
    evaluator("float('nan')").evaluate(state, STEP)
    assert "gave NaN or infinity for x" in capsys.readouterr().err


def test_other_weights_in_the_run_that_is_scored_get_a_new_score(released):
    def scored(point):
        shutil.rmtree("source", ignore_errors=True)
        shutil.copytree(point, "source")
        flags = ["--from_run=source", "--workdir=scores", "--eval_names=fid"]
        assert main([*released["dit"][:-1], *flags]) == 0
        return tiny.last_scalars(files.absolute("scores"))["fd_pixels_2"]

    first, second = sorted(path.parent for path in pathlib.Path("sweep").glob("*/model.json"))
    assert scored(first) != scored(second)


def test_the_first_releases_rows_are_found(released):
    point = min(pathlib.Path("sweep").glob("*/metrics.jsonl"))
    before = point.read_text()
    assert main([*released["dit"][:-1], f"--workdir={point.parent}", "--eval_names=fid"]) == 0
    assert '"fd_pixels_2"' in before == point.read_text()
