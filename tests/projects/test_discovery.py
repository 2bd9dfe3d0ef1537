"""A micro slot autoencoder, through the launcher."""

import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from kauldron import konfig
from PIL import Image
from sklearn.metrics import adjusted_rand_score

import diffuse
from diffuse import data, kinds, nn, tasks
from diffuse.cli.main import main
from diffuse.data.dataset import stratified
from diffuse.models import serialising, weights
from diffuse.projects.slots.segmentation import foreground_ari
from diffuse.runs import metrics
from diffuse.utils import files

FIELDS = {
    "num_train_steps": 40,
    "aux.image_size": 8,
    "aux.batch_size": 8,
    "aux.learning_rate": 0.02,
    "train_ds.limit": 8,
    "train_ds.picking": "even",
    "evals.ari.num_examples": 8,
    "model.network.encoder.kernels": (1,),
    "model.network.encoder.strides": (1,),
    "model.network.attention.iterations": 1,
    "model.network.decoder.depth": 1,
    "optimizer": {"__qualname__": "optax:adam", "learning_rate": 0.01},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isa") / "run"
    flags = [f"--cfg.{name}={value}" for name, value in FIELDS.items()]
    assert main(["train", "--cfg=isa", f"--workdir={folder}", *flags]) == 0
    return folder


def test_it_learns_to_redraw(run):
    losses = [row["loss"] for row in metrics.read(run) if "loss" in row]
    black = np.square(data.open_dataset("scenes", image_size=8).read(range(99))["image"] / 255)
    assert losses[-1] < black.sum(axis=(1, 2, 3)).mean() < losses[0]


def test_the_evaluator_scores_and_draws_what_the_export_gives_on_test_scenes(run, tmp_path):
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    network = serialising.build(files.read_json(tmp_path / "out/model.json")["network"])
    params = weights.read_safetensors(tmp_path / "out/model.safetensors")
    batch = data.open_dataset("scenes", image_size=8, split="test").read(stratified(8, 10_000))
    images, key = batch["image"] / 255, jax.random.fold_in(jax.random.key(0), 0)
    found = jax.device_get(jax.jit(network.apply)({"params": params}, images, rngs={"slots": key}))

    (row,) = (row for row in metrics.read(run) if row["collection"] == "ari")
    pairs = zip(batch["mask"], found.masks.argmax(1), strict=True)
    scores = [adjusted_rand_score(true[true > 0], ids[true > 0]) for true, ids in pairs]
    assert row["fg_ari"] == pytest.approx(np.mean(scores), abs=1e-6) and np.std(scores) > 0
    assert row["mse"] == pytest.approx(np.square(found.reconstruction - images).mean(), rel=1e-4)

    (path,) = (run / "ari").glob("*.png")
    first_row = np.asarray(Image.open(path))[2:66:8, 2:].reshape(8, 6, 66, 3)[:, :, :64:8] / 255
    masks = found.masks[0, ..., None].repeat(3, -1)
    expected = [images[0], found.reconstruction[0].clip(0, 1), *masks]
    np.testing.assert_allclose(first_row.swapaxes(0, 1), expected, atol=0.005)


@pytest.mark.parametrize(
    "name, side, steps, warm_up",
    [("tetrominoes", 35, 20_000, 5000), ("clevr", 128, 500_000, 10_000)],
)
def test_the_papers_recipes_fit_their_images(name, side, steps, warm_up, tmp_path):
    overrides = {"aux.data": f"synthetic:{side}x{side}x3:0", "workdir": str(tmp_path)}
    overrides |= {"model.network.attention.iterations": 1}
    trainer = konfig.resolve(diffuse.load_config(f"multi_object/{name}", overrides))
    trainer.check()
    rates = trainer.schedules["learning_rate"](np.array([warm_up // 2, warm_up, steps]))
    np.testing.assert_allclose(rates, [2e-4, 4e-4, 0], atol=1e-9)
    assert len(trainer.train_ds.dataset) == (512 if name == "tetrominoes" else 1024 - 102)


@pytest.mark.parametrize(
    "true, predicted, expected",
    [
        pytest.param([0, 0, 1, 1, 65535, 65535], [3, 4, 4, 4, 3, 3], 1, id="right"),
        # Of 6 pairs, 2 are together in truth, 1 in the prediction, and 1 in both.
        pytest.param([0, 1, 1, 2, 2], [5, 5, 5, 6, 7], (1 - 2 / 6) / (3 / 2 - 2 / 6), id="split"),
        pytest.param([0, 1, 1, 2, 2], [1, 0, 0, 0, 0], 0, id="one_slot"),
        pytest.param([0, 1, 1], [0, 0, 0], 1, id="one_object"),
        pytest.param([0, 0, 0], [0, 1, 2], 1, id="no_foreground"),
    ],
)
def test_the_rand_index_leaves_out_the_background(true, predicted, expected):
    assert foreground_ari(np.uint16([true]), np.array([predicted])) == pytest.approx(expected)


def test_both_projects_refuse_examples_that_are_not_images():
    series = types.SimpleNamespace(model_kind=kinds.Array(("time", "channels")))
    for task in (tasks.ObjectDiscovery(nn.SlotAutoencoder()), tasks.DetCon(nn.ResNet())):
        with pytest.raises(diffuse.UserError, match=r"trains on images, .*kind is Array.*time"):
            task.for_data(series)


def test_their_tasks_and_networks_load_without_kauldron():
    program = """
import sys
from diffuse.nn import ResNet, SlotAutoencoder
from diffuse.tasks import DetCon, ObjectDiscovery
sys.exit("kauldron" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
