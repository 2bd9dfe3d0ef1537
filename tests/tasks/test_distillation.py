"""`--cfg=distill`, and its objective on Gaussian data, where the right student is known."""

import json

import flax.linen
import gaussian
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from exported_models import with_random_weights
from kauldron import konfig

import diffuse
from diffuse import UserError, conditions, diffusion, nn, tasks
from diffuse.cli.main import main
from diffuse.models import export, inference
from diffuse.models.description import Description
from diffuse.runs import metrics
from diffuse.utils import files

GRID = diffusion.KarrasGrid(sigma_min=0.6, sigma_max=20.0)
STD = 0.5


def linear(process, gain):
    """A denoiser whose data is `gain(level)` times x/(α + σ)."""

    def denoise(x, t, end=None):
        alpha, sigma = process.path.scales(jnp.reshape(t, (-1, 1)))
        data = gain(sigma / (alpha + sigma)) * x / (alpha + sigma)
        return diffusion.Prediction(data, (x - alpha * data) / jnp.maximum(sigma, 1e-9))

    return denoise


def exact_gain(level):
    return (1 - level) * STD**2 / (((1 - level) * STD) ** 2 + level**2)


def ddim(denoise, process, times, x):
    start = x / process.path.start_deviation(jnp.asarray(times[0]))
    return diffusion.sample(denoise, process, diffusion.DDIM(), times, start, lambda _: 0 * x)


@pytest.mark.parametrize("name", gaussian.PROCESSES)
@pytest.mark.parametrize(("middle", "end"), [(0.6, 0.0), (0.6, 0.3), (0.5, 0.5)])
def test_one_step_to_the_target_lands_where_the_teachers_and_the_students_do(name, middle, end):
    process, x = gaussian.PROCESSES[name][0], jnp.ones((1, 1))
    teacher, student = linear(process, exact_gain), linear(process, jnp.cos)
    levels = jnp.array([0.8, middle, end])
    times = np.asarray(process.path.time_at(levels / (1 - levels)))
    stride = 0.2 if middle > end else 0.9
    target = diffusion.Consistency(stride).target(student, teacher, process, x, *levels[::2, None])
    wanted = ddim(student, process, times[1:], ddim(teacher, process, times[:2], x))
    alpha, sigma = process.path.scales(times[0])
    one_step = ddim(
        lambda x, t: diffusion.Prediction(target, (x - alpha * target) / sigma),
        *(process, times[::2], x),
    )
    np.testing.assert_allclose(one_step, wanted, rtol=2e-3)


