"""Windows of recordings, and what is held out of them."""

import numpy as np
import pytest

from diffuse import kinds
from diffuse.data import Recording, open_dataset, prepare, windows
from diffuse.data.readers import arrays
from diffuse.errors import UserError
from diffuse.training.pipeline import Images

# Each value is its own step, so a window says where it was cut.
STEPS = np.stack([np.arange(1003.0), -np.arange(1003.0)], axis=1)


def steps_in(dataset):
    return dataset.read(range(len(dataset)))["image"][..., 0].astype(int)


def series(source, **fields):
    fields = {"kind": "series", "length": 10, "hold_out": None} | fields
    return Images(source=str(source), batch_size=8, seed=0, **fields)


@pytest.fixture(params=["in memory", "on disk"])
def recording(request, tmp_path, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    np.save(tmp_path / "recording.npy", STEPS)
    return tmp_path / "recording.npy"


@pytest.mark.parametrize(("stride", "step"), [(None, 10), (1, 1), (7, 7), (25, 25)])
def test_windows_are_a_stride_apart(recording, stride, step):
    dataset = open_dataset(recording, kind="series", length=10, stride=stride)
    starts = np.arange(0, 994, step)
    assert dataset.starts.tolist() == starts.tolist()
    expected = np.float32(STEPS[starts[:, None] + np.arange(10)])
    np.testing.assert_array_equal(dataset.read(range(len(dataset)))["image"], expected, strict=True)


def test_the_end_is_held_out_after_a_gap(recording):
    data = series(recording)
    assert steps_in(data.held_out).ravel().tolist() == list(range(900, 1000))
    assert steps_in(data.dataset).ravel().tolist() == list(range(890))
    assert steps_in(data.sliding)[:, 0].tolist() == list(range(881))
    assert data.model_codec.mean == (444.5, -444.5) and data.never_observed is None


def test_batches_slide_and_resume(recording):
    data = series(recording, num_workers=0)
    stream = data.batches(0)
    drawn = [next(stream)["latent"] for _ in range(5)]
    np.testing.assert_array_equal(next(data.batches(4))["latent"], drawn[4])
    firsts = np.rint(np.concatenate(drawn)[:, 0, 0] * data.model_codec.std[0] + 444.5)
    assert firsts.max() <= 880 and len(set(firsts % 10)) > 5


def test_a_limit_keeps_other_steps_out(recording):
    data = series(recording, limit=20)
    assert set(steps_in(data.sliding).ravel()) == set(steps_in(data.dataset).ravel())


def test_a_very_long_recording_gets_a_longer_stride(recording, monkeypatch):
    monkeypatch.setattr(windows, "_MOST_WINDOWS", 300)
    assert series(recording).sliding.starts.tolist() == list(range(0, 881, 3))


@pytest.mark.parametrize("seed", range(20))
def test_no_window_crosses_a_break_or_shares_a_held_out_step(seed, tmp_path):
    random = np.random.default_rng(seed)
    lengths = random.integers(60, 90, random.choice([1, 3, 12]))
    whole = Recording.of(lengths, gaps=np.sort(random.choice(lengths.sum(), 3, replace=False)))
    values = {"images": np.arange(float(lengths.sum()))}
    query = arrays.Query("steps", "series", length=int(random.integers(2, 8))).checked()
    dataset = arrays.to_dataset(values, tmp_path, query, recording=whole, stamp="")
    trained, held_out = map(dataset.subset, windows.held_out(dataset, len(dataset) // 5))
    seen = steps_in(windows.sliding(trained))
    assert len(held_out) and not set(seen.ravel()) & set(steps_in(held_out).ravel())
    assert not set(seen[:, 1:].ravel()) & set(whole.edges)
    every = steps_in(windows.sliding(dataset))[:, 0]
    fits = [n for n in range(lengths.sum()) if whole.run_end(n) - n >= query.length]
    assert every.tolist() == fits


@pytest.mark.parametrize("form", ["npz", "folder"])
def test_each_window_has_its_sequence_s_class_and_its_own_steps_mask(form, tmp_path):
    values, masks = STEPS[:100].reshape(4, 25, 2), np.arange(100).reshape(4, 25)
    stored = {"images": values, "masks": masks, "labels": ["a", "a", "b", "b"]}
    np.savez(path := tmp_path / "data.npz", **stored)
    if form == "folder":
        path = tmp_path / "top"
        for key, n in np.ndindex(2, 4):
            (folder := path / ("images", "masks")[key] / "aabb"[n]).mkdir(
                parents=True, exist_ok=True
            )
            np.save(folder / f"{n}.npy", (values, masks)[key][n])
    dataset = open_dataset(path, kind="series", length=10, stride=5)
    batch = dataset.read(range(len(dataset)))
    assert batch["image"][:, 0, 0].tolist() == [n for n in range(0, 100, 5) if n % 25 < 20]
    np.testing.assert_array_equal(batch["mask"], batch["image"][..., 0])
    assert batch["label"].tolist() == [0] * 8 + [1] * 8 and dataset.info.class_names == ("a", "b")


def test_a_missing_value_is_noticed_wherever_it_lies(tmp_path):
    values = np.where(STEPS == 1002, np.nan, STEPS)  # In no window that does not overlap.
    np.save(tmp_path / "a.npy", values)
    assert not series(tmp_path / "a.npy", hold_out=0).never_observed.any()
    values[::10, 0], values[:, 1] = np.nan, np.nan
    np.save(tmp_path / "a.npy", values)
    assert series(tmp_path / "a.npy").never_observed.tolist() == [[False, True]] * 10


def test_prepared_windows_are_still_held_out_by_time(recording, tmp_path):
    kind = kinds.Series(("up", "down"))
    prepare(open_dataset(recording, kind=kind, length=10), tmp_path / "shards")
    data = series(tmp_path / "shards")
    assert steps_in(data.held_out).min() == 900 and steps_in(data.sliding).max() == 889
    assert data.model_kind == kind


@pytest.mark.parametrize(
    ("values", "fields", "message"),
    [
        (STEPS[:9], {}, r"a\.npy has 9 steps, and an example takes 10\. Lower aux\.length"),
        (STEPS.T, {}, "check that time is the first axis"),
        (STEPS, {"length": None}, "looks like one recording"),
        (STEPS[:25], {}, "too few to hold out 1 after a gap"),
        (np.ones((50, 10)), {}, "one recording of 10 channels, or 50 series"),
        (STEPS, {"length": 0}, "length is 0"),
        (STEPS, {"kind": "points"}, "length and stride are for series and video"),
        (STEPS, {"stride": 0}, "stride is 0"),
        (STEPS, {"columns": "a"}, "columns is for CSV and Parquet"),
        (np.array([[1], [2, 3]], object), {}, r"a\.npy.*rows differ in length"),
    ],
)
def test_what_gives_no_windows_is_refused(tmp_path, values, fields, message):
    np.save(tmp_path / "a.npy", values)
    with pytest.raises(UserError, match=message):
        series(tmp_path / "a.npy", **fields).check()
