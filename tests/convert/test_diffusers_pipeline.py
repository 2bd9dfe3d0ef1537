"""`diffuse export --format=diffusers`, and the pipeline that it writes."""

import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import typing

import jax
import markdown_it
import mask_forms
import numpy as np
import pytest
import tiny_diffusers
from exported_models import CASES, CLASSES, COUNT, with_random_weights
from hub_stand_in import serving
from PIL import Image

import diffuse
from diffuse import diffusion as d
from diffuse import kinds
from diffuse.cli.main import main
from diffuse.conditions import Vector
from diffuse.convert.pipeline_export import _PORTED, write_for_diffusers
from diffuse.diffusion import Process, Sampler
from diffuse.diffusion.guidance import NetworkDenoiser
from diffuse.diffusion.solvers import SchedulerDDIM, SchedulerDDPM
from diffuse.diffusion.timesteps import SpacedGrid
from diffuse.errors import UserError
from diffuse.models import batch_runner, export, serialising
from diffuse.models.missing import MissingValues
from diffuse.nn import MLP, DiT, UNet


class Case(typing.NamedTuple):
    model: diffuse.Model
    asked: dict
    folder: os.PathLike


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def exported(name):
        root = tmp_path_factory.mktemp(name)
        description, asked = CASES[name](root)
        asked |= {"cut_prompts": True} if "prompt" in asked else {}
        model = with_random_weights(description)
        write_for_diffusers(model, root / "written")
        return Case(model, asked, (root / "written").rename(root / "moved"))

    return exported


@pytest.fixture(scope="module")
def imported(torch, tmp_path_factory):
    """A latent pipeline of diffusers, after an import and an export."""
    root = tmp_path_factory.mktemp("imported")
    tiny_diffusers.ldm(torch).save_pretrained(root / "theirs")
    assert main(["import", str(root / "theirs"), str(root / "ours")]) == 0
    assert main(["export", str(root / "ours"), str(root / "back"), "--format=diffusers"]) == 0
    return Case(diffuse.load(root / "ours"), {}, root / "back")


@pytest.fixture(scope="module")
def load(torch, tmp_path_factory):
    import diffusers

    def from_pretrained(folder, **options):
        pipe = diffusers.DiffusionPipeline.from_pretrained(
            folder, trust_remote_code=True, **options
        )
        pipe.set_progress_bar_config(disable=True)
        return pipe

    with pytest.MonkeyPatch.context() as patch:
        cache = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", cache)
        # On such small tensors, more threads only wait for each other.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        yield from_pretrained
        torch.set_num_threads(threads)


def noise_of(shape):
    """For the start and for four steps, as NCHW."""
    height, width, channels = shape
    return np.random.default_rng(2).standard_normal((5, COUNT, channels, height, width), "f4")


def drawn(pipe, case, **changes):
    noise, steps = noise_of(case.model.description.shape), case.model.description.sampler.steps
    settings = {"noise": noise[0], "step_noise": noise[1 : steps + 1], "output_type": "np"}
    return pipe(**settings | case.asked | changes).images


def changed(model, **changes):
    return diffuse.Model(dataclasses.replace(model.description, **changes), model.params)


@pytest.mark.parametrize("name", CASES)
def test_the_same_noise_gives_the_same_pictures(name, case, load, monkeypatch):
    model, asked, folder = case(name)
    noise = jax.device_put(np.moveaxis(noise_of(model.description.shape), -3, -1))
    monkeypatch.setattr(batch_runner, "per_row", lambda draw, seed, rows, turn: noise[turn, rows])
    ours, pipe = model.sample(COUNT, **asked), load(folder)
    # diffusers only warns of a weight that is missing or left over.
    leaves = jax.tree.leaves_with_path(model.params)
    used = [leaf.size for path, leaf in leaves if "augmentation" not in jax.tree_util.keystr(path)]
    assert pipe.network.num_parameters() == sum(used)
    if model.description.is_float:
        error = (drawn(pipe, case(name)) - ours) / model.description.codec.std
        assert np.abs(error).max() < 1e-3
        return
    theirs = np.stack(drawn(pipe, case(name), output_type="pil")).astype(int)
    assert np.abs(theirs - ours).max() <= 1 and np.mean(theirs != ours) < 0.02
    assert np.mean((ours > 0) & (ours < 255)) > 0.3


