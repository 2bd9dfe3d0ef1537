"""Edits against Gaussian regression, and what they must keep exactly."""

import dataclasses

import gaussian
import jax
import mask_forms
import numpy as np
import pytest
from gaussian import COVARIANCE, MEANS, SHAPE
from PIL import Image

import diffuse
from diffuse import conditions, pixels
from diffuse.models import editing
from diffuse.models.validation import checked_masks

RIGHT = np.tile(np.arange(4) >= 2, (4, 1))
IMAGES = pixels.to_bytes(gaussian.draws(3))
BLOCKS = np.kron(*[np.kron(np.eye(2), [0.5, 0.5])] * 2)


def block_means(images, side=2):
    count, height, _, channels = images.shape
    return images.reshape(count, height // side, side, -1, side, channels).mean(axis=(2, 4))


def assert_is_the_posterior(found, measure, values, mean):
    gain = COVARIANCE @ measure.T @ np.linalg.inv(measure @ COVARIANCE @ measure.T)
    found, move = found.reshape(len(found), -1), gain @ (values - mean)
    np.testing.assert_allclose(found @ measure.T, np.tile(values, (len(found), 1)), atol=1e-5)
    free = np.diag(COVARIANCE - gain @ measure @ COVARIANCE) > 1e-9
    assert np.abs(found.mean(axis=0) - mean - move)[free].mean() < 0.06 * np.abs(move[free]).mean()
    variance = np.trace(COVARIANCE - gain @ measure @ COVARIANCE)
    assert found.var(axis=0).sum() ** 0.5 == pytest.approx(variance**0.5, rel=0.15)


@pytest.mark.parametrize(
    ("name", "solver"),
    [
        ("flow", "heun"),
        ("flow", "dpmpp_2m_sde"),
        ("flow", "euler_maruyama"),
        ("flow", "flow_map"),
        ("data", "euler"),
        ("vp", "dpmpp_2m"),
        ("vp", "ddim"),
        ("edm", "churn"),
        ("ddpm", "ddpm"),
    ],
)
def test_inpainting_draws_from_the_conditional_gaussian(name, solver):
    model, image = gaussian.float_model(name, solver), 0.6 + gaussian.draws(1) / 2
    steps = 200 if solver == "ddpm" else 48
    found = model.edit(image, ["a"], mask=RIGHT, num=4000, batch_size=1000, steps=steps)
    known = ~RIGHT.ravel()
    assert_is_the_posterior(found, np.eye(16)[known], image.ravel()[known], MEANS[0])


def test_upscaling_draws_from_the_conditional_gaussian():
    small = np.float32([0.5, 0.1, 0.3, -0.4])
    model = gaussian.float_model(mean=100.0, std=10.0)
    found = model.edit(100 + 10 * small.reshape(2, 2), upscale=2, num=1000, batch_size=1000)
    assert_is_the_posterior((found - 100) / 10, BLOCKS, small, 0)


@pytest.mark.parametrize("name", ["flow", "edm", "ddpm"])
def test_strength_is_the_same_fraction_of_noise_on_every_path(name):
    """The exact flow shrinks each of the covariance's axes by a known factor."""
    images, noise = gaussian.draws(2), np.random.default_rng(1).normal(size=(2, *SHAPE))
    model = gaussian.float_model(name, steps=200)
    found = model.edit(images, strength=0.2, noise=noise)
    variances, axes = np.linalg.eigh(COVARIANCE)
    shrunk = (images + noise / 4).reshape(2, -1) @ axes * (variances / (variances + 1 / 16)) ** 0.5
    np.testing.assert_allclose(found.reshape(2, -1), shrunk @ axes.T, atol=0.02)


def test_the_ends_of_strength_are_the_image_and_a_sample():
    model = gaussian.model(solver="dpmpp_2m_sde")
    np.testing.assert_array_equal(model.edit(IMAGES, strength=0), IMAGES)
    np.testing.assert_array_equal(model.edit(IMAGES, [1], 5, strength=1), model.sample(3, [1], 5))
    assert np.abs(model.edit(IMAGES, strength=1e-9) - IMAGES.astype(int)).max() <= 1


def test_masks_repeat_in_turn_and_what_they_hide_is_never_read():
    model, masks = gaussian.model(pixel_margin=0.15), np.stack([RIGHT, RIGHT.T]) * 7
    images = IMAGES.copy()
    images[:, 0, :2, 0] = 0, 255
    hidden = masks[[0, 1, 0], ..., None] != 0
    found = model.edit(images, mask=masks, guidance=2, batch_size=2)
    np.testing.assert_array_equal(found[~hidden], images[~hidden], strict=True)
    assert (found != images)[hidden].mean() > 0.8
    blanked = model.edit(images * ~hidden, mask=masks, guidance=2, batch_size=2)
    np.testing.assert_array_equal(blanked, found)


@pytest.mark.parametrize("name", mask_forms.CLEAR)
def test_a_mask_means_what_it_looks_like(name):
    mask = mask_forms.CLEAR[name]
    for given in [mask] + [np.asarray(mask)] * (getattr(mask, "mode", "P") != "P"):
        np.testing.assert_array_equal(checked_masks(given, (8, 12))[0], mask_forms.HOLE)


@pytest.mark.parametrize("message", mask_forms.UNCLEAR)
def test_an_unclear_mask_is_refused(message):
    with pytest.raises(diffuse.UserError, match=message):
        checked_masks(mask_forms.UNCLEAR[message], (8, 12))


def test_a_palette_picture_gives_its_colours():
    picture = Image.fromarray(255 - IMAGES[0, ..., 0]).convert("P")
    picture.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    np.testing.assert_array_equal(gaussian.model().edit(picture, strength=0), IMAGES[:1])


def test_what_is_kept_gets_enough_steps_to_reach_the_rest():
    model = gaussian.model()
    few, enough = (model.edit(IMAGES, mask=RIGHT, steps=steps) for steps in (1, 8))
    np.testing.assert_array_equal(few, enough)


def test_upscaled_bytes_have_the_small_images_means_outside_the_mask():
    model, small = gaussian.model(pixel_margin=0.15), np.uint8([[0, 250], [3, 128]])
    found = model.edit(small, upscale=2, num=8, strength=0.7)
    assert np.abs(block_means(found)[..., 0] - small).max() <= 0.5
    assert np.ptp(found[:, 2:, 2:], axis=(1, 2)).min() > 0
    corner = np.pad([[1]], (0, 3))  # Of the model's size. It frees the block that it touches.
    means = block_means(model.edit(small, upscale=2, num=8, strength=0.7, mask=corner))[..., 0]
    assert np.abs(means - small).reshape(8, 4)[:, 1:].max() <= 0.5
    assert means[:, 0, 0].mean() > 20


@dataclasses.dataclass(frozen=True)
class Halving(diffuse.diffusion.Pixels):
    """A lossy codec."""

    def latent_shape(self, image_shape):
        return SHAPE

    def encode(self, images):
        return block_means(images), None

    def decode(self, x):
        return jax.image.resize(x, (len(x), 8, 8, 1), "nearest")


def test_a_latent_model_keeps_pixels_exactly_and_follows_them():
    model = gaussian.model(shape=(8, 8, 1), codec=Halving())
    image = np.random.default_rng(0).integers(200, 220, (8, 8, 1), np.uint8)
    found = model.edit(image, mask=np.tile(np.arange(8) >= 5, (8, 1)), num=64)
    assert (found[:, :, :5] == image[:, :5]).all()
    assert 170 < found[:, :, 5:].mean() < 200  # A plain sample's is 128.
    found = model.edit(image[:4, :4], upscale=2, num=4)
    assert np.abs(block_means(found) - image[:4, :4]).max() <= 0.5


def test_a_cell_is_free_if_it_overlaps_the_mask_at_all():
    masks = np.eye(5, dtype=bool).reshape(5, 1, 5, 1)
    found = editing.touched(masks, 1, 2).reshape(5, 2)
    assert found.tolist() == [[1, 0], [1, 0], [1, 1], [0, 1], [0, 1]]


def test_conditions_that_are_made_from_the_image_come_from_the_edited_one():
    def inputs(condition, images, mask=None, upscale=1):
        model = gaussian.model(conditions=(condition,)).description
        return editing.plan(model, images, mask, 0.5, upscale).request(None, {}).inputs

    inpainting, masks = conditions.KnownPixels(shape=SHAPE), np.stack([RIGHT, RIGHT.T])
    found = inputs(inpainting, IMAGES, masks)
    # Each repeats in turn by itself, so the cost does not follow their least common multiple.
    np.testing.assert_array_equal(found["source"], IMAGES)
    np.testing.assert_array_equal(found["mask"], masks)
    assert inputs(inpainting, IMAGES)["mask"].all()
    small = IMAGES[:, :2, :2]
    found = inputs(conditions.LowResolution(shape=SHAPE, factor=2), small, upscale=2)
    assert np.abs(found["source"] - small.astype(int)).max() <= 1


def test_a_class_map_is_the_source_while_the_mask_says_where_to_draw():
    model = gaussian.model(conditions=(conditions.ClassMap(shape=(4, 4), ids=(3, 5)),))
    maps = np.stack([np.full((4, 4), 3), np.full((4, 4), 5)])  # Their means are 1 and 0.
    found = model.edit(IMAGES[0], mask=RIGHT, source=maps, num=64)
    assert (found[:, ~RIGHT] == IMAGES[0, ~RIGHT]).all()
    assert found[0::2, RIGHT].mean() > found[1::2, RIGHT].mean() + 20
    with pytest.raises(diffuse.UserError, match="Give the map as `source`"):
        model.edit(IMAGES, mask=RIGHT)


@pytest.mark.parametrize(
    ("images", "arguments", "message"),
    [
        (IMAGES, {}, "Say what to change"),
        (IMAGES, {"strength": 1.5}, "from 0 to 1"),
        (IMAGES, {"strength": np.nan}, "from 0 to 1"),
        (IMAGES, {"upscale": 3}, "must divide"),
        (IMAGES, {"upscale": 0}, "whole number"),
        (IMAGES, {"upscale": 2}, "takes 2×2×1 images to enlarge 2 times"),
        (IMAGES / 255, {"mask": RIGHT}, "Give uint8"),
        (IMAGES[:0], {"mask": RIGHT}, "have shape"),
        (IMAGES, {"mask": RIGHT[:3]}, "the images are 4×4"),
        (IMAGES, {"mask": RIGHT * np.nan}, "finite"),
        (IMAGES, {"mask": RIGHT, "vectors": [1]}, "no use for `vectors`"),
        (IMAGES, {"mask": RIGHT, "noise": np.zeros((2, *SHAPE))}, "The noise has shape"),
    ],
)
def test_bad_input_names_its_cause(images, arguments, message):
    with pytest.raises(diffuse.UserError, match=message):
        gaussian.model().edit(images, **arguments)
