"""DetCon's loss against the reference, and a micro run through the trainer."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from kauldron import konfig
from PIL import Image
from sklearn import linear_model, neighbors, pipeline, preprocessing

import diffuse
from diffuse.cli.main import main
from diffuse.config.resolving import resolve
from diffuse.runs import checkpoints
from diffuse.tasks.detcon import detcon_loss

ARGUMENTS = [f"{name}_{view}" for name in ("prediction", "target", "mask_id") for view in (1, 2)]


def test_the_loss_is_the_references(references):
    reference = np.load(references / "detcon.npz")
    loss = jax.jit(detcon_loss)(*(reference[name] for name in ARGUMENTS))
    assert float(loss) == pytest.approx(float(reference["loss"]), abs=1e-5)


def test_only_predictions_with_a_positive_get_a_gradient():
    vectors = np.random.default_rng(0).normal(size=(4, 1, 2, 3))
    ids = np.array([[1, 257]]), np.array([[1, 1]])
    gradients = jax.device_get(jax.jit(jax.grad(detcon_loss, argnums=(0, 2, 3)))(*vectors, *ids))
    assert gradients[0][0, 0].all() and not gradients[0][0, 1].any()
    assert not np.any(gradients[1:])


SHARDED = """
import jax, numpy as np
from diffuse.tasks.detcon import detcon_loss

rng = np.random.default_rng(0)
inputs = [*rng.normal(size=(4, 8, 3, 5)), *rng.integers(3, size=(2, 8, 3))]
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "batch"), jax.P("batch"))
loss, sharded = jax.jit(detcon_loss), jax.device_put(inputs, rows)
print(len(sharded[0].devices()), loss(*inputs), loss(*sharded))
"""


def test_a_sharded_batch_gives_the_same_loss():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", SHARDED], env=environment, text=True)
    devices, whole, sharded = map(float, printed.split())
    assert devices == 4 and whole > 1 and sharded == pytest.approx(whole, abs=1e-5)


def micro(folder, **more):
    fields = {
        "workdir": str(folder),
        "aux.data": "scenes:one_shape,count=40",
        "aux.image_size": 8,
        "aux.batch_size": 8,
        "aux.epochs": 0.6,
        "model.network.blocks": (1,),
        "model.network.width": 4,
        "model.decay": 0.5,
        "evals.probe.every": None,
        "evals.probe.num_test": 40,
        "evals.knn.num_test": 40,
        "evals.knn.k": 3,
    }
    # Colours are tested apart, and take long to compile.
    fields |= {f"model.views[{i}].{name}": 0.0 for i in (0, 1) for name in ("jitter", "blur")}
    return resolve(diffuse.load_config("detcon", fields | more))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A trainer, its states around each of three updates, and the last again after a resume."""
    folder = tmp_path_factory.mktemp("detcon") / "run"
    trainer = micro(folder, **{"aux.checkpoint_every": 1})
    trainer.train()
    saved = [trainer.checkpointer.restore(trainer.state_shapes, step=step) for step in (1, 2, 3)]
    states = jax.device_get([trainer.init_state(), *saved])
    checkpoints.checkpoint_folder(trainer.workdir, 3).rmtree()
    return trainer, states, trainer.replace().train()[0]


def test_a_run_lasts_its_epochs_and_resumes_exactly(run):
    _, states, resumed = run
    assert int(resumed.step) == 0.6 * 40 / 8
    jax.tree.map(np.testing.assert_array_equal, resumed, states[-1])


def test_the_target_starts_apart_and_follows_on_a_cosine(run):
    _, states, _ = run
    online = [state.params["net"]["conv1"]["kernel"] for state in states]
    targets = [state.collections["target"] for state in states]
    kernels = [target["params"]["net"]["conv1"]["kernel"] for target in targets]
    assert np.abs(online[0] - kernels[0]).max() > 0.1 and (online[0] != online[1]).all()
    for step, decay in enumerate([0.5, 0.625, 0.875]):
        expected = decay * kernels[step] + (1 - decay) * online[step + 1]
        np.testing.assert_allclose(kernels[step + 1], expected, atol=1e-6)
    own, others = (
        c["batch_stats"]["net"]["bn1"]["mean"] for c in (targets[1], states[1].collections)
    )
    assert own.all() and others.all() and (own != others).all()


