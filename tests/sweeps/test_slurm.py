import os
import pickle
import signal
import time

import pytest
from etils import epath
from toy_sweep import STEPS, ToySweep, meanwhile, results, wait_until

from diffuse.errors import UserError
from diffuse.sweeps import slurm_options
from diffuse.sweeps.launchers import Job
from diffuse.sweeps.scheduling import Stopped
from diffuse.sweeps.slurm import SlurmLauncher


def on_slurm(folder, points, options=None, parallel=None):
    return ToySweep(folder, points, SlurmLauncher(epath.Path(folder), options, parallel))


def jobs_in(slurm, state):
    options = "--array", "--noheader", "--partition=usual", "--format=%i"
    return slurm("squeue", *options, f"--states={state}").split()


def release_requeued(slurm, count):
    """Slurm makes a requeued job wait two minutes, unless it is told otherwise."""
    wait_until(lambda: len(jobs_in(slurm, "PENDING")) == count)
    time.sleep(2)  # A node turns away a job that comes back in the second in which it left.
    for job in jobs_in(slurm, "PENDING"):
        slurm("scontrol", "update", f"jobid={job}", "starttime=now")


def test_points_run_as_one_array_and_a_failure_is_reported(slurm, tmp_path):
    folder = tmp_path / "my sweep"
    points = [{"floor": 1, "note": "$(touch never); 'a\"\n"}, {"exit": 3}]
    sweep = on_slurm(folder, points, "time=10 --comment='two words'", parallel=2).run()
    assert [row["status"] for row in results(folder)] == ["done", "failed"]
    assert [sweep.launches(index)[0]["array_task"] for index in (0, 1)] == ["0", "1"]
    assert "It broke" in (sweep.plans[1].trial.folder / "output.log").read_text()
    (script,) = (folder / "slurm").glob("*_submission.sh")
    assert {"#SBATCH --array=0-1%2", "#SBATCH --time=10"} <= set(script.read_text().splitlines())


def test_a_point_gets_its_own_job_s_cores_limit_and_warning(slurm, tmp_path, monkeypatch):
    # As if the sweep were started inside another job.
    for name, value in {"JOB_ID": "999", "NTASKS": "7", "MEM_PER_CPU": "9", "LEAK": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path / "cache"))
    options = "cpus-per-task=2 time=1-00:30 signal=USR2@900"
    sweep = on_slurm(tmp_path / "a\necho broken #", [{}], options).run()
    assert sweep.statuses == ["done"]
    seen = sweep.launches(0)[0]["slurm"]
    assert (seen["SLURM_NTASKS"], seen["SLURM_CPUS_PER_TASK"]) == ("1", "2")
    assert "SLURM_LEAK" not in seen and os.environ["SLURM_LEAK"] == "1"
    (script,) = tmp_path.rglob("*_submission.sh")
    text = script.read_text()
    assert "#SBATCH --signal=USR2@900\n" in text and "echo broken" not in text
    assert " --cpus-per-task=2 " in text.partition("\nsrun ")[2]
    (order,) = script.parent.glob("*_submitted.pkl")
    assert pickle.loads(order.read_bytes())._timeout_min == 24 * 60 + 30


