"""The launcher, from the command line to what the run folder holds."""

import json
import os
import pty
import shutil
import subprocess

import numpy as np
import PIL.Image
import pytest
import tiny

import diffuse
from diffuse.cli.main import main
from diffuse.runs import checkpoints, metrics
from diffuse.utils import files

pytestmark = pytest.mark.end_to_end


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run made by a process of its own, on a terminal, into a relative folder."""
    home = tmp_path_factory.mktemp("launched")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        tiny.command("run"), cwd=home, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal:
            try:
                while chunk := terminal.read(4096):
                    shown += chunk
            except OSError:
                pass  # Linux ends a terminal's output with an error.
    assert process.returncode == 0, shown.decode()
    return home / "run", shown.decode()


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def rows(run, collection):
    return [row for row in metrics.read(run) if row["collection"] == collection]


def test_the_terminal_shows_the_plan_the_progress_and_what_next(trained):
    _, shown = trained
    for text in ("parameters", "10,000 images of 8×8×1", "6/6  loss", "--eval_names=fid"):
        assert text in shown
    assert "run/samples/000000006.png" in shown
    assert shown.count("\n") < 20


def test_exactly_the_updates_asked_for_are_logged_and_saved(run):
    assert [row["step"] for row in rows(run, "train")] == [1, 2, 4, 6]
    assert checkpoints.checkpoint_steps(run) == [4, 6]
    assert json.loads((run / "config.json").read_text())["aux"]["image_size"] == 8
    record = json.loads((run / "run.json").read_text())
    assert record["devices"] == ["cpu"] and "--cfg.num_train_steps=6" in record["command"]


def test_a_complete_run_says_so_and_changes_nothing(run, capfd):
    before = metrics.read(run)
    assert tiny.launch(run) == 0
    assert "complete" in capfd.readouterr().err
    assert metrics.read(run) == before


def test_a_paused_run_resumes_to_the_same_weights(run, tmp_path):
    assert tiny.launch(tmp_path / "paused", "--stop_at=3") == 0
    assert checkpoints.saved_step(tmp_path / "paused") == 3
    assert tiny.launch(tmp_path / "paused") == 0
    found, wanted = (diffuse.load(folder).params for folder in (tmp_path / "paused", run))
    np.testing.assert_equal(found, wanted)


def test_the_score_is_printed_and_stored_once(run, capfd):
    assert tiny.launch(run, "--eval_names=fid") == tiny.launch(run, "--eval_names=fid") == 0
    (row,) = rows(run, "fid")
    assert (row["step"], row["fake_count"]) == (6, 32) and "fid" not in row
    assert f"fd_pixels_2 {row['fd_pixels_2']:.5g}" in capfd.readouterr().out


def test_sampling_needs_only_the_description_and_a_checkpoint(run, tmp_path):
    for path in run.iterdir():
        if path.is_file() and path.name != "model.json":
            path.unlink()
    assert main(["sample", str(run), "--num=60", f"--out={tmp_path}/drawn.npz"]) == 0
    drawn = np.load(tmp_path / "drawn.npz")["arr_0"]
    grid = np.asarray(PIL.Image.open(run / "samples" / "000000006.png"))
    np.testing.assert_array_equal(grid.squeeze(), diffuse.pixels.grid(drawn, 10).squeeze())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.model.network.widht=8", "Did you mean 'width'"),
        ("--cfg.aux.lerning_rate=1", "Did you mean 'learning_rate'"),
        ("--cfg=configs/ditt.py", "Did you mean 'dit'"),
        ("--sweep_config={seed:1}", "not valid JSON"),
        ("--cfg.aux.data={empty}", "no images"),
        ("--cfg.model.network.patch=0", "The DiT's patch is 0"),
        ("--cfg.aux.solver=flow_map", "few_step"),
        ("--cfg.model.objective.label_dropout=0", "without label dropping"),
        ("--eval_names=fdi", "no evaluator 'fdi'"),
        ("--eval_names=fid", "There is no run"),
        ("--require_platform=tpu", "found only a cpu"),
        ("--jax_backend_target=somewhere", "No installed backend"),
        ("--work_dir=x", "Did you mean 'workdir'"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(flag, message, tmp_path, capfd):
    (tmp_path / "empty").mkdir()
    assert tiny.launch(tmp_path / "run", flag.replace("{empty}", f"{tmp_path}/empty")) == 2
    said = capfd.readouterr().err
    assert message in said and said.count("\n") <= 4
    assert not (tmp_path / "run").exists()


def test_a_dry_run_prints_the_config_and_writes_nothing(tmp_path, capfd):
    point = '--sweep_config={"aux.learning_rate": 0.125}'
    assert tiny.launch(tmp_path / "run", "--dry_run", point) == 0
    assert "0.125" in capfd.readouterr().out
    assert not (tmp_path / "run").exists()


def test_is_test_runs_every_evaluator_offline_and_keeps_nothing(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The launcher sets it. This puts it back after.
    assert (
        tiny.launch(tmp_path / "run", "--is_test", "--mode=eval", "--cfg.aux.features=dinov2") == 0
    )
    printed = capfd.readouterr().out
    assert "fd_pixels" in printed and "near_copy_share" in printed
    assert not (tmp_path / "run").exists()


def test_a_missing_gpu_names_both_cuda_extras(tmp_path, capfd):
    assert tiny.launch(tmp_path / "run", "--require_platform=gpu") == 2
    said = capfd.readouterr().err
    assert "pip install '.[cuda]'" in said and "`cuda12`" in said


def test_a_folders_name_is_never_a_pattern(run, tmp_path):
    odd = tmp_path / "Projects [2026] ** ? #1 100%20 {a}" / "run"
    assert tiny.launch(odd, "--stop_at=3") == tiny.launch(odd) == 0
    assert (odd / "checkpoints/ckpt_6/default/manifest.ocdbt").exists()  # Orbax alone can read it.
    np.testing.assert_equal(diffuse.load(odd).params, diffuse.load(run).params)
    assert tiny.launch(odd, "--eval_names=fid") == 0 and len(rows(odd, "fid")) == 1


def test_checkpoints_with_no_index_open_and_resume(run, tmp_path):
    """As release 7ca1773 left them below a name with brackets."""
    old = shutil.copytree(run, tmp_path / "Projects [2026]" / "run")
    shutil.rmtree(old / "checkpoints/ckpt_6")
    checkpoint = files.absolute(old / "checkpoints/ckpt_4")
    (checkpoint / "default/d").rmtree()
    for name in ("default/manifest.ocdbt", "checksums.json"):
        (checkpoint / name).unlink()
    checkpoints.write_checksums(checkpoint)
    before = files.files_below(checkpoint)
    np.testing.assert_equal(diffuse.load(old).params, diffuse.load(run, step=4).params)
    assert tiny.launch(old) == 0
    np.testing.assert_equal(diffuse.load(old).params, diffuse.load(run).params)
    assert files.files_below(checkpoint) == before
