"""The faster resizing of training images, and which runs get it."""

import dataclasses
import json

import numpy as np
import pytest
import skimage.data
import tiny
from PIL import ExifTags, Image, ImageOps

from diffuse import migrations, training
from diffuse.data import caching, decoding, fast_resizing, open_dataset, prepare, tiff, transforms
from diffuse.errors import UserError
from diffuse.runs import checkpoints
from diffuse.training import resuming

PHOTO = Image.fromarray(skimage.data.chelsea())


def psnr(one, other):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(one, float) - other) ** 2), 1e-9))


def fast(data, *shape):
    return fast_resizing.read(data, shape)


def bicubic(data, height, width, mode="RGB"):
    """One resize of the whole picture, to ADM's window."""
    image = decoding.decode(data).convert(mode)
    scaled, window = transforms.crop_window(image.size, height, width)
    return np.atleast_3d(image.resize(scaled, Image.Resampling.BICUBIC).crop(window))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_jpeg_keeps_its_place_in_any_orientation(encode, orientation):
    exif, photo = Image.Exif(), PHOTO.crop((0, 0, 441, 297))  # Its last blocks are partial.
    exif[ExifTags.Base.Orientation] = orientation
    data = encode(photo, "JPEG", exif=exif)
    turned = tiff.upright(fast(encode(photo, "JPEG"), 16, 48, 3), orientation)
    assert sorted(fast_resizing._decode(data, *turned.shape[:2]).image.size) == [38, 56]
    assert psnr(fast(data, *turned.shape), turned) > 50
    assert psnr(turned, bicubic(data, *turned.shape[:2])) > 36


@pytest.mark.parametrize("side", [16, 75, 128, 256, 400])
@pytest.mark.parametrize(
    ("format", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "RGBA")]
)
def test_it_is_close_to_a_bicubic_resize(encode, format, mode, side):
    data = encode(PHOTO.crop((0, 0, 448, 300)).convert(mode), format, quality=90)
    assert psnr(fast(data, side, side, 3), bicubic(data, side, side)) > 40
    assert psnr(fast(data, side, side, 1), bicubic(data, side, side, "L")) > 40


@pytest.mark.parametrize("size", [(384, 288), (500, 375)])
@pytest.mark.parametrize("side", [32, 64, 200])
def test_it_aliases_no_more_than_the_exact_crop(encode, size, side):
    """Stripes that are too fine for the result should come out grey."""
    errors = []
    for cycles in np.linspace(0.6 * side / size[1], 0.45, 12):
        stripes = 128 + 100 * np.sin(2 * np.pi * cycles * np.indices(size[::-1])[0])
        data = encode(stripes.round().astype(np.uint8), "JPEG", quality=95)
        exact = transforms.to_array(decoding.decode(data), (side, side, 1))
        errors.append([fast(data, side, side, 1).var(), exact.var()])
    ours, exact = np.sqrt(np.mean(errors, axis=0))
    assert ours < 1.05 * exact


@pytest.mark.parametrize("side", [32, 200])
def test_a_jpeg_that_is_cut_short_is_refused(encode, side):
    with pytest.raises(OSError, match="truncated"):
        fast(encode(PHOTO, "JPEG")[:-3000], side, side, 3)


@pytest.mark.parametrize("options", [{"progressive": True}, {"keep_rgb": True}, {"subsampling": 0}])
def test_each_kind_of_jpeg_has_its_colours(encode, options):
    data = encode(PHOTO, "JPEG", **options)
    assert psnr(fast(data, 200, 200, 3), bicubic(data, 200, 200)) > 45


def test_a_thin_strip_is_not_enlarged_whole(encode):
    assert (fast(encode(np.full((1, 60_000), 77, np.uint8)), 64, 64, 1) == 77).all()


@pytest.fixture
def photos(write_folder, encode):
    sizes = [(70 + n, 50) for n in range(8)]
    encoded = {f"{n}.jpg": encode(ImageOps.fit(PHOTO, s), "JPEG") for n, s in enumerate(sizes)}
    return str(write_folder(encoded))


def first_batch(images):
    return next(iter(images))["image"]


def test_only_training_batches_of_large_data_are_resized_fast(photos, tmp_path, monkeypatch):
    exact = training.Images(source=photos, image_size=8, batch_size=8, seed=0, resizing="exact")
    quick, auto = (dataclasses.replace(exact, resizing=name) for name in ("fast", "auto"))
    assert 0 < np.abs(first_batch(quick) - first_batch(exact).astype(int)).mean() < 5
    assert quick.info.fingerprint == exact.info.fingerprint
    everything = open_dataset(photos, image_size=8).read(range(8))
    np.testing.assert_equal(quick.dataset.read(range(8)), everything)
    np.testing.assert_equal(prepare(quick.dataset, tmp_path / "shards").read(range(8)), everything)

    np.testing.assert_array_equal(first_batch(auto), first_batch(exact))
    monkeypatch.setattr(caching, "MAX_BYTES", 1000)
    np.testing.assert_array_equal(first_batch(auto), first_batch(quick))
    for change in {"source": str(tmp_path / "shards")}, {"masks": "grid:2"}, {"floats": True}:
        assert dataclasses.replace(quick, **change).record()["resizing"] == "exact"
    with pytest.raises(UserError, match=r"resizing is 'fsat'.*fast"):
        dataclasses.replace(exact, resizing="fsat").check()


def test_a_run_keeps_the_resizing_that_it_began_with(photos, tmp_path, monkeypatch):
    def trainer(resizing="auto"):
        given = {"aux.data": photos, "train_ds.resizing": resizing, "evals": {}}
        return tiny.trainer(tmp_path / "run", given | {"stop_after_steps": 1})

    with monkeypatch.context() as patch:
        patch.setattr(caching, "MAX_BYTES", 0)
        (begun := trainer()).train()
        pixels = first_batch(begun.train_ds)
    assert json.loads((tmp_path / "run/run.json").read_text())["data"]["resizing"] == "fast"
    for resizing in "auto", "fast":
        trainer(resizing).check_resume()
        np.testing.assert_array_equal(first_batch(trainer(resizing).train_ds), pixels)
    with pytest.raises(UserError, match=r"train_ds.resizing.*fast.*exact"):
        trainer("exact").check_resume()

    # A run that does not say began before there was a choice.
    contents = checkpoints.newest_contents(tmp_path / "run")
    del contents["data"]["resizing"]
    monkeypatch.setattr(caching, "MAX_BYTES", 0)
    new = training.Images(source=photos, image_size=8, batch_size=8, seed=0, resizing="auto")
    earlier = resuming.as_begun(new, migrations.checkpoint(contents)["data"])
    assert (new.used_resizing, earlier.used_resizing) == ("fast", "exact")
