"""Real sweeps of the tiny model. Each process takes many seconds to start, so they are few."""

import json
import pathlib
import shutil
import signal
import subprocess
import types

import pytest
import tiny
from etils import epath
from made_runs import add_rows
from toy_sweep import results

from diffuse.cli import workers
from diffuse.reports import trials
from diffuse.runs import locking

SCORE = "fd_pixels_2"
SNAPSHOTS = "--cfg.averages.ema.snapshots=True", "--cfg.aux.checkpoint_every=2"
SWEEPS = """
def sweep():
    yield {"aux.learning_rate": 1e-5}
    yield {"aux.learning_rate": 6e-3}

def sweep_sampling():
    yield {"aux.guidance": 30.0}
    yield {"evals.fid.ema": 0.2}
"""


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    """Two points, trained side by side to step 4 of 6 and scored there."""
    root = tmp_path_factory.mktemp("sweep")
    (root / "grid.py").write_text(SWEEPS)
    sweep = f"--sweep={root}/grid.py"
    flags = [sweep, *SNAPSHOTS, "--parallel=2", "--mode=train_eval", "--eval_names=fid"]
    flags.append("--stop_at=4")
    done = tiny.run(root / "runs", *flags)
    assert done.returncode == 0, done.stderr
    return types.SimpleNamespace(folder=root / "runs", sweep=sweep, flags=flags, output=done.stdout)


def logs_of(folder):
    return {log: log.read_text() for log in folder.glob("*/output.log")}


def read(row, name):
    return json.loads((pathlib.Path(row["workdir"]) / name).read_text())


@pytest.mark.end_to_end
def test_one_command_trains_scores_ranks_and_reports(paused):
    rows = results(paused.folder)
    assert [(row["status"], row["step"]) for row in rows] == [("paused", "4")] * 2
    for row, rate in zip(rows, (1e-5, 6e-3), strict=True):
        config = read(row, "config.json")
        assert config["aux"]["learning_rate"] == float(row["aux.learning_rate"]) == rate
    assert rows[0][SCORE] != rows[1][SCORE]
    ranked = [row["aux.learning_rate"] for row in sorted(rows, key=lambda r: float(r[SCORE]))]
    table = [line.split()[0] for line in paused.output.strip().splitlines()]
    assert table == ["aux.learning_rate", *ranked]
    (report,) = paused.folder.rglob("report.html")
    assert f"{SCORE} against aux.learning_rate" in report.read_text()
    rows = (paused.folder / "table.md").read_text().splitlines()[2:]
    assert [row.split()[1] for row in rows] == ranked


def test_running_again_starts_nothing(paused):
    before = logs_of(paused.folder), results(paused.folder)
    assert tiny.launch(paused.folder, *paused.flags) == 0
    assert (logs_of(paused.folder), results(paused.folder)) == before


def stored_commands(folder):
    sweep = trials.read_sweep(epath.Path(folder))
    return sweep.commands, [trial.command for trial in sweep.trials]


@pytest.fixture
def copied(paused, tmp_path, monkeypatch):
    """A copy of the sweep, whose points end at once, with no work done."""
    monkeypatch.setattr(workers, "command", lambda stages: ["true"])
    return shutil.copytree(paused.folder, tmp_path / "runs")


def test_an_evaluation_or_a_resume_does_not_replace_the_commands(paused, copied):
    before = (first,), points = stored_commands(copied)
    assert not any("--stop_at=4" in command for command in (first, *points))
    assert tiny.launch(copied, paused.sweep, *SNAPSHOTS, "--eval_names=fid") == 0
    assert stored_commands(copied) == before

    changed = paused.sweep, "--cfg.seed=1", "--accept_changes"
    assert tiny.launch(copied, *changed) == 0
    then = ["diffuse", "train", *tiny.flags(copied, *changed)]
    assert stored_commands(copied) == ([[*first, "--stop_at=4"], then], points)


def test_a_finished_point_without_checkpoints_is_not_trained_over(paused, copied, capsys):
    sweep = trials.read_sweep(epath.Path(copied))
    for trial in sweep.trials:
        add_rows(trial.folder, [{"step": 6, "collection": "train", "loss": 0.5}])
        shutil.rmtree(trial.folder / "checkpoints")
        trial.status = "done"
    trials.write_sweep(sweep)
    assert tiny.launch(copied, *paused.flags[:-1]) == 0
    said = capsys.readouterr().err
    assert "2 of 2 points have nothing left" in said and "no checkpoints left" in said
    assert [(row["status"], row["loss"]) for row in results(copied)] == [("done", "0.5")] * 2


def test_a_changed_config_is_not_taken_for_the_same(paused, capsys):
    assert tiny.launch(paused.folder, *paused.flags, "--cfg.seed=5") == 2
    assert "seed: 0 then, 5 now" in capsys.readouterr().err


def test_a_second_sweep_in_the_same_folder_is_refused(paused, capsys):
    with locking.held(paused.folder):
        assert tiny.launch(paused.folder, *paused.flags) == 2
    assert "Another sweep is running" in capsys.readouterr().err


def test_a_sampling_sweep_scores_one_run_and_trains_nothing(paused, tmp_path, capsys):
    source = results(paused.folder)[1]
    flags = [f"--from_run={source['workdir']}", *SNAPSHOTS, "--eval_names=fid", "--parallel=2"]
    assert tiny.launch(tmp_path, f"{paused.sweep}:sampling", *flags) == 0
    rows = results(tmp_path)
    assert [(row["status"], row["step"]) for row in rows] == [("done", "4")] * 2
    assert len({row[SCORE] for row in (source, *rows)}) == 3
    assert not list(tmp_path.rglob("checkpoints"))

    assert tiny.launch(tmp_path / "rates", paused.sweep, *flags) == 2
    assert "would score the same" in capsys.readouterr().err


def test_halving_resumes_the_better_point_on_slurm_in_two_processes(paused, slurm, tmp_path):
    folder = shutil.copytree(paused.folder, tmp_path / "runs")
    on_slurm = "--launcher=slurm", "--slurm=ntasks-per-node=2"
    assert tiny.launch(folder, *paused.flags, "--halving", f"--rank_by={SCORE}", *on_slurm) == 0
    pairs = zip(results(paused.folder), results(folder), strict=True)
    (before, winner), (_, loser) = sorted(pairs, key=lambda pair: float(pair[0][SCORE]))
    assert (winner["status"], winner["step"]) == ("done", "6")
    assert (loser["status"], loser["step"]) == ("dropped", "4")
    assert winner[SCORE] != before[SCORE]
    assert len(read(winner, "run.json")["devices"]) == 2


def test_a_point_does_not_outlive_a_killed_sweep(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('started')\ntime.sleep(240)")
    command = workers.command([[f"--cfg={tmp_path}/slow.py"]])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as point:
        assert point.stdout.readline() == b"started\n"
        point.stdin.close()
        assert point.wait() == -signal.SIGTERM
