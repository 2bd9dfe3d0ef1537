import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from diffuse.data import decoding, open_dataset, tiff
from diffuse.errors import UserError


def written(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "storage", [{}, {"compression": "lzw"}, {"bigtiff": True, "byteorder": ">"}]
)
@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1), ("f8", 1)])
def test_colour_of_any_type_and_layout(pictures, dtype, white, is_planar, storage):
    values = (pictures[0] * (white / 255)).astype(dtype)
    stored = values.transpose(2, 0, 1) if is_planar else values
    layout = "separate" if is_planar else "contig"
    data = written(stored, photometric="rgb", planarconfig=layout, **storage)
    np.testing.assert_array_equal(tiff.read(data, 100).values, values, strict=True)
    np.testing.assert_array_equal(decoding.decode(data), pictures[0])


def test_the_header_says_what_white_is():
    data = written(np.array([[0, 1000, 2048, 4095]], np.uint16), bitspersample=12)
    assert np.asarray(decoding.decode(data)).tolist() == [[0, 62, 128, 255]]
    assert decoding.decode_mask(data).ids.tolist() == [[0, 1000, 2048, 4095]]
    inverted = written(np.array([[0, 65535]], np.uint16), photometric="miniswhite")
    assert np.asarray(decoding.decode(inverted)).tolist() == [[255, 0]]


@pytest.mark.parametrize(
    ("mode", "compression"),
    [(mode, "tiff_lzw") for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "LAB")]
    + [("1", "group4"), ("RGB", "packbits"), ("RGB", "jpeg"), ("YCbCr", "jpeg")],
)
def test_what_pillow_reads_rightly_comes_out_the_same(pictures, encode, mode, compression):
    image = Image.fromarray(pictures[0]).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(pictures[1, ..., 0]))
    data = encode(image, "TIFF", compression=compression)
    expected = Image.open(io.BytesIO(data))
    np.testing.assert_array_equal(decoding.decode(data), decoding.plain(expected))
    if mode in ("1", "L", "P"):
        np.testing.assert_array_equal(decoding.decode_mask(data).ids, expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(pictures, orientation):
    data = written(pictures[0], extratags=[(274, "H", 1, orientation)])
    image = Image.fromarray(pictures[0])
    image.getexif()[274] = orientation
    np.testing.assert_array_equal(decoding.decode(data), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(("planar", "loss"), [(None, "several pages"), ("contig", "6 channels")])
def test_pages_and_channels_are_left_out_only_if_asked(write_folder, pictures, planar, loss):
    bands = np.dstack(pictures[:2])
    stored = bands if planar else np.moveaxis(bands, 2, 0)
    folder = write_folder({"a.tif": written(stored, photometric="minisblack", planarconfig=planar)})
    with pytest.raises(UserError, match=f"has {loss}.*--floats.*--channels=1"):
        open_dataset(folder)
    np.testing.assert_array_equal(open_dataset(folder, channels=1)[0]["image"], bands[..., :1])


def test_bad_files(pictures):
    with pytest.raises(ValueError, match="cut short"):
        decoding.decode(written(pictures[0])[:-20])
    with pytest.raises(ValueError, match="limit of 47 pixels"):
        tiff.read(written(pictures[0]), 47)