@pytest.mark.parametrize(("name", "steps"), [("flow", 1), ("ddpm", 2), ("edm", 4)])
def test_a_student_learns_the_spread_that_its_teacher_loses_in_so_few_steps(name, steps):
    process, knots = gaussian.PROCESSES[name][0], jnp.linspace(0, 1, 41)
    times, optimizer = GRID(process, steps), optax.adam(optax.cosine_decay_schedule(0.02, 1500))

    def student(changes):
        return linear(process, lambda u: exact_gain(u) + u * jnp.interp(u, knots, changes))

    def loss(changes, key):
        data = STD * jax.random.normal(jax.random.fold_in(key, 7), (256, 1))
        teacher, objective = linear(process, exact_gain), diffusion.Consistency(0.03, 0.0)
        return objective.loss(student(changes), teacher, process, times, data, key)[0].mean()

    def update(state, key):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], key), state[1])
        return (state[0] + updates, moments), None

    keys = jax.random.split(jax.random.key(0), 1500)
    (learned, _), _ = jax.lax.scan(update, (0 * knots, optimizer.init(knots)), keys)
    x = jnp.ones((1, 1)) * process.path.start_deviation(jnp.asarray(times[0]))
    before, after = (ddim(student(c), process, times, x).item() for c in (0 * knots, learned))
    assert before < 0.7 * STD and after == pytest.approx(STD, rel=0.08)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A teacher with classes, a vector and both kinds of guidance, and data for it."""
    home, random = tmp_path_factory.mktemp("distill"), np.random.default_rng(0)
    network = nn.DiT(width=8, depth=1, heads=1, num_classes=2, null_class=True, auxiliary_after=1)
    sampler = diffusion.Sampler(
        guidance=diffusion.Guidance(2.0, interval=(0.3, 1.0)),
        internal_guidance=diffusion.InternalGuidance(1.5),
    )
    told = (conditions.Vector(mean=(1.0,), std=(2.0,)),)
    description = Description(
        network, diffusion.Process(), (4, 4, 1), ("0", "1"), sampler=sampler, conditions=told
    )
    export.write(with_random_weights(description), home / "base", {})
    images, vectors = random.integers(256, size=(16, 4, 4, 1), dtype="u1"), random.random((16, 1))
    for name, classes in (("data", 2), ("other", 3)):
        np.savez(home / name, images=images, labels=np.arange(16) % classes, vectors=vectors)
    return home


def settings(home, data="data"):
    values = {"aux.base": str(home / "base"), "aux.data": str(home / f"{data}.npz")}
    return values | {"workdir": str(home / "run"), "aux.sample_steps": 2, "num_train_steps": 3}


def test_the_command_gives_a_model_of_few_unguided_steps_that_needs_no_teacher(home):
    flags = [f"--cfg.{path}={value}" for path, value in settings(home).items()]
    assert main(["train", "--cfg=distill", *flags, "--cfg.evals={}"]) == 0
    first = metrics.read(files.absolute(home / "run"))[0]
    assert first["mse"] > 0 and 0 < first["loss"] - 20 * first["feature_distance"] < 1
    assert "base" not in json.loads((home / "run/model.json").read_text())
    base, student = diffuse.load(home / "base"), diffuse.load(home / "run")
    sampler = student.description.sampler
    assert (sampler.steps, sampler.guidance.scale, sampler.internal_guidance.scale) == (2, 1, 1)
    assert student.description.conditions == base.description.conditions
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), student.params, base.params)
    assert 0 < max(jax.tree.leaves(moved)) < 0.02
    # Unlike other models, a student is trained on its sampler's grid.
    longer = "--cfg.num_train_steps=4", "--cfg.model.sampler.grid.sigma_min=0.3"
    assert main(["train", "--cfg=distill", *flags, "--cfg.evals={}", *longer]) == 2


def test_the_teacher_is_the_base_as_it_samples_at_each_examples_own_time(home):
    task = konfig.resolve(diffuse.load_config("distill", settings(home))).model
    base, x, t = diffuse.load(home / "base"), jnp.ones((2, 4, 4, 1)), jnp.array([0.2, 0.6])
    labels = {
        "label": jnp.array([0, 1]),
        "vector": jnp.ones((2, *base.description.nulls["vector"].shape)),
    }
    batch = {"image": x, "label": labels["label"], "condition_vector": labels["vector"]}
    found = task.apply({}, method=lambda task: task.examples(batch).teacher.denoise(x, t).data)
    sampled = inference.guided(base.description, base.params, labels, base.description.sampler)
    np.testing.assert_allclose(found, [sampled(x, t[i]).data[i] for i in (0, 1)], atol=1e-5)


def test_a_step_adds_the_students_samples_and_the_clipped_data_to_the_running_moments(home):
    task = konfig.resolve(diffuse.load_config("distill", settings(home))).model
    task, base = task.clone(pixel_margin=0.2), diffuse.load(home / "base")
    batch = {"image": jnp.full((2, 4, 4, 1), 255, jnp.uint8), "label": jnp.array([0, 1])}
    batch["condition_vector"] = jnp.ones((2, *base.description.nulls["vector"].shape))

    def step(params, key):
        return task.apply({"params": params}, batch, rngs={"default": key}, mutable=True)

    _, state = jax.jit(step)({"net": base.params}, jax.random.key(0))
    drawn, real = state["feature_moments"]["layers"]["pooled_1"][:, -1] / (1 - 0.995)
    labels = {"label": batch["label"], "vector": batch["condition_vector"]}
    teacher, white = base.description.bind(base.params), jnp.ones((2, 4, 4, 1))
    wanted = task.matching.features(teacher, task.process, white, labels)["pooled_1"].mean(axis=0)
    np.testing.assert_allclose(real, [*wanted, 1], atol=1e-5)
    assert np.abs(drawn - real).max() > 0.01


class Opaque(flax.linen.Module):
    num_classes: int = 2
    null_class: bool = True

    @flax.linen.compact
    def __call__(self, x, time, labels, *, train=False):
        return diffusion.Output(flax.linen.Dense(1)(x))


def test_a_network_without_features_is_refused_until_matching_is_off():
    description = Description(Opaque(), diffusion.Process(), (4, 4, 1), ("0", "1"))
    shapes = jax.eval_shape(description.init_params, jax.random.key(0))
    task = tasks.Distillation(
        network=Opaque(),
        image_shape=(4, 4, 1),
        class_names=("0", "1"),
        base=type("Base", (), {"shapes": lambda self: shapes})(),
        teacher_sampler=diffusion.Sampler(),
    )
    key = jax.random.key(0)
    batch = {"image": jnp.zeros((1, 4, 4, 1), jnp.uint8), "label": jnp.zeros(1, int)}
    assert set(jax.eval_shape(task.init_with_output, key, batch)[0]) == {"loss", "mse"}
    with pytest.raises(UserError, match=r"network gives none.*model.matching.weight=0"):
        jax.eval_shape(task.clone(matching=diffusion.FeatureMatching()).init, key, batch)


def test_data_with_other_classes_is_refused(home):
    with pytest.raises(UserError, match=r"has 2 classes.*Set aux.data"):
        konfig.resolve(diffuse.load_config("distill", settings(home, "other")))


def test_a_run_is_distilled_on_its_own_data(tmp_path):
    assert tiny.launch(tmp_path / "base", "--cfg.aux.data=synthetic:8x8x1:10", "--stop_at=1") == 0
    overrides = {"aux.base": str(tmp_path / "base"), "workdir": str(tmp_path / "run")}
    trainer = konfig.resolve(diffuse.load_config("distill", overrides))
    assert trainer.train_ds.source == "synthetic:8x8x1:10"