def test_the_probes_score_held_out_features_of_the_last_and_the_first_weights(run):
    trainer, states, _ = run
    rows = trainer.continuous_eval(["probe", "knn"])
    model, data = trainer.model.description, trainer.train_ds
    train = data.dataset.read(range(40))
    test = data.held_out.read(np.argsort(np.random.PCG64(0).random_raw(10_000))[:40])
    first, last = (
        {"params": state.params["net"], "batch_stats": state.collections["batch_stats"]["net"]}
        for state in (states[0], states[-1])
    )
    first, features = jax.jit(model.calibrated)(first, train["image"]), jax.jit(model.features)
    classifiers = {
        "probe": linear_model.LogisticRegression(),
        "knn": neighbors.KNeighborsClassifier(3, metric="cosine"),
    }
    for name, classifier in classifiers.items():
        probe = pipeline.make_pipeline(preprocessing.StandardScaler(), classifier)
        for prefix, variables in {"": last, "untrained_": first}.items():
            probe.fit(features(variables, train["image"]), train["label"])
            expected = probe.score(features(variables, test["image"]), test["label"])
            assert rows[name][f"{prefix}{name}_accuracy"] == expected

    probe.fit(features(last, train["image"]), train["label"])
    nearest = probe[-1].kneighbors(probe[0].transform(features(last, test["image"])))[1][0, 0]
    picture = np.asarray(Image.open(trainer.workdir / rows["knn"]["picture"]))
    np.testing.assert_array_equal(picture[1:9, 1:9], test["image"][0])
    np.testing.assert_array_equal(picture[1:9, 10:18], train["image"][nearest])


def test_the_export_is_the_online_backbone(run, tmp_path):
    trainer, states, _ = run
    for source, out in [(trainer.workdir, tmp_path / "a"), (tmp_path / "a", tmp_path / "b")]:
        assert main(["export", str(source), str(out)]) == 0
        tensors = safetensors.numpy.load_file(out / "model.safetensors")
        kernel = states[-1].params["net"]["layer1_0"]["conv2"]["kernel"]
        variance = states[-1].collections["batch_stats"]["net"]["bn1"]["var"]
        np.testing.assert_array_equal(
            tensors["layer1.0.conv2.weight"], kernel.transpose(3, 2, 0, 1)
        )
        np.testing.assert_array_equal(tensors["bn1.running_var"], variance)
        assert len(tensors) == 3 * 6 and tensors["bn1.num_batches_tracked"].shape == ()


def test_segments_are_cached_and_a_tenth_is_held_out(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFUSE_CACHE", str(tmp_path / "cache"))
    np.save(tmp_path / "a.npy", np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype="u1"))
    data = micro(tmp_path, **{"aux.data": str(tmp_path / "a.npy")}).train_ds
    cached, live = (next(iter(dataclasses.replace(data, cache=cache))) for cache in (True, False))
    np.testing.assert_array_equal(cached["mask"], live["mask"])
    assert cached["mask"].any() and len(list(tmp_path.glob("cache/prepared/*/prepared.json"))) == 1
    assert (len(data.dataset), len(data.held_out)) == (18, 2)


def test_the_imagenet_recipe(tmp_path):
    overrides = {"aux.data": "synthetic:256x256x3:10", "workdir": str(tmp_path), "aux.epochs": 300}
    overrides |= {"model.network.blocks": (1,)}
    trainer = konfig.resolve(diffuse.load_config("imagenet/detcon", overrides))
    trainer.check()
    steps = 300 * 1_281_167 // 4096
    assert trainer.num_train_steps == steps
    assert trainer.model.description.image_shape == (224, 224, 3)
    rates = trainer.schedules["learning_rate"](np.array([0, steps // 100, steps]))
    np.testing.assert_allclose(rates, [0, 3.2, 0], atol=1e-6)


@pytest.mark.parametrize(
    "field, value, message",
    [
        ("aux.epochs", -1, "number of epochs"),
        ("aux.masks", None, "needs masks"),
        ("train_ds.codec", "sd-vae-ft-ema", "trains on pixels"),
        ("model.view_size", 9, "shorter side, 8"),
        ("model.temperature", 0, "above 0"),
    ],
)
def test_bad_settings_are_refused(tmp_path, field, value, message):
    with pytest.raises(diffuse.UserError, match=message):
        micro(tmp_path, **{field: value}).check()
