import jax
import jax.numpy as jnp
import numpy as np
import pytest

import diffuse
from diffuse import UserError, diffusion
from diffuse.diffusion.augmentation import warped
from diffuse.diffusion.network import AUGMENTATION

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype("f4")


def numbers(**chosen):
    names = ["mirror", "flip", "scale", "cosine", "sine", "along", "across", "right", "down"]
    return np.float32([[chosen.get(name, 0) for name in names]] * len(IMAGES))


def test_each_number_means_its_warp():
    def assert_gives(expected, **chosen):
        np.testing.assert_allclose(warped(IMAGES, numbers(**chosen)), expected, atol=1e-5)

    assert_gives(IMAGES)
    assert_gives(IMAGES[:, :, ::-1], mirror=1)
    assert_gives(IMAGES[:, ::-1], flip=1)
    assert_gives(np.rot90(IMAGES, -1, (1, 2)), cosine=-1, sine=1)
    assert_gives(IMAGES[:, :, [1, 0, 1, 2, 3, 4, 5, 6]], right=1)

    # The ramps of the rows and the columns show the scale along each.
    ramps = np.tile(np.stack(np.indices((8, 8)), -1) - 3.5, (2, 1, 1, 1)).astype("f4")
    for chosen, factors in ({"scale": 5}, (0.5, 0.5)), ({"along": 5}, (2, 0.5)):
        found = warped(ramps, numbers(**chosen))
        np.testing.assert_allclose(found[:, 2:6], ramps[:, 2:6] * factors, atol=1e-5)


def test_half_are_mirrored_and_each_other_warp_has_its_probability():
    drawn = np.asarray(diffusion.Augmented(probability=0.2).draw(KEY, 20_000))
    expected = [0.5, 0.1, 0.2, 0.2, 0.2, 0.2, 0.1, 0.2, 0.2]
    np.testing.assert_allclose((drawn != 0).mean(axis=0), expected, atol=0.012)


@pytest.mark.parametrize("network", ["dit", "edm:unet"])
def test_a_network_that_is_not_told_is_refused(tmp_path, network):
    overrides = {"model.objective": diffusion.Augmented(), "evals": {}, "num_train_steps": 1}
    with pytest.raises(UserError, match="augmentation_input=True"):
        diffuse.train(network, np.zeros((64, 8, 8, 1), "u1"), tmp_path / "run", overrides)


def test_the_network_is_told_what_was_done_to_the_data_and_the_features():
    seen = {}

    def inner(network, process, batch, key):
        seen["batch"] = batch
        return diffusion.Losses(jnp.zeros(2), {}, network(batch.data, jnp.zeros(2), batch.labels))

    def network(x, time, labels, span):
        seen["numbers"] = labels[AUGMENTATION]
        return diffusion.Output(x)

    batch = diffusion.Batch(IMAGES, np.zeros(2, int), 1, IMAGES[..., :1])
    diffusion.Augmented(inner, 0.9)(network, diffusion.Process(), batch, KEY)
    expected = warped(IMAGES, seen["numbers"])
    assert np.abs(expected - IMAGES).max() > 1
    np.testing.assert_allclose(seen["batch"].data, expected)
    np.testing.assert_allclose(seen["batch"].features, expected[..., :1], atol=1e-6)

    paired = batch._replace(labels={"label": batch.labels, "source": IMAGES})
    with pytest.raises(UserError, match="no condition that is itself an image"):
        diffusion.Augmented()(network, diffusion.Process(), paired, KEY)


def test_nothing_leaks_into_samples(tmp_path):
    images = np.zeros((64, 4, 4, 1), "u1")
    images[:, :, :2] = 255
    overrides = {
        "model.objective": diffusion.Augmented(probability=0.3),
        "model.network": diffuse.nn.DiT(width=32, depth=1, heads=1, augmentation_input=True),
        "aux.image_size": 4,
        "aux.batch_size": 32,
        "num_train_steps": 300,
        "evals": {},
    }
    samples = diffuse.train("dit", images, tmp_path / "run", overrides).sample(32)
    # Were it not told, half of them would be mirrored.
    contrasts = samples[:, :, :2].mean(axis=(1, 2, 3)) - samples[:, :, 2:].mean(axis=(1, 2, 3))
    assert contrasts.min() > 128 and np.median(contrasts) > 240
