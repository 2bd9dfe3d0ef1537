"""Forecasts: against a system whose exact forecast is known, and from files to files."""

import dataclasses
import importlib
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kauldron import konfig
from tiny import ROOT

import diffuse
from diffuse import UserError, diffusion
from diffuse.cli.commands import model_flags
from diffuse.cli.main import main
from diffuse.conditions import Calendar
from diffuse.data import times
from diffuse.data.frames import open_frames
from diffuse.diffusion.objectives import example_mean
from diffuse.models import forecasting, serialising
from diffuse.runs import metrics
from diffuse.scores.ensembles import EnsembleScores, fair_crps

HOUR = np.timedelta64(1, "h")


def trainer_of(data, tmp_path, **overrides):
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    overrides |= {"aux.data": str(data), "workdir": str(tmp_path / "run")}
    return konfig.resolve(diffuse.load_config("forecast", overrides))


def test_fair_crps_is_the_mean_over_pairs():
    members, truth = np.random.default_rng(0).normal(size=(5, 7)), np.linspace(-2, 2, 7)
    pairs = np.abs(members[:, None] - members).sum(axis=(0, 1)) / (2 * 5 * 4)
    np.testing.assert_allclose(fair_crps(members, truth), np.abs(members - truth).mean(0) - pairs)


def test_a_calibrated_ensemble_has_the_known_scores_where_it_has_weight_and_truth():
    values = np.random.default_rng(0).normal(size=(4, 1, 3, 20_000, 1))
    values[1:, :, 1] += 50
    values[0, :, 2] = np.nan
    scores = EnsembleScores(3, 1, 1, np.array([2.0, 0, 1])[:, None, None])
    scores.add(values[1:], values[0], np.zeros(values.shape[2:]))
    expected = {"crps": np.pi**-0.5, "rmse": (4 / 3) ** 0.5, "spread_skill": 1}
    expected["persistence_mae"] = (2 / np.pi) ** 0.5
    assert scores.to_json() == {k: [pytest.approx(v, rel=0.02)] for k, v in expected.items()}
    np.testing.assert_allclose(scores.ranks / scores.ranks.sum(), 0.25, atol=0.01)


def test_a_linear_system_is_forecast_nearly_exactly(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    ring = importlib.import_module("benchmarks.quality.forecasts").LinearSystem(16)
    np.save(data := tmp_path / "ring.npy", ring.recording(3000, 0))
    overrides = {"num_train_steps": 500, "aux.batch_size": 16, "aux.history": 1, "aux.periodic": 0}
    overrides |= {"model.network.width": 8, "model.network.dilations": (1,)}
    overrides |= {"model.network.dropout": 0.0, "aux.learning_rate": 0.02, "aux.eval_samples": 4}
    overrides |= {"evals.forecasts.leads": 10, "evals.forecasts.batch_size": 8}
    model = diffuse.train("forecast", data, run := tmp_path / "run", overrides)
    (row,) = (row for row in metrics.read(run) if row["collection"] == "forecasts")
    assert row["relative_crps"] == pytest.approx(row["crps"] / row["persistence_mae"])
    assert row["crps_at_1"] < row["crps_at_10"] and (run / row["picture"]).exists()

    np.save(data, unseen := ring.recording(2000, 1))
    capsys.readouterr()
    out, starts = tmp_path / "out.npz", np.arange(5, 1990, 20)
    flags = [f"--out={out}", "--starts=5:1990:20", "--batch_size=8", "--json"]
    assert main(["forecast", str(run), str(data), *flags]) == 0
    scores, drawn = json.loads(capsys.readouterr().out), np.load(out)["arr_0"]
    np.testing.assert_allclose(scores["crps"], ring.exact_crps(unseen, starts, 10), rtol=0.05)
    np.testing.assert_allclose(scores["spread_skill"], 1, atol=0.15)
    assert drawn.shape == (len(starts), 8, 10, 16, 1)
    error = drawn[:, :, 9].mean(axis=1) - unseen[starts + 10]
    assert scores["rmse"][9] == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-4)
    np.testing.assert_allclose(model.forecast(unseen[:6], batch_size=8), drawn[0], atol=1e-4)

    unseen[5, 3] = np.nan
    with_gap = model.forecast(unseen[:6], batch_size=8)
    assert (np.isnan(with_gap) == (np.arange(16) == 3)[:, None]).all()


