"""Points, series, volumes and video with every objective, solver, condition and way of training."""

import functools

import gaussian
import jax
import numpy as np
import pytest
from kauldron import konfig

import diffuse
from diffuse import diffusion, kinds, training
from diffuse.cli.main import main
from diffuse.diffusion.sampling import SOLVERS
from diffuse.models import export, weight_transfer
from diffuse.models.inference import check_by_shape
from diffuse.runs import metrics

SHAPES = {"points": (3,), "series": (10, 2), "volumes": (3, 4, 5, 1), "video": (3, 4, 6, 3)}
SIXTEEN = {"points": (16,), "series": (8, 2), "volumes": (2, 2, 4, 1), "video": (2, 2, 2, 2)}
GAUSSIAN_SOLVERS = [name for name, s in SOLVERS.items() if not isinstance(s, diffusion.Unmasking)]
SMALL = {
    "mlp": {"width": 8, "depth": 1, "frequencies": 2},
    "dit": {"width": 16, "depth": 1, "heads": 1, "tokens": 4},
    "unet": {"width": 4, "multipliers": (1, 1), "attention_levels": (1,)},
}
OBJECTIVES = {
    "flow": ({}, {}),
    "edm": (
        {},
        {
            "process": gaussian.PROCESSES["edm"][0],
            "objective": diffusion.Denoising(
                diffusion.LogNormalNoise(), weight=diffusion.LearnedWeight()
            ),
            "sampler": diffusion.Sampler("heun", 2, diffusion.KarrasGrid()),
        },
    ),
    "hybrid": (
        {"learn_variance": True},
        {
            "process": gaussian.PROCESSES["ddpm"][0],
            "objective": diffusion.Hybrid(),
            "sampler": diffusion.Sampler("ddpm", 2, diffusion.RespacedGrid()),
        },
    ),
    "meanflow": (
        {"few_step": True},
        {"objective": diffusion.MeanFlow(), "sampler": diffusion.Sampler("flow_map", 1)},
    ),
    "imf": (
        {"few_step": True, "guidance_input": True, "auxiliary_after": 1},
        {"objective": diffusion.ImprovedMeanFlow(), "sampler": diffusion.Sampler("flow_map", 1)},
    ),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each has classes, vectors, captions, sources and masks. Those of floats have a gap."""
    folder, random = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    for kind, shape in SHAPES.items():
        values = random.normal(100, 20, (2, 16, *shape)).astype("u1" if kind == "video" else "f4")
        if kind != "video":
            values[0, ::3, 0] = np.nan
        np.savez(
            folder / f"{kind}.npz",
            images=values[0],
            sources=values[1],
            masks=random.integers(3, size=(16, *shape[:-1])),
            labels=np.arange(16) % 2,
            vectors=random.normal(size=(16, 2)),
            texts=["up", "down"] * 8,
        )
    return {kind: folder / f"{kind}.npz" for kind in SHAPES}


def small(kind, network, files):
    network = "mlp" if kind == "points" else network
    fields = {f"model.network.{name}": value for name, value in SMALL[network].items()}
    return network, fields | {"aux.data": str(files[kind]), "aux.batch_size": 4, "evals": {}}


@functools.cache
def offline(config, folder, **overrides):
    cfg = diffuse.load_config(config, {"evals": {}, **overrides})
    return konfig.resolve(cfg).smoke_test(folder)


def loss_and_gradients(task, trainer):
    """Traces them, and returns the shapes of the losses."""
    batches = trainer.train_ds.batches(0)
    batch = next(batches)
    batches.close()

    def losses(key):
        keys = dict.fromkeys(("params", "default", "dropout"), key)
        variables = task.init(keys, batch)
        return jax.vjp(lambda v: task.apply(v, batch, rngs=keys)["loss"], variables)[0]

    return jax.eval_shape(losses, jax.random.key(0)).shape, len(batch["label"])


CASES = [(kind, "dit", objective) for kind in SHAPES for objective in OBJECTIVES]
CASES += [("series", "unet", "hybrid"), ("volumes", "unet", "flow"), ("video", "unet", "edm")]


@pytest.mark.parametrize(("kind", "network", "objective"), CASES)
def test_every_objective_trains_and_samples_with_every_condition(
    files, tmp_path_factory, kind, network, objective
):
    network, overrides = small(kind, network, files)
    del overrides["evals"]
    folder = str(tmp_path_factory.getbasetemp() / "unused")
    trainer = offline(f"{kind}:{network},paired,masks,text", folder, **overrides)
    options, parts = OBJECTIVES[objective]
    parts = {"process": diffusion.Process(), **parts}
    task = trainer.model.clone(network=trainer.model.network.clone(**options), **parts)
    assert len(task.conditions) == 4 and bool(task.missing) == (kind != "video")
    shape, count = loss_and_gradients(task, trainer)
    assert shape == (count,)
    check_by_shape(task.description)


@pytest.mark.parametrize(("index", "solver"), [*enumerate(GAUSSIAN_SOLVERS)])
def test_a_solver_gives_any_kind_what_it_gives_the_same_numbers_as_an_image(index, solver):
    def model(shape, **fields):
        codec = diffusion.Standardised((0.0,) * shape[-1], (1.0,) * shape[-1])
        return gaussian.model(solver=solver, steps=4, shape=shape, codec=codec, **fields)

    models = [model(shape, kind=kinds.named(kind)) for kind, shape in SIXTEEN.items()]
    for each in models:
        check_by_shape(each.description)
    found, wanted = models[index % len(models)].sample(2), model(gaussian.SHAPE).sample(2)
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, atol=1e-5)


@pytest.mark.parametrize("config", ["lora", "distill"])
@pytest.mark.parametrize("kind", SHAPES)
def test_any_kind_is_adapted_and_distilled(files, tmp_path, kind, config):
    _, overrides = small(kind, "dit", files)
    base = konfig.resolve(diffuse.load_config(f"{kind}:paired", overrides)).model.description
    params = jax.tree.map(lambda p: np.zeros(p.shape, "f4"), weight_transfer.shapes_of(base))
    export.write(diffuse.Model(base, params), tmp_path / "base", {})
    overrides = {"aux.base": str(tmp_path / "base"), "aux.data": str(files[kind]), "evals": {}}
    trainer = konfig.resolve(diffuse.load_config(config, overrides | {"aux.batch_size": 4}))
    made = trainer.model.description
    assert (made.kind, made.image_shape, made.missing) == (base.kind, SHAPES[kind], base.missing)
    batches = trainer.train_ds.batches(0)
    state = jax.eval_shape(lambda: trainer.init_state(skip_transforms=True))
    assert jax.eval_shape(trainer.trainstep.step, state, next(batches))[0].params == state.params
    batches.close()


@pytest.mark.end_to_end
def test_a_run_on_windows_of_a_recording_resumes_exactly(tmp_path):
    recording = np.random.default_rng(0).normal(size=(400, 2)).cumsum(axis=0).astype("f4")
    recording[50:55, 1] = np.nan
    np.save(tmp_path / "recording.npy", recording)
    _, overrides = small("series", "dit", {"series": tmp_path / "recording.npy"})
    overrides |= {"aux.length": 10, "num_train_steps": 6, "log_metrics_every": 1}
    flags = ["train", "--cfg=series", *(f"--cfg.{k}={v}" for k, v in overrides.items())]
    assert main([*flags, f"--workdir={tmp_path / 'whole'}"]) == 0
    assert main([*flags, f"--workdir={tmp_path / 'paused'}", "--stop_at=3"]) == 0
    assert main(["train", f"--resume={tmp_path / 'paused'}"]) == 0
    whole, paused = (diffuse.load(tmp_path / name).params for name in ("whole", "paused"))
    jax.tree.map(np.testing.assert_array_equal, whole, paused)
    losses = [row["loss"] for row in metrics.read(tmp_path / "paused") if "loss" in row]
    assert len(losses) == 6 and np.isfinite(losses).all()


@pytest.mark.parametrize(("count", "decay"), [(50, 10.0), (300, 5.0), (20_000, 0.1)])
def test_a_smaller_table_gets_more_weight_decay(count, decay):
    overrides = {"aux.data": f"two_moons:count={count}"}
    data = konfig.resolve(diffuse.load_config("points", overrides).train_ds)
    assert training.weight_decay_for(data, 1500.0, (0.1, 10.0)) == decay
