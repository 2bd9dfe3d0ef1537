"""DetCon's augmentation and mask pooling."""

import colorsys
import dataclasses

import jax
import numpy as np
import pytest
from scipy import ndimage

from diffuse import UserError
from diffuse.projects.detcon import loss, views
from diffuse.tasks import View

KEY = jax.random.key(0)
PLAIN = View(min_area=1, flip=0, jitter=0, grey=0, blur=0)
IMAGE = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)


def apply(view, image, mask, size, count):
    inputs = (np.broadcast_to(a, (count, *a.shape)) for a in (image, mask))
    return jax.device_get(jax.jit(view, static_argnums=3)(KEY, *inputs, size))


def test_masks_follow_crops_and_flips_which_cover_their_range():
    y, x = np.indices((40, 40), np.uint16)
    image = (6 * np.dstack([y, x, x])).astype(np.uint8)
    view = dataclasses.replace(PLAIN, min_area=0.25, flip=0.5)
    images, masks = apply(view, image, 256 * y + x, (20, 20), 200)
    # Image and mask both say where each pixel came from.
    origins = np.stack(np.divmod(masks.astype(int), 256), axis=-1)
    assert np.abs(images[..., :2] * 255 / 6 - origins).max() < 0.6
    heights, widths = (np.ptp(origins, axis=(1, 2)) * 20 / 19).T
    areas, ratios = heights * widths / 40**2, heights / widths
    assert 0.22 < areas.min() < 0.3 and 0.85 < areas.max() < 1.05
    assert 0.7 < ratios.min() < 0.8 and 1.25 < ratios.max() < 1.43
    assert np.mean(origins[:, 0, 0, 1] > origins[:, 0, -1, 1]) == pytest.approx(0.5, abs=0.1)


def test_grey_and_solarise_come_at_their_rates_after_the_jitter():
    colour = np.array([0.8, 0.4, 0.2])
    still = {"contrast": 0, "saturation": 0, "hue": 0}
    view = dataclasses.replace(PLAIN, jitter=0.8, brightness=0.05, grey=0.2, solarise=0.3, **still)
    image = np.broadcast_to((255 * colour).astype(np.uint8), (2, 2, 3))
    found = apply(view, image, IMAGE[:2, :2, 0], (1, 1), 2000)[0][:, 0, 0]
    is_grey = np.ptp(found, axis=1) < 1e-5
    assert is_grey.mean() == pytest.approx(0.2, abs=0.03)
    assert np.median(found[is_grey]) == pytest.approx(colour @ (0.299, 0.587, 0.114), abs=1e-3)
    red, shift = found[~is_grey, 0], found[~is_grey, 1] - 0.4
    assert np.mean(np.abs(shift) > 1e-5) == pytest.approx(0.8, abs=0.03)
    assert np.abs(shift).max() == pytest.approx(0.05, abs=1e-3)
    assert np.mean(red < 0.5) == pytest.approx(0.3, abs=0.03)
    np.testing.assert_allclose(np.maximum(red, 1 - red), 0.8 + shift, atol=1e-5)


def test_the_jitter_works_in_hsv_and_in_the_order_drawn():
    pixels = np.vstack([IMAGE.reshape(-1, 3) / 255, [[0, 0, 0], [0.5, 0.5, 0.5]]])
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels]
    expected = np.array([colorsys.hsv_to_rgb((h - 0.1) % 1, min(1.2 * s, 1), v) for h, s, v in hsv])
    expected = (expected + 0.3).clip(0, 1)
    expected = expected.mean(0) + 0.7 * (expected - expected.mean(0))
    amounts, order = np.array([0.3, -0.3, 0.2, -0.1]), np.array([3, 2, 0, 1])
    found = jax.jit(views._jitter)(pixels.T[..., None], amounts, order)
    np.testing.assert_allclose(np.asarray(found)[..., 0].T, expected, atol=1e-5)


def test_the_blur_is_gaussian():
    image = np.random.default_rng(0).random((1, 60, 60))
    found = np.asarray(jax.jit(views._blur)(image, 1.5))[0]
    expected = ndimage.gaussian_filter(image[0], 1.5, radius=3)
    np.testing.assert_allclose(found[3:-3, 3:-3], expected[3:-3, 3:-3], atol=1e-5)


def test_a_probability_above_one_is_refused():
    with pytest.raises(UserError, match="blur is 2"):
        View(blur=2)


def test_each_cell_takes_its_commonest_id_even_past_a_byte():
    masks = np.random.default_rng(0).choice(np.uint16([0, 1, 256, 257]), size=(3, 8, 12))
    cells = masks.reshape(3, 2, 4, 3, 4).swapaxes(2, 3).reshape(18, 16)
    found = jax.jit(loss.majority_ids, static_argnums=(1, 2))(masks, 2, 3)
    np.testing.assert_array_equal(np.ravel(found), [np.bincount(cell).argmax() for cell in cells])


def test_ids_are_drawn_evenly_whatever_their_area_and_features_averaged_under_them():
    cells = np.array([[7] * 4 + [300, 2], [1] * 6], np.uint16)
    features = np.random.default_rng(0).normal(size=(2, 2, 3, 4)).astype(np.float32)
    ids = np.asarray(jax.jit(loss.sample_ids, static_argnums=2)(KEY, cells, 3000))
    np.testing.assert_allclose([np.mean(ids[0] == i) for i in (7, 300, 2)], 1 / 3, atol=0.03)
    assert (ids[1] == 1).all()
    found = jax.jit(loss.pool)(features, cells, np.array([[7, 2], [1, 1]]))
    first, second = features.reshape(2, 6, 4)
    expected = [[first[:4].mean(0), first[5]], [second.mean(0)] * 2]
    np.testing.assert_allclose(found, expected, atol=1e-6)
