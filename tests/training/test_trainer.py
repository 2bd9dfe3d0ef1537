"""The trainer from Python: averages, evaluators, fine-tuning, latents and outside objectives."""

import shutil
import types

import jax
import numpy as np
import PIL.Image
import pytest
import tiny
from kauldron import kd, konfig
from tiny_vae import write_tiny_vae

import diffuse
from diffuse import data, diffusion, nn, tasks, training
from diffuse.cli.main import main
from diffuse.errors import RunFailure
from diffuse.models import export
from diffuse.models.description import Description
from diffuse.runs import metrics
from diffuse.training import loop

with konfig.imports(lazy=True):
    from diffuse import optim as lazy_optim
    from diffuse import training as lazy_training

EVERY_STEP = {
    "aux.checkpoint_every": 1,
    "checkpointer.max_to_keep": 10,
    "evals.samples.every": None,
    "train_ds.hold_out": 50,
    "evals.held_out": lazy_training.HeldOutLoss(noise_levels=(0.5, 3.0)),
    "averages.ema.snapshots": True,
    "averages.plain": lazy_optim.EMA(decay=0.5, warm_up=False),
}


def flat(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    made = tiny.trainer(tmp_path_factory.mktemp("python"), EVERY_STEP)
    assert isinstance(made, kd.train.Trainer)
    state, _ = made.train()
    assert state.step == 6
    return made


def test_the_trainer_that_has_just_trained_can_evaluate(trainer):
    row = trainer.continuous_eval(["fid"])["fid"]
    assert row["step"] == 6 and row["fd_pixels_2"] > 0


@pytest.mark.parametrize(("seconds", "most_queued"), [(2.0, 2), (0.06, 5), (0.001, 26)])
def test_the_host_runs_a_quarter_of_a_second_ahead_of_the_device(monkeypatch, seconds, most_queued):
    """Further, and a signal's save would come late. The device here takes `seconds` an update."""
    done, queued = 0, []

    class Result:
        def __init__(self, step):
            self.step = step

        def block_until_ready(self):
            nonlocal done
            assert self.step == step - 1  # The device is never left with nothing to do.
            done = self.step

    clock = types.SimpleNamespace(perf_counter=lambda: done * seconds + step * 1e-6)
    monkeypatch.setattr(loop, "time", clock)
    queue = loop.DispatchQueue()
    for step in range(1, 100):
        queued.append(step - done)
        queue.add(Result(step))
    assert max(queued) == most_queued


def test_the_loop_queues_every_update_and_runs_the_program_that_it_planned(
    tmp_path, monkeypatch, caplog
):
    added = []
    monkeypatch.setattr(loop.DispatchQueue, "add", lambda _, logs: added.append(logs))
    trainer = tiny.trainer(tmp_path, {"evals.samples.every": None})
    with jax.log_compiles():
        trainer.trace_step().lower()
        _, last = trainer.train()
    assert len(added) == 6 and added[-1] is last
    assert caplog.text.count("Compiling jit(step)") == 1


def test_an_average_follows_the_weights(trainer):
    def weights(step, ema):
        return flat(diffuse.load(trainer.workdir, step=step, ema=ema).params)

    assert np.abs(weights(6, "plain") - weights(6, "none")).max() > 1e-4
    halfway = (weights(5, "plain") + weights(6, "none")) / 2
    np.testing.assert_allclose(weights(6, "plain"), halfway, atol=1e-6)
    np.testing.assert_allclose(weights(6, 0.05), weights(6, "ema"), atol=1e-5)


def test_held_out_loss_of_a_network_that_says_zero_is_the_targets_size(trainer):
    result = trainer.evals["held_out"].measure(trainer.init_state(), 0)
    images = trainer.train_ds.held_out.read(range(50))["image"] / 127.5 - 1
    images[abs(images) == 1] *= 1 + trainer.model.pixel_margin
    assert len(trainer.train_ds.dataset) == 9950
    for level in ("0.5", "3"):
        assert result.scalars[f"loss_at_{level}"] == pytest.approx(1 + (images**2).mean(), rel=0.06)


def test_scores_can_compare_with_the_held_out_images(trainer):
    state, evaluator = trainer.init_state(), trainer.evals["fid"]
    assert evaluator.measure(state, 0).scalars["real_count"] == 2000
    assert evaluator.replace(held_out=True).measure(state, 0).scalars["real_count"] == 50
    with pytest.raises(diffuse.UserError, match="only one"):
        evaluator.replace(held_out=True, real="fashion_mnist").check()


def test_a_stored_result_is_not_reused_for_other_held_out_images(trainer):
    other = tiny.trainer(trainer.workdir, EVERY_STEP | {"train_ds.hold_out": 60})
    assert other.evals["held_out"].settings() != trainer.evals["held_out"].settings()


def test_an_evaluator_can_guide_away_from_an_earlier_checkpoint(trainer):
    evaluator = trainer.evals["samples"].replace(
        guide=str(trainer.workdir), guide_step=1, guide_scale=5.0, num_samples=4
    )
    model, weak = diffuse.load(trainer.workdir), diffuse.load(trainer.workdir, step=1)
    (found,) = evaluator.images(model)
    np.testing.assert_array_equal(found, model.sample(4, guide=weak, guidance=5.0))
    assert (found != model.sample(4, guidance=5.0)).any()


def test_fine_tuning_takes_other_classes_and_another_resolution(trainer, tmp_path):
    for name in ("bag", "teapot"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        PIL.Image.new("RGB", (20, 30), "gray").save(tmp_path / "photos" / name / "only.jpg")
    overrides = {"aux.base": str(trainer.workdir), "aux.data": str(tmp_path / "photos")}
    overrides |= {"aux.image_size": 12, "aux.learning_rate": 0.0, "num_train_steps": 1}
    overrides |= {"aux.batch_size": 8, "evals.samples.every": None, "workdir": str(tmp_path / "b")}
    konfig.resolve(diffuse.load_config("finetune", overrides)).train()

    base, tuned = diffuse.load(trainer.workdir), diffuse.load(tmp_path / "b")
    assert tuned.class_names == ("bag", "teapot") and tuned.description.image_shape == (12, 12, 1)
    bag, null = base.class_names.index("bag"), 10
    table = base.params["label"]["embedding"][np.array([bag, null, null])]
    np.testing.assert_allclose(flat(tuned.params), flat({**base.params, "label": table}), atol=1e-7)


def test_latents_are_prepared_trained_on_sampled_and_scored(tmp_path, capfd):
    vae = write_tiny_vae(tmp_path / "vae")
    np.savez(
        tmp_path / "photos.npz",
        images=np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8),
        labels=np.arange(8) % 2,
    )
    photos, shards, run = (str(tmp_path / name) for name in ("photos.npz", "shards", "run"))
    assert main(["prepare", photos, shards, f"--codec={vae}"]) == 0
    flags = ["--cfg=latent", f"--cfg.aux.data={shards}", f"--cfg.evals.fid.real={photos}"]
    other = write_tiny_vae(tmp_path / "other", seed=1)
    assert tiny.launch(run, *flags, f"--cfg.aux.codec={other}") == 2
    flags.append(f"--cfg.aux.codec={vae}")
    assert tiny.launch(run, *flags) == tiny.launch(run, *flags, "--eval_names=fid") == 0
    assert tiny.last_scalars(tmp_path / "run")["real_count"] == 8

    expected = diffuse.load(run).sample(4)
    assert expected.shape == (4, 8, 8, 3) and expected.std() > 10
    assert main(["export", run, str(tmp_path / "export")]) == 0

    # With a batch as large as the data, each step is an epoch.
    batches = iter(training.Images(source=shards, batch_size=8, codec=str(vae), seed=0))
    stored = data.open_dataset(shards).read(range(8))
    totals = [np.asarray(next(batches)["latent"]).sum(axis=0) / 0.5 for _ in range(2)]
    batches.close()
    deviation = np.sqrt((stored["std"] ** 2).sum(axis=0))
    first, second = (((total - stored["mean"].sum(axis=0)) / deviation).ravel() for total in totals)
    assert first.std() == pytest.approx(1, abs=0.3) and abs(np.corrcoef(first, second)[0, 1]) < 0.4

    shutil.rmtree(vae)
    np.testing.assert_array_equal(diffuse.load(tmp_path / "export").sample(4), expected)


def test_the_documented_objective_works_from_outside_the_package(tmp_path):
    example = tiny.ROOT / "docs" / "examples" / "min_snr.py"
    assert len(example.read_text().splitlines()) < 60
    assert tiny.launch(tmp_path, f"--cfg={example}", "--cfg.model.objective.cap=1e-4") == 0
    first = metrics.read(tmp_path)[0]
    # So low a cap is the weight of every example.
    assert first["loss"] == pytest.approx(1e-4 * first["image_error"], rel=1e-4)
    assert diffuse.load(tmp_path).description.process == diffusion.Process()


def test_a_fine_tuned_u_net_takes_its_classes_by_name(tmp_path):
    def described(*names):
        network = nn.UNet(4, (1,), 1, (), num_classes=len(names), null_class=True)
        return Description(network, diffusion.Process(), (4, 4, 1), names)

    random, old, new = np.random.default_rng(0), described("a", "b"), described("c", "b", "a")
    shapes = jax.eval_shape(old.init_params, jax.random.key(0))
    base = diffuse.Model(
        old, jax.tree.map(lambda p: random.normal(0, 0.3, p.shape).astype("f"), shapes)
    )
    export.write(base, tmp_path / "base", {})
    task = tasks.Generation(new.network, image_shape=new.image_shape, class_names=new.class_names)
    fresh = jax.tree.map(
        lambda p: jax.numpy.zeros(p.shape), jax.eval_shape(new.init_params, jax.random.key(0))
    )
    state = kd.train.TrainState(step=0, params={"net": fresh}, collections={}, opt_state=None)
    tuned = task.trained(
        training.FromModel(source=str(tmp_path / "base"), model=task).transform(state).params
    )

    x = random.normal(size=(3, 4, 4, 1))
    expected = base.denoise(x, 0.5, ["a", "b", "a"]).at[2].set(base.denoise(x, 0.5)[2])
    np.testing.assert_allclose(tuned.denoise(x, 0.5, ["a", "b", "c"]), expected, atol=1e-5)
    assert np.abs(base.denoise(x, 0.5, ["b", "a", "a"]) - expected).max() > 1e-3


class Fussy(training.Evaluator):
    def measure(self, state, step):
        return training.Result({"inverse": 1 / (step - 4)})


def test_a_failing_evaluator_still_gets_the_later_checkpoints(trainer):
    fussy = trainer.replace(evals={"fussy": Fussy()})
    with pytest.raises(RunFailure, match="fussy, at step 4: ZeroDivisionError"):
        fussy.continuous_eval("fussy", all_checkpoints=True)
    rows = [row for row in metrics.read(trainer.workdir) if row["collection"] == "fussy"]
    assert [row["step"] for row in rows] == [1, 2, 3, 5, 6]
