"""`diffuse.train`, data in memory, transforms, and tasks of one's own."""

import json
import sys

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tiny
from etils import epath
from PIL import Image

import diffuse
from diffuse import data, tasks
from diffuse.cli.main import main
from diffuse.data import in_memory

IMAGES = np.random.default_rng(0).integers(256, size=(20, 8, 8, 1), dtype=np.uint8)
LABELS = np.arange(20) % 10
QUIET = tiny.OVERRIDES | {"evals.samples.every": None}


class Items:
    classes = tuple("abcdefghij")

    def __init__(self, make):
        self._make = make

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self._make(IMAGES[index], int(LABELS[index]))


@pytest.mark.parametrize(
    "given",
    [
        {"labels": LABELS.tolist(), "images": IMAGES / 255},
        Items(lambda image, label: (image.transpose(2, 0, 1), label)),
        Items(lambda image, label: {"image": Image.fromarray(image[..., 0]), "label": label}),
        list(zip(IMAGES, LABELS, strict=True)),
    ],
)
def test_each_form_in_memory_gives_the_same_examples(given, tmp_path):
    with in_memory.saved(given, epath.Path(tmp_path), 8) as path:
        dataset = data.open_dataset(path)
    np.testing.assert_equal(dataset.read(range(20)), {"image": IMAGES, "label": LABELS})
    assert dataset.info.class_names[1] == ("b" if isinstance(given, Items) else "1")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([IMAGES[0], IMAGES[1, :4]], "Item 1 of the data"),
        (iter(IMAGES), "Give an array of images"),
        ({"images": IMAGES, "labels": LABELS[:3]}, "20 images but 3 labels"),
    ],
)
def test_data_that_cannot_be_read_is_refused_and_leaves_nothing(given, message, tmp_path):
    with pytest.raises(diffuse.UserError, match=message):
        diffuse.train("dit", given, tmp_path, QUIET)
    assert not list(tmp_path.rglob("*.npz"))


def test_training_in_memory_returns_the_model_and_knows_its_data_again(tmp_path):
    given = {"images": IMAGES, "labels": LABELS}
    model = diffuse.train("dit", given, tmp_path, QUIET)
    np.testing.assert_array_equal(model.sample(4), diffuse.load(tmp_path).sample(4))
    np.testing.assert_array_equal(
        model.sample(4), diffuse.train("dit", given, tmp_path, QUIET).sample(4)
    )
    with pytest.raises(diffuse.UserError, match="with other content"):
        diffuse.train("dit", given | {"images": 255 - IMAGES}, tmp_path, QUIET)
    assert main(["train", f"--resume={tmp_path}", "--eval_names=fid"]) == 0
    assert tiny.last_scalars(epath.Path(tmp_path))["real_count"] == 20
    assert len(list(tmp_path.glob("data/*"))) == 1


def fill(example, random):
    return example | {"image": np.full_like(example["image"], random.integers(256))}


def test_a_transform_follows_the_seed_and_the_place_alone():
    def values(count=1, **options):
        options = {"batch_size": 8, "seed": 0, "transform": fill} | options
        stream = data.batches(data.open_dataset("synthetic:2x2x1:3"), **options)
        found = [next(stream)["image"][:, 0, 0, 0].tolist() for _ in range(count)]
        stream.close()
        return found

    first, second = values(2)
    assert len({*first, *second}) > 12
    assert values(start_step=1, num_workers=0) == [second] != values(start_step=1, seed=1)
    assert values(process_index=1, process_count=2) == [first[4:]]
    with pytest.raises(diffuse.UserError, match=r"'image' is uint8 \(2, 2, 1\).* gave float64"):
        values(transform=lambda example, random: example | {"image": example["image"] / 2})


class Mean(nn.Module, tasks.Task):
    @nn.compact
    def __call__(self, batch):
        guess = self.param("net", lambda key: {"level": jnp.zeros(())})["level"]
        return {"loss": jnp.square(batch["image"].mean(axis=(1, 2, 3)) / 255 - guess)}


class ExportedMean(Mean):
    def to_json(self):
        return {"format_version": 1, "task": "own_tasks:ExportedMean"}


@pytest.mark.parametrize("task", ["Mean", "ExportedMean"])
def test_a_task_of_ones_own_trains_and_exports(task, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_tasks", sys.modules[__name__])
    overrides = {"num_train_steps": 60, "aux.image_size": 8, "evals": {}, "averages": {}}
    overrides |= {"model": {"__qualname__": f"own_tasks:{task}"}}
    overrides |= {"optimizer": {"__qualname__": "optax:sgd", "learning_rate": 0.2}}
    grey = np.full((32, 8, 8, 1), 51, np.uint8)
    assert diffuse.train("base", grey, tmp_path / "run", overrides) is None
    assert tiny.last_scalars(epath.Path(tmp_path / "run"))["loss"] < 1e-8

    export = ["export", str(tmp_path / "run"), str(tmp_path / "out")]
    assert main(export) == 2
    if task == "ExportedMean":
        assert main([*export, "--allow_imports"]) == 0
        level = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")["level"]
        assert level == pytest.approx(0.2, abs=1e-4)
        assert json.loads((tmp_path / "out/model.json").read_text())["task"].endswith(task)


def test_grey_pictures_among_colour_ones_become_colour(tmp_path):
    pictures = [Image.new("L", (5, 9), 7), Image.new("RGB", (8, 8), (1, 2, 3))]
    with in_memory.saved(pictures, epath.Path(tmp_path), 6) as path:
        assert np.load(path)["images"][:, 0, 0].tolist() == [[7, 7, 7], [1, 2, 3]]