def test_a_periodic_network_has_no_edge():
    network = diffuse.nn.ConvNet(4, (2,), periodic=(1,))
    random, others = np.random.default_rng(0), (np.ones(2, "f4"), np.zeros(2, int))
    x = random.normal(size=(1, 5, 6, 1)).astype("f4")
    both = np.concatenate([x, np.roll(x, 2, axis=2)])
    shapes = jax.eval_shape(network.init, jax.random.key(0), both, *others)
    params = jax.tree.map(lambda w: random.normal(0, 0.3, w.shape).astype("f4"), shapes)
    params["params"]["positions"][:] = 1
    plain, rolled = np.asarray(jax.jit(network.apply)(params, both, *others).prediction)
    np.testing.assert_allclose(np.roll(plain, 2, axis=1), rolled, atol=1e-4)
    assert plain.std() > 0.1


@pytest.fixture
def globe():
    """Hourly. The change to each frame is the sine of its hour, and one cell is always missing."""
    xarray = pytest.importorskip("xarray", reason="needs the netcdf and zarr extras")
    hours = np.arange(120)
    wave = np.cumsum(np.sin(2 * np.pi * hours / 24))[:, None, None, None]
    values = 280 + wave + np.random.default_rng(0).normal(size=(2, 3, 4))
    values[:, :, 0, 0] = np.nan
    coordinates = {"lat": [-60.0, 0, 60], "lon": [0.0, 90, 180, 270], "level": [500, 850]}
    coordinates["time"] = np.datetime64("2020-03-01", "ns") + hours * HOUR
    variables = {"t": (("time", "level", "lat", "lon"), values, {"units": "K"})}
    variables["height"] = ("lon", "lat"), np.arange(12.0).reshape(4, 3)
    return xarray.Dataset(variables, coordinates, {"source": "a test"})


class Sundial(nn.Module):
    """Predicts the sine of the hour, as a standardised change."""

    mean: float = 0.0
    std: float = 1.0
    num_classes: int = 0
    null_class: bool = False

    def __call__(self, x, time, labels, *, train=False):
        sine = labels["calendar"][:, 0, None, None, None]
        return diffusion.Output(jnp.broadcast_to((sine - self.mean) / self.std, x.shape))

    def traits(self):
        return diffuse.nn.Traits(takes_conditions=True)


@pytest.fixture
def on_globe(globe, tmp_path):
    globe.to_netcdf(tmp_path / "globe.nc")
    return trainer_of(tmp_path / "globe.nc", tmp_path, aux__history=2, aux__static="height")


@pytest.fixture
def sundial(on_globe, monkeypatch):
    codec, process = on_globe.model.codec, diffusion.Process(parameterization=diffusion.Data())
    task = on_globe.model.clone(
        network=Sundial(codec.mean[0], codec.std[0]),
        process=process,
        sampler=diffusion.Sampler(steps=1),
    )
    monkeypatch.setattr(model_flags, "model", lambda args: model)
    return (model := task.trained({"net": {}}))


