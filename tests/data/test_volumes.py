"""NIfTI files, and volumes of differing size and range."""

import shutil

import numpy as np
import pytest

from diffuse import kinds
from diffuse.data import open_dataset
from diffuse.errors import UserError
from diffuse.training.pipeline import Images

VOLUME = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
RAS = np.diag([1.0, 2.0, 3.0, 1.0])


@pytest.fixture
def save(tmp_path):
    nibabel = pytest.importorskip("nibabel", reason="needs the nifti extra")

    def save(name, values, affine=RAS, scaling=None):
        (path := tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        image = nibabel.Nifti1Image(values, affine)
        if scaling:
            image.header.set_slope_inter(*scaling)
        nibabel.save(image, path)
        return tmp_path / "scans"

    return save


def test_a_scan_is_turned_to_ras_and_scaled(save):
    # Its axes run downwards, to the left and to the front.
    affine = np.array([[0, -1, 0, 0], [0, 0, 2, 0], [-3, 0, 0, 0], [0, 0, 0, 1.0]])
    folder = save("a.nii.gz", VOLUME.transpose(2, 0, 1)[::-1, ::-1], affine, scaling=(0.5, -3))
    dataset = open_dataset(folder, kind="volumes")
    np.testing.assert_array_equal(dataset[0]["image"][..., 0], VOLUME / 2 - 3)
    assert dataset.info.kind == kinds.Volume(spacing=(1, 2, 3)) and not dataset.info.has_missing


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.nii.gz", "masks/{}.nii"),
        ("imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz"),
        ("imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz"),
        ("{}.nii.gz", "{}_seg.nii.gz"),
    ],
)
def test_padding_is_missing_and_masks_follow_it(save, image, mask):
    for name, values in ("a", VOLUME), ("b", VOLUME.reshape(4, 3, 2)):
        save(image.format(name), values)
        folder = save(mask.format(name), np.float32(values))
    if "Tr" in image:
        save("imagesTs/c.nii.gz", VOLUME)
    dataset = open_dataset(
        shutil.make_archive(str(folder), "zip", folder), kind="volumes", masks="data"
    )
    batch = dataset.read(range(len(dataset)))
    expected = np.full((2, 4, 3, 4), np.nan)
    expected[0, 1:3], expected[1, :, :, 1:3] = VOLUME, VOLUME.reshape(4, 3, 2)
    np.testing.assert_array_equal(batch["image"][..., 0], expected)
    np.testing.assert_array_equal(batch["mask"], np.nan_to_num(expected))
    assert dataset.info.has_missing and dataset.info.class_names == ()


@pytest.mark.parametrize("form", ["files", "array"])
def test_a_size_crops_and_pads_about_the_middle(save, form):
    source = save("a.nii", VOLUME) if form == "files" else VOLUME[None]
    found = open_dataset(source, kind="volumes", image_size=(4, 1, 2))[0]["image"][:, 0, :, 0]
    np.testing.assert_array_equal(found, [[np.nan] * 2, [5, 6], [17, 18], [np.nan] * 2])


@pytest.mark.parametrize(
    ("gain", "normalise", "is_normalised"),
    [(3, None, False), (100, None, True), (100, False, False), (3, True, True)],
)
def test_scans_of_wildly_different_ranges_are_normalised(save, gain, normalise, is_normalised):
    save("train/a.nii", VOLUME)
    save("train/b.nii", gain * VOLUME + 7)
    folder = save("val/c.nii", 2 * VOLUME[:, :, :2])
    fields = {"kind": "volumes", "normalise": normalise, "hold_out": None}
    data = Images(source=str(folder), batch_size=8, seed=0, **fields)
    assert data.model_kind.normalised == is_normalised
    expected = (VOLUME - VOLUME.mean()) / VOLUME.std() if is_normalised else gain * VOLUME + 7
    np.testing.assert_allclose(data.dataset[1]["image"][..., 0], expected, rtol=1e-6)
    held_out = data.held_out[0]["image"]
    assert held_out.shape == (2, 3, 4, 1) and not data.never_observed.any()
    assert np.nanmean(held_out) == pytest.approx(0 if is_normalised else 21, abs=1e-6)


@pytest.mark.parametrize("name", ["b.nii", "b.nii.gz"])
def test_a_file_that_is_cut_short_is_named(save, name):
    save("a.nii", VOLUME)
    path = save(name, VOLUME) / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=rf"Cannot read {name} in .*(cut short|ended)"):
        open_dataset(path.parent, kind="volumes")
    assert len(open_dataset(path.parent, kind="volumes", on_error="skip")) == 1
    with pytest.raises(UserError, match="--cfg=volumes"):
        open_dataset(path.parent)
