"""Examples that are not images, and fields that the user names."""

import contextlib
import io
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath

from diffuse import kinds
from diffuse.cli.main import main
from diffuse.data import batches, in_memory, open_dataset, opening, prepare
from diffuse.data.field_statistics import FieldSurvey
from diffuse.data.readers import arrays
from diffuse.errors import UserError

POINTS, SERIES = kinds.Array(), kinds.Array(("time", "channels"))
VOLUMES = kinds.Array(("depth", "height", "width", "channels"))
VALUES = np.arange(6 * 4 * 3).reshape(6, 4, 3) * 100.5 - 7
HEAT = np.array([271.5, 280.25, 1e-3, -4, 0, 2**40 + 1])


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.fixture(params=["npy", "npz", "folder", "shards", "prepared.npz", "array", "items"])
def open_values(request, tmp_path, write_folder):
    def open_values(values, kind, **options):
        np.save(path := tmp_path / "data.npy", values)
        if request.param == "npz":
            np.savez(path := tmp_path / "data.npz", images=values)
        elif request.param == "folder":
            path = write_folder({f"{n}.npy": npy(row) for n, row in enumerate(values)})
        elif request.param in ("shards", "prepared.npz"):
            prepare(open_dataset(path, kind=kind), path := tmp_path / request.param)
        elif request.param in ("array", "items"):
            given = values if request.param == "array" else list(values)
            with in_memory.saved(given, epath.Path(tmp_path), None) as path:
                pass
        return open_dataset(path, kind=kind, **options)

    return open_values


@pytest.mark.parametrize(
    ("kind", "stored", "shape"),
    [
        (POINTS, (12,), (12,)),
        (SERIES, (4, 3), (4, 3)),
        (SERIES, (12,), (12, 1)),
        (kinds.Array(("a", "b", "c")), (1, 3, 4), (1, 3, 4)),
        (VOLUMES, (3, 2, 2), (3, 2, 2, 1)),
    ],
)
def test_an_array_is_read_as_it_is_stored(open_values, kind, stored, shape):
    dataset = open_values(VALUES.reshape(6, *stored), kind)
    expected = np.float32(VALUES).reshape(6, *shape)
    np.testing.assert_array_equal(dataset.read(range(6))["image"], expected, strict=True)
    assert dataset.info.spec == {"image": (shape, np.float32), "label": ((), np.int32)}
    assert (dataset.info.image_shape, dataset.info.floats) == (shape, True)
    assert (dataset.info.kind, dataset.info.can_flip) == (kind, False)
    with pytest.raises(UserError, match="Only images are flipped"):
        batches(dataset, batch_size=2, seed=0, flip=True)


@pytest.mark.parametrize("kind", [POINTS, VOLUMES])
def test_another_rank_is_refused(open_values, kind):
    with pytest.raises(UserError, match=rf"\(4, 3\), and must be \({', '.join(kind.axes)}\)"):
        open_values(VALUES, kind)


def test_a_missing_value_stays_nan_and_is_left_out_of_the_moments(open_values):
    values = np.where(VALUES[3, 1, 1] == VALUES, np.nan, VALUES)
    values[:, 0, 2] = np.nan
    survey = FieldSurvey(dataset := open_values(values, SERIES))
    np.testing.assert_array_equal(dataset.read(range(6))["image"], np.float32(values))
    expected = np.nanmean(values, (0, 1)), np.nanstd(values, (0, 1))
    np.testing.assert_allclose(survey.moments("image"), expected, rtol=1e-6)
    assert dataset.info.has_missing
    assert np.argwhere(survey.never_observed()).tolist() == [[0, 2]]


def test_infinity_is_refused(open_values):
    with pytest.raises(UserError, match="infinite"):
        open_values(np.where(VALUES[3, 1, 1] == VALUES, np.inf, VALUES), SERIES)


