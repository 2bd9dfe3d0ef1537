"""What a sweep refuses or lists before any point starts."""

import pytest
import tiny


@pytest.fixture
def launch(tmp_path, capsys):
    def run(points, *flags):
        (tmp_path / "grid.py").write_text(f"def sweep():\n    return {points}\n")
        status = tiny.launch(tmp_path / "runs", f"--sweep={tmp_path}/grid.py", *flags)
        assert not (tmp_path / "runs").exists()
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"aux.learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"aux.learning_rate": "fast"}, "is a number"),
        ({"model.network.widht": 8}, "Did you mean 'width'"),
        ({"model.network.patch": 0}, "The DiT's patch is 0"),
    ],
)
def test_a_fault_in_the_last_point_stops_the_first_from_starting(launch, last, message):
    status, _, errors = launch([{"aux.learning_rate": 1e-3}, last])
    assert status == 2
    assert f"At the sweep point {next(iter(last))}=" in errors
    assert message in errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parallel=0"], "at least 1"),
        (["--slurm=nodes=2"], "Add --launcher=slurm"),
        (["--halving"], "--stop_at=100 --rank_by=loss"),
        (["--halving=1", "--stop_at=2", "--rank_by=loss"], "one point in 2 or more"),
        (["--halving", "--stop_at=2", "--rank_by=fid", "--eval_names=fid"], "--mode=train_eval"),
        (["--rank_by=loss:up"], "NAME:max"),
        (["--eval_names=fdi"], "no evaluator 'fdi'"),
        (["--eval_names=fid"], "There is no run"),
    ],
)
def test_bad_flags_are_refused(launch, flags, message):
    status, _, errors = launch([{"seed": 1}], *flags)
    assert status == 2
    assert message in errors


def test_sweep_flags_need_a_sweep(tmp_path, capsys):
    assert tiny.launch(tmp_path, "--parallel=2") == 2
    assert "--parallel is for sweeps" in capsys.readouterr().err


def test_a_dry_run_lists_each_point_on_one_line(launch):
    status, output, _ = launch([{"seed": 1}, {"seed": 2}, {"seed": 1}], "--dry_run")
    assert status == 0
    assert [line.split()[-1] for line in output.splitlines()] == ["seed=1", "seed=2"]


def test_a_long_listing_still_checks_its_fields(launch):
    points = "[{'seed': seed} for seed in range(10_000)]"
    status, output, _ = launch(points, "--dry_run")
    assert (status, len(set(output.splitlines()))) == (0, 10_000)
    status, _, errors = launch(points + " + [{'seed': 'x'}]", "--dry_run")
    assert (status, "seed is a number" in errors) == (2, True)
