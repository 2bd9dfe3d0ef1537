"""Evaluators give a conditional model the inputs of held-out examples, and judge it by them."""

import base64

import jax
import numpy as np
import pytest
import tiny
from etils import epath
from kauldron import konfig

import diffuse
from diffuse import animations, pictures, plots, training
from diffuse.data.dataset import stratified
from diffuse.reports import page as reports
from diffuse.scores.frechet import Frechet, Moments
from diffuse.scores.two_sample import sliced_wasserstein

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
FIELDS = RANDOM.normal([300, 0], [10, 1e-3], (40, 8, 8, 2)).astype(np.float32)
VECTORS = np.arange(40, dtype=np.float32)[:, None]
HELD_OUT = stratified(10, 40)


def untrained(folder, config, hold_out=10, floats=False, kind=None, **arrays):
    """Returns the evaluators of a config, and a state."""
    folder.mkdir(exist_ok=True)
    np.savez(folder / "data.npz", **arrays)
    overrides = {"aux.data": str(folder / "data.npz"), "train_ds.hold_out": hold_out}
    overrides |= {"train_ds.floats": True} if floats else {}
    overrides |= {"train_ds.kind": kind, "aux.image_size": None} if kind else {}
    trainer = tiny.trainer(folder / "run", overrides, config)
    trainer.check()
    state = jax.tree.map(lambda x: np.full(x.shape, 0.01, np.float32), trainer.state_shapes)
    return {name: each.replace(num_samples=12) for name, each in trainer.evals.items()}, state


def samples(evaluator, state):
    return np.concatenate(list(evaluator.images(evaluator.model(state, 0))))


def test_inpainting_is_scored_on_the_same_held_out_masks_at_any_batch_size(tmp_path):
    evals, state = untrained(tmp_path, "inpaint", images=IMAGES, labels=np.arange(40) % 3)
    fidelity, rows = evals["fidelity"].replace(batch_size=5), np.arange(12)
    truths, mask = IMAGES[HELD_OUT][rows % 10], fidelity.request.inputs_at(rows)["mask"]
    np.testing.assert_array_equal(evals["fid"].request.inputs_at(rows[7:])["mask"], mask[7:])
    assert list(fidelity.request.classes_at(rows[:4])) == list(HELD_OUT[:4] % 3)
    errors = np.square(samples(fidelity, state) / 255 - truths / 255)
    assert not errors[~mask].any()
    result = fidelity.measure(state, 0)
    assert result.scalars["psnr"] == pytest.approx(-10 * np.log10(errors.mean()))
    assert result.scalars["psnr_hidden"] == pytest.approx(-10 * np.log10(errors[mask].mean()))
    assert result.notes == {"examples": "10 held_out, repeated"}


def test_the_grid_shows_a_source_of_other_channels_with_sample_and_truth(tmp_path):
    evals, state = untrained(tmp_path, "paired", images=IMAGES, sources=IMAGES[..., :1])
    grid, truths = evals["samples"], IMAGES[HELD_OUT][np.arange(12) % 10]
    shown = {"source": truths[..., :1], "sample": samples(grid, state), "truth": truths}
    expected = pictures.cards([pictures.columns(*item)[0] for item in shown.items()]).grid()
    np.testing.assert_array_equal(grid.measure(state, 0).picture, expected)


def test_a_row_is_measured_again_when_a_held_out_source_changes(tmp_path):
    evals, state = untrained(tmp_path, "paired", images=IMAGES, sources=IMAGES[..., :1])
    evals["fidelity"].evaluate(state, 0)
    assert evals["fidelity"].recorded(0)
    sources = IMAGES[..., :1].copy()
    sources[HELD_OUT[1]] = 0
    evals, _ = untrained(tmp_path, "paired", images=IMAGES, sources=sources)
    assert evals["fidelity"].recorded(0) is None


def test_fields_are_judged_in_their_own_units(tmp_path):
    evals, state = untrained(tmp_path, "fields", images=FIELDS, vectors=VECTORS)
    rows = {name: evaluator.evaluate(state, 0) for name, evaluator in evals.items()}
    assert list(evals["spectra"].request.inputs_at(np.arange(3))["vectors"][:, 0]) == list(
        HELD_OUT[:3]
    )
    drawn, truths = samples(evals["spectra"], state), FIELDS[HELD_OUT][np.arange(12) % 10]
    ratios = np.divide(*(x.std(axis=(0, 1, 2), dtype=np.float64) for x in (drawn, truths)))
    assert [rows["spectra"][f"std_ratio_{n}"] for n in (0, 1)] == pytest.approx(ratios)
    assert rows["fid"]["fd_pixels_2"] > 0 and "standardised" in rows["fid"]["features"]
    assert rows["memorisation"]["near_copy_share"] == 0
    with pytest.raises(diffuse.UserError, match="8-bit pictures"):
        evals["fid"].replace(features="inception").check()


def test_float_pairs_are_scored_by_their_range_and_drawn_on_their_own_scales(tmp_path):
    evals, state = untrained(tmp_path, "paired", floats=True, images=FIELDS, sources=-FIELDS)
    drawn, truths = samples(evals["fidelity"], state), FIELDS[HELD_OUT][np.arange(12) % 10]
    error = np.square((drawn - truths) / np.ptp(truths, axis=(0, 1, 2))).mean()
    psnr = evals["fidelity"].measure(state, 0).scalars["psnr"]
    assert psnr == pytest.approx(-10 * np.log10(error), abs=1e-3)
    scale = evals["samples"].scale
    pair = pictures.columns("sample", drawn, scale), pictures.columns("truth", truths, scale)
    expected = pictures.cards(pictures.columns("source", -truths) + pictures.by_channel(*pair))
    np.testing.assert_array_equal(evals["samples"].measure(state, 0).picture, expected.grid())