_CHAIN = Process(d.DiscretePath(), d.Noise(), d.LinearClock(1000, -1))
_EDM = Process(d.EDMPath(), d.Preconditioned(0.6), d.LogNoiseClock())
_SIT = Process(d.LinearPath(), d.Velocity(towards_data=True), d.LinearClock(-1, 1))
_SAMPLERS = {
    "heun": (_SIT, Sampler("heun", 4, d.UniformGrid(shift=3.0, stop=0.01))),
    "heun, singular ends": (Process(d.VPPath(), d.Velocity()), Sampler("heun", 4)),
    "heun, discrete": (_CHAIN, Sampler("heun", 4, d.KarrasGrid(0.1, 5.0))),
    "euler_maruyama": (
        Process(d.CosinePath()),
        Sampler(d.EulerMaruyama(0.5), 4, d.UniformGrid(last_step=0.04)),
    ),
    "ddim": (_CHAIN, Sampler(d.DDIM(0.5), 4, d.RespacedGrid(integer_stride=True))),
    "ddpm": (_CHAIN, Sampler("ddpm", 4, d.RespacedGrid())),
    "ddpm, learned": (_CHAIN, Sampler(SchedulerDDPM(None, None), 4, d.RespacedGrid())),
    "dpmpp_2m": (Process(d.VPPath(), d.V()), Sampler("dpmpp_2m", 4, d.KarrasGrid(rho=3.0))),
    "churn": (_EDM, Sampler("churn", 4, d.KarrasGrid())),
    "churn, linear": (Process(d.LinearPath(2.0)), Sampler(d.Churn(d.DPMSolverPP2M(), 1.0), 4)),
    "churn, cosine": (Process(d.CosinePath(), d.Data()), Sampler(d.Churn(d.Euler()), 4)),
    "diffusers' ddim": (
        _CHAIN,
        Sampler(SchedulerDDIM(1.0, False, True), 4, SpacedGrid("linspace")),
    ),
    "diffusers' ddpm": (_CHAIN, Sampler(SchedulerDDPM(2.0, 1), 4, SpacedGrid("leading", 1))),
}


@pytest.mark.parametrize("name", _SAMPLERS)
def test_solvers_paths_and_grids_agree(name, case, load, torch, tmp_path):
    process, sampler = _SAMPLERS[name]
    model = changed(case("classes").model, process=process, sampler=sampler)
    write_for_diffusers(model, tmp_path / "out")
    noise = noise_of(model.description.shape)

    def toy(library, x, time):
        y = library.tanh(0.8 * x + library.sin(time[:, None, None, None] / 3))
        return [y, library.cos(y)] if "learned" in name else [y]

    denoise = NetworkDenoiser(lambda x, t, *_: d.Output(*toy(jax.numpy, x, t)), process, {})
    times = sampler.grid(process, sampler.steps)
    solve = functools.partial(d.sample, denoise, process, sampler.solver, times)
    ours = np.asarray(jax.jit(lambda noise: solve(noise[0], lambda step: noise[step + 1]))(noise))
    pipe = load(tmp_path / "out")
    pipe.network.forward = lambda x, time, *_: torch.cat(toy(torch, x, time), dim=1)
    theirs = pipe(noise=noise[0], step_noise=noise[1:], output_type="latent").images
    np.testing.assert_allclose(theirs, ours, atol=1e-4 * np.abs(ours).max(), equal_nan=False)


def test_an_import_is_stock_while_it_keeps_its_solver(imported, load, torch, tmp_path):
    stock = load(imported.folder)
    assert type(stock).__name__ == "LDMPipeline" and not list(imported.folder.rglob("*.py"))
    other = changed(imported.model, sampler=imported.model.sampler(solver="heun"))
    write_for_diffusers(other, tmp_path / "out")
    pipe, asked = load(tmp_path / "out"), {"num_inference_steps": 2, "output_type": "np"}
    expected = stock(generator=torch.Generator().manual_seed(0), **asked).images
    found = pipe(generator=torch.Generator().manual_seed(0), solver="ddim", **asked).images
    assert type(pipe).__name__ == "DiffusePipeline"
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_call_changes_the_settings_as_the_model_would(case, load, tmp_path):
    first = case("classes")
    settings = {"solver": "heun", "guidance_channels": 1, "guidance_interval": (0.5, 1.0)}
    settings["internal_guidance"] = 1.1
    sampler = first.model.sampler(steps=2, guidance=3.0, **settings)
    second = first._replace(model=changed(first.model, sampler=sampler))
    write_for_diffusers(second.model, tmp_path / "out")
    asked = drawn(load(first.folder), second, num_inference_steps=2, guidance_scale=3.0, **settings)
    np.testing.assert_array_equal(asked, drawn(load(tmp_path / "out"), second))


