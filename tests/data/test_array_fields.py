"""Paired images, vectors and floats in arrays, and in the generated data sets."""

import numpy as np
import pytest

from diffuse.data import open_dataset
from diffuse.data.sources import random_fields
from diffuse.errors import UserError

BOTH = {"extra_fields": ("source", "vector")}
FIELDS = np.random.default_rng(0).normal(1e4, 300, (12, 6, 6, 5)).astype(np.float32)


@pytest.fixture
def save(tmp_path):
    def save(name="data.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_source_has_its_image_s_crop_and_flip(save, pictures, axes):
    path = save(images=pictures, sources=pictures[..., :1].transpose(axes), vectors=np.arange(12))
    batch = open_dataset(path, image_size=4, **BOTH).read([7, 2], flipped=np.array([True, False]))
    np.testing.assert_array_equal(batch["source"], batch["image"][..., :1], strict=True)
    np.testing.assert_array_equal(batch["vector"], np.float32([[7], [2]]), strict=True)


def test_the_fingerprint_covers_the_fields_that_are_opened(save, pictures, capsys):
    arrays = {"images": pictures, "sources": pictures, "vectors": np.ones((12, 2))}
    paths = [
        save("a.npz", **arrays),
        save("b.npz", **arrays | {"sources": pictures[::-1]}),
        save("c.npz", **arrays | {"vectors": np.zeros((12, 2))}),
        save("d.npz", images=pictures),
    ]
    assert len({open_dataset(path).info.fingerprint for path in paths}) == 1
    assert "Did not read 2 arrays" in capsys.readouterr().err
    opened = [open_dataset(path, **BOTH) for path in paths] + [open_dataset(paths[3], floats=True)]
    assert len({dataset.info.fingerprint for dataset in opened}) == 5
    assert opened[3].info.fields == ("image", "label")


def test_floats_come_back_exactly(save):
    sources = np.arange(12 * 36, dtype=np.int16).reshape(12, 6, 6) - 200
    batch = open_dataset(save(images=FIELDS, sources=sources), floats=True, **BOTH).read(range(12))
    np.testing.assert_array_equal(batch["image"], FIELDS, strict=True)
    np.testing.assert_array_equal(batch["source"], np.float32(sources[..., None]), strict=True)


def test_floats_are_resized_without_rounding(tmp_path):
    np.save(tmp_path / "data.npy", FIELDS.transpose(0, 3, 1, 2))
    halved = open_dataset(tmp_path / "data.npy", floats=True, image_size=3).read(range(12))["image"]
    np.testing.assert_allclose(halved, FIELDS.reshape(12, 3, 2, 3, 2, 5).mean((2, 4)), rtol=1e-6)


@pytest.mark.parametrize("shape", [(16, 32, 5), (5, 24, 32)])
def test_the_channels_of_a_non_square_field_are_its_short_axis(save, shape):
    dataset = open_dataset(save(images=np.ones((2, *shape))), floats=True)
    assert dataset.info.image_shape == (*(side for side in shape if side != 5), 5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("vectors", np.nan),
        *((k, v) for k in ("images", "sources", "vectors") for v in (-np.inf, 1e39)),
    ],
)
def test_a_value_that_is_not_finite_names_its_example(save, key, value):
    arrays = {"images": FIELDS, "sources": FIELDS, "vectors": np.ones((12, 2))}
    arrays[key] = arrays[key].astype(np.float64)
    arrays[key][7, 1] = value
    with pytest.raises(UserError, match=f"Example 7 of {'' if key == 'images' else '`' + key}"):
        open_dataset(save(**arrays), floats=True, **BOTH)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({}, {"floats": False}, "--cfg=fields"),
        ({}, {"channels": 3}, "5 channels"),
        ({}, {"vector_columns": ["mass"]}, "no table"),
        ({}, {"extra_fields": ["sources"]}, "List source"),
        ({"sources": FIELDS[:11]}, {}, r"shape \(12, 6, 6, channels\)"),
        ({"sources": FIELDS[:, :3]}, {}, "at its size"),
        ({"vectors": np.ones((2, 12))}, {}, r"shape \(12, D\)"),
    ],
)
def test_what_does_not_fit_is_refused(save, arrays, options, message):
    with pytest.raises(UserError, match=message):
        open_dataset(save(images=FIELDS, **arrays), **BOTH | {"floats": True} | options)


def test_random_fields_have_their_stated_spectrum_and_amplitude():
    batch = open_dataset("random_fields", floats=True, **BOTH).read(range(1000))
    unit = batch["image"] / batch["vector"][..., None, None]
    power = (np.abs(np.fft.fft2(unit, axes=(1, 2), norm="ortho")) ** 2).mean(axis=0)
    exact = random_fields.spectrum()
    np.testing.assert_allclose(power, exact, rtol=0.2)
    np.testing.assert_allclose(unit.std(axis=(0, 1, 2)), [1, 1000], rtol=0.02)
    np.testing.assert_allclose(exact[0, 2] / exact[8, 0], [4**1.5, 4**2.5])
    np.testing.assert_allclose([batch["vector"].min(), batch["vector"].max()], [0.5, 2], atol=0.01)


def test_random_fields_follow_their_options_and_split():
    def first(spec, split="train"):
        return open_dataset(spec, floats=True, split=split, image_size=(6, 9), **BOTH)[0]

    one = first("random_fields:amplitude=1")
    assert "vector" not in one
    np.testing.assert_array_equal(first("random_fields:amplitude=0.5")["image"], one["image"] / 2)
    for other in (
        first("random_fields:amplitude=1,seed=1"),
        first("random_fields:amplitude=1", "val"),
    ):
        assert (other["image"] != one["image"]).all()
    with pytest.raises(UserError, match="set amplitude to a number"):
        first("random_fields:amplitude=-1")
    with pytest.raises(UserError, match="--cfg=fields"):
        open_dataset("random_fields")


def test_a_scene_s_source_is_its_outlines():
    batch = open_dataset("scenes:objects=1,block=3", **BOTH).read(range(200), flipped=True)
    drawn, inside = batch["source"][..., 0] == 255, batch["mask"] > 0
    assert not (drawn & ~inside).any()
    squares = inside.any(axis=1).sum(axis=1) * inside.any(axis=2).sum(axis=1) == 36
    assert set(drawn[squares].sum(axis=(1, 2))) == {6 * 6 - 4 * 4, 12 * 3 - 10}


def test_synthetic_data_has_whatever_is_asked_for():
    plain = open_dataset("synthetic:4x6x5:3")
    asked = open_dataset(plain.info.name, floats=True, extra_fields=("source", "vector", "mask"))
    assert plain.info.fields == ("image", "label")
    np.testing.assert_array_equal(asked[5]["image"], np.float32(plain[5]["image"]), strict=True)
    np.testing.assert_array_equal(asked[5]["source"], 255 - asked[5]["image"], strict=True)
    np.testing.assert_array_equal(asked[5]["mask"], plain[5]["image"][..., 0] % 4)
    assert asked[-1]["vector"] == [1]
