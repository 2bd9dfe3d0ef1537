"""Points that differ only in sampling or scoring."""

import dataclasses
import json
import pathlib

import jax
import numpy as np
import tiny
from etils import epath
from toy_sweep import ToySweep, results

import diffuse
from diffuse import tasks
from diffuse.cli import sweep
from diffuse.cli.main import main
from diffuse.reports.ranking import Criterion
from diffuse.runs import checkpoints, metrics
from diffuse.sweeps import scheduling, sharing
from diffuse.sweeps.slurm import SlurmLauncher


def toy(folder, *families, launcher=None):
    made = ToySweep(folder, [point for family in families for point in family], launcher)
    plans = iter(made.plans)
    for members in ([next(plans) for _ in family] for family in families):
        for plan in members:
            plan.family = tuple(member.trial.folder for member in members)
    return made


def trainers(made, step=18):
    """Returns the index of the point that trained each point's checkpoint."""
    names = [plan.trial.folder.name for plan in made.plans]
    marks = (checkpoints.checkpoint_folder(p.trial.folder, step) / "trained_in" for p in made.plans)
    return [names.index(mark.read_text()) if mark.exists() else None for mark in marks]


def test_each_family_trains_once_through_a_pause_and_an_added_point(tmp_path):
    first, second = ([{"floor": floor, "solver": s} for s in "ab"] for floor in (1, 2))
    made = toy(tmp_path, first, second).run(stop_at=5)
    assert trainers(made, 5) == [0, 0, 2, 2] and made.statuses == ["paused"] * 4
    made = toy(tmp_path, [{"floor": 1, "solver": "c"}, *first], second).run()
    assert trainers(made) == [1, 1, 1, 3, 3] and made.statuses == ["done"] * 5
    assert [row["loss"] for row in results(tmp_path)] == ["1.0"] * 3 + ["2.0"] * 2
    assert [row["step"] for row in metrics.read(made.plans[0].trial.folder)] == [5, 18]
    assert made.run().launch_counts == [1, 2, 2, 2, 2]


def test_the_next_point_trains_when_one_fails(tmp_path):
    made = toy(tmp_path, [{"exit": 3}, {"solver": "a"}, {"solver": "b"}]).run()
    assert made.statuses == ["failed", "done", "done"] and trainers(made) == [None, 1, 1]


def test_on_slurm_the_others_follow_in_a_second_array(slurm, tmp_path):
    launcher = SlurmLauncher(epath.Path(tmp_path), None, None)
    made = toy(tmp_path, [{"solver": solver} for solver in "abc"], launcher=launcher).run()
    assert made.statuses == ["done"] * 3 and trainers(made) == [0] * 3
    assert [made.launches(index)[0]["array_task"] for index in (1, 2)] == ["0", "1"]


def test_halving_goes_on_with_a_family_whose_trainer_was_dropped(tmp_path):
    made = toy(tmp_path, [{"solver": solver} for solver in "abcd"])

    def advance(plans, stop_at):
        made.scheduler.advance(plans, stop_at)
        for cost, plan in enumerate(reversed(made.plans)):
            metrics.append(plan.trial.folder, {"step": 9, "collection": "fid", "fid": cost})

    scheduling.successive_halving(made.plans, advance, Criterion.parse("fid"), 9, 2)
    assert trainers(made, 9) == [0] * 4 and trainers(made) == [None, None, 2, 2]


def test_a_point_takes_no_checkpoint_from_past_its_pause(tmp_path):
    toy(tmp_path, [{"solver": "a"}]).run(stop_at=4).run()
    made = toy(tmp_path, [{"solver": "a"}, {"solver": "b"}]).run(stop_at=6)
    assert [trainers(made, step)[1] for step in (4, 6, 18)] == [0, 1, None]


class ReadsItsGrid(tasks.Generation):
    def __call__(self, *arguments, **named):
        outputs = super().__call__(*arguments, **named)
        return jax.tree.map(lambda x: x * self.sampler.steps, outputs)


def families(tmp_path, points, common=None):
    built = [tiny.trainer(tmp_path / str(n), (common or {}) | p) for n, p in enumerate(points)]
    return sharing.families([*map(sharing.training_of, built)], built.__getitem__)


def test_only_what_training_reads_keeps_points_apart(tmp_path):
    alike = [{}, {"aux.solver": "heun"}, {"aux.guidance": 3}, {"evals.fid.num_samples": 8}]
    others = [{"seed": 1}, {"aux.learning_rate": 0.5}, {"averages.ema.length": 0.1}]
    assert families(tmp_path, alike + others) == [[0, 1, 2, 3]]
    assert not families(tmp_path, alike[:2], {"checkpointer.keep_best": "fid"})
    assert not families(tmp_path, alike[:2], {"accept_changes": True})


def test_a_task_that_reads_its_sampler_shares_only_where_its_step_is_the_same(tmp_path):
    def built(overrides):
        trainer = tiny.trainer(tmp_path, overrides)
        fields = {f.name: getattr(trainer.model, f.name) for f in dataclasses.fields(trainer.model)}
        return trainer.replace(model=ReadsItsGrid(**fields), raw_cfg=trainer.raw_cfg)

    made = [built(p) for p in ({}, {"aux.sample_steps": 3}, {"aux.solver": "heun"})]
    assert sharing.families([*map(sharing.training_of, made)], made.__getitem__) == [[0, 2]]


class InThisProcess:
    is_busy = False

    def submit(self, jobs):
        self.jobs, self.is_busy = jobs, True

    def poll(self):
        self.is_busy = False
        stages = {job.name: json.loads(job.command[-1])["stages"] for job in self.jobs}
        return {name: max(main(["train", *each]) for each in own) for name, own in stages.items()}

    def leave(self):
        return {}


def test_a_sweep_over_samplers_trains_once_and_leaves_whole_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "_launcher", lambda *_: InThisProcess())
    (tmp_path / "steps.py").write_text("sweep = lambda: ({'aux.sample_steps': n} for n in (2, 3))")
    flags = f"--sweep={tmp_path}/steps.py", "--mode=train_eval", "--eval_names=fid"
    assert tiny.launch(tmp_path / "runs", *flags) == 0
    said = capsys.readouterr().err
    assert "The 2 points need 1 training:" in said and said.count("The run is complete") == 1

    rows = results(tmp_path / "runs")
    assert rows[0]["loss"] == rows[1]["loss"] and rows[0]["fd_pixels_2"] != rows[1]["fd_pixels_2"]
    # Guidance holds at times up to 0.7: at 1/2, and at 2/3 and 1/3.
    assert [row["nfe"] for row in rows] == ["3", "5"]
    first, second = (pathlib.Path(row["workdir"]) for row in rows)
    models = [diffuse.load(run) for run in (first, second)]
    assert [model.description.sampler.steps for model in models] == [2, 3]
    jax.tree.map(np.testing.assert_array_equal, *(model.params for model in models))
    sums = "checkpoints/ckpt_6/checksums.json"
    assert (first / sums).samefile(second / sums) and (second / "samples/000000006.png").exists()
    command = json.loads((second / "run.json").read_text())["command"]
    assert first.name not in str(command) and '--sweep_config={"aux.sample_steps": 3}' in command
