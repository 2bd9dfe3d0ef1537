"""Examples that are no images, on their way out of `sample`, `edit`, `likelihood` and `score`."""

import dataclasses
import json
import os

import gaussian
import matplotlib
import numpy as np
import pytest
from etils import epath
from PIL import Image

import diffuse
from diffuse import conditions, data, kinds, pictures, pixels
from diffuse.cli import sample_files
from diffuse.cli.main import main
from diffuse.scores.extraction import Values
from diffuse.scores.neighbours import memorisation

pytestmark = pytest.mark.end_to_end
SHAPES = {"points": (16,), "series": (16, 1), "volumes": (2, 2, 4, 1), "sheets": (4, 4, 1)}
REAL = 300 + 8 * gaussian.draws(40)
RANDOM = np.random.default_rng(0)


@dataclasses.dataclass(frozen=True)
class Bars(kinds.Kind):
    axes = ("time", "channels")

    def picture(self, examples):
        return np.uint8(255 * (examples[:, None] > 300))


@dataclasses.dataclass(frozen=True)
class Offset(conditions.Condition):
    name, fields, inputs = "offset", ("offset",), ("offset",)
    role = "modulation"
    dropout: float = 0.1
    shape: tuple[int, ...] = ()

    def from_data(self, batch, randoms):
        return {"offset": batch["offset"]}

    def input_shape(self, name):
        return tuple(self.shape)

    def encode(self, given):
        return given["offset"].reshape(len(given["offset"]), -1)


def float_model(shape, kind, **fields):
    model = gaussian.model(steps=4, shape=shape, kind=kind, **fields)
    codec = diffuse.diffusion.Standardised((300.0,) * shape[-1], (8.0,) * shape[-1])
    return diffuse.Model(dataclasses.replace(model.description, codec=codec), model.params)


