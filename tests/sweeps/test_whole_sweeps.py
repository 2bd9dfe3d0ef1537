"""Real sweeps of the tiny model. Each process takes many seconds to start, so they are few."""

import json
import pathlib
import types

import pytest
import tiny
from toy_sweep import results

RATES = """
def sweep():
    yield {"aux.learning_rate": 1e-5}
    yield {"aux.learning_rate": 6e-3}
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    (root / "rates.py").write_text(RATES)
    flags = [f"--sweep={root}/rates.py", "--parallel=2"]
    done = tiny.run(root / "runs", *flags)
    assert done.returncode == 0, done.stderr
    return types.SimpleNamespace(folder=root / "runs", flags=flags, output=done.stdout)


def logs_of(folder):
    return {log: log.read_text() for log in folder.glob("*/output.log")}


@pytest.mark.end_to_end
def test_a_sweep_trains_each_point_with_its_overrides(trained):
    rows = results(trained.folder)
    assert [(row["status"], row["step"]) for row in rows] == [("done", "6")] * 2
    for row, rate in zip(rows, (1e-5, 6e-3), strict=True):
        config = json.loads((pathlib.Path(row["workdir"]) / "config.json").read_text())
        assert config["aux"]["learning_rate"] == float(row["aux.learning_rate"]) == rate
    assert float(rows[1]["loss"]) < float(rows[0]["loss"])
    table = [line.split()[0] for line in trained.output.strip().splitlines()]
    assert table == ["aux.learning_rate", "0.006", "1e-05"]


def test_running_again_starts_nothing(trained):
    before = logs_of(trained.folder)
    assert tiny.launch(trained.folder, *trained.flags) == 0
    assert logs_of(trained.folder) == before
    assert [row["status"] for row in results(trained.folder)] == ["done", "done"]


def test_a_changed_config_is_not_taken_for_finished(trained, capsys):
    assert tiny.launch(trained.folder, *trained.flags, "--cfg.seed=5") == 2
    assert "seed: 0 then, 5 now" in capsys.readouterr().err
