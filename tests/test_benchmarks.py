"""The parts of the benchmarks that decide what their figures mean."""

import importlib
import importlib.util
import json
import os
import re
import subprocess
import sys

import forked
import jax
import numpy as np
import PIL.Image
import pytest
import tiny
from tiny import ROOT

import diffuse
from diffuse import pixels
from diffuse.nn import DiT


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_the_peer_is_the_same_network_and_its_matmuls_are_counted(torch, benchmark_module):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    shape = benchmark_module("speed.workloads").Shape(32, 3, 4, 32, 2, 2, 2)
    ours = DiT(patch=4, width=32, depth=2, heads=2, num_classes=10, null_class=True)
    random = np.random.default_rng(0)
    given = random.normal(size=(2, 32, 32, 3)).astype("f4"), np.float32([0.2, 0.9]), np.arange(2)
    shapes = jax.eval_shape(ours.init, jax.random.key(0), *given)["params"]
    params = jax.tree.map(lambda s: random.normal(0, 0.1, s.shape).astype("f4"), shapes)

    layers = {"time.0": params["time"]["first"], "time.2": params["time"]["second"]}
    layers |= {"patches": params["patches"], **params["final"]}
    for index in range(2):
        block = params[f"block_{index}"]
        parts = {"modulation": block["modulation"], **block["attention"], **block["mlp"]}
        layers |= {f"blocks.{index}.{name}": layer for name, layer in parts.items()}
    weights = {"label.weight": params["label"]["embedding"]}
    for name, layer in layers.items():
        weights |= {f"{name}.weight": layer["kernel"].T, f"{name}.bias": layer["bias"]}
    peer = benchmark_module("speed.torch_side").DiT(shape)
    peer.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        actual = peer(*map(torch.tensor, given))
    wanted = jax.jit(ours.apply)({"params": params}, *given).prediction
    np.testing.assert_allclose(actual, wanted, atol=1e-4)
    assert shape.flops("train") == pytest.approx(3 * counter.get_total_flops(), rel=0.01)


def test_the_peer_too_skips_an_update_that_is_not_finite(torch, benchmark_module):
    guarded_step = benchmark_module("speed.torch_side").guarded_step
    weights = torch.tensor([0.0, 4.0], requires_grad=True)
    optimizer = torch.optim.AdamW([weights], 0.5, weight_decay=0, fused=True)
    guarded_step(optimizer, weights.sum() + torch.nan)
    guarded_step(optimizer, weights.sqrt().sum())
    assert weights.tolist() == [0, 4]
    assert guarded_step(optimizer, weights @ torch.tensor([3.0, -4.0])) == 5
    assert weights.tolist() == pytest.approx([-0.5, 4.5])


def test_the_time_to_a_distance_is_read_between_points_and_never_beyond(torch, benchmark_module):
    module = benchmark_module("quality.time_to_quality")
    curve = [module.Point(s, [{"d": 900 / s**0.5}, {"d": 1100 / s**0.5}]) for s in (4, 100, 400)]
    assert module.reached(curve, "d", 200) == pytest.approx(25)
    assert module.reached(curve, "d", 900) == 4
    assert module.reached(curve, "d", 49) is None
    assert "at least 225.0 times" in module.verdict(curve, module.Point(900, [{"d": 900}]), "d")


@pytest.mark.parametrize(
    ("best", "most", "tried"), [(8e-3, 9, [2, 4, 8, 16]), (1e-3, 9, [2, 4, 1, 0.5]), (1, 2, [2, 4])]
)
def test_rates_are_tried_until_the_best_lies_between_two(
    torch, benchmark_module, best, most, tried
):
    found = {}
    while rate := benchmark_module("quality.time_to_quality").next_rate(found, most):
        found[rate] = abs(np.log(rate / best))
    assert [1000 * rate for rate in found] == pytest.approx(tried)


def test_each_setting_moves_on_for_as_long_as_that_helps(torch, benchmark_module):
    def badness(settings):
        return abs(settings["scale"] - 3) + (settings["scale"] == 9) * -99 + settings["eta"]

    choices = {"scale": [1, 2, 3, 4, 9], "eta": [0, 1]}
    assert benchmark_module("quality.time_to_quality").climbed(badness, choices) == {
        "scale": 3,
        "eta": 0,
    }


def test_the_diffusers_baseline_draws_the_same_after_a_pause(torch, benchmark_module, tmp_path):
    images, labels = np.random.default_rng(0).integers(256, size=(4, 4, 4, 1)), np.arange(4) % 2
    data = {"images": images.astype("u1"), "labels": labels, "class_names": ["a", "b"]}

    def drawn(steps, name):
        training = benchmark_module("quality.diffusers_baseline").Training(data, steps, 1.0, seed=0)
        training.finish(tmp_path / name)
        return training.sample(labels, steps=2, eta=0.0)

    paused, resumed = drawn(2, "paused.pt"), drawn(4, "paused.pt")
    np.testing.assert_array_equal(resumed, drawn(4, "whole.pt"))
    assert (paused != resumed).any()