def test_the_options_win_over_variables_which_fill_in_the_rest(slurm, tmp_path, monkeypatch):
    variables = {
        **{"SBATCH_PARTITION": "urgent", "SBATCH_TIMELIMIT": "3", "SBATCH_MEM_PER_CPU": "9G"},
        **{"SBATCH_ARRAY_INX": "5", "SBATCH_OUTPUT": "/dev/null", "SBATCH_NO_REQUEUE": "1"},
        **{"SBATCH_WAIT": "1", "SBATCH_SIGNAL": "KILL@3000", "SBATCH_CPUS_PER_GPU": "4"},
        **{"SLURM_NTASKS": "2", "SRUN_CPUS_PER_TASK": "2", "SQUEUE_NAMES": "other"},
        "SBATCH_JOB_NAME": "mine",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    gate, shown = tmp_path / "gate", set()
    options = "partition=usual time=10 mem=1M cpus-per-task=1"
    sweep = on_slurm(tmp_path, [{"wait_for": str(gate)}, {}], options)

    def look():
        try:
            wait_until(lambda: sweep.statuses[0] == "running" and sweep.launches(0))
            job = sweep.launches(0)[0]["slurm"]["SLURM_JOB_ID"]
            shown.update(slurm("scontrol", "show", "job", job).split())
        finally:
            gate.touch()

    with meanwhile(look):
        sweep.run()
    assert (sweep.statuses, sweep.launch_counts) == (["done"] * 2, [1, 1])
    assert shown >= {"Partition=usual", "TimeLimit=00:10:00", "MinMemoryNode=1M", "Requeue=1"}
    assert shown >= {"JobName=mine", "ArrayTaskId=0", "NumCPUs=1"}
    assert variables.items() <= os.environ.items()


@pytest.mark.parametrize(
    ("text", "name", "value", "is_kept"),
    [
        ("gpus-per-node=8", "SBATCH_GRES", "gpu:1", False),
        ("gpus-per-node=8", "SBATCH_GRES", "scratch:10", True),
        ("gres=gpu:8", "SBATCH_GPUS", "1", False),
        ("gres=scratch:10", "SBATCH_GPUS", "1", True),
        ("gres=scratch:10", "SBATCH_GRES", "gpu:1", False),
        ("hint=multithread", "SLURM_HINT", "nomultithread", False),
        ("mem=1G", "SBATCH_MEM_BIND", "local", True),
    ],
)
def test_an_option_hides_only_the_variables_that_it_settles(
    text, name, value, is_kept, monkeypatch
):
    monkeypatch.setenv(name, value)
    with slurm_options.environment_for_submitting(slurm_options.settled(text)):
        assert (name in os.environ) == is_kept


def test_a_time_limit_from_the_shell_sets_the_time_to_save(monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "12:00:00")
    parameters = slurm_options.parameters(None, "name", 1)
    assert (parameters["time"], parameters["signal_delay_s"]) == (720, 600)
    monkeypatch.setenv("SBATCH_TIMELIMIT", "2h")
    assert slurm_options.parameters("time=5", "name", 1)["time"] == 5
    with pytest.raises(UserError, match="SBATCH_TIMELIMIT=2h"):
        slurm_options.parameters(None, "name", 1)


def test_a_local_point_is_no_task_of_the_job_that_its_sweep_runs_in(tmp_path, monkeypatch):
    for name, value in {"JOB_ID": "9", "STEP_NUM_TASKS": "4", "CONF": "/kept"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert ToySweep(tmp_path, [{}]).run().launches(0)[0]["slurm"] == {"SLURM_CONF": "/kept"}


@pytest.mark.parametrize(
    ("text", "minutes", "seconds_to_save"),
    [
        *((None, 60, 360), ("time=10", 10, 90), ("time=30:01", 31, 186)),
        *(("time=12:00:00", 720, 600), ("time=2-12", 3600, 600), ("time=1-0:1:1", 1442, 600)),
        ("time=UNLIMITED signal=USR2@1200", 525_600, 1200),
    ],
)
def test_time_limits_are_read_as_sbatch_reads_them(text, minutes, seconds_to_save):
    parameters = slurm_options.parameters(text, "name", 1)
    assert (parameters["time"], parameters["signal_delay_s"]) == (minutes, seconds_to_save)


def test_a_point_saves_and_goes_on_after_a_preemption_and_after_a_time_limit(slurm, tmp_path):
    gate = tmp_path / "gate"
    sweep = on_slurm(tmp_path, [{"wait_for": str(gate), "seconds_to_save": 1.5}])

    def disturb():
        try:
            wait_until(lambda: sweep.launch_counts == [1])
            urgent = "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null"
            slurm("sbatch", *urgent, "--wrap=true")
            release_requeued(slurm, 1)
            assert sweep.plans[0].saved_step == 1
            wait_until(lambda: sweep.launch_counts == [2])
            # What Slurm sends shortly before the limit.
            slurm("scancel", "--signal=USR2", *jobs_in(slurm, "RUNNING"))
            release_requeued(slurm, 1)
            assert sweep.plans[0].saved_step == 2
        finally:
            gate.touch()

    with meanwhile(disturb):
        sweep.run()
    assert (sweep.statuses, sweep.launch_counts) == (["done"], [3])
    assert sweep.plans[0].saved_step == STEPS


def test_jobs_outlive_the_terminal_and_ctrl_c_cancels_them(slurm, tmp_path, monkeypatch):
    monkeypatch.setenv("SCANCEL_PARTITION", "urgent")
    points = [{"floor": floor, "wait_for": str(tmp_path / "never")} for floor in (1, 2)]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number in (signal.SIGHUP, signal.SIGINT):
        sweep = on_slurm(tmp_path, points, parallel=1)

        def interrupt(sweep=sweep, number=number):
            wait_until(lambda: sweep.statuses == ["running", "queued"] and sweep.launches(0))
            os.kill(os.getpid(), number)

        with meanwhile(interrupt), pytest.raises(Stopped):
            sweep.run()
        left = jobs_in(slurm, "RUNNING,PENDING")
        assert len(left) == (2 if number == signal.SIGHUP else 0)
    signal.signal(signal.SIGHUP, before)
    assert len(list((tmp_path / "slurm").glob("*_submission.sh"))) == 1
    assert (sweep.statuses, sweep.launch_counts) == (["interrupted"] * 2, [1, 0])
    assert sweep.plans[0].saved_step == 1


def test_a_point_asks_for_several_nodes_which_this_cluster_lacks(slurm, tmp_path):
    launcher = SlurmLauncher(epath.Path(tmp_path), "nodes=2", None)
    with pytest.raises(UserError, match=r"(?s)Slurm refused the sweep.*[Nn]ode"):
        launcher.submit([Job("point", ["true"], str(tmp_path / "log"))])
    (script,) = (tmp_path / "slurm").glob(".submission_file_*")
    assert "#SBATCH --nodes=2\n" in script.read_text()
    assert "\nsrun " in script.read_text()


def test_a_machine_without_slurm_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="There is no sbatch here"):
        SlurmLauncher(epath.Path(tmp_path), None, None)


@pytest.mark.parametrize(
    "text",
    [
        *("-p gpu", "comment='a\ntouch b'", "array=1-3", "comment='a", "time=2h", "time"),
        *("signal=TERM@90", "time=10 signal=USR2@600"),
    ],
)
def test_bad_options_are_refused(text):
    with pytest.raises(UserError, match="--slurm"):
        slurm_options.parse(text)