def test_noise_sets_the_size_of_a_model_that_has_none(case, load, tmp_path):
    first = case("classes")
    sizeless = changed(first.model, image_shape=(2, 2, 3), any_size=True)
    write_for_diffusers(sizeless, tmp_path / "out")
    expected = drawn(load(first.folder), first)
    np.testing.assert_array_equal(drawn(load(tmp_path / "out"), first), expected)


def test_counts_generators_and_output_types(case, load, torch):
    pipe = load(case("classes").folder)

    def call(*seeds, **asked):
        return pipe(generator=[torch.Generator().manual_seed(s) for s in seeds], **asked).images

    batch = call(1, 2, 3, batch_size=3, output_type="np")
    np.testing.assert_allclose(call(2, labels=CLASSES[1], output_type="np"), batch[1:2], atol=1e-4)
    as_tensor = call(1, 2, 3, labels=torch.arange(3), output_type="pt")
    np.testing.assert_array_equal(as_tensor.permute(0, 2, 3, 1), batch)
    np.testing.assert_allclose(call(1)[0], 255 * batch[0], atol=0.51)


def test_every_form_of_a_picture_means_the_same(case, load, torch, tmp_path):
    inpainting = case("inpainting")
    pipe, source, masks = load(inpainting.folder), *map(inpainting.asked.get, ("source", "mask"))
    upright = Image.Exif()
    upright[0x0112] = 6
    Image.fromarray(np.rot90(source)).convert("RGBA").save(tmp_path / "a.png", exif=upright)
    np.save(tmp_path / "masks.npy", masks)
    expected = drawn(pipe, inpainting)
    for forms in (
        {"source": tmp_path / "a.png", "mask": [Image.fromarray(m).convert("RGB") for m in masks]},
        {"source": [source / 255], "mask": str(tmp_path / "masks.npy")},
        {"source": torch.tensor(source).permute(2, 0, 1), "mask": torch.tensor(masks)[:, None]},
    ):
        np.testing.assert_array_equal(drawn(pipe, inpainting, **forms), expected)


def test_a_mask_means_what_it_does_in_diffuse(case, load):
    known = load(case("inpainting").folder).conditions["source"]
    forms = [*mask_forms.CLEAR.values(), np.asarray(mask_forms.CLEAR["erased from a photo"])]
    found = known.parse("mask", forms)
    np.testing.assert_array_equal(found[..., 0], [mask_forms.HOLE] * len(forms))
    for message, mask in mask_forms.UNCLEAR.items():
        with pytest.raises(ValueError, match=message):
            known.parse("mask", mask)


def test_vectors_come_by_name_and_a_constant_stays_one(case, load):
    vector = load(case("text").folder).conditions["vector"]
    vector = dataclasses.replace(vector, columns=["mass", "spin"], std=[0.5, 2e-6])
    assert vector.parse("vectors", {"spin": -2, "mass": [3, 4]}).tolist() == [[3, -2], [4, -2]]
    with pytest.raises(ValueError, match="Give it as -2"):
        vector.parse("vectors", [3, -2.01])


@pytest.mark.parametrize("name", ["text", "latents", "inpainting"])
def test_it_follows_its_dtype_and_device(name, case, load, torch):
    pipe = load(case(name).folder)
    exact, rough = drawn(pipe, case(name)), drawn(pipe.to(torch.bfloat16), case(name))
    assert 0 < np.abs(rough - exact).mean() < 0.02
    # A tensor left behind on the CPU is an error here, as it is on a GPU.
    pipe.network.to("meta")
    asked = {"prompt": "", "negative_prompt": ""} if name == "text" else {}
    pipe.register_modules(vae=None, text_encoder=None)
    assert drawn(pipe, case(name), output_type="latent", **asked).is_meta