def test_fields_with_no_vectors_are_drawn_by_class_on_the_training_datas_scale(tmp_path):
    evals, state = untrained(tmp_path, "fields", images=FIELDS, labels=np.arange(40) % 3)
    grid = evals["samples"].replace(show_classes=True)
    trained_on = np.delete(FIELDS, HELD_OUT, axis=0)
    np.testing.assert_allclose(grid.scale, pictures.Scale.of(trained_on), rtol=1e-5)
    cards = pictures.cards(pictures.columns("sample", samples(grid, state), grid.scale))
    expected = cards.named(np.arange(12) % 3, ("0", "1", "2")).grid(9)
    np.testing.assert_array_equal(grid.measure(state, 0).picture, expected)


def test_training_examples_stand_in_with_a_note(tmp_path, capsys):
    evals, state = untrained(tmp_path, "fields", hold_out=0, images=FIELDS, vectors=VECTORS)
    assert evals["samples"].measure(state, 0).notes == {"examples": "12 train"}
    assert "uses training examples" in capsys.readouterr().err


def test_a_model_with_no_conditions_has_no_truth(tmp_path):
    trainer = tiny.trainer(tmp_path)
    with pytest.raises(diffuse.UserError, match="has no conditions"):
        trainer.replace(evals={"fidelity": training.Fidelity()}).check()


def test_other_kinds_get_grids_and_scores_of_their_values(tmp_path):
    kind = konfig.ConfigDict({"__qualname__": "diffuse.kinds:Array", "axes": ("x", "t", "c")})
    evals, state = untrained(tmp_path, "paired", kind=kind, images=FIELDS, sources=-FIELDS[..., :1])
    rows = {name: evaluator.evaluate(state, 0) for name, evaluator in evals.items()}
    found, truths = samples(evals["fid"], state), FIELDS[HELD_OUT][np.arange(12) % 10]
    scale = evals["samples"].scale
    shown = [
        pictures.heat_map("source", -truths[..., :1]),
        pictures.heat_map("sample", found, scale),
        pictures.heat_map("truth", truths, scale),
    ]
    picture = evals["samples"].measure(state, 0).picture
    np.testing.assert_array_equal(picture, pictures.cards(shown).grid())
    sides = np.delete(FIELDS, HELD_OUT, axis=0), found
    real, fake = (Moments.of(scale.standardised(x).reshape(len(x), -1)) for x in sides)
    assert rows["fid"]["fd_values"] == pytest.approx(Frechet(real).distance(fake), rel=1e-4)
    error = np.square((found - truths) / np.ptp(truths, axis=(0, 1, 2))).mean()
    assert rows["fidelity"]["psnr"] == pytest.approx(-10 * np.log10(error), abs=1e-3)
    assert rows["memorisation"]["near_copy_share"] == 0
    with pytest.raises(diffuse.UserError, match="needs Inception's logits"):
        evals["fid"].replace(metrics=("is",)).check()


def test_points_are_sampled_in_the_datas_classes_and_plotted_beside_it(tmp_path):
    points, labels = FIELDS[:, 0, 0].copy(), (np.arange(40) >= 30).astype(int)
    points[3, 1] = np.nan
    np.savez(tmp_path / "data.npz", images=points, labels=labels)
    overrides = {"aux.data": str(tmp_path / "data.npz"), "aux.sample_steps": 2}
    overrides |= {"workdir": str(tmp_path / "run"), "train_ds.hold_out": 0}
    trainer = konfig.resolve(diffuse.load_config("points", overrides))
    evals = trainer.evals
    state = jax.tree.map(lambda x: np.full(x.shape, 0.01, np.float32), trainer.state_shapes)
    scores, grid = evals["fid"].replace(num_samples=40), evals["samples"].replace(num_samples=40)
    model = scores.model(state, 0)
    row, drawn = scores.evaluate(state, 0), model.sample(40, labels.tolist())
    assert row["labels"] == "data" and row["c2st_real"] < 0.7
    assert row["sliced_wasserstein"] == pytest.approx(sliced_wasserstein(points, drawn), rel=1e-3)
    order = np.random.default_rng(0).permutation(40)
    sets = {"data": points[order], "samples": model.sample(40, labels[order].tolist())}
    expected = plots.scatter({k: (x, labels[order]) for k, x in sets.items()}, (), ("0", "1"))
    np.testing.assert_array_equal(grid.measure(state, 0).picture, expected)


def test_a_run_and_its_report_get_an_animation_and_any_text(tmp_path):
    clips = IMAGES.reshape(40, 4, 4, 4, 3)
    evals, state = untrained(tmp_path, "dit", kind="video", images=clips)
    evals["samples"].evaluate(state, 0)
    folder = epath.Path(tmp_path / "run")
    content = (folder / "samples/000000000.samples.gif").read_bytes()
    # A frame has only 256 colours.
    assert np.abs(animations.read(content) - 1.0 * samples(evals["samples"], state)).mean() < 4
    (folder / "samples/000000000.samples.txt").write_text("<b>drawn</b>")
    page = reports.write(folder).read_text()
    assert base64.b64encode(content).decode() in page and "&lt;b&gt;drawn" in page
