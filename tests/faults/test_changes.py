"""What may and may not differ between a checkpoint and the command that resumes it."""

import json

import pytest
import reference_run
import tiny
from reference_run import launch, losses

import diffuse
from diffuse.cli.main import main
from diffuse.errors import UserError
from diffuse.runs import record


def check(overrides):
    return tiny.trainer(reference_run.folder(), overrides).check_resume()


def test_each_changed_field_is_named_with_the_flag_that_accepts_it():
    # The batch goes from 8 to 6 as the steps go from 6 to 8, and neither hides the other.
    changes = {"aux.learning_rate": 0.5, "aux.batch_size": 6, "seed": 8, "num_train_steps": 8}
    with pytest.raises(UserError) as refusal:
        check(changes | {"aux.data": "synthetic:8x8x1:10"})
    lines = [line.strip() for line in str(refusal.value).splitlines()]
    assert sorted(line.partition(":")[0] for line in lines[1:-1]) == [
        "aux.batch_size",
        "aux.learning_rate",
        "seed",
        "the data",
    ]
    assert "seed: 0 then, 8 now" in lines
    assert "--accept_changes" in lines[-1]


def test_logging_evaluators_and_the_use_of_devices_change_freely():
    free = {"log_metrics_every": 3, "log_metrics_seconds": 9, "aux.checkpoint_every": 5}
    free |= {"aux.eval_samples": 7, "aux.guidance": 3, "evals.memorisation.seed": 1}
    free |= {"fsdp": True, "microbatches": 2, "model.network.remat": True, "stop_after_steps": 5}
    assert check(free) is None


def test_more_steps_come_with_a_notice_of_the_changed_schedule():
    assert "changes its schedule" in check({"num_train_steps": 9})
    assert check({"num_train_steps": 9, "schedules.learning_rate.steps": 6}) is None


def test_a_run_that_is_longer_than_what_is_asked_for_is_not_passed_off_as_it():
    with pytest.raises(UserError, match="num_train_steps: 4 now, and it is at step 6"):
        check({"num_train_steps": 4})


def test_an_accepted_change_is_compared_with_the_checkpoint_it_goes_on_from(tmp_path, capfd):
    run = reference_run.copy(tmp_path / "run", up_to=4)
    config = (run / "config.json").read_text()
    assert launch(run, "--cfg.model.network.width=16", "--accept_changes") == 2
    assert "does not fit this config" in capfd.readouterr().err
    assert (run / "config.json").read_text() == config

    # This start saves nothing, so the change is still a change.
    assert launch(run, "--cfg.train_ds.flip=True", "--accept_changes", "--stop_at=4") == 0
    assert json.loads((run / "config.json").read_text())["train_ds"]["flip"] is True
    assert launch(run, "--cfg.train_ds.flip=True") == 2

    assert launch(run, "--cfg.train_ds.flip=True", "--accept_changes") == 0
    expected = losses(reference_run.folder())
    assert losses(run)[:4] == expected[:4] and losses(run)[4] != expected[4]
    assert tiny.trainer(run, {"train_ds.flip": True}).check_resume() is None


def test_weights_load_with_the_description_that_they_were_trained_under(tmp_path, capfd):
    run = reference_run.copy(tmp_path / "run")
    before = diffuse.load(run)
    other = ["--cfg.model.process.clock.scale=7", "--accept_changes"]
    assert launch(run, *other) == 0
    assert diffuse.load(run).description == before.description

    longer = [*other, "--cfg.num_train_steps=8"]
    assert launch(run, *longer) == 0
    assert diffuse.load(run).description.process.clock.scale == 7
    assert diffuse.load(run, step=6).description == before.description
    first, second = record.commands_to_repeat(record.read(run))
    assert first[-1] == "--stop_at=6" and second[-3:] == longer

    assert launch(run, *longer, "--eval_names=fid", "--all_checkpoints") == 0
    assert [row["step"] for row in reference_run.rows(run, "fid")] == [8]
    assert "Step 6 was trained as another model" in capfd.readouterr().err


def test_a_change_that_never_trained_leaves_nothing_behind(tmp_path):
    run = reference_run.copy(tmp_path / "run", up_to=4)
    assert launch(run, "--cfg.model.process.clock.scale=7", "--accept_changes", "--stop_at=4") == 0
    assert main(["train", f"--resume={run}"]) == 0
    reference_run.assert_same(run)
    assert diffuse.load(run, step=4).description == diffuse.load(run).description


def test_an_unknown_key_in_a_description_is_named(tmp_path, capfd):
    run = reference_run.copy(tmp_path / "run")
    described = json.loads((run / "model.json").read_text())
    (run / "model.json").write_text(json.dumps(described | {"samplre": {}}))
    with pytest.raises(UserError, match=r"Nothing reads 'samplre' .* Did you mean 'sampler'"):
        diffuse.load(run)


def test_saving_memory_is_no_other_model(tmp_path):
    run = reference_run.copy(tmp_path / "run")
    assert launch(run, "--cfg.model.network.remat=True") == 0
    assert not (run / "earlier").exists()
