"""`diffuse export --format=onnx`, and the sampler that it writes."""

import dataclasses
import importlib.util
import os
import re
import subprocess
import sys

import exported_models
import flax.linen as nn
import numpy as np
import pytest
import tokenizers
from exported_models import with_random_weights

import diffuse
from diffuse import conditions, kinds
from diffuse.cli.main import main
from diffuse.convert.exporting import export
from diffuse.diffusion import Output, Process, Sampler
from diffuse.diffusion.codecs import Standardised
from diffuse.errors import RunFailure
from diffuse.models import inference
from diffuse.models.description import Description
from diffuse.models.missing import MissingValues
from diffuse.models.sample_request import make_request
from diffuse.nn import UNet

try:
    import onnxruntime

    from diffuse.convert.onnx_export import graph
except ModuleNotFoundError:  # A skip of the whole file would count even where it is not chosen.
    pytestmark = pytest.mark.skip(reason="needs the `onnx` extra")

COUNT = 3
SCALE = Standardised((300.0, -1.0), (20.0, 0.1))


def card_lines(folder):
    return re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def sampled(model, **asked):
    """In the settings of the export's own check, whose compiled sampler then serves."""
    with inference.in_float32(model.description) as exact:
        return diffuse.Model(exact, model.params).sample(**asked)


def assert_same(found, expected):
    assert found.dtype == np.float32 and np.nanstd(expected) > 20
    if expected.dtype != np.uint8:
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        return
    assert np.abs(found - expected).max() <= 1 and (found == expected).mean() > 0.99


@pytest.fixture(scope="module")
def stochastic(tmp_path_factory):
    """Guidance in an interval, internal guidance, an SDE, and the weights in a second file."""
    root = tmp_path_factory.mktemp("stochastic")
    model = with_random_weights(exported_models.classes(root)[0])
    export(model, root / "model")
    flags = "--format=onnx", "--steps=5", "--guidance=3"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "MOST_BYTES_INSIDE", 0)
        assert main(["export", str(root / "model"), str(root / "written"), *flags]) == 0
    return model, (root / "written").rename(root / "moved")


def test_the_cards_lines_need_only_onnxruntime_and_give_our_samples(stochastic, tmp_path):
    """CI names a Python that has nothing else."""
    model, folder = stochastic
    python = os.environ.get("ONNXRUNTIME_PYTHON", sys.executable)
    lines = card_lines(folder) + "import sys; np.savez(sys.argv[1], samples=samples, **inputs)"
    subprocess.run([python, "-I", "-c", lines, tmp_path / "a.npz"], cwd=folder, check=True)
    ran = np.load(tmp_path / "a.npz")
    asked = {"noise": ran["noise"], "labels": ran["label"], "seed": int(ran["seed"])}
    with pytest.warns(diffuse.DiffuseWarning, match="fresh noise"):
        assert_same(ran["samples"], sampled(model, steps=5, guidance=3, **asked))
    assert "dpmpp_2m_sde, 5 steps, guidance 3.0" in (folder / "README.md").read_text()
    assert "import os" not in lines and (folder / "model.onnx.data").stat().st_size > 2**15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": np.int32([4])}, "label must be a class from 0 to 2, or 3 for none"),
        ({"label": np.int32([-1])}, "label must be a class"),
        ({"noise": np.full((1, 8, 12, 3), np.nan, "f4")}, "The samples hold NaN"),
    ],
)
def test_a_call_with_bad_values_fails(changes, message, stochastic):
    inputs = {"noise": np.zeros((1, 8, 12, 3), "f4"), "label": np.int32([3])}
    inputs["seed"] = np.array(0, np.int32)
    session = onnxruntime.InferenceSession(stochastic[1] / "model.onnx")
    session.run(None, inputs)
    with pytest.raises(Exception, match=message):
        session.run(None, inputs | changes)


def volumes(folder):
    """A U-Net of three sides that it must pad, on data with gaps."""
    shape = (3, 4, 2, 2)
    never = MissingValues.of(np.arange(48).reshape(shape) % 7 == 0)
    network, sampler = UNet(4, (1, 1), 0, ()), Sampler("euler", 2)
    kind = kinds.Array(("depth", "height", "width", "channels"))
    return Description(network, Process(), shape, (), SCALE, sampler, kind=kind, missing=never), {}