@pytest.mark.parametrize(
    ("name", "asked", "message"),
    [
        ("classes", {"solver": "unipc"}, "no solver 'unipc'. Choose from: euler, heun"),
        ("classes", {"solver": "flow_map"}, "no solver 'flow_map'"),
        ("classes", {"labels": "dog"}, "no class 'dog'"),
        ("classes", {"labels": [3]}, "no class 3"),
        ("classes", {"labels": [0.5]}, "no class 0.5"),
        ("classes", {"prompt": "a cat"}, "no use for `prompt`"),
        ("classes", {"negative_prompt": "a cat"}, "no use for `negative_prompt`"),
        ("classes", {"noise": np.zeros((3, 8, 12, 3))}, "NCHW"),
        ("classes", {"num_inference_steps": 0}, "num_inference_steps"),
        ("classes", {"guidance_on": "text"}, "cannot guide on 'text'"),
        ("text", {"guidance_scale": 1}, "needs guidance on the text"),
        ("text", {"cut_prompts": False}, "longer than the model's 6 tokens"),
        ("text", {"vectors": [1, 2, 3]}, "`vectors` has shape"),
        ("latents", {"internal_guidance": 2}, "no early head"),
        ("latents", {"source": None}, "needs `source`"),
        ("latents", {"labels": [0]}, "no use for `labels`"),
        ("latents", {"source": np.full((7, 9), -0.5)}, "floats from 0 to 1"),
        ("latents", {"source": Image.new("I;16", (9, 7))}, "more than 8 bits"),
        ("fields", {"output_type": "pil"}, "no output_type 'pil'"),
        ("fields", {"mask": np.ones((8, 12))}, "class map holds 1"),
        ("fields", {"mask": Image.new("RGB", (12, 8), (3, 0, 7))}, "in colour"),
    ],
)
def test_a_call_refuses_by_name(name, asked, message, case, load):
    with pytest.raises(ValueError, match=message):
        drawn(load(case(name).folder), case(name), **asked)


class LaterDiT(DiT):
    sparkle: bool = False


def test_an_option_added_later_is_refused_until_it_is_ported(case, tmp_path, monkeypatch):
    monkeypatch.setitem(serialising._NAMES, f"{__name__}:LaterDiT", "dit")
    model = case("classes").model
    with pytest.raises(UserError, match="lacks the option 'sparkle' of the network 'dit'"):
        write_for_diffusers(changed(model, network=LaterDiT(sparkle=True)), tmp_path / "a")
    write_for_diffusers(changed(model, network=LaterDiT()), tmp_path / "b")
    assert os.listdir(tmp_path) == ["b"]


@pytest.mark.parametrize(
    ("kind", "network", "refused"),
    [("dit", DiT, {"guidance_input", "input_skip", "vocabulary_size"}), ("unet", UNet, set())],
)
def test_every_field_of_a_network_is_ported_spare_or_known_to_be_refused(kind, network, refused):
    fields = {field.name for field in dataclasses.fields(network)} - {"name", "parent"}
    assert fields - set(" ".join(_PORTED[kind]).split()) == refused


def own(kind, *fields, **named):
    return type("Mine", (kind,), {})(*fields, **named)


@pytest.mark.parametrize(
    ("role", "changes"),
    [
        ("network", {"network": own(DiT)}),
        ("solver", {"sampler": Sampler(d.Churn(own(d.Euler)))}),
        ("grid", {"sampler": Sampler(grid=own(d.UniformGrid))}),
        ("path", {"process": Process(own(d.LinearPath))}),
        ("codec", {"codec": own(d.Pixels)}),
        ("condition", {"conditions": (own(Vector, mean=(0.0,), std=(1.0,)),)}),
    ],
)
def test_an_export_refuses_by_name(role, changes, case, tmp_path):
    with pytest.raises(UserError, match=f"lacks the {role} '.*:Mine'"):
        write_for_diffusers(changed(case("classes").model, **changes), tmp_path / "out")
    assert not os.listdir(tmp_path)


@dataclasses.dataclass(frozen=True)
class Masking:
    rate: float = 0.5


