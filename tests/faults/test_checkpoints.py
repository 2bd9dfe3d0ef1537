"""Damaged checkpoints, failed saves, and which checkpoints stay."""

import resource
import shutil

import forked
import pytest
import reference_run
import tiny
from etils import epath
from reference_run import checkpoint_names, flip_a_bit, largest_file, launch, rows

import diffuse
from diffuse.errors import UserError
from diffuse.runs import checkpoints, metrics


def test_a_flipped_bit_a_lost_end_or_a_lost_file_is_found_wherever_it_is(tmp_path):
    checkpoint = reference_run.copy(tmp_path / "run") / "checkpoints/ckpt_6"
    paths = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(paths) > 10
    for path in paths:
        whole = path.read_bytes()
        for harm in (
            flip_a_bit,
            lambda p: p.write_bytes(p.read_bytes()[:-2]),
            lambda p: p.unlink(),
        ):
            harm(path)
            assert checkpoints.damage(epath.Path(checkpoint)), path
            path.write_bytes(whole)
    assert checkpoints.damage(epath.Path(checkpoint)) is None


def test_a_moved_run_with_moved_data_resumes_from_before_two_damaged_checkpoints(tmp_path, capfd):
    run = reference_run.copy(tmp_path / "moved")
    data = shutil.copy(tiny.ROOT / "src/diffuse/data/embedded/fashion_mnist_10k.npz", tmp_path)
    flip_a_bit(largest_file(run, 6))
    cut = largest_file(run, 4)
    cut.write_bytes(cut.read_bytes()[:100])
    with pytest.raises(UserError, match=r"damaged.*--step"):
        diffuse.load(run)

    assert launch(run, f"--cfg.aux.data={data}") == 0
    said = capfd.readouterr().err
    assert "step 6 is damaged" in said and "step 4 is damaged" in said
    assert "Going back to step 2" in said
    assert (run / "checkpoints/ckpt_4.damaged" / cut.relative_to(cut.parents[3])).exists()
    reference_run.assert_same(run)
    assert launch(run, f"--cfg.aux.data={data}", "--eval_names=fid") == 0
    assert [row["step"] for row in rows(run, "fid")] == [6]


def test_a_checkpoint_set_aside_never_replaces_an_earlier_one(tmp_path, capfd):
    run = reference_run.copy(tmp_path / "run", up_to=2)
    shutil.copytree(run / "checkpoints/ckpt_2", run / "checkpoints/ckpt_2.damaged")
    flip_a_bit(largest_file(run, 2))
    assert checkpoints.recover(epath.Path(run)) == 0
    assert checkpoint_names(run) == ["ckpt_2.damaged", "ckpt_2.damaged1"]
    assert "no earlier one" in capfd.readouterr().err


def limit_the_size_of_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))


def test_a_failed_save_is_a_short_error_and_leaves_the_earlier_checkpoints_whole(tmp_path):
    run = reference_run.copy(tmp_path / "run", up_to=4)
    no_room = forked.Trap("os.mkdir", r"ckpt_6\.partial", forked.Call(limit_the_size_of_files))
    trainer = forked.run(reference_run.arguments(run, "--cfg.checkpointer.max_to_keep=1"), no_room)
    assert trainer.status == 1
    assert "Traceback" not in trainer.output
    error = trainer.output.splitlines()[-1]
    assert error.startswith("error: Cannot write the checkpoint of step 6")
    assert "File too large" in error
    assert checkpoint_names(run) == ["ckpt_2", "ckpt_4"]
    assert checkpoints.recover(epath.Path(run)) == 4


def test_saves_and_logs_follow_the_clock_and_the_best_checkpoint_stays(tmp_path, capfd):
    never = ["--cfg.aux.checkpoint_every=100", "--cfg.log_metrics_every=100"]
    always = ["--cfg.checkpointer.save_interval_minutes=1e-9", "--cfg.log_metrics_seconds=1e-9"]
    kept = ["--cfg.checkpointer.max_to_keep=1", "--cfg.checkpointer.keep_period=4"]
    best = ["--cfg.checkpointer.keep_best=loss", "--cfg.checkpointer.best_mode=max"]
    assert launch(tmp_path, *never, *always, *kept, *best) == 0
    reference_run.assert_same(tmp_path)
    highest = max(rows(tmp_path), key=lambda row: row["loss"])["step"]
    assert highest not in (4, 6)
    assert checkpoints.checkpoint_steps(epath.Path(tmp_path)) == sorted([highest, 4, 6])
    assert f"step {highest}, by loss" in capfd.readouterr().err


def test_the_best_is_chosen_among_scores_of_the_newest_settings(tmp_path):
    run = epath.Path(tmp_path)
    for step, distance, samples in ((1, 0.1, 50), (2, 7.0, 10), (3, 5.0, 10), (4, 6.0, 10)):
        row = {"step": step, "collection": "fid", "fd_pixels": distance, "fake_count": samples}
        metrics.append(run, row | {"settings": {"num_samples": samples}})
    assert checkpoints.best_step(run, [1, 2, 3, 4], "fd_pixels", "min") == 3
    assert checkpoints.best_step(run, [1, 2, 4], "fid", "min") == 4
    assert checkpoints.best_step(run, [1, 2, 3, 4], "kid", "min") is None


def test_half_a_line_of_a_killed_writer_does_not_swallow_the_next_row(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "collection": "train"}\n{"step": 2, "co')
    metrics.append(epath.Path(tmp_path), {"step": 2, "collection": "train"})
    assert [row["step"] for row in rows(tmp_path)] == [1, 2]
