import shlex
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import forked
import psutil
import reference_run
from forked import Trap, at_row
from reference_run import arguments, checkpoint_names

from diffuse.runs import checkpoints


def test_a_run_that_is_killed_and_stopped_again_and_again_equals_an_uninterrupted_one(
    tmp_path, capfd
):
    reference_run.folder()
    run = tmp_path / "run"

    in_a_save = Trap("open", r"ckpt_2\.partial.*/_METADATA w", SIGKILL)
    assert forked.run(arguments(run), in_a_save).status == -SIGKILL
    assert checkpoints.saved_step(run) == 0
    assert len(checkpoint_names(run)) == 1

    command = arguments(run, "--cfg.train_ds.num_workers=3")
    with forked.Process(command, at_row(3, SIGSTOP)) as trainer:
        trainer.wait_until_stopped()
        assert psutil.Process(trainer.pid).children() == []  # So none can be left behind.
        assert reference_run.launch(run) == 2
        assert "Another trainer is writing" in capfd.readouterr().err
        # A launcher may pass on a signal that its child has had already.
        trainer.send(SIGTERM, SIGCONT, SIGTERM)
        assert trainer.wait() == 128 + SIGTERM
    assert "Step 3 is saved. To go on:" in trainer.output
    assert shlex.join(command) in trainer.output
    assert checkpoint_names(run) == ["ckpt_2", "ckpt_3"]

    command = arguments(run, "--cfg.train_ds.num_workers=0", "--cfg.checkpointer.max_to_keep=2")
    in_a_removal = Trap("os.remove", r"manifest\.ocdbt", SIGKILL)
    assert forked.run(command, in_a_removal).status == -SIGKILL
    assert checkpoints.checkpoint_steps(run) == [3, 4]

    trainer = forked.run(arguments(run), at_row(1, SIGINT))
    assert trainer.status == 128 + SIGINT
    assert "Traceback" not in trainer.output
    assert checkpoint_names(run) == ["ckpt_3", "ckpt_4", "ckpt_5"]

    assert reference_run.launch(run) == 0
    reference_run.assert_same(run)


def test_a_signal_does_not_wait_for_an_evaluator_and_the_next_start_makes_up_for_it(tmp_path):
    run = reference_run.copy(tmp_path / "run", up_to=4)
    drawing = "--cfg.evals.samples.every=6"
    trainer = forked.run(arguments(run, drawing), Trap("open", r"6\.png.* wb?$", SIGTERM))
    assert trainer.status == 128 + SIGTERM
    assert checkpoints.saved_step(run) == 6
    assert not list(run.glob("samples/*.png"))

    assert reference_run.launch(run, drawing) == 0
    assert [path.name for path in run.glob("samples/*.png")] == ["000000006.png"]
