"""Small problems with known answers, from files to samples through the commands."""

import pathlib
import shutil

import numpy as np
import pytest
from PIL import Image
from reference_run import losses

import diffuse
from diffuse.cli.main import main

FIXTURE = pathlib.Path(__file__).parent.parent / "fixtures" / "model_v2.zip"
RANDOM = np.random.default_rng(0)
SMALL = {"aux.image_size": 4, "aux.batch_size": 32, "aux.learning_rate": 0.02, "evals": {}}
SMALL |= {"model.network.width": 32, "model.network.depth": 1, "model.network.heads": 1}
SMALL |= {"model.network.patch": 2, "aux.sample_steps": 8, "num_train_steps": 250}


def train(config, data, run, *more):
    flags = [f"--cfg.{path}={value}" for path, value in SMALL.items()]
    return main(
        ["train", f"--cfg={config}", f"--cfg.aux.data={data}", f"--workdir={run}", *flags, *more]
    )


def sampled(run, *flags):
    out = run.parent / "samples.npz"
    assert main(["sample", str(run), f"--out={out}", *flags]) == 0
    return np.load(out)["arr_0"]


def save(folder, images):
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index}.png")


def test_an_image_is_learned_from_its_partner_through_flips_and_an_export(tmp_path, capfd):
    sources = RANDOM.integers(2, size=(212, 4, 4), dtype=np.uint8) * 255
    images = np.stack([255 - sources, sources // 2, sources * 0 + 30], axis=-1)
    save(tmp_path / "data/images", images[:200])
    save(tmp_path / "data/sources", sources[:200])
    save(tmp_path / "new", sources[200:])
    assert train("paired", tmp_path / "data", tmp_path / "run", "--cfg.train_ds.flip") == 0
    assert "--source=PATH --out=grid.png" in capfd.readouterr().err
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model")]) == 0
    found = sampled(tmp_path / "model", f"--source={tmp_path / 'new'}")
    assert np.abs(found - images[200:].astype(int)).mean() < 12

    Image.new("L", (2, 2)).save(tmp_path / "small.png")
    capfd.readouterr()
    for flags in (
        [],
        [f"--source={tmp_path / 'small.png'}"],
        [f"--source={tmp_path / 'new'}", "--vector=1"],
    ):
        assert main(["sample", str(tmp_path / "model"), f"--out={tmp_path / 'x.png'}", *flags]) == 2
        assert "4×4×1" in capfd.readouterr().err


def test_a_class_and_a_map_combine(tmp_path):
    masks, labels = RANDOM.integers(2, size=(204, 4, 4)) * 7, np.arange(204) % 2
    images = np.uint8(40 + 16 * masks + 60 * labels[:, None, None])
    np.savez(
        tmp_path / "data.npz",
        images=images[:200, ..., None],
        masks=masks[:200],
        labels=labels[:200],
        layout="NHWC",
    )
    np.save(tmp_path / "maps.npy", masks[200:])
    assert train("paired:masks", tmp_path / "data.npz", tmp_path / "run") == 0
    found = sampled(tmp_path / "run", f"--mask={tmp_path / 'maps.npy'}", "--labels=0,1")
    assert np.abs(found[..., 0] - images[200:].astype(int)).mean() < 10


def test_fields_follow_their_vector_in_their_own_units(tmp_path):
    levels = RANDOM.uniform(100, 200, (512, 1)).astype(np.float32)
    noise = RANDOM.normal(size=(512, 4, 4))
    images = np.stack([1e5 + 10 * levels[..., None] + 0 * noise, 1e-3 * noise], axis=-1)
    np.savez(tmp_path / "data.npz", images=np.float32(images), vectors=levels, layout="NHWC")
    assert train("fields", tmp_path / "data.npz", tmp_path / "run") == 0
    np.save(tmp_path / "vectors.npy", np.repeat([[120], [180]], 64, axis=0))
    found = sampled(tmp_path / "run", f"--vectors={tmp_path / 'vectors.npy'}", "--steps=32")
    assert found.dtype == np.float32 and len(found) == 128
    np.testing.assert_allclose(
        found[..., 0].reshape(2, -1).mean(axis=1), [101_200, 101_800], atol=50
    )
    assert found[..., 1].std() == pytest.approx(1e-3, rel=0.15)


def test_random_masks_resume_bit_for_bit(tmp_path):
    short = "--cfg.num_train_steps=4", "--cfg.log_metrics_every=1"
    assert train("inpaint", "fashion_mnist", tmp_path / "whole", *short) == 0
    assert train("inpaint", "fashion_mnist", tmp_path / "run", *short, "--stop_at=2") == 0
    assert main(["train", f"--resume={tmp_path / 'run'}"]) == 0
    assert losses(tmp_path / "run") == losses(tmp_path / "whole")


def test_data_without_the_condition_is_told_where_it_goes(tmp_path, capfd):
    for config, advice in (("paired", "`sources/` beside"), ("paired:masks", "`masks/` beside")):
        assert train(config, "fashion_mnist", tmp_path / "run") == 2
        assert advice in capfd.readouterr().err
    assert train("superres", "fashion_mnist", tmp_path / "run", "--cfg.aux.factor=3") == 2
    assert "divide both sides" in capfd.readouterr().err


def test_a_model_of_the_second_format_draws_what_it_drew(tmp_path):
    shutil.unpack_archive(FIXTURE, tmp_path)
    stored = dict(np.load(tmp_path / "expected.npz"))
    expected = stored.pop("samples")
    found = diffuse.load(tmp_path / "model").sample(**stored)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.ptp(expected))
