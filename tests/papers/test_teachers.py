"""What was stored with DINOv2's plain tokens goes on with them. New runs get REPA's."""

import json

import numpy as np
import tiny

from diffuse import data
from diffuse.runs import checkpoints

PLAIN, AUTHORS = "dinov2_small_56", "dinov2_small_56_antialiased"
NAMED = {"name": "synthetic:8x8x3:2", "fingerprint": ""}
OVERRIDES = {"aux.data": "synthetic:8x8x3:2", "model.objective.block": 1}


def teacher_of(trainer):
    name = trainer.train_ds.encoding.teacher.name
    assert trainer.data_record["antialiased"] == (name == AUTHORS)
    return name


def test_a_run_keeps_its_teacher(tmp_path, monkeypatch):
    assert teacher_of(tiny.trainer(tmp_path, OVERRIDES, "repa")) == AUTHORS
    monkeypatch.setattr(checkpoints, "checkpoint_steps", lambda run: [2])
    monkeypatch.setattr(checkpoints, "damage", lambda *_, **__: None)
    contents = checkpoints.checkpoint_folder(tmp_path, 2) / checkpoints.CONTENTS
    contents.parent.mkdir(parents=True)
    for record, name in [({}, PLAIN), ({"teacher": PLAIN}, PLAIN), ({"teacher": AUTHORS}, AUTHORS)]:
        contents.write_text(
            json.dumps({"format_version": 1, "config": None, "data": NAMED | record})
        )
        assert teacher_of(tiny.trainer(tmp_path, OVERRIDES, "repa")) == name


def test_shards_of_plain_tokens_are_still_read(tmp_path):
    np.save(tmp_path / "images.npy", np.zeros((8, 8, 8, 3), np.uint8))
    data.prepare(
        data.open_dataset(str(tmp_path / "images.npy")),
        tmp_path / "shards",
        features=lambda images: np.full((len(images), 4, 4, 384), 7.0),
        features_name=PLAIN,
    )
    overrides = OVERRIDES | {"aux.data": str(tmp_path / "shards")}
    trainer = tiny.trainer(tmp_path / "run", overrides, "repa")
    assert teacher_of(trainer) == PLAIN
    assert "features" in trainer.train_ds.encoding.stored_fields(trainer.train_ds.info)
