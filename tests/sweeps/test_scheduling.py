import io
import os
import re
import signal
import sys

import pytest
from toy_sweep import STEPS, ToySweep, meanwhile, results, wait_until

from diffuse.sweeps import display, launchers
from diffuse.sweeps.launchers import Allocation, LocalLauncher
from diffuse.sweeps.scheduling import Stopped


def test_a_failed_point_stops_no_other_and_is_tried_again(tmp_path, capsys):
    points = [{"exit": 3}, {"floor": 2}, {"signal": 9}, {"floor": 1}]
    sweep = ToySweep(tmp_path, points, LocalLauncher([Allocation()] * 2)).run()
    rows = results(tmp_path)
    assert [row["status"] for row in rows] == ["failed", "done", "failed", "done"]
    assert [row["loss"] for row in rows] == ["", "2.0", "", "1.0"]

    capsys.readouterr()
    display.print_results(sweep.group)
    display.print_failures(sweep.group)
    table, failures = capsys.readouterr()
    assert [line.split()[:2] for line in table.strip().splitlines()[1:3]] == [
        ["1", "done"],
        ["2", "done"],
    ]
    assert "error: [bold]It broke." in failures
    assert "Ended by signal 9, as when memory runs out" in failures
    assert ToySweep(tmp_path, points).run().launch_counts == [2, 1, 2, 1]


def test_a_paused_sweep_goes_on_and_a_new_value_runs_alone(tmp_path):
    points = [{"floor": 1}, {"floor": 2}]
    assert ToySweep(tmp_path, points).run(stop_at=5).statuses == ["paused", "paused"]
    assert ToySweep(tmp_path, points).run(stop_at=5).launch_counts == [1, 1]
    assert ToySweep(tmp_path, points).run().statuses == ["done", "done"]
    assert ToySweep(tmp_path, [{"floor": 3}, *points]).run().launch_counts == [1, 2, 2]


def test_points_run_side_by_side_each_in_its_own_slot(tmp_path):
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gate = tmp_path / "gate"
    points = [{"floor": floor, "wait_for": str(gate)} for floor in range(3)]
    sweep = ToySweep(tmp_path, points, LocalLauncher(launchers.divide(2, cores, list("0123"))))

    def release():
        try:
            wait_until(lambda: sweep.launch_counts[:2] == [1, 1] and "running" in sweep.statuses)
            assert sweep.statuses == ["running", "running", "pending"]
        finally:
            gate.touch()

    with meanwhile(release):
        sweep.run()
    first, second, third = (sweep.launches(index)[0] for index in range(3))
    assert (first["gpus"], second["gpus"]) == ("0,1", "2,3")
    assert third["gpus"] in ("0,1", "2,3")
    if len(cores) > 1:
        assert not set(first["cores"]) & set(second["cores"])
        assert sorted(os.sched_getaffinity(0)) == cores


def test_more_points_than_gpus_share_their_memory():
    shared = launchers.divide(4, [0, 1], ["a", "b"])
    assert [allocation.environment["CUDA_VISIBLE_DEVICES"] for allocation in shared] == list("abab")
    assert {allocation.environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] for allocation in shared} == {
        "0.375"
    }
    assert {allocation.cores for allocation in shared} == {()}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_every_point_and_the_same_sweep_carries_on(tmp_path, number):
    gate = tmp_path / "gate"
    points = [{"floor": floor, "wait_for": str(gate)} for floor in range(3)]
    sweep = ToySweep(tmp_path, points, LocalLauncher([Allocation()] * 2))

    def interrupt():
        wait_until(lambda: sweep.launch_counts == [1, 1, 0])
        os.kill(os.getpid(), number)

    # Under nohup the test would inherit a SIGHUP that is ignored.
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with meanwhile(interrupt), pytest.raises(Stopped) as stopped:
        sweep.run()
    signal.signal(signal.SIGHUP, before)
    assert stopped.value.exit_status == 128 + number
    assert [plan.saved_step for plan in sweep.plans] == [1, 1, 0]
    assert [row["status"] for row in results(tmp_path)] == ["interrupted"] * 2 + ["pending"]
    gate.touch()
    assert [plan.saved_step for plan in ToySweep(tmp_path, points).run().plans] == [STEPS] * 3


def test_a_second_ctrl_c_kills_a_point_that_will_not_stop(tmp_path):
    sweep = ToySweep(tmp_path, [{"wait_for": str(tmp_path / "never"), "is_deaf": True}])

    def interrupt_twice():
        wait_until(lambda: sweep.launch_counts == [1])
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGTERM)

    with meanwhile(interrupt_twice), pytest.raises(Stopped):
        sweep.run()
    assert (sweep.statuses, sweep.plans[0].saved_step) == (["interrupted"], 0)
    with pytest.raises(ProcessLookupError):
        os.kill(sweep.launches(0)[0]["pid"], 0)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_one_live_table(tmp_path, monkeypatch):
    terminal, gate = Terminal(), tmp_path / "gate"
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "400")
    points = [{"floor": 0.25, "note": "[red]\x1b[2J"}, {"floor": 1, "wait_for": str(gate)}]

    def screen():
        return re.sub(r"\x1b\[[0-9;]*m", "", terminal.getvalue())

    def release():
        try:
            wait_until(lambda: "1 done, 1 running" in screen())
        finally:
            gate.touch()

    with meanwhile(release):
        ToySweep(tmp_path, points).run()
    assert re.search(r"0\.25 +\[red\]\\x1b\[2J +done +18 +0\.25", screen())
    assert "\x1b[2J" not in screen()
