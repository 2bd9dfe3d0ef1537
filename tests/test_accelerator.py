"""`pytest -m accelerator`: the default device trains as a CPU does, and every command works on it.

With no accelerator, a CPU computes in an accelerator's bfloat16, and is held to the same bounds.
"""

import concurrent.futures
import contextlib
import dataclasses
import io
import json
import multiprocessing
import os
import pathlib
import re
import shutil
import subprocess
import sys

import attention_cases
import first_updates
import jax
import numpy as np
import pytest
import tiny
from reference_run import losses
from released_runs import unpack

import diffuse
from diffuse.cli.main import main
from diffuse.nn import mesh
from diffuse.nn.attention import dot_product_attention
from diffuse.utils import runtime

pytestmark = pytest.mark.accelerator


@pytest.fixture(scope="module", autouse=True)
def optimised():
    """An accelerator's faults may lie in the optimisations that the other tests leave out."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", before and jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    unpack(tiny.ROOT / "tests/fixtures/release_acf8ec6.zip", folder)
    return folder


@pytest.fixture(scope="module")
def results(request, released):
    """By config, what the device and a CPU give. Compiling takes the time, so it is spread out."""
    calls = (getattr(item, "callspec", None) for item in request.session.items)
    names = [call.params["shipped"] for call in calls if call and "shipped" in call.params]
    workers, context = max(runtime.usable_cores() // 3, 1), multiprocessing.get_context("spawn")
    with (
        concurrent.futures.ProcessPoolExecutor(workers, context) as processes,
        concurrent.futures.ThreadPoolExecutor(workers) as threads,
    ):
        cpu = [processes.submit(first_updates.on_the_cpu, name, released) for name in names]
        trainers = (first_updates.small_trainer(name, released, "bfloat16") for name in names)
        device = [threads.submit(first_updates.measure, trainer) for trainer in trainers]
    return dict(zip(names, zip(device, cpu, strict=True), strict=True))


@pytest.mark.parametrize("shipped", first_updates.CONFIGS)
def test_the_fresh_state_and_the_first_updates_are_the_cpus(results, shipped):
    (fresh, found, last), (start, expected, end) = (side.result() for side in results[shipped])
    for name in start:
        np.testing.assert_allclose(fresh[name], start[name], 1e-3, 1e-5, err_msg=name)
    np.testing.assert_allclose(found, expected, rtol=0.03)
    assert last["collections.skipped_updates.total"] == 0

    names = [name for name in start if name.startswith("params.")]
    moved, missed = (
        np.linalg.norm(np.concatenate([(end[name] - other[name]).ravel() for name in names]))
        for other in (start, last)
    )
    assert missed < 0.5 * moved


def test_no_two_arrays_of_a_fresh_state_share_a_buffer(tmp_path):
    """The step donates them all."""
    shards = [
        s
        for x in jax.tree.leaves(tiny.trainer(tmp_path).init_state())
        for s in x.addressable_shards
    ]
    assert len({shard.data.unsafe_buffer_pointer() for shard in shards}) == len(shards)


def assert_near(found, expected, part):
    assert np.linalg.norm(found - expected) < part * np.linalg.norm(expected)


ATTENTION = {
    "even": {"batch": 8, "tokens": 64, "keys": 64, "size": 64},
    "odd": {"batch": 8, "tokens": 49, "keys": 49, "size": 32},
    "text": {"batch": 8, "tokens": 256, "keys": 77, "size": 72, "masked": True},
    "many heads": {"batch": 4104, "tokens": 4, "keys": 4, "heads": 16},
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_and_its_gradients_are_exact_but_for_rounding(case):
    given = attention_cases.inputs(**ATTENTION[case], dtype=jax.numpy.bfloat16)
    placed = jax.tree.map(mesh.over_local_devices, given)
    program = jax.jit(attention_cases.both_ways(dot_product_attention)).lower(*placed).compile()
    capability = getattr(jax.devices()[0], "compute_capability", "")
    if re.fullmatch(r"\d+\.\d+", capability) and float(capability) >= 8:
        assert "fmha" in program.as_text() or runtime.is_deterministic()
    for found, wanted in zip(program(*placed), attention_cases.exact(*given), strict=True):
        found = np.asarray(found, float)
        assert_near(found, wanted, 0.015)
        # No example's fault is averaged away.
        errors, sizes = (np.sqrt((x**2).sum(axis=(1, 2, 3))) for x in (found - wanted, wanted))
        assert (errors < 0.03 * np.maximum(sizes, sizes.mean())).all()


def test_text_trains_with_fsdp_at_the_width_of_dit_xl(tmp_path):
    """On several GPUs, the partitioner would give the queries and the keys different layouts."""
    width, heads = (16, 2) if jax.default_backend() == "cpu" else (1152, 16)
    network = {"width": width, "heads": heads, "dtype": "bfloat16"}
    fields = {f"model.network.{name}": value for name, value in network.items()}
    fields |= {"fsdp": True, "aux.data": "captioned_shapes", "evals": {}}
    trainer = tiny.trainer(tmp_path, fields, "text").smoke_test(str(tmp_path))
    trainer = trainer.replace(train_ds=dataclasses.replace(trainer.train_ds, batch_size=32))
    _, found, last = first_updates.measure(trainer)
    assert np.isfinite(found).all() and last["collections.skipped_updates.total"] == 0


def test_samples_and_exports_are_those_that_a_cpu_stored(released, monkeypatch):
    monkeypatch.chdir(released)
    assert main(["export", "dit", "exported"]) == 0
    for model in ("dit", "exported"):
        assert main(["sample", model, "--num=4", f"--out={model}_now.npy"]) == 0
        assert_near(np.load(f"{model}_now.npy"), np.load("dit.npy"), 0.03)


@pytest.mark.parametrize("name", ["photos", "distill"])
def test_a_cpus_run_resumes_with_the_losses_that_it_would_have_had(released, name, monkeypatch):
    monkeypatch.chdir(released)
    assert main(["train", f"--resume={name}"]) == 0
    rows = map(json.loads, pathlib.Path(f"{name}.jsonl").read_text().splitlines())
    expected = [(row["step"], row["loss"]) for row in rows if row["collection"] == "train"]
    np.testing.assert_allclose(losses(released / name), expected, rtol=0.03)


def test_a_paused_run_ends_as_one_that_never_stopped(tmp_path):
    assert tiny.launch(tmp_path / "whole") == 0
    assert tiny.launch(tmp_path / "paused", "--stop_at=4") == tiny.launch(tmp_path / "paused") == 0
    whole, paused = (diffuse.load(tmp_path / name).sample(4) for name in ("whole", "paused"))
    assert_near(paused.astype(float), whole.astype(float), 0.01)


@pytest.fixture(scope="module")
def both(released):
    """Runs a command with a bfloat16 model here, and with its float32 twin on a CPU."""
    shutil.copytree(released / "dit.export", released / "bfloat16")
    record = json.loads((released / "bfloat16/model.json").read_text())
    record["network"]["dtype"] = "bfloat16"
    (released / "bfloat16/model.json").write_text(json.dumps(record))

    def run(command, *flags):
        inputs = [str(released / "source.npy"), "--labels=cat"]
        here, there = ([flag.format(side) for flag in flags] for side in ("device", "cpu"))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main([command, str(released / "bfloat16"), *inputs, *here]) == 0
        words = [sys.executable, "-m", "diffuse", command, released / "dit.export", *inputs, *there]
        on_cpu = subprocess.check_output(words, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        return printed.getvalue(), on_cpu

    return run


def test_an_edit_is_the_cpus_and_keeps_what_is_not_masked(both, released):
    both("edit", f"--mask={released}/mask.npy", "--steps=16", f"--out={released}/{{}}.npz")
    found, expected = (np.load(released / f"{side}.npz")["arr_0"] for side in ("device", "cpu"))
    kept = np.load(released / "mask.npy")[..., 0] == 0
    np.testing.assert_array_equal(found[kept], np.load(released / "source.npy")[kept])
    assert_near(found[~kept].astype(float), expected[~kept].astype(float), 0.05)


def test_a_likelihood_is_the_cpus_at_full_precision(both):
    found, expected = (json.loads(text)["bits_per_dim"] for text in both("likelihood", "--json"))
    assert found == pytest.approx(expected, abs=1e-3)