class NullOfOnes(Vector):
    def null(self):
        return np.ones(self.encoded_shape(), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": kinds.Array(("x", "y", "channels"))}, "the kind of example 'Array'"),
        ({"image_shape": (8, 3)}, "examples of shape (8, 3)"),
        ({"image_shape": (4, 4, 4, 3)}, "examples of shape (4, 4, 4, 3)"),
        ({"network": DiT(patch=(2, 4))}, "a patch with a size for each axis, (2, 4)"),
        ({"network": DiT(patch=3)}, "padding, which a patch of 3 needs on a"),
        ({"network": DiT(patch=None)}, "a patch that the option 'tokens' chooses"),
        ({"network": DiT(input_skip=True)}, "the option 'input_skip' of the network 'dit'"),
        ({"network": UNet(multipliers=(1,) * 6)}, "padding, which this U-Net needs on a"),
        ({"network": MLP()}, "the network 'mlp'"),
        ({"missing": MissingValues()}, "missing values"),
        ({"process": Masking()}, "the process 'Masking'"),
        (
            {"conditions": (NullOfOnes(mean=(0.0,), std=(1.0,)),)},
            "a null that is not zeros, which the condition 'vector' has",
        ),
    ],
)
def test_what_the_pipeline_lacks_is_refused(changes, message, case, imported, tmp_path):
    for model in (case("classes").model, imported.model):
        said = re.escape(f"The diffusers pipeline lacks {message}") + ".*--format=onnx"
        with pytest.raises(UserError, match=said):
            write_for_diffusers(changed(model, **changes), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.end_to_end
def test_the_command_writes_code_and_a_card_that_hold_no_text_of_the_user(case, tmp_path):
    export.write(case("text").model, tmp_path / "model", {})
    out = tmp_path / "out"
    assert main(["export", str(tmp_path / "model"), str(out), "--format=diffusers"]) == 0
    code = {path.relative_to(out).as_posix(): path.read_text() for path in out.rglob("*.py")}
    assert set(code) == {"pipeline.py", "network/diffuse_dit.py", "scheduler/diffuse_scheduler.py"}
    for name, source in code.items():
        compile(source, name, "exec")
    assert not [p for p in out.rglob("*.*") if str(tmp_path).encode() in p.read_bytes()]
    tokens = markdown_it.MarkdownIt().enable("table").parse((out / "README.md").read_text())
    (cell,) = (token for token in tokens if token.content.startswith("3 ("))
    listed = f"3 ({', '.join(CLASSES)})"
    assert [(part.type, part.content) for part in cell.children] == [("text", listed)]
    (block,) = (token.content for token in tokens if token.type == "fence")
    assert not any(name in "".join([block, *code.values()]) for name in CLASSES[1:])


_RUN_CARDS = """
import json, os, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "diffuse", "accelerate"]))
import numpy, torch
for folder, lines in json.loads(sys.argv[1]).items():
    os.chdir(folder)
    names = {}
    for line in lines.splitlines():
        torch.manual_seed(0)
        exec(line, names)
    numpy.save("images.npy", numpy.stack(names["images"]))
"""


@pytest.mark.end_to_end
def test_the_cards_lines_run_without_jax_in_a_copy_and_from_a_hub(
    case, imported, load, torch, tmp_path
):
    served, jobs, expected = tmp_path / "served", {}, {}
    for name in ("classes", "text", "latents", "fields", "inpainting", "stock"):
        model, asked, folder = imported if name == "stock" else case(name)
        (lines,) = re.findall(r"```python\n(.*?)\n```", (folder / "README.md").read_text(), re.S)
        assert len(lines.splitlines()) == 3
        pipe, place = load(folder), tmp_path / name
        if name == "text":
            pipe.save_pretrained(place)
        elif name == "latents":
            pipe.save_pretrained(served / "owner/model")
            place.mkdir()
            lines = lines.replace('"."', '"owner/model"')
        else:
            shutil.copytree(folder, place)
        for condition in model.description.conditions:
            for key in {*condition.inputs} & {"source", "mask"}:
                first = np.reshape(asked[key], (-1, *condition.input_shape(key)))[0].squeeze()
                np.save(place / f"{key}.npy", first)
                Image.fromarray(first.astype(np.uint8)).save(place / f"{key}.png")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(place)
            torch.manual_seed(0)
            exec(lines.splitlines()[-1], names := {"pipe": pipe})
        jobs[str(place)], expected[place] = lines, np.stack(names["images"])

    with serving(served) as (address, _):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        environment["OMP_NUM_THREADS"] = "1"
        command = [sys.executable, "-c", _RUN_CARDS, json.dumps(jobs)]
        subprocess.run(command, env=environment, check=True)
    for place, images in expected.items():
        np.testing.assert_allclose(np.load(place / "images.npy"), images, rtol=1e-5)