@pytest.mark.parametrize(
    "case",
    [*(exported_models.CASES[name] for name in ("text", "latents", "fields")), volumes],
    ids=lambda case: case.__name__,
)
def test_each_condition_goes_in_by_its_name(case, tmp_path, monkeypatch):
    description, asked = case(tmp_path)
    model, out = with_random_weights(description), tmp_path / "out"
    export(model, out, "onnx")
    asked.pop("negative_prompt", None)
    labels = asked.pop("labels", [2, 0] if description.class_names else None)
    given = make_request(description, labels, asked).inputs_at(np.arange(COUNT))
    inputs = {"noise": np.random.default_rng(0).standard_normal((COUNT, *description.shape), "f4")}
    if labels:
        inputs["label"] = np.resize(np.int32(labels), COUNT)
    for condition in description.conditions:
        values = given[condition.inputs[0]]
        if condition.name == "text":
            tokenizer = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
            values = np.array([tokenizer.encode(prompt).ids for prompt in values])
        inputs[condition.name] = values.astype({"f": "f4", "i": "i4", "u": "u1"}[values.dtype.kind])

    monkeypatch.chdir(out)
    exec(card_lines(out), card := {})
    assert card["inputs"].keys() == inputs.keys()
    expected = sampled(model, noise=inputs["noise"], labels=labels, cut_prompts=True, **asked)
    assert_same(card["session"].run(None, inputs)[0], expected)
    assert not [p for p in out.iterdir() if str(tmp_path).encode() in p.read_bytes()]


class Own(nn.Module):
    """It takes the length of its batch, which a free size does not have."""

    mixes: bool = False

    @nn.compact
    def __call__(self, x, time, labels, *, train=False):
        y = nn.Dense(x.shape[-1])(x) * time.reshape(len(x), *[1] * (x.ndim - 1))
        y += labels["source"][..., :-1] if isinstance(labels, dict) else 0
        return Output(y - y.mean(axis=0) if self.mixes else y)


def own(network=Own(), shape=(2,), **changes):
    model = Description(network, Process(), shape, codec=SCALE, sampler=Sampler("heun", 3))
    return with_random_weights(dataclasses.replace(model, **changes))


def test_a_network_of_ones_own_inpaints_away_from_a_guide(tmp_path):
    told = (conditions.KnownPixels(shape=(2, 3, 2), mean=SCALE.mean, std=SCALE.std),)
    model, random = own(shape=(2, 3, 2), conditions=told), np.random.default_rng(0)
    halved = {"Dense_0": {name: x / 2 for name, x in model.params["Dense_0"].items()}}
    settings = {"guide": diffuse.Model(model.description, halved), "guidance": 2}
    model.export(tmp_path / "out", format="onnx", **settings)
    noise, source = random.standard_normal((2, COUNT, 2, 3, 2), "f4")
    source[0, 0, 0, 1] = np.nan
    inputs = {"noise": noise, "source": SCALE.decode(source), "mask": noise[..., 0] > 0.5}
    (found,) = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, inputs)
    assert_same(found, model.sample(**inputs, **settings))
    kept = ~inputs["mask"][..., None] & np.isfinite(source)
    np.testing.assert_array_equal(found[kept], inputs["source"][kept])


def test_an_export_that_differs_from_the_model_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("diffuse.models.batch_runner._layout", lambda *_: (2, 1))
    with pytest.raises(RunFailure, match="differs from the model's by"):
        export(own(Own(mixes=True)), tmp_path / "out", "onnx")
    assert not os.listdir(tmp_path)


class InNumPy(conditions.PairedImage):
    def encode(self, given):
        return np.pad(given["source"], [(0, 0), (0, 1)])


def test_refusals_name_their_cause_and_write_nothing(tmp_path, monkeypatch):
    def refused(message, model, *arguments, **flags):
        with pytest.raises(diffuse.UserError, match=message):
            export(model, tmp_path / "out", *arguments, **flags)

    refused("'source' cannot be traced .* `encode`", own(conditions=(InNumPy(shape=(2,)),)), "onnx")
    refused("--steps is for --format=onnx", own(), steps=2)
    refused("needs the null class", own(), "onnx", guidance=2)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    refused(re.escape("pip install '.[onnx]'"), "nowhere", "onnx")
    assert not os.listdir(tmp_path)
