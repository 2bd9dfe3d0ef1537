"""Each example in docs/examples/ learns a problem with a known answer, from outside the package."""

import importlib
import sys

import jax
import numpy as np
import pytest
import tiny
from PIL import Image

import diffuse
from diffuse.cli.main import main
from diffuse.models import inference

EXAMPLES = tiny.ROOT / "docs/examples"
RANDOM = np.random.default_rng(0)
SMALL_DIT = {"model.network.width": 32, "model.network.depth": 1, "model.network.heads": 2}
SMALL_DIT |= {"model.network.patch": 2, "aux.image_size": 4, "aux.features": "pixels"}
# Two patterns, each the other's negative.
STRIPES = np.stack([np.tile([[0, 255]], (4, 2)), np.tile([[255, 0]], (4, 2))])[..., None].astype(
    "u1"
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLES)])


def train(config, **fields):
    fields = {"aux.data": "data.npz", "aux.eval_samples": 64, "aux.checkpoint_every": 9999} | fields
    flags = [f"--cfg.{path}={value}" for path, value in fields.items()]
    assert main(["train", f"--cfg={EXAMPLES / config}", "--workdir=run", *flags]) == 0


def sampled(*flags):
    assert main(["sample", "run", "--allow_imports", "--out=out.npz", *flags]) == 0
    return np.load("out.npz")["arr_0"]


def test_each_is_short():
    assert all(len(path.read_text().splitlines()) <= 150 for path in EXAMPLES.glob("*.py"))


def test_a_network_for_point_clouds_learns_rings_and_spheres():
    np.savez("data.npz", **importlib.import_module("point_clouds").rings_and_spheres(256, 16))
    train("point_clouds.py", num_train_steps=600)
    rings, spheres = (sampled(f"--labels={name}", "--num=16") for name in ("ring", "sphere"))
    assert rings.shape == (16, 16, 3) and rings.dtype == np.float32
    assert np.abs(np.linalg.norm([rings, spheres], axis=-1) - 1).mean() < 0.1
    assert np.abs(rings[..., 2]).mean() < 0.05 and np.abs(spheres[..., 2]).mean() > 0.4
    assert (np.asarray(Image.open("run/samples/000000600.png").convert("L")) == 255).sum() > 500

    resume = ["train", "--resume=run", "--allow_imports"]
    assert main([*resume, "--eval_names=fid,memorisation"]) == 0
    assert main([*resume, "--is_test"]) == 0
    for recipe in ("lora", "finetune", "distill"):  # Each takes its kind from the base.
        flags = ["--cfg.aux.base=run", "--cfg.aux.data=data.npz", "--allow_imports"]
        flags += ["--cfg.model.matching.weight=0"] * (recipe == "distill")
        assert main(["train", f"--cfg={recipe}", *flags, "--is_test"]) == 0
    model, hidden = diffuse.load("run", allow_imports=True), np.arange(16) >= 8
    edited = model.edit(rings, ["ring"], seed=1, mask=hidden)  # Seed 0 made these very points.
    np.testing.assert_array_equal(edited[:, :8], rings[:, :8])
    assert np.abs(edited - rings)[:, 8:].mean() > 0.1 > np.abs(edited[..., 2]).mean()


def test_a_classifier_steers_samples_and_another_class_compiles_nothing():
    example, labels = importlib.import_module("classifier_guidance"), np.arange(64) % 2
    overrides = SMALL_DIT | {"num_train_steps": 200, "evals": {}, "aux.sample_steps": 8}
    model = diffuse.train("flow", {"images": STRIPES[labels], "labels": labels}, "run", overrides)
    guidance = example.train_classifier(model, STRIPES[labels], labels, steps=300)

    def fraction_of_second(**changes):
        samples = example.sample(model, guidance.replace(**changes), 32).astype(int)
        distances = np.abs(samples[:, None] - STRIPES).mean(axis=(2, 3, 4))
        assert distances.min(axis=1).mean() < 40
        return distances.argmin(axis=1).mean()

    assert 0.25 < fraction_of_second(scale=0.0) < 0.75
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compilations.append(name) if "backend_compile" in name else None
    )
    assert fraction_of_second(wanted=0) < 0.05 and fraction_of_second(wanted=1) > 0.95
    assert not compilations
    with pytest.raises(diffuse.UserError, match="neither a function nor a callable pytree"):
        model.sample(wrappers=[guidance.classifier])


def test_a_corruption_that_is_not_gaussian_learns_two_patterns(capsys):
    np.savez("data.npz", images=STRIPES[np.arange(64) % 2], labels=np.arange(64) % 2)
    train("masking.py", num_train_steps=300, **SMALL_DIT)
    samples = sampled("--labels=0,1", "--num=32")
    assert set(np.unique(samples)) == {0, 255}
    assert (samples == STRIPES[np.arange(32) % 2]).all(axis=(1, 2, 3)).mean() > 0.9

    for command in (["sample", "--solver=heun", "--out=x.png"], ["likelihood", "data.npz"]):
        assert main([command[0], "run", "--allow_imports", *command[1:]]) == 2
        assert "Masking is not Gaussian" in capsys.readouterr().err


def test_a_condition_of_one_number_sets_the_brightness(capsys):
    temperature = RANDOM.uniform(270, 310, 256)
    grey = np.rint(20 + 5 * (temperature - 270)).astype("u1")
    np.savez(
        "data.npz", images=np.tile(grey[:, None, None, None], (4, 4, 1)), temperature=temperature
    )
    train("scalar_condition.py", num_train_steps=400, **SMALL_DIT)
    assert "--input temperature=NUMBER --allow_imports" in capsys.readouterr().err
    samples = sampled("--input", "temperature=280,300", "--num=16")
    np.testing.assert_allclose(samples.reshape(8, 2, -1).mean(axis=(0, 2)), [70, 170], atol=8)

    # Left out, as guidance does, it is the declared null and not the middle of the range.
    model = diffuse.load("run", allow_imports=True)
    (wrapper,) = inference.guidance_of(model.description, model.sampler(guidance=2))
    assert wrapper.nulls == {"temperature": -4}
