"""Run folders and sweeps written by hand, for the tests of reports."""

import json

from etils import epath
from PIL import Image

from diffuse.reports import trials
from diffuse.reports.trials import Group, Trial
from diffuse.runs import checkpoints


def make_run(folder, *, saved=30, loss=1.0, score=None, config=None, ran=None, classes=("a", "b")):
    """Its loss falls to `loss`, and its picture at a step has that step's grey."""
    folder = epath.Path(folder)
    checkpoints.checkpoint_folder(folder, saved).mkdir(parents=True)
    (folder / "samples").mkdir()
    steps = range(10, saved + 1, 10)
    rows = [{"step": s, "collection": "train", "loss": loss * saved / s} for s in steps]
    rows += [{"step": saved, "collection": "fid", "fid": score, "settings": {}}] * bool(score)
    add_rows(folder, rows)
    for step in steps:
        Image.new("L", (20, 12), step).save(folder / "samples" / f"{step:09d}.png")
    command = ["diffuse", "train", f"--workdir={folder.name}"]
    for name, content in {
        "config": {"num_train_steps": 30, "workdir": str(folder), "seed": 0} | (config or {}),
        "model": {"class_names": list(classes)},
        "run": {"format_version": 1, "command": command, "devices": ["cpu"]} | (ran or {}),
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def add_rows(folder, rows):
    with open(folder / "metrics.jsonl", "a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def add_score(folder, score, step=30, **settings):
    settings = {"num_samples": 1000, "seed": 0, "data": "a" * 64} | settings
    row = {"step": step, "collection": "fid", "fid": score, "fake_count": settings["num_samples"]}
    add_rows(folder, [row | {"settings": settings}])


def texts(table):
    return [table.headers, *([cell.text for cell in row] for row in table.rows)]


def make_sweep(folder, points, rank_by=None):
    """Each point is its overrides, its status, and `make_run`'s options or None for no folder."""
    folder, made = epath.Path(folder), []
    for index, (overrides, status, options) in enumerate(points):
        command = ["diffuse", "train", f"--sweep_config={json.dumps(overrides)}"]
        if options is not None:
            make_run(folder / f"p{index}", **{"ran": {"command": command}} | options)
        made.append(Trial(folder / f"p{index}", overrides, status, command).refresh())
    sweep = Group(folder, made, [["diffuse", "train", "--sweep=grid.py"]], rank_by)
    trials.write_sweep(sweep)
    return sweep
