"""`diffuse restore`, and code of one's own in a flag."""

import sys

import gaussian
import numpy as np
import pytest
from PIL import Image

import diffuse
from diffuse import kinds, operators, pixels
from diffuse.cli import measurements
from diffuse.cli.main import main

pytestmark = pytest.mark.end_to_end
IMAGES = pixels.to_bytes(gaussian.draws(2))
SMALL = np.uint8(255 * operators.Downsample(2)(IMAGES))
KNOWN, KERNEL = np.tri(4, dtype=bool), np.float32([[0.2, 0.3, 0.5]])
OWN_CODE = """
import dataclasses
from diffuse import diffusion

def corner(x):
    return x[:, 0, 0]

@dataclasses.dataclass(frozen=True)
class Grey(diffusion.Solver):
    level: float = 0.5

    def step(self, denoise, process, x, memory, step):
        return 0 * x + self.level, memory

@dataclasses.dataclass
class Needy:
    level: float
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restore")
    gaussian.model().export(folder / "model")
    for name, image in zip("ab", SMALL, strict=True):
        pixels.write_png(folder / "small" / f"{name}.png", image)
    Image.fromarray(KNOWN).save(folder / "known.png")
    arrays = {"small": SMALL / 255, "kernel": KERNEL, "places": [[0, 1.5]], "angles": [0, 45, 60]}
    for name, values in arrays.items():
        np.save(folder / name, values)
    np.savez(folder / "small.npz", y=SMALL)
    np.savez(folder / "two.npz", y=SMALL, z=SMALL)
    (folder / "restore_parts.py").write_text(OWN_CODE)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(command, *more):
    return main([*command.split(), "--allow_imports", *more])


@pytest.mark.parametrize("measured", ["small", "small.npy", "small.npz"])
def test_the_command_does_what_the_method_does(tmp_path, measured):
    command = f"restore model {measured} --operator=downsample:2 --noise_std=0.01 --num=8 --seed=3"
    assert run(command, f"--out={tmp_path}/x.npz", f"--summary={tmp_path}/summary.npz") == 0
    expected = gaussian.model().restore(SMALL, operators.Downsample(2), 0.01, 8, seed=3)
    found, summary = np.load(tmp_path / "x.npz"), np.load(tmp_path / "summary.npz")
    assert np.abs(found["arr_0"] - expected.astype(int)).max() <= 1
    assert found["arr_1"].tolist() == [2] * 8
    samples = found["arr_0"].reshape(4, *IMAGES.shape)
    np.testing.assert_allclose(summary["mean"], samples.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(summary["std"], samples.std(axis=0, ddof=1), rtol=1e-5)


def test_results_keep_their_names_and_the_summary_may_be_a_picture(tmp_path):
    command = "restore model small --operator=downsample:2 --num=8"
    assert run(command, f"--out={tmp_path}/out", f"--summary={tmp_path}/summary.png") == 0
    assert {"a_0.png", "b_1.png"} < {path.name for path in (tmp_path / "out").iterdir()}
    assert Image.open(tmp_path / "summary.png").mode == "RGB"


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(kinds.Points(), (16,)), (kinds.Volume(), (2, 2, 4, 1)), (kinds.Video(), (2, 2, 2, 2))],
)
def test_other_kinds_of_example_are_restored_and_summarised(tmp_path, kind, shape):
    codec = diffuse.diffusion.Standardised((5.0,) * shape[-1], (2.0,) * shape[-1])
    gaussian.model(shape=shape, kind=kind, codec=codec).export(tmp_path / "model")
    np.save(tmp_path / "y.npy", np.where(KNOWN, 6, np.nan).reshape(shape))
    command = f"restore {tmp_path}/model {tmp_path}/y.npy --operator=identity --num=8"
    assert run(command, f"--out={tmp_path}/x.npz", f"--summary={tmp_path}/summary.png") == 0
    found = np.load(tmp_path / "x.npz")["arr_0"].reshape(8, 4, 4)
    np.testing.assert_allclose(found[:, KNOWN], 6, atol=0.01)
    assert 5.6 < found[:, ~KNOWN].mean() < 6.1  # A plain sample's is 5.


@pytest.mark.parametrize(
    ("text", "operator"),
    [
        ("mask:known.png", operators.Mask(KNOWN)),
        ("Blur:0.5,1", operators.Blur((0.5, 1))),
        ("blur:kernel.npy", operators.Blur(kernel=KERNEL)),
        ("fourier:known.png", operators.Fourier(KNOWN)),
        ("radon", operators.Radon(5, 4)),
        ("radon:angles.npy", operators.Radon([0, 45, 60])),
        ("sensors:places.npy", operators.Sensors([[0, 1.5]])),
        ("identity", lambda x: x),
        ("restore_parts:corner", lambda x: x[:, 0, 0]),
        ("./restore_parts.py:corner", lambda x: x[:, 0, 0]),
    ],
)
def test_each_operator_has_a_name(tmp_path, text, operator):
    x = gaussian.draws(2)
    np.save(tmp_path / "y.npy", expected := operator(x))
    _, found = measurements.read(f"{tmp_path}/y.npy", text, gaussian.model().description)
    np.testing.assert_array_equal(found(x), expected)


def test_a_solver_of_ones_own_is_imported_from_a_flag_and_never_from_a_name(tmp_path):
    assert run("sample model --solver=restore_parts:Grey --num=1", f"--out={tmp_path}/x.npz") == 0
    assert (np.load(tmp_path / "x.npz")["arr_0"] == 191).all()
    with pytest.raises(diffuse.UserError, match="There is no solver"):
        diffuse.diffusion.Sampler("restore_parts:Grey")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("restore model small.npy --operator=blurr:1", "Did you mean 'blur'"),
        ("restore model small.npy --operator=blur", "as --operator=blur:WIDTH"),
        ("restore model small.npy --operator=blur:1x", "needs numbers"),
        ("restore model small.npy --operator=blur:1", "`measured` has shape"),
        ("restore model small --operator=blur:1", "this model takes 4×4×1"),
        ("restore model small --operator=fourier:known.png", "as a .npy or a .npz"),
        ("restore model none.npy --operator=identity", "does not exist"),
        ("restore model two.npz --operator=identity", "Name the measurements"),
        ("restore model small.npy --operator=nowhere:f", "cannot be imported"),
        ("restore model small.npy --operator=restore_parts:coner", "Did you mean 'corner'"),
        ("restore model small.npy --operator=downsample:2 --noise_std=5%", "takes a number"),
        ("restore model small.npy --operator=downsample:2 --summary=s.npz", "Give --num=32"),
        ("restore model small.npz --operator=identity --summary=small.npz", "overwrite the input"),
        ("restore model small.npz --operator=identity --summary=x.npz", "overwrite"),
        ("sample model --solver=restore_parts:corner", "is no solver"),
        ("sample model --solver=restore_parts:Needy", "with no arguments"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(folder, capsys, command, message):
    assert run(command, "--out=x.npz") == 2
    assert message in capsys.readouterr().err
    assert not (folder / "x.npz").exists()
