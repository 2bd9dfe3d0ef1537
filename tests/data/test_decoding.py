import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from diffuse.data import decoding, open_dataset, transforms
from diffuse.errors import UserError


def pixels(data, channels=3):
    image = decoding.decode(data)
    return transforms.to_array(image, (image.height, image.width, channels))


def png(width, height, depth, colour_type, rows, key=None):
    """Writes the kinds of PNG that Pillow cannot."""

    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    transparency = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)) if key else b""
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + transparency + data + chunk(b"IEND", b"")


@pytest.mark.parametrize("format", ["PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"])
def test_lossless_formats_give_the_clean_pixels(pictures, encode, format):
    np.testing.assert_array_equal(pixels(encode(pictures[0], format, lossless=True)), pictures[0])


def test_cmyk_and_palette_give_the_clean_pixels(pictures, encode):
    image = Image.fromarray(pictures[0])
    np.testing.assert_array_equal(pixels(encode(image.convert("CMYK"), "TIFF")), pictures[0])
    # Pillow's own quantiser merges colours that are close.
    colours, indices = np.unique(pictures[0].reshape(-1, 3), axis=0, return_inverse=True)
    indexed = Image.fromarray(indices.reshape(pictures[0].shape[:2]).astype(np.uint8))
    indexed.putpalette(colours.tobytes())
    np.testing.assert_array_equal(pixels(encode(indexed)), pictures[0])
    red = Image.new("RGB", (8, 8), (200, 30, 40)).convert("CMYK")
    np.testing.assert_allclose(pixels(encode(red, "JPEG"))[0, 0], (200, 30, 40), atol=2)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled(pictures, encode, format):
    grey = pictures[0, ..., 0]
    found = pixels(encode(grey.astype(np.uint16) * 257, format), channels=1)
    np.testing.assert_array_equal(found[..., 0], grey)


def test_a_float_tiff_is_scaled_or_refused(pictures, encode):
    grey = pictures[0, ..., 0]
    found = pixels(encode(grey / np.float32(255), "TIFF"), channels=1)
    np.testing.assert_array_equal(found[..., 0], grey)
    with pytest.raises(ValueError, match="outside 0 to 1"):
        pixels(encode(grey * np.float32(3), "TIFF"))


def test_transparency_is_laid_on_white(encode):
    colour = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 128]]], np.uint8)
    assert pixels(encode(colour)).tolist() == [[[10, 20, 30], [255] * 3, [127] * 3]]
    assert pixels(encode(colour[..., 2:]), 1).ravel().tolist() == [30, 255, 127]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 8, 7, 1, 2, 3])
    assert pixels(encode(palette, "GIF", transparency=1)).tolist() == [[[9, 8, 7], [255] * 3]]


@pytest.mark.parametrize(
    ("data", "kept"),
    [
        (png(2, 1, 4, 0, [b"\x35"], key=[5]), 0x33),
        (png(2, 1, 16, 0, [b"\x33\x33\x55\x55"], key=[0x5555]), 0x33),
        (png(2, 1, 16, 2, [b"\x33" * 6 + b"\x55\x01" * 3], key=[0x5501] * 3), 0x33),
    ],
    ids=["grey4", "grey16", "colour16"],
)
def test_a_transparent_colour_works_at_any_depth(data, kept):
    assert pixels(data).tolist() == [[[kept] * 3, [255] * 3]]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_undone(pictures, encode, format):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(np.rot90(pictures[0]), format, exif=exif, lossless=True)
    np.testing.assert_array_equal(pixels(data), pictures[0])
    facts = decoding.inspect(data)
    assert facts.size == (6, 8) and facts.channels == 3


def test_every_orientation_of_a_real_photo_comes_out_upright(shared):
    dataset = open_dataset(shared / "data" / "exif")  # No size: all must agree on their own.
    height, width, _ = dataset.info.image_shape
    assert len(dataset) == 9 and height < width
    images = open_dataset(shared / "data" / "exif", image_size=(24, 36)).read(range(9))["image"]
    errors = np.abs(images.astype(int) - images[1]).mean((1, 2, 3))
    assert errors.max() < 3 < np.abs(images[1, :, ::-1].astype(int) - images[1]).mean()


def test_pngsuite_files_that_differ_only_in_storage_agree(shared):
    folder = shared / "data" / "pngsuite"
    assert len(open_dataset(folder, image_size=32)) == len(list(folder.glob("*.png")))

    def read(name):
        return pixels((folder / name).read_bytes()).astype(int)

    for interlaced in folder.glob("basi*.png"):
        np.testing.assert_array_equal(read(interlaced.name), read("basn" + interlaced.name[4:]))
    for clear in folder.glob("tb*.png"):
        assert read(clear.name)[0, 0].tolist() == [255] * 3, clear.name
    assert len(np.unique(read("basn0g16.png"))) > 200  # A ramp, which clipping would make white.


def test_the_crop_halves_with_a_box_then_scales_then_cuts_the_middle():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(75, 131, 3), dtype="u1"))
    box, bicubic = Image.Resampling.BOX, Image.Resampling.BICUBIC
    quarter = image.resize((65, 37), box).resize((32, 18), box)
    square = np.asarray(quarter.resize((28, 16), bicubic))[:, 6:22]
    np.testing.assert_array_equal(transforms.to_array(image, (16, 16, 3)), square)
    wide = np.asarray(quarter.resize((30, 17), bicubic))[3:13]
    np.testing.assert_array_equal(transforms.to_array(image, (10, 30, 3)), wide)


def test_a_thin_strip_is_not_enlarged_whole():
    strip = np.zeros((1, 1_000_000), np.uint8)
    strip[:, 499_990:500_010] = 77
    assert (transforms.to_array(Image.fromarray(strip), (256, 256, 1)) == 77).all()


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(write_folder, side):
    folder = write_folder({"huge.png": png(side, side, 8, 0, [b""])})
    with pytest.raises(UserError, match=r"huge\.png.*limit of 80,000,000 pixels"):
        open_dataset(folder, image_size=8)


def test_a_png_with_long_notes_gives_its_picture(pictures, encode):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "history " * 2**18, zip=True)
    np.testing.assert_array_equal(pixels(encode(pictures[0], pnginfo=notes)), pictures[0])
