"""Which value is white, which are no data, and folders of `.npy` files."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from etils import epath

from diffuse.data import in_memory, open_dataset
from diffuse.errors import UserError

RAMP = np.linspace(0, 1, 48).reshape(6, 8)
FIELD = np.random.default_rng(0).normal(280, 5, (16, 16, 2)).astype(np.float32)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.fixture(params=["png", "colour_png", "tiff", "array", "npy_files"])
def deep(request, write_folder):
    def deep(values):
        if request.param == "array":
            return write_folder({"a.npy": npy(values[None])}) / "a.npy"
        if request.param == "npy_files":
            return write_folder({"0.npy": npy(values), "1.npy": npy(values)})
        values = np.dstack([values] * 3) if request.param == "colour_png" else values
        write = tiff if request.param == "tiff" else imagecodecs.png_encode
        return write_folder({"0.png": write(values)})

    return deep


@pytest.mark.parametrize("high", [255, 4095, 65535])
def test_values_that_fill_fewer_bits_span_the_range(deep, high):
    image = open_dataset(deep(np.rint(RAMP * high).astype(np.uint16)))[0]["image"]
    np.testing.assert_allclose(image[..., 0], RAMP * 255, atol=1)


@pytest.mark.parametrize(("dtype", "high", "white"), [(np.uint16, 3000, 4095), (np.uint8, 1, 1)])
def test_other_dark_values_need_their_white(deep, dtype, high, white):
    source = deep(values := np.rint(RAMP * high).astype(dtype))
    with pytest.raises(UserError, match=f"nearly black.*--white={white} "):
        open_dataset(source)
    stated = open_dataset(source, white=white)
    np.testing.assert_allclose(stated[0]["image"][..., 0], values / white * 255, atol=0.6)
    own = open_dataset(source, white=np.iinfo(dtype).max)
    assert own[0]["image"].max() < 13 and own.info.fingerprint != stated.info.fingerprint


def test_a_hot_pixel_does_not_hide_twelve_bits(write_folder, pictures):
    values = np.rint(RAMP * 4095).astype(np.uint16)
    hot = np.where(values == 4095, np.uint16(65535), values)
    folder = write_folder({"0.png": values, "1.png": hot, "2.png": pictures[0, ..., 0]})
    with pytest.raises(UserError, match="--white=4095"):
        open_dataset(folder)
    images = open_dataset(folder, white=4095).read(range(3))["image"][..., 0]
    np.testing.assert_allclose(images, [RAMP * 255, RAMP * 255, pictures[0, ..., 0]], atol=0.6)


def test_floats_of_two_depths_need_a_common_white(write_folder, pictures):
    grey = pictures[0, ..., 0]
    folder = write_folder({"0.png": grey, "1.png": grey.astype(np.uint16)})
    with pytest.raises(UserError, match=r"differ in bit depth.*--white"):
        open_dataset(folder, floats=True)
    assert (
        open_dataset(folder, floats=True, white=255).read([0, 1])["image"][..., 0] == grey
    ).all()


@pytest.mark.parametrize("fill", [-9999, float(np.finfo(np.float32).min)])
def test_a_declared_no_data_value_is_refused_where_it_occurs(write_folder, fill):
    tags, values = [(42113, "s", 0, repr(fill))], FIELD[..., 0]
    holed = np.where(values > 285, np.float32(fill), values)
    folder = write_folder(
        {"0.tif": tiff(values, extratags=tags), "1.tif": tiff(holed, extratags=tags)}
    )
    with pytest.raises(UserError, match=r"1\.tif.*declared no-data value"):
        open_dataset(folder, floats=True)
    kept = open_dataset(folder, floats=True, on_error="skip")
    np.testing.assert_array_equal(kept.read(range(len(kept)))["image"], FIELD[None, ..., :1])


class Variable(list):
    attrs = property(lambda _: {"_FillValue": -1})


MASKED = np.ma.masked_greater(FIELD, 285)


@pytest.mark.parametrize(
    "data",
    [
        MASKED[None],
        [MASKED],
        [(MASKED, 0)],
        {"images": [MASKED]},
        {"images": FIELD[None], "vectors": np.ma.masked_equal([[1, 2]], 2)},
        {"images": Variable([MASKED.filled(-1)])},
        {"images": MASKED.filled(-1)[None], "fill_value": -1},
        MASKED.filled()[None],
    ],
)
def test_missing_values_in_arrays_are_refused(tmp_path, data):
    with (
        pytest.raises(UserError, match=r"masked array|no-data value"),
        in_memory.saved(data, epath.Path(tmp_path), None) as path,
    ):
        open_dataset(path, floats=True)


def test_a_masked_array_with_nothing_missing_is_read(tmp_path):
    with in_memory.saved(
        np.ma.masked_greater(FIELD[None], 999), epath.Path(tmp_path), None
    ) as path:
        np.testing.assert_array_equal(open_dataset(path, floats=True)[0]["image"], FIELD)


def test_an_offset_that_float32_cannot_resolve_is_refused(write_folder):
    folder = write_folder({"0.tif": tiff(1e9 + RAMP), "a.npy": npy(1e9 + RAMP[None])})
    for source in folder, folder / "a.npy":
        with pytest.raises(UserError, match="Subtract that offset"):
            open_dataset(source, floats=True, all_images=True)


def test_a_npy_file_for_each_example(store):
    source = store({"a/0.npy": npy(FIELD), "b/1.npy": npy(np.moveaxis(-FIELD, 2, 0))})
    batch = open_dataset(source, floats=True).read([0, 1])
    np.testing.assert_array_equal(batch["image"], np.stack([FIELD, -FIELD]), strict=True)
    assert batch["label"].tolist() == [0, 1]


def test_one_example_is_not_taken_for_many(write_folder):
    with pytest.raises(UserError, match="If it is one example, give the folder"):
        open_dataset(write_folder({"0.npy": npy(FIELD)}) / "0.npy", floats=True)
