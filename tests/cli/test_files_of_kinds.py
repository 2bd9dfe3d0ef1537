"""Tables, NIfTI files and animations of samples hold their values, and `score` reads them."""

import csv
import dataclasses
import importlib.util
import pathlib

import numpy as np
import pytest
from etils import epath
from PIL import Image

from diffuse import animations, kinds, pictures
from diffuse.cli import sample_files
from diffuse.errors import DiffuseWarning, UserError
from diffuse.scores.compare import score

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, samples, kind, labels=None, **contents):
    labels = np.zeros(len(samples), int) if labels is None else np.array(labels)
    contents = sample_files.Contents(kind=kind, **contents)
    sample_files.write(epath.Path(name), [(samples, labels)], len(samples), contents)


def rows(name):
    return list(csv.reader(pathlib.Path(name).read_text().splitlines()))


def test_a_table_of_points_has_exact_values_and_names_that_stay_text():
    points = np.float32([[0.1, -1e-20], [np.nan, 16777216], [1 / 3, -2]])
    write("a.csv", points, kinds.Points(("=1+1", "b, c")), [0, 1, 2], class_names=("@x", "-1"))
    assert rows("a.csv") == [
        ["'=1+1", "b, c", "label"],
        ["0.1", "-1e-20", "'@x"],
        ["", "1.6777216e+07", "-1"],
        ["0.33333334", "-2.0", "no class"],
    ]


def test_a_table_of_series_has_a_row_for_each_step_and_is_scored_by_windows_of_a_recording():
    recording = RANDOM.normal(size=(60, 2)).astype("f")
    write("a.csv", recording.reshape(12, 5, 2), kinds.Series())
    found = rows("a.csv")
    assert found[0] == ["sample", "step", "x0", "x1"] and found[8][:2] == ["1", "2"]
    np.testing.assert_array_equal(np.float32(found[1:])[:, 2:], recording)
    np.savetxt("real.csv", recording, delimiter=",", header="u,v", comments="")
    for flags in {}, {"columns": "u,v", "length": 5}:
        scores = score("real.csv", "a.csv", **flags)
        assert scores["real_count"] == 12 and scores["spectrum_error_time"] < 1e-6


@pytest.mark.parametrize("name", ["a.csv", "a.npz"])
def test_samples_say_which_columns_of_the_data_to_score(name):
    table = RANDOM.normal(size=(40, 3)).astype("f")
    np.savetxt("real.csv", table, delimiter=",", header="a,b,c", comments="")
    write(name, table[:, [2, 0]], kinds.Points(("c", "a")))
    assert score("real.csv", name)["sliced_wasserstein"] < 1e-6


def test_classes_in_other_shares_than_the_datas_get_a_warning():
    for name, labels in ("real.npz", np.arange(400) < 40), ("a.npz", np.arange(400) % 2):
        points = RANDOM.normal(size=(400, 1)).astype("f")
        write(name, points, kinds.Points(), labels.astype(int), class_names=("a", "b"))
    with pytest.warns(DiffuseWarning, match="40% off"):
        score("real.npz", "a.npz", metrics="sliced_wasserstein")


def test_nifti_files_have_the_spacing_and_scans_are_read_as_the_model_saw_them():
    nibabel = pytest.importorskip("nibabel")
    volumes = RANDOM.normal(size=(4, 3, 4, 5, 1)).astype("f")
    volumes = np.stack([(x - x.mean()) / x.std() for x in volumes])
    kind = kinds.Volume(spacing=(1.0, 2.0, 0.5), normalised=True)
    write("made", volumes, kind, stems=["a.nii", "b", "c", "d"])
    image = nibabel.load("made/a.nii.gz")
    np.testing.assert_array_equal(image.get_fdata(dtype="f"), volumes[0, ..., 0], strict=True)
    assert nibabel.aff2axcodes(image.affine) == ("R", "A", "S")
    assert image.header.get_zooms() == kind.spacing and image.header.get_xyzt_units()[0] == "mm"
    pathlib.Path("scans").mkdir()
    for n, volume in enumerate(volumes):
        nibabel.save(nibabel.Nifti1Image(500 + 90 * volume[..., 0], image.affine), f"scans/{n}.nii")
    assert score("scans", "made")["spectrum_error"] < 1e-4


@pytest.mark.parametrize("suffix", animations.SUFFIXES)
@pytest.mark.parametrize(("count", "channels"), [(1, 1), (5, 3)])
def test_an_animation_plays_all_clips_at_their_rate_and_can_be_taken_apart(suffix, count, channels):
    av = pytest.importorskip("av")
    levels = RANDOM.integers(30, 220, (count, 4, 1, 1, channels))
    clips = (levels + np.arange(9)[:, None]).repeat(7, axis=2).astype(np.uint8)
    clips[:, 2] = clips[:, 1]
    write(name := f"a{suffix}", clips, kinds.Video(fps=25.0))
    with av.open(name) as container:
        assert container.duration / av.time_base == pytest.approx(4 / 25, abs=0.005)
    found = animations.read(pathlib.Path(name).read_bytes())
    np.testing.assert_allclose(found, clips.astype(int), atol=0 if suffix == ".gif" else 10)
    assert score(clips, name)["histogram_error"] < 0.05


def test_an_animation_of_floats_shows_their_gaps_and_is_not_scored():
    clips = np.float32([[[[[0.0], [np.nan]]], [[[1.0], [np.nan]]]]])
    write("a.gif", clips, kinds.Video(), scale=pictures.Scale((0.0,), (1.0,)))
    assert Image.open("a.gif").convert("RGB").getpixel((1, 0)) == pictures.MISSING
    with pytest.raises(UserError, match="does not hold their values"):
        score(clips, "a.gif")


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("a.mp4", kinds.Video(), r"pip install '\.\[video\]'"),
        ("folder", kinds.Volume(), r"pip install '\.\[nifti\]'"),
        ("a.csv", kinds.Video(), r"cannot be \.csv\. Give a folder, \.gif, \.mp4"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_sampling(monkeypatch, name, kind, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    batches = (pytest.fail("It sampled.") for _ in "1")
    with pytest.raises(UserError, match=message):
        sample_files.write(epath.Path(name), batches, 1, sample_files.Contents(kind=kind))


def test_a_kind_of_ones_own_adds_a_suffix():
    @dataclasses.dataclass(frozen=True)
    class Letters(kinds.Kind):
        axes, suffixes = ("time",), (".txt",)

        def write(self, stream, suffix, samples):
            stream.writelines(bytes(example) + b"\n" for example, _ in samples.pairs)

    write("a.txt", np.uint8([[104, 105], [111, 107]]), Letters())
    assert pathlib.Path("a.txt").read_text() == "hi\nok\n"