MODELS = {
    name: float_model(shape, kinds.BY_NAME.get(name, kinds.Array(("rows", "columns", "channels"))))
    for name, shape in SHAPES.items()
} | {
    "bars": float_model((16, 1), Bars()),
    "scalar": float_model((16, 1), Bars(), conditions=(Offset(),)),
    "pair": float_model((16, 1), Bars(), conditions=(Offset(shape=(2,)),)),
}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """The commands get them as they are, so that each compiles once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("diffuse.models.loading.load", lambda name, **_: MODELS[name])


def run(command):
    assert main(command.split()) == 0


def printed(capsys, command):
    capsys.readouterr()
    run(f"{command} --json")
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", SHAPES)
def test_what_sample_writes_has_the_examples_shape_and_is_scored_by_its_values(capsys, name):
    if name == "volumes":
        pytest.importorskip("nibabel")
    expected, real = MODELS[name].sample(20), REAL.reshape(-1, *SHAPES[name])
    for out in "a.npz", "a.npy", "folder":
        run(f"sample {name} --num=20 --out={out}")
    assert expected.shape == (20, *SHAPES[name])
    np.testing.assert_array_equal(np.load("a.npz")["arr_0"], expected, strict=True)
    if name != "volumes":
        np.testing.assert_array_equal(np.load("folder/000019.npy"), expected[19], strict=True)
    np.testing.assert_allclose(300 + 8 * np.load("a.npy"), expected, rtol=1e-6)

    scale = pictures.Scale.of(real)
    for side, values in ("x", real), ("y", expected):
        np.save(f"{side}.npy", scale.standardised(values).reshape(len(values), -1))
    distance = printed(capsys, "score x.npy y.npy")["fd"]
    np.save("real.npy", real)
    assert printed(capsys, "score real.npy a.npz").keys() >= set(
        MODELS[name].description.kind.metrics
    )
    for fake in "a.npz", "a.npy", "folder":
        found = printed(capsys, f"score real.npy {fake} --metrics=fd --save=saved.npz")
        assert (found["fd_name"], found["fd"]) == ("fd_values", pytest.approx(distance, rel=1e-3))
    assert printed(capsys, "score saved.npz a.npz --metrics=fd")["fd"] == pytest.approx(
        distance, rel=1e-3
    )


def test_bare_arrays_are_scored_as_the_kind_that_is_named(capsys):
    real = RANDOM.normal([0, 50], [1e-3, 10], (500, 2))
    np.save("real.npy", real)
    np.save("fake.npy", real + [0.5, 0] * real.std(axis=0))
    found = printed(capsys, "score real.npy fake.npy --kind=points --metrics=fd,histogram_error")
    assert found["fd"] == pytest.approx(0.25, rel=1e-4)
    assert found["histogram_error"] == pytest.approx(0.25, rel=1e-2)
    assert found["floor"].startswith("250 of the reference's examples")

    np.save("real.npy", real.reshape(50, 10, 2))
    np.save("fake.npy", (2 * real - real.mean(axis=0)).reshape(50, 10, 2))
    found = printed(capsys, "score real.npy fake.npy --kind=series --metrics=spectrum_error")
    assert found["spectrum_error"] == pytest.approx(np.log(4), rel=1e-4)


def test_large_examples_are_averaged_down_along_their_longest_axes():
    x = RANDOM.normal(size=(3, 4, 32, 16, 2))
    values = Values((4, 32, 16), pictures.Scale((0, 0), (1, 2)))
    expected = (x / [1, 2]).reshape(3, 4, 8, 4, 16, 2).mean(axis=3).reshape(3, -1)
    np.testing.assert_allclose(values(x)["pooled"], expected, atol=1e-6)
    assert (values.width(2), values.provenance.preprocessing) == (1024, "area-4x8x16")


def test_a_users_kind_gives_the_tiles_of_a_grid():
    run("sample bars --num=5 --labels=b --show_classes --out=a.png")
    tiles = Bars().picture(MODELS["bars"].sample(5, ["b"]))
    expected = pixels.grid(pictures.with_class_names(tiles, [1] * 5, ("a", "b")))
    np.testing.assert_array_equal(Image.open("a.png"), expected[..., 0])


@pytest.mark.parametrize("shape", [(2,), (2000, 2), (3, 5, 2), (3, 3, 5, 2), (3, 3, 3, 5, 2)])
def test_any_rank_has_a_heat_map_on_one_scale(shape):
    kind, scale = kinds.Array("abcde"[: len(shape)]), pictures.Scale((0.0, 50.0), (1.0, 10.0))
    samples = np.broadcast_to(np.float32([-3, 80]), (7, *shape))
    (column,) = kind.columns("sample", samples, scale)
    low, high = matplotlib.colormaps["viridis"]([0.0, 1.0], bytes=True)[:, :3]
    np.testing.assert_array_equal(column.tiles[6, [0, -1], [0, -1]], [low, high])
    assert column.tiles.shape[2] <= min(512, 8 * column.tiles.shape[1])
    contents = sample_files.Contents(scale, kind=kind)
    sample_files.write(epath.Path("a.png"), [(samples, np.zeros(7))], 7, contents)
    np.testing.assert_array_equal(Image.open("a.png"), pictures.cards([column]).grid())


def test_copies_are_found_and_a_reversed_series_is_none():
    np.save("real.npy", real := RANDOM.normal([0, 50], [1e-3, 10], (40, 30, 2)).astype("f"))
    samples = np.stack([real[7], real[8, ::-1], real[9, :, ::-1]])
    found = memorisation(samples, data.open_dataset("real.npy", kind="series"), rows=1)
    assert list(found.ratios <= found.limit) == [True, False, False] and found.nearest[0, 0] == 7


@pytest.mark.parametrize("examples", ["x.npy", "x.npz --ignore_labels", "folder"])
def test_edit_and_likelihood_read_arrays(capsys, examples):
    model, x, hidden = MODELS["bars"], REAL[:3].reshape(3, 16, 1), np.arange(16) >= 8
    for out in "x.npz", "folder":
        contents = sample_files.Contents(kind=Bars())
        sample_files.write(epath.Path(out), [(x, np.zeros(3, int))], 3, contents)
    np.save("x.npy", x)
    np.save("mask.npy", hidden)
    run(f"edit bars {examples} --mask=mask.npy --strength=0.9 --out=a.npz")
    edited = np.load("a.npz")["arr_0"]
    np.testing.assert_array_equal(edited, model.edit(x, mask=hidden, strength=0.9))
    assert (edited == x)[:, :8].all() and (edited != x)[:, 8:].all()
    run(f"edit bars {examples} --mask=8: --strength=0.9 --out=b.npz")
    np.testing.assert_array_equal(np.load("b.npz")["arr_0"], edited)
    exact = gaussian.log_density((x - 300) / 8) - 16 * np.log(8)
    found = printed(capsys, f"likelihood bars {examples}")["bits_per_dim"]
    assert found == pytest.approx(-exact.mean() / (16 * np.log(2)), abs=0.1)


def test_any_input_comes_from_numbers_a_file_or_the_data(capsys):
    np.save("offsets.npy", offsets := np.float32([1, -1, 0.5]))
    expected = MODELS["scalar"].sample(offset=offsets)
    assert list(np.argsort(expected.mean(axis=(1, 2)))) == [1, 2, 0]
    for flags in "scalar --input offset=1,-1,0.5 --num=3", "scalar --input=offset=offsets.npy":
        run(f"sample {flags} --out=a.npz")
        np.testing.assert_array_equal(np.load("a.npz")["arr_0"], expected)
    run("sample pair --input offset=1,7,-1,7 --out=b.npz")
    pairs = np.load("b.npz")["arr_0"]
    assert len(pairs) == 64
    np.testing.assert_allclose(pairs[:2], expected[:2], rtol=1e-6)

    np.savez("data.npz", images=expected, offset=offsets)
    given = printed(capsys, "likelihood scalar a.npz --input offset=offsets.npy")
    assert given["per_image"] == printed(capsys, "likelihood scalar data.npz")["per_image"]
    run("edit scalar data.npz --strength=1 --input offset=-2 --out=c.npz")
    assert np.load("c.npz")["arr_0"].mean() == pytest.approx(300 - 2 * 8, abs=3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample scalar --out=out.npz", "(--input offset)"),
        ("sample bars --input offset=1 --out=out.npz", "no use for `offset`"),
        ("sample scalar --input offset=warm --out=out.npz", "--input offset takes numbers"),
        ("sample scalar --input offset=nan --out=out.npz", "`offset` holds NaN"),
        ("sample pair --input offset=1,2,3 --out=out.npz", "each example takes 2"),
        ("sample scalar --input offset=1 --input offset=2 --out=out.npz", "both give `offset`"),
        ("sample scalar --input offset=x.npy --out=x.npy", "would overwrite"),
        ("edit bars x.npy --mask=a.png --out=out.npz", "a.png must be positions below"),
        ("edit bars a.png --strength=1 --out=out.npz", "are Bars(time, channels)"),
        ("edit bars x.npy --upscale=2 --out=out.npz", "`upscale` enlarges images"),
        ("score x.npy x.npy --kind=serie", "Did you mean 'series'"),
        ("score x.npy x.npy --kind=series --features=pixels", "--features=pixels is for images"),
        ("score x.npy x.npy --kind=series --metrics=siglip", "siglip score is for images"),
        ("score x.npy x.npy --kind=series --metrics=is", "needs Inception's logits"),
        ("score x.npy x.npy --kind=series --columns=a", "columns is for CSV"),
        ("sample points --out=out.gif", "cannot be .gif. Give a folder, .csv, .png, .npz or .npy."),
        ("sample volumes --out=out.nii.gz", "cannot be .gz. Give a folder, .png"),
        ("score flat.npy flat.npy --kind=points --metrics=spectrum_error", "have none"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(capsys, command, message):
    np.save("x.npy", REAL.reshape(-1, 16, 1))
    np.save("short.npy", REAL.reshape(-1, 8, 1))
    np.save("flat.npy", REAL.reshape(-1, 16))
    Image.new("L", (1, 16)).save("a.png")
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err and not os.path.exists("out.npz")


def test_a_kind_that_breaks_the_protocol_is_named():
    class Floats(Bars):
        def picture(self, examples):
            return examples

    with pytest.raises(diffuse.UserError, match=r"Floats.picture returned float32 \(40, 4, 4, 1\)"):
        Floats().columns("sample", REAL, None)
    with pytest.raises(diffuse.UserError, match=r"Subclass diffuse\.kinds\.Kind"):
        kinds.named(object())


def test_edit_and_restore_read_the_named_columns_of_a_table():
    values = REAL.reshape(-1, 16, 1)[:2].astype(np.float32)
    with open("t.csv", "w") as file:
        file.write("other,wanted\n" + "".join(f"0,{value}\n" for value in values.ravel()))
    run("edit series t.csv --columns=wanted --length=16 --strength=0 --out=a.npz")
    np.testing.assert_allclose(np.load("a.npz")["arr_0"], values)
    run("restore series t.csv --columns=wanted --operator=identity --out=b.npz")
    np.testing.assert_allclose(np.load("b.npz")["arr_0"], values, atol=0.1)


def test_score_says_that_a_recording_is_shorter_than_a_window(capsys):
    np.save("short.npy", RANDOM.normal(size=(10, 2)))
    np.save("x.npy", RANDOM.normal(size=(8, 16, 2)))
    assert main(["score", "short.npy", "x.npy", "--kind=series", "--length=16"]) == 2
    assert "short.npy has 10 steps, and an example takes 16" in capsys.readouterr().err
    diffuse.score(*RANDOM.normal(size=(2, 8, 16, 2)), kind="series")
    assert capsys.readouterr().err.count("Data      from Python: 8 examples") == 2
