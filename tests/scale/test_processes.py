"""Two real processes on loopback. Their addresses are given, so JAX detects no cluster."""

import argparse
import contextlib
import shutil
import socket
from signal import SIGKILL, SIGTERM

import forked
import numpy as np
import PIL.Image
import pytest
import reference_run
from reference_run import arguments, losses, rows

from diffuse.cli import devices
from diffuse.errors import UserError
from diffuse.runs import checkpoints


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def slurm(index, count=2, **more):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": str(count),
        "SLURM_PROCID": str(index),
        "SLURM_LOCALID": str(index),
    } | more


def run_pair(command, *, by_slurm=False, second_traps=()):
    port = free_port()
    with contextlib.ExitStack() as stack:
        pair = []
        for index, traps in enumerate(((), second_traps)):
            flags = f"--coordinator_address=127.0.0.1:{port} --num_processes=2 --process_id={index}"
            environment = slurm(index, JAX_COORDINATOR_PORT=str(port)) if by_slurm else {}
            work = command if by_slurm else command + flags.split()
            pair.append(stack.enter_context(forked.Process(work, *traps, environment=environment)))
        for process in pair:
            process.wait()
    return pair


def test_two_processes_resume_stop_together_sample_and_score_as_one_does(tmp_path):
    alone = reference_run.copy(tmp_path / "alone")
    assert reference_run.launch(alone, "--eval_names=samples,fid") == 0
    run = reference_run.copy(tmp_path / "run", up_to=2)
    command = arguments(run, "--cfg.fsdp=True", "--cfg.aux.checkpoint_every=100")

    # Only the second gets the signal, as it restores. Earlier reads come before the handler.
    signalled = forked.Trap("open", r"ckpt_2/contents/metadata", SIGTERM, count=6)
    first, second = run_pair(command, second_traps=[signalled])
    assert (first.status, second.status) == (128 + SIGTERM,) * 2, first.output + second.output
    assert checkpoints.checkpoint_steps(run) == [2, 4]
    assert (run / "checkpoints/ckpt_4/default/ocdbt.process_1").is_dir()
    assert "Step 4 is saved" in first.output
    assert second.output == ""

    evaluating = ["--cfg.evals.samples.every=6", "--cfg.evals.fid.every=6"]
    first, second = run_pair(command + evaluating, by_slurm=True)
    assert (first.status, second.status) == (0, 0), first.output + second.output
    assert "2 × cpu" in first.output
    assert second.output == ""

    # The same losses mean that each drew its own half of the data and of the noise.
    np.testing.assert_allclose(losses(run), losses(alone), atol=1e-5)
    (score,), (expected,) = rows(run, "fid"), rows(alone, "fid")
    assert score["fake_count"] == 32
    assert score["fd_pixels_2"] == pytest.approx(expected["fd_pixels_2"], rel=1e-2)
    pictures = [PIL.Image.open(folder / "samples/000000006.png") for folder in (run, alone)]
    np.testing.assert_allclose(*(np.asarray(picture, int) for picture in pictures), atol=1)
    assert len(list(run.glob("samples/events.*"))) == 1

    shutil.rmtree(run / "checkpoints/ckpt_6")
    killed = forked.Trap("open", r"ckpt_4/contents/metadata", SIGKILL)
    first, _ = run_pair(command, second_traps=[killed])
    assert first.status == 1
    assert first.output.endswith("has ended. Start them all again to resume.\n")

    for process in run_pair([*command, "--cfg.seed=1"]):
        assert process.status == 2
        assert "seed: 0 then, 1 now" in process.output


def settings(environment=None, **flags):
    unset = dict.fromkeys(("coordinator_address", "num_processes", "process_id"))
    return devices.cluster_settings(argparse.Namespace(**unset | flags), environment or {})


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("n[007-009,012],b", "n007"), ("r[2,3]n[1-4].site", "r2n1.site")],
)
def test_the_first_of_slurms_nodes_coordinates(nodes, first):
    found = settings(slurm(1, SLURM_STEP_NODELIST=nodes))
    assert found["coordinator_address"] == f"{first}:61447"
    assert (found["num_processes"], found["process_id"]) == (2, 1)
    assert found["cluster_detection_method"] == "deactivate"


def test_tasks_share_a_nodes_gpus_unless_slurm_has_shared_them_out():
    four = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}
    assert settings(slurm(1, **four))["local_device_ids"] == [2, 3]
    assert "local_device_ids" not in settings(slurm(1, SLURM_STEP_NUM_NODES="2", **four))
    assert "local_device_ids" not in settings(slurm(1, **four | {"CUDA_VISIBLE_DEVICES": "2,3"}))


def test_a_process_is_alone_unless_it_is_told_otherwise():
    assert settings() is None
    assert settings(slurm(0, count=1)) is None
    assert settings({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) is None  # A batch script.
    assert settings(slurm(0), num_processes=1) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_processes": 2}, "also needs --coordinator_address and --process_id"),
        ({"coordinator_address": "localhost", "num_processes": 2, "process_id": 0}, "HOST:PORT"),
        ({"coordinator_address": "localhost:1", "num_processes": 2, "process_id": 2}, "from 0"),
    ],
)
def test_flags_that_cannot_join_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        settings(**flags)
