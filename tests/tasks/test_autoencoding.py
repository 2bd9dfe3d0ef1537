"""Trains a micro autoencoder on fields with gaps, and a latent model on its codec."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import tiny_dinov2
from flax import linen
from kauldron import konfig

import diffuse
from diffuse import data, nn, tasks
from diffuse.cli.main import main
from diffuse.diffusion.network import missing_in
from diffuse.models import editing
from diffuse.models.autoencoders import open_codec
from diffuse.runs import metrics
from diffuse.training.evaluators.compression import resized, sides_for

# A reduction of 4 divides neither side. Each example is a mix of two patterns that resizing loses.
_RANDOM = np.random.default_rng(0)
_MEAN, _STD = np.float32([280, 0]), np.float32([5, 1e-3])
FIELDS = np.tensordot(_RANDOM.normal(size=(40, 2)), _RANDOM.normal(size=(2, 4, 4, 2)), 1) / 2**0.5
FIELDS = (np.tile(FIELDS, (1, 3, 2, 1))[:, :9, :6] * _STD + _MEAN).astype(np.float32)
FIELDS[:, :4, :4] = np.nan  # No example has the first patch,
FIELDS[::2, 8:, 4:] = np.nan  # and half lack the last.


def resolved(config, overrides):
    return konfig.resolve(diffuse.load_config(config, overrides))


def latent_settings(source, codec):
    settings = {"aux.data": str(source), "train_ds.codec": str(codec), "aux.batch_size": 8}
    settings |= {"model.network.width": 8, "model.network.depth": 1, "model.network.heads": 1}
    return settings | {"model.network.patch": 1, "aux.sample_steps": 2, "evals": {}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("vae")
    np.save(root / "fields.npy", FIELDS)
    settings = {"num_train_steps": 300, "aux.learning_rate": 0.02, "train_ds.hold_out": 8}
    settings |= {"model.network.widths": (16,), "model.network.depth": 0, "aux.batch_size": 8}
    diffuse.train("vae:fields", root / "fields.npy", root / "vae", settings)
    return root / "vae"


@pytest.fixture(scope="module")
def model(run):
    """Untrained, so it samples the noise that it starts from."""
    task = resolved("fields", latent_settings(run.parent / "fields.npy", run)).model
    shapes = jax.eval_shape(task.description.init_params, jax.random.key(0))
    return task.trained({"net": jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)})


def test_the_codec_returns_the_datas_units_from_standardised_latents(run):
    codec = open_codec(str(run))
    mean, std = codec.encode(FIELDS)
    assert mean.shape[1:] == codec.latent_shape((9, 6, 2)) == (3, 2, 4)
    empty = np.zeros((40, 3, 2, 4), bool)
    empty[:, 0, 0] = empty[::2, 2, 1] = True
    np.testing.assert_array_equal(np.isnan(mean), empty)
    sampled = codec.normalise(mean + std * _RANDOM.normal(size=std.shape)).reshape(-1, 4)
    np.testing.assert_allclose(np.nanmean(sampled, axis=0), 0, atol=0.2)
    np.testing.assert_allclose(np.nanstd(sampled, axis=0), 1, atol=0.2)
    assert np.nanstd((codec.decode(codec.normalise(mean)) - FIELDS) / _STD) < 0.1


def test_the_evaluator_gives_the_psnr_beside_that_of_resizing(run):
    codec, held_out = open_codec(str(run)), FIELDS[data.dataset.stratified(8, 40)]
    peak = np.nanmax(held_out, axis=(0, 1, 2)) - np.nanmin(held_out, axis=(0, 1, 2))
    decoded = codec.decode(codec.normalise(codec.encode(FIELDS)[0]))[data.dataset.stratified(8, 40)]
    row = metrics.read(run)[-1]
    for name, found in ("psnr", decoded), ("resized_psnr", resized(held_out, (3, 2, 4))):
        error = np.nanmean(((found - held_out) / peak) ** 2)
        assert row[name] == pytest.approx(-10 * np.log10(error), abs=0.05)
    assert row["psnr_gain"] > 10 and (run / row["picture"]).exists()


def test_resizing_gets_as_many_numbers_and_no_darkness_from_gaps():
    assert sides_for((32, 48, 1), (8, 12, 4)) == (16, 24)
    assert sides_for((8, 8, 8, 3), (4, 2, 2, 3)) == (4, 2, 2)
    flat = np.where(np.isnan(FIELDS[:8]), np.nan, np.float32(7))
    np.testing.assert_allclose(resized(flat, (3, 2, 4)), 7, rtol=1e-5)


def test_a_latent_model_samples_and_edits_in_the_datas_units(model, run, tmp_path):
    x = model.encode(FIELDS)
    decoded = model.to_images(np.nan_to_num(x)[1:2])
    np.testing.assert_array_equal(np.isnan(decoded), np.isnan(FIELDS[1:2]))
    assert np.nanstd((decoded - FIELDS[1:2]) / _STD) < 0.1
    # What the sampler leaves in a latent that stands for nothing reaches no neighbour.
    np.testing.assert_array_equal(model.decode(x.at[:, 0, 0].set(9.0)), model.decode(x))

    mask = np.zeros((9, 6), bool)
    mask[7, 3] = True
    edit = editing.plan(model.description, FIELDS[:1], mask, None, 1)
    is_kept = jax.tree.leaves(edit._inpainting(model, x[:1], np.arange(1)))[1]
    assert is_kept[0, ..., 0].tolist() == [[False, True], [False, True], [True, False]]

    copy = dataclasses.replace(
        model.description, codec=open_codec(str(shutil.copytree(run, tmp_path / "copy")))
    )
    dataclasses.replace(model, description=copy).export(tmp_path / "export")
    shutil.rmtree(tmp_path / "copy")
    np.testing.assert_array_equal(diffuse.load(tmp_path / "export").decode(x), model.decode(x))


def test_prepared_latents_train_with_their_gaps_left_out(run, tmp_path):
    assert main(["export", str(run), str(tmp_path / "vae")]) == 0
    source, shards = run.parent / "fields.npy", tmp_path / "shards"
    flags = [f"--codec={run}", "--floats", "--no_flips", "--batch_size=40"]
    assert main(["prepare", str(source), str(shards), *flags]) == 0
    trainer = resolved("fields", latent_settings(shards, tmp_path / "vae"))
    trainer.train_ds.check()
    assert trainer.model.codec.pinned().sha256 == open_codec(str(run)).pinned().sha256
    np.testing.assert_array_equal(trainer.model.description.never_observed, np.isnan(FIELDS[1]))
    batch = trainer.model.examples(next(iter(trainer.train_ds)))
    gaps = np.asarray(missing_in(batch.labels))
    assert gaps[:, 0, 0].all() and 0 < gaps[:, 2, 1].mean() < 1 and not gaps[:, 1].any()
    assert np.isfinite(batch.data).all() and trainer.trace_step().out_info


def test_another_autoencoder_and_other_data_are_refused(run, tmp_path):
    codec = open_codec(str(run))
    with pytest.raises(diffuse.UserError, match="not the autoencoder that the model was made with"):
        dataclasses.replace(codec, sha256="0" * 64).encode(FIELDS)
    for config, values, message in [
        ("fields", FIELDS[:, :8], "is for 9×6×2 examples, and these are 8×6×2"),
        ("series", FIELDS[:, 5], "has the axes time, channels, and not height"),
        ("dit", np.zeros((9, 9, 6, 3), np.uint8), "reads floats"),
    ]:
        np.save(path := tmp_path / f"{config}.npy", values)
        with pytest.raises(diffuse.UserError, match=message):
            resolved(config, {"aux.data": str(path), "train_ds.codec": str(run)})


@pytest.mark.parametrize(
    ("shape", "reduction", "grid"),
    [((5,), 4, ()), ((13, 2), 6, (3,)), ((5, 9, 7, 3), (1, 4, 4), (5, 3, 2))],
)
def test_levels_fit_any_rank_and_size(shape, reduction, grid):
    network, x = nn.Autoencoder(reduction, 3, (4, 4), depth=1), np.zeros((2, *shape), "f4")
    decoded, variables = jax.eval_shape(network.init_with_output, jax.random.key(0), x)
    mean, _ = jax.eval_shape(lambda v: network.apply(v, x, method="encode"), variables)
    assert decoded.shape == x.shape and mean.shape[1:] == network.latent_shape(shape) == (*grid, 3)


def test_training_meets_every_offset_of_the_patches_unless_the_grid_is_fixed():
    x, keys = np.arange(15.0).reshape(1, 5, 3, 1), jax.random.split(jax.random.key(0), 40)
    network = nn.Autoencoder(reduction=(3, 1))
    found = np.unique(jax.vmap(network.shifted, (None, 0))(x, keys), axis=0)
    rows = [0, 0, 1, 2, 3], [0, 1, 2, 3, 4], [1, 0, 0, 1, 2]
    np.testing.assert_array_equal(found, [x[:, each] for each in rows])
    assert network.clone(positions=True).shifted(x, keys[0]) is x


def test_the_picture_losses_move_what_they_should(tmp_path):
    losses = tasks.PictureLosses(2.0, 0.5, encoder=f"{tiny_dinov2.write(tmp_path)}@14")

    class Judged(linen.Module, tasks.Task):
        @linen.compact
        def __call__(self, decoded, real):
            return losses.added(self, np.zeros(2), decoded, real)

        def frozen_sources(self):
            return losses.frozen_sources()

    decoded, real = _RANDOM.uniform(-1, 1, (2, 2, 4, 4, 3)).astype(np.float32)
    shapes = jax.eval_shape(Judged().init, jax.random.key(0), decoded, real)["params"]
    params = jax.tree.map(lambda x: _RANDOM.normal(0, 0.1, x.shape).astype("f4"), shapes)

    @jax.jit
    def slopes(params, decoded, progress):
        def total(params, decoded):
            variables = losses.after_update({"params": params}, progress)
            outputs = Judged().apply(variables, decoded, real)
            return outputs["loss"].sum(), outputs

        return jax.grad(total, (0, 1), has_aux=True)(params, decoded)

    (of_critic, early), outputs = slopes(params, decoded, 0.4)
    (later_of_critic, late), _ = slopes(params, decoded, 0.6)
    np.testing.assert_allclose(outputs["loss"], 2 * outputs["perceptual"], atol=1e-5)
    assert slopes(params, real, 0.4)[1]["perceptual"].max() < 1e-8
    # The decoder heeds the discriminator only later, and with half the slope of L1.
    assert np.sqrt(np.mean((late - early) ** 2)) == pytest.approx(0.5 / real[0].size, rel=1e-3)
    jax.tree.map(np.testing.assert_array_equal, of_critic, later_of_critic)
    better = jax.tree.map(lambda x, slope: x - 0.01 * np.asarray(slope), params, of_critic)
    after = slopes(better, decoded - 0.01 * np.asarray(early), 0.4)[1]
    assert all(after[name].sum() < outputs[name].sum() for name in ("perceptual", "discriminator"))