def test_a_ledger_measures_once_and_keeps_what_came_before_a_failure(benchmark_module, tmp_path):
    ledger, path = benchmark_module("quality.results").Ledger, tmp_path / "results.json"
    assert ledger(path).once("first", divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        ledger(path).once("second", divmod, 7, 0)
    assert ledger(path).once("first", divmod, 7, 0) == [3, 1]
    assert ledger(path).once("second", abs, -2) == 2


def test_the_judge_tells_real_images_from_noise_copies_and_wrong_labels(
    torch, dinov2_small, benchmark_module, tmp_path, monkeypatch
):
    monkeypatch.setattr(benchmark_module("quality.judge"), "_FEWEST_SEEN", 5000)
    random, labels = np.random.default_rng(0), np.arange(180) % 2
    images = random.integers(128, size=(180, 8, 8, 1)) + 128 * labels[:, None, None, None]
    np.savez(tmp_path / "data.npz", images=images.astype("u1"), labels=labels)
    judge = benchmark_module("quality.judge").Judge(
        str(tmp_path / "data.npz"), 8, tmp_path / "judge"
    )
    assert len({x.tobytes() for part in judge.parts.values() for x in part["images"]}) == 180
    floor, train = judge.floor("report"), judge.parts["train"]
    assert (floor["right"], floor["copies"]) == (1, 0)
    copied = judge.score(train["images"][:30, :, ::-1], 1 - train["labels"][:30], "report")
    assert (copied["right"], copied["copies"]) == (0, 1)
    noise = judge.score(random.integers(256, size=(30, 8, 8, 1), dtype="u1"), labels[:30], "report")
    assert all(noise[space] > 2 * floor[space] for space in ("classifier", "dinov2"))


def test_both_sides_have_the_same_unet_and_its_matmuls_are_counted(torch, benchmark_module):
    from torch.utils.flop_counter import FlopCounterMode

    shape = benchmark_module("speed.workloads").SHAPES["unet"]
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        peer = benchmark_module("speed.torch_side").UNet(torch.contiguous_format)
        peer(torch.zeros(shape.batch, 32, 32, 3), torch.zeros(1), torch.zeros(1, dtype=int))
    assert shape.flops("train") == pytest.approx(3 * counter.get_total_flops(), rel=0.01)
    ours = benchmark_module("speed.jax_side").trainer_of(shape).state_shapes.params
    assert sum(leaf.size for leaf in jax.tree.leaves(ours)) == peer.unet.num_parameters()


@pytest.fixture(scope="module")
def accelerator(tmp_path_factory):
    """The folder and the results of a quick run. Its logs name every module that was imported."""
    out = tmp_path_factory.mktemp("accelerator")
    command = [sys.executable, "-m", "benchmarks.speed.accelerator", "--quick", "--json"]
    command += [f"--out={out}", "--seconds=3000"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stdout or done.stderr
    return out, json.loads(done.stdout)


def test_the_accelerator_benchmark_gives_and_stores_every_part(accelerator):
    out, results = accelerator
    assert results == json.loads((out / "results.json").read_text())
    assert results.keys() == {"machine", "throughput", "attention", "blocks", "training"}
    assert [row["work"] for row in results["throughput"]] == ["sample", "train"]
    for row in results["throughput"]:
        assert row["ours"] > 0 and row["peak_bytes"] > 1e7
        if importlib.util.find_spec("torch"):
            assert row["ratio"] == pytest.approx(row["ours"] / row["peer"])
        else:
            assert "peer_skipped" in row
    assert [bool(row["text"]) for row in results["attention"]] == [False, True]
    # A CPU's kernel has a backward pass of its own, so two different programs were compared.
    assert all(0 < row["dq_error"] < 0.03 for row in results["attention"])
    sizes = {(row["scan"], row["remat"]): row["step_bytes"] for row in results["blocks"]}
    assert len(sizes) == 4 and sizes[True, True] < sizes[True, False] != sizes[False, False]


def test_the_accelerator_benchmark_learns_and_its_grid_is_its_exports(accelerator):
    run, speed, written = accelerator[1]["training"]
    assert run["config"] == "dit" and run["last_loss"] < 0.75 * run["first_loss"]
    assert run["peak_bytes"] > 1e7 and speed["fraction_of_bare"] > 0
    drawn = pixels.grid(diffuse.load(written["export"]).sample(64))
    np.testing.assert_array_equal(PIL.Image.open(written["grid"]), drawn[..., 0])


@pytest.mark.parametrize(
    ("last", "error"),
    [
        ({"step": 8}, "ended at step 8 of 9"),
        ({"skipped_updates": 2}, "skipped 2 updates"),
        ({"loss": None}, "not finite"),
        ({"loss": 1.9}, "loss ended above"),
    ],
)
def test_the_accelerator_benchmark_fails_a_broken_run(benchmark_module, last, error):
    checked_run = benchmark_module("speed.accelerator").checked_run
    first, good = {"step": 1, "loss": 2.0}, {"step": 9, "loss": 0.5, "skipped_updates": 0}
    assert checked_run([first, good], 9) == {"steps": 9, "first_loss": 2.0, "last_loss": 0.5}
    assert error in checked_run([first, good | last], 9)["error"]


def test_a_step_that_skips_its_updates_is_not_timed(benchmark_module, tmp_path):
    trainer = tiny.trainer(tmp_path)
    state = trainer.init_state()
    state = state.replace(params=jax.tree.map(lambda x: x * np.nan, state.params))
    with pytest.raises(RuntimeError, match="3 of 3 updates were not finite"):
        benchmark_module("common.steps").updates(trainer, 3, state)()


def test_the_empty_step_returns_the_real_steps_arrays_and_only_counts(benchmark_module, tmp_path):
    real = tiny.trainer(tmp_path, {"evals.samples.every": None})
    empty = real.replace(trainstep=benchmark_module("common.steps").EmptyStep())
    state, logs = empty.train()
    assert jax.tree.structure((state, logs)) == real.trace_step().out_tree
    jax.tree.map(np.testing.assert_array_equal, state, real.init_state().replace(step=6))


def test_the_accelerator_benchmark_needs_only_what_a_gpu_image_has(accelerator):
    logs = "".join(log.read_text() for log in accelerator[0].glob("*.log"))
    imported = set(re.findall(r"^import time:.*\| +(\w+)", logs, re.MULTILINE))
    absent = "tensorflow gcsfs huggingface_hub imagecodecs matplotlib plotly pyarrow skimage"
    absent += " sklearn submitit tifffile"
    assert "flax" in imported and not imported & set(absent.split())


def test_the_readme_leads_from_every_script_to_its_page():
    scripts = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in ROOT.glob("benchmarks/*/*.py")
        if "ArgumentParser" in path.read_text()
    }
    readme = (ROOT / "benchmarks/README.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` .*\]\(\.\./(docs/[\w-]+\.md)", readme, re.MULTILINE)
    assert {f"benchmarks.{name}" for name, _ in rows} == scripts
    assert all((ROOT / page).exists() for _, page in rows)


def test_a_part_that_hangs_keeps_its_rows_and_leaves_no_child(benchmark_module, tmp_path):
    script = 'sleep 600 & echo "{\\"child\\": $!}" >> "$0"; printf "{half" >> "$0"; wait'
    row, last = benchmark_module("speed.accelerator").rows_of(
        ["sh", "-c", script], tmp_path / "log", 2
    )
    assert "stopped after its 2 s" in last["error"] and forked.is_gone(row["child"])


def test_a_part_that_crashes_gives_its_last_words(benchmark_module, tmp_path):
    command = ["sh", "-c", "echo Starting.; echo Out of memory. >&2; kill -9 $$"]
    (row,) = benchmark_module("speed.accelerator").rows_of(command, tmp_path / "log", 600)
    assert "status -9" in row["error"] and row["error"].endswith("ends: Out of memory.")


SIDE = """
import sys
from benchmarks.speed import workloads
if sys.argv[1] == "dies":
    sys.exit(3)
jobs = {"matmul": int, "sample": lambda: print("A library's line."), "train": lambda: 1 / 0}
workloads.serve("gpu", jobs, lambda: 7)
"""


def test_a_job_or_a_peer_that_fails_costs_only_its_own_figures(benchmark_module, monkeypatch):
    throughput = benchmark_module("speed.throughput")
    started, environment = throughput.started, {"PYTHONPATH": str(ROOT)}

    def stand_in(name, *_):
        fate = "lives" if name == "diffuse" else "dies"
        return started(name, [sys.executable, "-c", SIDE, fate], os.environ | environment)

    monkeypatch.setattr(throughput, "started", stand_in)
    sample, train = throughput.compare("toy", 1, "python")
    assert sample["ours"] > 0 and sample["peak_bytes"] == 7 and "ratio" not in sample
    assert sample["error"] == "PyTorch: It ended with status 3."
    assert "diffuse: ZeroDivisionError" in train["error"] and "ours" not in train


def test_the_rule_for_clips_passes_the_data_and_fails_each_fault(benchmark_module):
    from diffuse.data.sources.bouncing_shapes import SHAPES, clip

    fractions, random = benchmark_module("quality.clip_reading").fractions, np.random.RandomState(0)
    clips = np.array([clip(shape, 8, (32, 32), random) for shape in SHAPES * 4])
    assert fractions(clips)["all"] == 1
    assert fractions(clips[:, [0, 0, 1, 1, 2, 3, 5, 7]])["speed"] == 0
    assert fractions(clips[:, [0] * 8])["speed"] == 0
    recoloured, blinking = clips.copy(), clips.copy()
    recoloured[:, 4], blinking[:, 4] = np.roll(clips[:, 4], 1, axis=-1), 0
    assert fractions(recoloured)["colour"] == fractions(blinking)["one shape"] == 0
