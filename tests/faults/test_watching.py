"""Evaluation beside training."""

import contextlib
import shutil
from collections.abc import Callable
from signal import SIGKILL, SIGSTOP

import forked
import jax
import psutil
import pytest
import reference_run
import tiny
from reference_run import arguments, flip_a_bit, largest_file, rows

from diffuse import training
from diffuse.errors import UserError
from diffuse.runs import checkpoints, locking


class Probe(training.Evaluator):
    """Sums the weights, and lets a test act while it does."""

    scale: float = 1.0
    act: Callable[[int], None] = lambda step: None

    def settings(self):
        return {"scale": self.scale}

    def measure(self, state, step):
        self.act(step)
        total = sum(float(leaf.sum()) for leaf in jax.tree.leaves(jax.device_get(state.params)))
        return training.Result({"total": self.scale * total})


def watch(run, *, all_checkpoints=False, overrides=None, **fields):
    trainer = tiny.trainer(run, overrides).replace(evals={"probe": Probe(**fields)})
    return trainer.continuous_eval("probe", all_checkpoints=all_checkpoints)["probe"]


def test_it_goes_back_over_all_checkpoints_and_measures_nothing_twice(tmp_path):
    run, measured = reference_run.copy(tmp_path / "run"), []
    newest = watch(run, act=measured.append)
    assert watch(run, all_checkpoints=True, act=measured.append) == newest
    assert measured == [6, 2, 4]
    assert watch(run, scale=2.0, act=measured.append)["total"] == 2 * newest["total"]
    assert [row["step"] for row in rows(run, "probe")] == measured == [6, 2, 4, 6]


def test_it_passes_over_checkpoints_that_are_damaged_or_deleted_under_it(tmp_path, capfd):
    run = reference_run.copy(tmp_path / "run")
    flip_a_bit(largest_file(run, 6))

    def delete(step):
        shutil.rmtree(run / "checkpoints/ckpt_4/default")

    assert watch(run, all_checkpoints=True, act=delete)["step"] == 2
    said = capfd.readouterr().err
    assert "step 4 is damaged" in said and "step 6 is damaged" in said
    assert watch(run)["step"] == 2


def test_it_claims_what_it_scores_and_scores_a_checkpoint_that_is_written_again(tmp_path):
    run, claims = reference_run.copy(tmp_path / "run"), []
    shutil.copytree(run / "checkpoints/ckpt_6", tmp_path / "whole")
    (run / "checkpoints/ckpt_6/checksums.json").write_text("{")
    with contextlib.ExitStack() as trainer:
        trainer.enter_context(locking.held(tiny.trainer(run).workdir))

        def act(step):
            claims.append(checkpoints.claimed_steps(run))
            if step == 4:
                shutil.copytree(tmp_path / "whole", run / "checkpoints/ckpt_6", dirs_exist_ok=True)
                trainer.close()

        assert watch(run, act=act, overrides={"checkpointer.keep_best": "total"})["step"] == 6
    assert claims == [{4}, {6}]
    assert checkpoints.claimed_steps(run) == set()


def test_one_evaluator_that_fails_does_not_cost_the_others_their_scores(tmp_path):
    def refuse(step):
        raise UserError("No features.")

    run = reference_run.copy(tmp_path / "run")
    trainer = tiny.trainer(run).replace(evals={"bad": Probe(act=refuse), "good": Probe()})
    with pytest.raises(UserError, match="bad, at step 6: No features"):
        trainer.continuous_eval(["bad", "good"])
    assert len(rows(run, "good")) == 1


def test_a_watcher_ends_when_the_trainer_dies_and_so_does_the_trainers_own_evaluator(tmp_path):
    run = reference_run.copy(tmp_path / "run", up_to=2)
    frozen = forked.Trap("os.mkdir", r"ckpt_4\.partial", SIGSTOP)
    with forked.Process(arguments(run, "--mode=train_eval"), frozen) as trainer:
        trainer.wait_until_stopped()
        (evaluator,) = psutil.Process(trainer.pid).children()
        evaluator.suspend()  # It would end by itself too, once it had scored step 2.
        with forked.Process(arguments(run, "--eval_names=fid")) as watcher:
            watcher.wait_for(lambda: "Waiting for the trainer" in watcher.output)
            trainer.send(SIGKILL)
            evaluator.resume()
            assert watcher.wait() == 0
    assert "last checkpoint is step 2 of 6" in watcher.output
    forked.wait_for(lambda: forked.is_gone(evaluator.pid))
    assert rows(run, "memorisation") == []


def test_an_evaluator_that_dies_is_reported_and_the_last_checkpoint_is_still_scored(tmp_path):
    run, gate = reference_run.copy(tmp_path / "run", up_to=4), forked.Gate(tmp_path)
    command = arguments(run, "--mode=train_eval", "--eval_names=fid")
    with forked.Process(command, forked.at_row(1, gate)) as trainer:
        trainer.wait_for(gate.is_reached)
        (evaluator,) = psutil.Process(trainer.pid).children()
        evaluator.kill()
        trainer.wait_for(lambda: "killed by SIGKILL. Training goes on" in trainer.output)
        gate.open()
        assert trainer.wait() == 1
    assert "then scored the last checkpoint" in trainer.output
    assert rows(run, "fid")[-1]["step"] == 6


@pytest.mark.end_to_end
def test_train_eval_trains_and_scores_in_a_numbered_folder(tmp_path):
    flags = ["--mode=train_eval", "--eval_names=fid", f"--bucket={tmp_path}", "--prefix=team"]
    trainer = forked.run(arguments("first", *flags))
    assert trainer.status == 0, trainer.output
    assert "step 6, fid: fd_pixels_2" in trainer.output
    run = tmp_path / "team/001_first"
    assert [row["step"] for row in rows(run)] == [1, 2, 3, 4, 5, 6]
    assert rows(run, "fid")[-1]["step"] == 6
