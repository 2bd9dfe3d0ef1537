"""Commands and configs that read tables, recordings, scans and clips by a model's kind."""

import json

import jax
import numpy as np
import pytest
from etils import epath
from kauldron import konfig

import diffuse
from diffuse import kinds
from diffuse.cli import model_inputs, sample_files
from diffuse.cli.commands import likelihood
from diffuse.cli.main import main
from diffuse.data import caching, open_dataset
from diffuse.models import export

RANDOM = np.random.default_rng(0)
SMALL = {"model.network.depth": 1, "model.network.width": 24, "evals": {}}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_of(config, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return konfig.resolve(diffuse.load_config(config, {"workdir": "run"} | overrides))


def untrained(config, **overrides):
    """Exports a model of zeros, whose flow is the identity, and returns its description."""
    task = trainer_of(config, **SMALL, **overrides).model
    shapes = jax.eval_shape(task.description.init_params, jax.random.key(0))
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    export.write(task.trained({"net": params}), "base", {})
    return task.description


def examples(description, *arguments):
    likelihood.add_arguments(parser := likelihood.argparse.ArgumentParser())
    return model_inputs.examples(parser.parse_args(["base", *arguments]), description)


@pytest.mark.parametrize(
    ("kind", "shape", "out"),
    [
        (kinds.Points(("a", "=b")), (2,), "out.csv"),
        (kinds.Points(), (2,), "out.npz"),
        (kinds.Series(("step", "label")), (3, 2), "out.csv"),
        (kinds.Series(), (3, 2), "out"),
        (kinds.Volume(spacing=(1, 2, 3), normalised=True), (2, 3, 4, 1), "out"),
        (kinds.Video(), (3, 2, 2, 3), "out.gif"),
        (kinds.Video(fps=5), (3, 2, 2, 3), "out"),
    ],
)
def test_prepare_reads_what_sample_writes(kind, shape, out):
    if isinstance(kind, kinds.Volume):
        pytest.importorskip("nibabel", reason="needs the nifti extra")
    values = RANDOM.uniform(0, 255, (4, *shape)).astype(kind.dtype)
    contents = sample_files.Contents(class_names=("a", "b"), kind=kind)
    sample_files.write(epath.Path(out), iter([(values, np.array([0, 1, 0, 1]))]), 4, contents)
    assert main(["prepare", out, "shards"]) == 0
    prepared = open_dataset("shards", kind=type(kind)())
    np.testing.assert_array_equal(prepared.read(range(4))["image"], values, strict=True)
    assert prepared.info.kind == kind


def test_a_series_model_reads_recordings_and_hands_its_reading_on(capsys):
    values = RANDOM.normal(size=(400, 2)).astype("f")
    values[5, 1] = np.nan
    np.savetxt("train.csv", values, "%.9g", ",", header="up,down", comments="")
    np.savetxt("other.csv", values[:17, [1, 0, 0]], "%.9g", ",", header="down,up,more", comments="")
    np.save("other.npy", values[:17])
    description = untrained("series", aux__data="train.csv", aux__length=8)
    windows = values[:16].reshape(2, 8, 2)
    np.testing.assert_array_equal(examples(description, "other.npy").images.values, windows)
    for config in "lora", "finetune", "distill":
        data = trainer_of(config, aux__base="base", aux__data="other.csv").train_ds
        np.testing.assert_array_equal(data.dataset.read([0, 1])["image"], windows)

    assert main(["likelihood", "base", "other.csv", "--json", "--steps=8"]) == 0
    mean, std = np.array(description.scale)
    nats = ((windows - mean) / std) ** 2 / 2 + np.log(std * np.sqrt(2 * np.pi))
    found = json.loads(capsys.readouterr().out)["per_image"]
    np.testing.assert_allclose(found, np.nanmean(nats, axis=(1, 2)) / np.log(2), rtol=2e-3)


def test_scans_and_their_masks_are_fitted_as_in_training(tmp_path):
    nibabel = pytest.importorskip("nibabel", reason="needs the nifti extra")
    for n, shape in enumerate([(4, 4, 2), (2, 4, 4), (4, 4, 4)]):
        scan = RANDOM.random(shape, "f")
        for folder, values in ("images", scan * 100**n), ("masks", np.uint8(scan > 0.5)):
            (tmp_path / "scans" / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), f"scans/{folder}/{n}.nii.gz")
    description = untrained("volumes:masks", aux__data="scans")
    trained_on = open_dataset("scans", kind="volumes").read(range(3))
    given = examples(description, "scans/images", "--mask=scans/masks")
    np.testing.assert_array_equal(given.images.values, trained_on["image"])
    np.testing.assert_array_equal(given.inputs["mask"], trained_on["mask"])
    alone = examples(description, "scans/images/1.nii.gz", "--mask=scans/masks/1.nii.gz")
    np.testing.assert_array_equal(alone.images.values, trained_on["image"][1:2])
    data = trainer_of("lora", aux__base="base", aux__data="scans").train_ds
    assert (data.image_size, data.normalise) == ((4, 4, 4), True)


def test_large_data_from_python_is_not_copied(monkeypatch, tmp_path):
    monkeypatch.setattr(caching, "MAX_BYTES", 0)
    points = RANDOM.normal(5, 2, (40, 2))
    overrides = SMALL | {"num_train_steps": 1, "train_ds.hold_out": 0, "aux.batch_size": 8}
    model = diffuse.train("points", points, "run", overrides)
    np.testing.assert_allclose(model.description.scale.mean, points.mean(axis=0), rtol=1e-6)
    assert not (tmp_path / "run/data").exists()
    with pytest.raises(diffuse.UserError, match=r"Call diffuse\.train with it again"):
        open_dataset(json.loads((tmp_path / "run/config.json").read_text())["aux"]["data"])
