import sys

import forked
from gcs_stand_in import BUCKET, Store
from toy_sweep import ToySweep, results

from diffuse.cli.main import main
from diffuse.runs import checkpoints, metrics
from diffuse.sweeps import sharing
from diffuse.sweeps.launchers import Allocation, LocalLauncher
from diffuse.sweeps.scheduling import Scheduler
from diffuse.utils import files


def fail_twice_and_report():
    sweep = ToySweep(files.absolute(f"gs://{BUCKET}/team/sweep"), [{"a": 1}])
    for attempt in ("first", "second"):
        command = [sys.executable, "-c", f"exit('The {attempt} fault.')"]
        scheduler = Scheduler(sweep.group, LocalLauncher([Allocation()]), lambda _, c=command: c)
        scheduler.advance(sweep.plans, None)
    source, run = (files.absolute(f"gs://{BUCKET}/shared/{name}") for name in "ab")
    files.write_text(checkpoints.checkpoint_folder(source, 2) / checkpoints.CONTENTS, "{}")
    checkpoints.finish(source, 2)
    metrics.append(source, {"step": 2, "collection": "train", "loss": 0.5})
    sharing.take_over(source, 2, run, [])
    assert checkpoints.saved_step(run) == 2 and metrics.read(run) == metrics.read(source)
    assert not checkpoints.damage(checkpoints.checkpoint_folder(run, 2))
    assert main(["report", f"gs://{BUCKET}/team"]) == 0


def test_a_sweep_keeps_its_logs_results_and_report_in_a_bucket(tmp_path):
    with Store() as store:
        process = forked.run(forked.Call(fail_twice_and_report), environment=store.environment)
    assert process.status == 0, process.output
    home = store.download("team", tmp_path / "team")
    assert [row["status"] for row in results(home / "sweep")] == ["failed"]
    assert "The first fault.\nThe second fault." in (home / "report.html").read_text()