def test_the_grid_the_time_and_the_static_fields_reach_the_model(on_globe):
    model, data = on_globe.model, on_globe.train_ds
    assert model.network.periodic == (1,)
    history, calendar, static = model.conditions
    assert history.conserved == ()
    assert (calendar.daily, calendar.yearly) == (12, 0)
    height = np.arange(12.0).reshape(4, 3).T[..., None]
    np.testing.assert_allclose(static.values, (height - 5.5) / height.std(), atol=1e-3)
    for part in model.kind, model.conditions, model.network:
        stored = serialising.describe(part)
        assert serialising.describe(serialising.build(json.loads(json.dumps(stored)))) == stored

    assert data.sliding.starts.max() + 2 < data.held_out.starts.min() == 108
    stored = data.sliding.read([4, 30])
    hours = np.array([6, 8])
    np.testing.assert_allclose(stored["phases"][:, 0], hours / 24)
    np.testing.assert_allclose(stored["image"][:, 1, 1, 0], np.sin(hours * np.pi / 12), atol=1e-4)

    # The equator's band is half of the globe, and one of the others lacks a cell.
    labels = model.examples(data.encoding.finish(stored, 0, 0)).labels
    on_equator = jnp.zeros((2, 3, 4, 2)).at[:, 1].set(1)
    np.testing.assert_allclose(example_mean(on_equator, labels), 1.5 * 4 / 11, rtol=1e-5)


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_a_roll_out_advances_the_time_and_keeps_the_names(sundial, globe, tmp_path, capsys, name):
    import xarray

    flags = [f"--out={tmp_path / name}", "--starts=23,-2", "--leads=5", "--members=2", "--json"]
    assert main(["forecast", "model", str(tmp_path / "globe.nc"), *flags, "--batch_size=2"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert max(scores["crps"]) < 1e-3 and list(scores["variables"]) == ["t[500]", "t[850]"]
    assert scores["persistence_mae"][0] == pytest.approx(np.sin(np.pi / 12) / 2, rel=1e-3)
    with xarray.open_dataset(tmp_path / name) as written:
        assert written.t.dims == ("start", "member", "lead", "level", "lat", "lon")
        assert (written.t.units, written.source) == ("K", "a test")
        assert written.time[1, -1] == globe.time[-1] + 4 * HOUR
        first = written.t.isel(start=0, member=1)
        np.testing.assert_allclose(first, globe.t.sel(time=first.time), atol=1e-3)
        assert written.level.equals(globe.level) and written.lat.equals(globe.lat)


def test_python_takes_the_time_from_xarray_or_beside_an_array(sundial, globe, capsys):
    values, options = globe.t.transpose(..., "level").values, {"leads": 5, "members": 2}
    for history, time in (globe.t[:8], None), (values[:8], "2020-03-01T07:00"):
        drawn = sundial.forecast(history, time=time, batch_size=2, **options)
        np.testing.assert_allclose(drawn[0], values[8:13], atol=1e-3)
    sundial.forecast(values[:8], batch_size=2, **options)
    assert "has no dates" in capsys.readouterr().err


def test_a_roll_out_keeps_a_conserved_mean_and_inflates_its_noise(sundial, globe):
    history = dataclasses.replace(sundial.description.conditions[0], conserved=(1,), inflation=2)
    # With a velocity of 0, the standardised change is the start noise.
    still = dataclasses.replace(
        sundial.description,
        conditions=(history, *sundial.description.conditions[1:]),
        process=diffusion.Process(),
        network=Sundial(std=np.inf),
    )
    drawn = diffuse.Model(still, {}).forecast(globe, leads=100, members=2, batch_size=2)
    drift = np.nanmean(drawn, axis=(2, 3)).std(axis=1)
    assert drift[:, 0].min() > 0.5 and drift[:, 1].max() < 1e-3
    spread = np.nanstd(np.diff(drawn[..., 0], axis=1))
    assert spread == pytest.approx(2 * still.codec.std[0], rel=0.05)
    # Three quarters of the variance is added, and that part persists.
    changes = np.diff(drawn[..., 0], axis=1) / spread
    assert np.nanmean(changes[:, 1:] * changes[:, :-1]) == pytest.approx(0.75 * 0.8, abs=0.05)


def test_data_that_is_not_like_the_models_is_told_how(sundial, globe):
    celsius = globe.assign(t=globe.t - 273.15)
    faults = {
        "is 3×3, and the model's is 3×4": globe.isel(lon=slice(3)),
        "`lat` runs from 60 to -60": globe.isel(lat=slice(None, None, -1)),
        "has the axes lon, lat": globe.transpose(..., "lon", "lat"),
        "no variable 't'": globe.rename(t="u"),
        r"are t\[500\], t\[700\]": globe.assign_coords(level=[500, 700]),
        "units degC, and the model's are K": globe.assign(t=celsius.t.assign_attrs(units="degC")),
        "in the model's units": celsius.drop_attrs(),
        "is 6 hours, and the model's is 1 hour": globe.isel(time=slice(None, None, 6)),
        "history of 2 frames.* 1 frame from the start": globe.isel(time=[0]),
        "1 frame from a gap": globe.isel(time=[0, 1, 2, 9]),
        r"has the shape \(2, 5\)": np.zeros((2, 5)),
    }
    for message, history in faults.items():
        with pytest.raises(UserError, match=message):
            sundial.forecast(history)


def test_windows_cross_no_gap_and_no_end(globe, tmp_path):
    globe.drop_isel(time=[10]).to_netcdf(tmp_path / "gap.nc")
    starts = trainer_of(tmp_path / "gap.nc", tmp_path, aux__history=2).train_ds.sliding.starts
    assert starts[:10].tolist() == [*range(8), 10, 11]
    np.save(tmp_path / "two.npy", np.arange(2 * 30 * 30.0).reshape(2, 30, 5, 6, 1))
    windows = trainer_of(tmp_path / "two.npy", tmp_path, aux__history=2).train_ds.sliding
    assert {0, 1} == set(windows.starts // 30) == set((windows.starts + 2) // 30)
    assert (windows.starts % 30 < 28).all()


@pytest.mark.parametrize(
    ("stored", "frame"),
    [((9, 8), (8, 1)), ((9, 8, 2), (8, 2)), ((9, 8, 6), (8, 6, 1)), ((9, 8, 4, 1), (8, 4, 1))],
)
def test_an_array_is_on_a_line_or_a_plane(stored, frame):
    frames = open_frames(np.random.default_rng(0).normal(size=stored))
    assert (len(frames), frames.shape) == (9, frame)


def test_months_and_calendars_advance():
    ends = np.array(["2019-12-31T12"], "datetime64[ns]")
    later = times.later(ends, 31 * times.DAY, 2)
    assert later.astype("datetime64[h]").astype(str).tolist() == [
        ["2020-01-31T12", "2020-02-29T12"]
    ]
    np.testing.assert_allclose(times.phases(later)[0, 1], [0.5, 59.5 / 366])
    cftime = pytest.importorskip("cftime", reason="needs the netcdf extra")
    later = times.later(np.array([cftime.Datetime360Day(2001, 2, 29, 18)]), times.DAY, 2)
    np.testing.assert_allclose(times.phases(later)[0, 1], [0.75, 60.75 / 360])


def test_daily_data_of_a_whole_year_has_a_season_and_no_hour(globe, tmp_path):
    globe["time"] = globe.time.values[0] + np.arange(120) * 96 * HOUR
    globe.to_netcdf(tmp_path / "year.nc")
    assert trainer_of(tmp_path / "year.nc", tmp_path).model.conditions[1] == Calendar(daily=0)


def test_the_default_system_is_a_bounded_ring_that_passes_a_smoke_test(tmp_path):
    trainer = trainer_of("kuramoto_sivashinsky:count=2,frames=20", tmp_path)
    history = trainer.model.conditions[0]
    assert trainer.model.network.periodic == history.conserved == (0,)
    assert history.inflation == 1.2
    frames = forecasting.frames_for(trainer.model.description, "kuramoto_sivashinsky:count=2")
    u = frames.read(np.arange(400))[..., 0]
    assert np.abs(u.mean(axis=1)).max() < 1e-5 and 1 < u.std() < 1.8
    # The fastest growing wave has the length 2π√2, which fits the ring 5.4 times.
    assert np.abs(np.fft.rfft(u)).mean(axis=0).argmax() in (5, 6)
    small = trainer.smoke_test(str(tmp_path / "small"))
    assert small.train_ds.is_smoke_test and small.model.conditions == trainer.model.conditions
