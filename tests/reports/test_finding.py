import subprocess
import sys

import numpy as np
import pytest
from etils import epath
from made_runs import make_run, make_sweep
from PIL import Image

from diffuse.cli.main import main
from diffuse.errors import RunFailure
from diffuse.reports import galleries, page, trials
from diffuse.reports.trials import Trial
from diffuse.runs import locking


def statuses(folder):
    groups = trials.find_groups(epath.Path(folder))
    return [{trial.folder.name: trial.status for trial in group.trials} for group in groups]


def test_a_folder_of_runs_and_sweeps_in_every_state(tmp_path):
    make_run(tmp_path / "deep" / "done")
    make_run(tmp_path / "paused", saved=10, config={"stop_after_steps": 10})
    make_run(tmp_path / "killed", saved=10)
    (make_run(tmp_path / "damaged") / "config.json").write_text("{")
    failed = make_run(tmp_path / "failed", saved=10)
    with pytest.raises(RunFailure), page.recording_outcome(failed):
        raise RunFailure("Training diverged.")
    # The command that ran this sweep was killed, and so never wrote these points' last states.
    points = [({"a": 0}, "running", {}), ({"a": 1}, "running", {"saved": 10})]
    make_sweep(tmp_path / "sweep", [*points, ({"a": 2}, "pending", None)])

    with locking.held(make_run(tmp_path / "live", saved=10)):
        assert main(["report", str(tmp_path)]) == 0
        assert statuses(tmp_path) == [
            {
                **{"done": "done", "paused": "paused", "killed": "interrupted"},
                **{"damaged": "unreadable", "failed": "failed", "live": "running"},
            },
            {"p0": "done", "p1": "interrupted", "p2": "pending"},
        ]
    html = (tmp_path / "report.html").read_text()
    assert "error: Training diverged." in html
    assert "config.json is not valid JSON" in html
    assert "error: Training diverged." in (failed / "report.html").read_text()

    with page.recording_outcome(failed):
        pass
    assert statuses(failed) == [{"failed": "interrupted"}]


def test_runs_are_told_apart_by_the_fields_that_matter(tmp_path):
    networks = [{"__qualname__": "nn:DiT", "width": w, "patch": 2} for w in (8, 16)]
    networks.append({"__qualname__": "nn:UNet", "levels": 3})
    for index, network in enumerate(networks):
        rate = {"aux": {"learning_rate": index / 8}, "optimizer": {"rate": index / 8}}
        make_run(tmp_path / str(index), config={"network": network} | rate)
    (group,) = trials.find_groups(epath.Path(tmp_path))
    assert [trial.fields for trial in group.trials] == [
        {"network": "DiT", "network.width": 8, "aux.learning_rate": 0},
        {"network": "DiT", "network.width": 16, "aux.learning_rate": 0.125},
        {"network": "UNet", "aux.learning_rate": 0.25},
    ]


def test_a_run_that_changed_on_the_way_is_repeated_by_its_commands_in_turn(tmp_path):
    earlier = [{"command": ["diffuse", "train", "--first"], "from_step": 0}]
    ran = {"command": ["diffuse", "train", "--then"], "from_step": 10, "earlier_commands": earlier}
    html = page.write(make_run(tmp_path, ran=ran)).read_text()
    assert ">diffuse train --first --stop_at=10\ndiffuse train --then<" in html


def test_many_large_or_damaged_pictures_make_a_small_gallery(tmp_path):
    run = make_run(tmp_path / "run", saved=250)
    noise = np.random.default_rng(0).integers(256, size=(1200, 2000, 3), dtype=np.uint8)
    Image.fromarray(noise).save(run / "samples" / "000000250.png", compress_level=0)
    (run / "samples" / "000000010.png").write_bytes(b"not a picture")
    (gallery,) = galleries.collect([Trial(run, {})], leaders=1)
    assert list(gallery.reels[0].frames) == [130, 250]
    assert len(gallery.reels[0].frames[250].address) < 2**19
    # Past the leaders, a run has its last picture, while there is room for every run's.
    small = Trial(make_run(tmp_path / "small"), {})
    (gallery,) = galleries.collect([small, small, Trial(run, {}), small], leaders=1)
    kept = {reel.place: list(reel.frames) for reel in gallery.reels}
    assert kept == {0: [10, 20, 30], 1: [30], 3: [30]}


@pytest.mark.parametrize(("name", "message"), [("missing", "no folder"), ("", "no run or sweep")])
def test_a_folder_with_nothing_to_report_is_refused(tmp_path, capsys, name, message):
    assert main(["report", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_report_that_cannot_be_written_does_not_fail_the_run(tmp_path, capsys):
    run = make_run(tmp_path / "run")
    (run / "report.html" / "in the way").mkdir(parents=True)
    with page.recording_outcome(run):
        pass
    assert "warning: No report was written" in capsys.readouterr().err


def test_a_report_loads_no_heavy_library(tmp_path):
    program = (
        "import sys; from diffuse.cli.main import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'jax', 'kauldron', 'tensorflow'} & sys.modules.keys()"
    )
    run = make_run(tmp_path / "run")
    subprocess.run([sys.executable, "-c", program, "report", run], check=True)
    assert (run / "report.html").exists()
