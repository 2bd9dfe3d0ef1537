"""The shipped operators against SciPy, NumPy and scikit-image."""

import jax
import numpy as np
import pytest
import scipy.ndimage
import skimage.transform

import diffuse
from diffuse.operators import Blur, Downsample, Fourier, Mask, Radon, Sensors

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((2, 6, 8, 2), np.float32)


def close(operator, x, expected):
    np.testing.assert_allclose(jax.jit(operator)(x), expected, atol=2e-5)


@pytest.mark.parametrize("edges", ["reflect", "wrap", "nearest", "constant"])
def test_a_kernel_is_convolved_as_scipy_does(edges):
    kernel = RANDOM.random((3, 4))
    expected = scipy.ndimage.convolve(IMAGES, kernel[None, ..., None], mode=edges)
    close(Blur(kernel=kernel, edges=edges), IMAGES, expected)


def test_a_width_is_a_gaussians_std_along_each_axis():
    close(Blur(0.8), IMAGES, scipy.ndimage.gaussian_filter(IMAGES, (0, 0.8, 0.8, 0)))
    video = IMAGES[None]
    close(Blur((0, 1, 2)), video, scipy.ndimage.gaussian_filter(video, (0, 0, 1, 2, 0)))


def test_blocks_are_averaged_and_bytes_run_from_0_to_1():
    close(Downsample((3, 2)), IMAGES, skimage.transform.downscale_local_mean(IMAGES, (1, 3, 2, 1)))
    close(Downsample(2), np.uint8([[[0], [102], [255], [255]]]), [[[0.2], [1]]])


def test_a_mask_keeps_what_it_marks():
    known = IMAGES[0] > 0.5
    close(Mask(known), IMAGES, IMAGES * known)
    close(Mask(known[..., 0]), IMAGES, IMAGES * known[..., :1])


def test_fourier_columns_are_centred_and_orthonormal():
    operator, axes = Fourier.columns(8, 0.5), (1, 2)
    assert operator.mask.sum() == 4 and operator.mask[4]
    spectrum = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(IMAGES, axes), None, axes), axes)
    close(operator, IMAGES, spectrum * operator.mask[:, None] / 48**0.5)
    whole, odd = Fourier(np.ones(7)), IMAGES[:, :5, :7]
    close(lambda x: whole.zero_filled(whole(x)), odd, odd)


def test_a_sinogram_is_scikit_images():
    image, angles = np.pad(RANDOM.random((5, 5), np.float32), 2), [0.0, 30, 75, 90, 160]
    for circle, detectors in (False, None), (True, 9):
        expected = skimage.transform.radon(image, angles, circle=circle)
        close(Radon(angles, detectors), image[None, ..., None], expected[None, ..., None])
    volume = np.stack([image, 2 * image])[None, ..., None]
    expected = skimage.transform.radon(image, [0, 60, 120], circle=False)
    close(Radon(3), volume, np.stack([expected, 2 * expected])[None, ..., None])


def test_sensors_interpolate():
    expected = np.stack([IMAGES[:, 5, 7], IMAGES[:, 1, 2:4].mean(axis=1)], axis=1)
    close(Sensors([[5, 7], [1, 2.5]]), IMAGES, expected)
    close(Sensors([0, 5]), IMAGES[:, :, 0], IMAGES[:, [0, 5], 0])


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (Mask(np.ones((8, 6))), "The mask has shape"),
        (Downsample(4), "divides the sides"),
        (Downsample((1, 2, 2)), "one for each of the sides"),
        (Blur(), "either a `width` or a `kernel`"),
        (Blur(-1), "must be from 0"),
        (Blur(kernel=np.ones((3, 3, 2))), "none for channels"),
        (Blur(kernel=[np.nan]), "finite"),
        (Fourier(np.ones(6)), "a value for each column"),
        (Radon(0), "whole number from 1"),
        (Sensors([[6, 0]]), "lies outside"),
        (Sensors([1, 2]), "a row of 2 indices"),
    ],
)
def test_bad_settings_are_named(operator, message):
    with pytest.raises(diffuse.UserError, match=message):
        jax.eval_shape(operator, IMAGES)