@pytest.mark.parametrize("option", [{"image_size": 4}, {"masks": "grid:2"}, {"white": 9}])
def test_the_options_of_images_are_refused(option):
    with pytest.raises(UserError, match=f"{next(iter(option))} is .* for images"):
        open_dataset("synthetic:4x3", kind=SERIES, **option)


def test_sources_of_images_are_refused(write_folder, pictures, tmp_path):
    folder = write_folder({"a.png": pictures[0]})
    prepare(open_dataset(folder), tmp_path / "shards")
    for source in folder, tmp_path / "shards", "fashion_mnist", "scenes", "tfds:mnist":
        with pytest.raises(UserError, match="holds only images"):
            open_dataset(source, kind=SERIES)


def test_files_of_two_shapes_are_named(write_folder):
    folder = write_folder({"a.npy": npy(VALUES[0]), "b.npy": npy(VALUES[1, :2])})
    with pytest.raises(UserError, match=r"a\.npy .* is 4 and b\.npy .* is 2\. Crop or pad"):
        open_dataset(folder, kind=SERIES)


def test_a_list_of_two_numbers_is_a_point_and_no_labelled_pair(tmp_path):
    with in_memory.saved([[0.5, 1], [2.5, 0]], epath.Path(tmp_path), None) as path:
        assert open_dataset(path, kind=POINTS).read([0, 1])["image"].tolist() == [
            [0.5, 1],
            [2.5, 0],
        ]


@pytest.mark.parametrize("form", ["npz", "folder"])
def test_a_series_has_its_mask_and_source(write_folder, tmp_path, form):
    stored = {"images": VALUES, "masks": np.arange(24).reshape(6, 4), "sources": -VALUES[..., 0]}
    np.savez(path := tmp_path / "data.npz", **stored)
    if form == "folder":
        rows = ((key, n, row) for key in stored for n, row in enumerate(stored[key]))
        path = write_folder({f"{key}/{n}.npy": npy(row) for key, n, row in rows}, "top")
    batch = open_dataset(path, kind=SERIES, extra_fields=["source"]).read(range(6))
    np.testing.assert_array_equal(batch["mask"], np.uint16(stored["masks"]), strict=True)
    np.testing.assert_array_equal(batch["source"], np.float32(-VALUES[..., :1]), strict=True)


@pytest.fixture(params=["npz", "mapping", "items", "csv", "jsonl", "parquet"])
def with_heat(request, tmp_path, pictures, write_folder, encode):
    def with_heat(heat):
        files = {f"{n}.png": pictures[n] for n in range(6)}
        rows = [(name, repr(float(value))) for name, value in zip(files, heat, strict=True)]
        if request.param == "npz":
            np.savez(path := tmp_path / "data.npz", images=pictures[:6], temperatures=heat)
        elif request.param == "csv":
            lines = ["file;Temperature", *(f"{n};{v.replace('.', ',')}" for n, v in rows)]
            path = write_folder(files | {"metadata.csv": "\n".join(lines).encode()})
        elif request.param == "jsonl":
            lines = [f'{{"file": "{n}", "temperature": {v}}}' for n, v in rows]
            text = "\n".join(lines).replace("nan", "null")
            path = write_folder(files | {"metadata.jsonl": text.encode()})
        elif request.param == "parquet":
            table = pa.table({"image": list(map(encode, pictures[:6])), "temperature": heat})
            pq.write_table(table, path := tmp_path / "data.parquet")
        else:
            given = {"images": pictures[:6], "temperature": heat}
            if request.param == "items":
                given = [{"image": pictures[n], "temperature": heat[n]} for n in range(6)]
            with in_memory.saved(given, epath.Path(tmp_path), None) as path:
                pass
        return path

    return with_heat


