"""`gs://` paths, against a stand-in on loopback. Only forked processes open them."""

import json
import re
import time
from signal import SIGKILL

import forked
import numpy as np
import PIL.Image
import pytest
import reference_run
import tiny_t5
from gcs_stand_in import BUCKET, FORBIDDEN_BUCKET, Store
from reference_run import arguments, rows

from diffuse import data
from diffuse.cli import request
from diffuse.cli.main import main
from diffuse.conditions import Text
from diffuse.errors import RunFailure, UserError
from diffuse.runs import locking, metrics
from diffuse.utils import files

RUN = f"gs://{BUCKET}/run"


@pytest.fixture
def store():
    with Store() as started:
        yield started
    assert started.strange_requests == []


def succeed(store, work):
    process = forked.run(work, environment=store.environment)
    assert process.status == 0, process.output
    return process.output


def test_a_run_in_a_bucket_is_killed_damaged_resumed_watched_and_brought_home(store, tmp_path):
    store.put("team/004_other/run.json", b"{}")
    reference, prefix = reference_run.folder(), "team/005_mine"
    command = arguments("mine", f"--bucket={BUCKET}", "--prefix=team")
    gate, environment = forked.Gate(tmp_path), store.environment

    with forked.Process(command, forked.at_row(5, gate), environment=environment) as trainer:
        trainer.wait_for(lambda: f"{prefix}/checkpoints/ckpt_4/checksums.json" in store.objects)
        second = forked.run(command, environment=environment)
        assert second.status == 2 and "Another trainer" in second.output
        trainer.send(SIGKILL)
    manifest = f"{prefix}/checkpoints/ckpt_4/default/manifest.ocdbt"
    store.put(manifest, store.objects[manifest][:-1])
    store.put(f"{prefix}/checkpoints/ckpt_5/default/half", b"of a save")

    command.append("--cfg.checkpointer.max_to_keep=2")
    with forked.Process(command, forked.at_row(1, gate), environment=environment) as trainer:
        trainer.wait_for(lambda: "resuming at step 2" in trainer.output)
        with forked.Process([*command, "--eval_names=fid"], environment=environment) as watcher:
            watcher.wait_for(lambda: "Waiting for the trainer" in watcher.output)
            gate.open()
            assert (trainer.wait(), watcher.wait()) == (0, 0), trainer.output + watcher.output
    assert "step 4 is damaged" in trainer.output

    home = store.download(prefix, tmp_path / "home")
    reference_run.assert_same(home)
    assert reference_run.checkpoint_names(home) == ["ckpt_4", "ckpt_4.damaged", "ckpt_6"]
    assert {2, 6} <= {row["step"] for row in rows(home, "fid")}
    assert len(list(home.glob("metrics.parts/*"))) == 3
    assert len(list(home.glob("train/events.*"))) == 2
    assert {"8", "8, resuming at step 2"} == set(
        re.findall("steps at batch (.*)", (home / "train.log").read_text())
    )
    assert not (home / locking.LEASE_FILENAME).exists()

    remote, exported = f"gs://{BUCKET}/{prefix}", f"gs://{BUCKET}/export"
    succeed(store, ["export", remote, exported])
    assert main(["export", str(reference), str(tmp_path / "export")]) == 0
    weights = (tmp_path / "export/model.safetensors").read_bytes()
    assert store.objects["export/model.safetensors"] == weights


def prepare_and_read(photos):
    folder, shards = f"gs://{BUCKET}/photos", f"gs://{BUCKET}/shards"
    assert main(["prepare", folder, shards]) == 0
    local = data.open_dataset(str(photos))
    for source in (folder, shards):
        remote = data.open_dataset(source)
        assert remote.info.class_names == ("cat", "dog")
        np.testing.assert_equal(remote.read(range(4)), local.read(range(4)))
    assert data.open_dataset(folder).info.fingerprint == local.info.fingerprint