def test_a_named_field_reaches_batches_unchanged(with_heat, pictures):
    def transform(example, random):
        (row,) = np.flatnonzero(example["temperature"] == HEAT)
        assert example["image"].sum() == pictures[row].sum()
        return example

    dataset = open_dataset(with_heat(HEAT), extra_fields=["temperature"])
    assert dataset.info.spec["temperature"] == ((), np.float64)
    stream = batches(dataset, batch_size=6, seed=0, flip=True, transform=transform)
    with contextlib.closing(stream):
        assert sorted(next(stream)["temperature"]) == sorted(HEAT)


def test_a_named_field_is_in_the_fingerprint_only_when_it_is_opened(with_heat):
    def fingerprints(**options):
        return {open_dataset(with_heat(HEAT + n), **options).info.fingerprint for n in (0, 1)}

    assert len(fingerprints()) == 1
    assert len(fingerprints() | fingerprints(extra_fields=["temperature"])) == 3


def test_a_named_field_with_a_gap_is_refused(with_heat):
    with pytest.raises(UserError, match=r"(?i)temperature"):
        open_dataset(with_heat(np.where(HEAT == 0, np.nan, HEAT)), extra_fields=["temperature"])


@pytest.mark.parametrize("name", ["shards", "out.npz"])
def test_prepare_keeps_named_fields(tmp_path, pictures, name):
    grid = np.arange(6 * 8, dtype=np.int16).reshape(6, 2, 2, 2)
    np.savez(source := tmp_path / "data.npz", images=pictures[:6], y=HEAT, densities=grid)
    assert main(["prepare", str(source), str(tmp_path / name), "--extra_fields=y,density"]) == 0
    prepared = open_dataset(tmp_path / name, extra_fields=["y", "density"])
    batch = prepared.read(range(6), flipped=True)
    np.testing.assert_array_equal(batch["y"], HEAT, strict=True)
    np.testing.assert_array_equal(batch["density"], grid, strict=True)
    assert prepared.info.class_names == ()
    with pytest.raises(UserError, match="no 'density', or was opened without it"):
        open_dataset(tmp_path / name, label_column="none").read([0], fields=["density"])


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("heat", HEAT[:5], "each of the 6 examples"),
        ("heat", HEAT.astype(str), "Save numbers"),
        ("mean", HEAT, "cannot be called 'mean'"),
    ],
)
def test_a_named_field_that_does_not_fit_is_refused(tmp_path, field, values, message):
    np.savez(tmp_path / "data.npz", images=VALUES, **{field: values})
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path / "data.npz", kind=SERIES, extra_fields=[field])


def test_a_number_for_each_example_has_one_mean_and_std(tmp_path):
    np.savez(tmp_path / "data.npz", images=VALUES, heat=[1, 1, 1, 5, 5, 5])
    dataset = open_dataset(tmp_path / "data.npz", kind=SERIES, extra_fields=["heat"])
    assert FieldSurvey(dataset).moments("heat") == ((3,), (2,))


def test_a_reader_needs_only_a_dict_of_arrays(tmp_path, monkeypatch):
    def open_text(path, query):
        table = np.loadtxt(path)
        return arrays.to_dataset({"images": table[:, :2], "labels": table[:, 2]}, path, query)

    monkeypatch.setitem(opening._BY_ENDING, (".dat",), open_text)
    (tmp_path / "a.dat").write_text("0.5 2 1\n3 -4 0\n")
    batch = open_dataset(tmp_path / "a.dat", kind=POINTS).read([0, 1])
    np.testing.assert_equal(batch, {"image": [[0.5, 2], [3, -4]], "label": [1, 0]})


def test_shards_of_the_third_format_version_still_open(request, tmp_path):
    shutil.unpack_archive(request.path.parent / "shards_v3.zip", tmp_path)
    batch = open_dataset(tmp_path, kind=SERIES, extra_fields=["temperature"]).read(range(6))
    np.testing.assert_equal(batch, {"image": VALUES, "label": [0] * 6, "temperature": HEAT})
    with pytest.raises(UserError, match=r"are 4x3, and must be \(height, width, channels\)"):
        open_dataset(tmp_path, floats=True)