def test_data_is_read_from_a_bucket_and_prepared_into_one(store, tmp_path):
    for index, name in enumerate(("cat/a.png", "cat/b.png", "dog/a.png", "dog/b.png")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PIL.Image.new("RGB", (8, 8), (index * 50, 0, 9)).save(tmp_path / name)
        store.put(f"photos/{name}", (tmp_path / name).read_bytes())
    succeed(store, forked.Call(prepare_and_read, tmp_path))


def prepare_tokens_and_read(encoder):
    shards, text = f"gs://{BUCKET}/shards", Text(encoder=encoder)
    for _ in range(2):
        assert (
            main(["prepare", "captioned_shapes:count=2", shards, f"--text_encoder={encoder}"]) == 0
        )
    remote = data.open_dataset(shards, extra_fields=["text"])
    captions = data.open_dataset("captioned_shapes", extra_fields=["text"])[1]["text"]
    assert remote[1]["text"] == captions
    (stored,) = remote.captions.token_stores
    computed = [tokens.tobytes() for tokens in text.tokens(captions, cache=False)]
    assert stored.read(captions) == dict(zip(captions, computed, strict=True))


def test_captions_and_their_tokens_are_prepared_into_a_bucket(store, tmp_path):
    succeed(store, forked.Call(prepare_tokens_and_read, tiny_t5.write(tmp_path)))


def lease_of_another_machine(age):
    holder = {"owner": "other", "host": "far", "machine": "far", "pid": 1}
    return json.dumps(holder | {"time": time.time() - age}).encode()


def hold_until_lost():
    with locking.held(files.absolute(RUN)) as check, pytest.raises(RunFailure, match="taken"):
        print("Held.", flush=True)
        forked.wait_for(check)


def test_a_lease_is_refused_while_it_beats_taken_when_it_stops_and_its_loss_is_noticed(store):
    name = f"run/{locking.LEASE_FILENAME}"
    store.put(name, lease_of_another_machine(0))
    with forked.Process(arguments(RUN), environment=store.environment) as second:
        while second.status is None:
            store.put(name, lease_of_another_machine(0))
            time.sleep(0.1)
    assert second.status == 2 and "Another trainer" in second.output

    store.put(name, lease_of_another_machine(locking.SECONDS_TO_EXPIRY - 1))
    with forked.Process(forked.Call(hold_until_lost), environment=store.environment) as holder:
        holder.wait_for(lambda: "Held." in holder.output)
        while holder.status is None:
            store.put(name, lease_of_another_machine(0))
            time.sleep(0.1)
    assert holder.status == 0, holder.output
    assert json.loads(store.objects[name])["owner"] == "other"


def write_rows(collection):
    for step in range(1, 11):
        metrics.append(files.absolute(RUN), {"step": step, "collection": collection})
        metrics.publish(files.absolute(RUN))


def test_writers_at_the_same_time_lose_no_row(store, tmp_path):
    trainer, evaluator = (
        forked.Process(forked.Call(write_rows, name), environment=store.environment)
        for name in ("train", "fid")
    )
    with trainer, evaluator:
        assert (trainer.wait(), evaluator.wait()) == (0, 0), trainer.output + evaluator.output
    for name in ("train", "fid"):
        found = rows(store.download("run", tmp_path), name)
        assert [row["step"] for row in found] == list(range(1, 11))


@pytest.mark.parametrize("bucket", ["missing", FORBIDDEN_BUCKET])
def test_a_bucket_that_cannot_be_used_is_a_short_error(store, bucket):
    process = forked.run(arguments(f"gs://{bucket}/run"), environment=store.environment)
    assert process.status == 2, process.output
    assert process.output.startswith(f"error: Cannot reach gs://{bucket}")


def test_runs_in_a_local_bucket_are_numbered_and_a_known_name_keeps_its_number(tmp_path):
    def place(name):
        folder = request.numbered_folder(str(tmp_path), "team/", name)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder.relative_to(tmp_path))

    names = ["runs/dit", "imagenet/dit", "dit", "it"]
    assert [place(name) for name in names] == [
        "team/001_dit",
        "team/002_imagenet_dit",
        "team/001_dit",
        "team/003_it",
    ]
    with pytest.raises(UserError, match="the run's name"):
        place("..")
