"""A condition of any rank reaches the network in its role, or is refused."""

import dataclasses

import jax
import numpy as np
import pytest

import diffuse
from diffuse import conditions, diffusion, kinds, nn
from diffuse.models.description import Description

IMAGE, VOLUME = (4, 4, 1), (4, 4, 4, 1)


@dataclasses.dataclass(frozen=True)
class Given(conditions.Condition):
    name, fields, inputs = "given", ("given",), ("given",)
    shape: tuple[int, ...]
    role: str | None = None
    dropout: float = 0.1

    def from_data(self, batch, randoms):
        return batch

    def input_shape(self, name):
        return self.shape

    def encode(self, given):
        return given["given"]

    def null(self):
        return np.full(self.shape, 3.0)


def model(condition, example):
    network = nn.DiT(patch=2, width=12, depth=1, heads=1)
    kind = kinds.Image() if example == IMAGE else kinds.Array(("z", "y", "x", "channels"))
    described = Description(
        network, diffusion.Process(), example, conditions=(condition,), kind=kind
    )
    shapes = jax.eval_shape(described.init_params, jax.random.key(0))
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda p: random.normal(0, 0.3, p.shape).astype("f"), shapes)
    return diffuse.Model(described, params)


@pytest.mark.parametrize(
    ("shape", "role", "example"),
    [
        ((), None, IMAGE),
        ((2, 2, 2, 2), "modulation", IMAGE),
        ((4, 4, 4, 2), None, VOLUME),
        ((2, 3), "context", VOLUME),
    ],
)
def test_it_changes_the_prediction_and_guidance_moves_away_from_its_null(shape, role, example):
    trained = model(Given(shape, role), example)
    x = np.random.default_rng(1).normal(size=(1, *example)).astype("f")

    def denoised(value, **settings):
        return trained.denoise(x, 0.5, given=value, **settings)

    value = np.linspace(-1, 1, np.prod(shape, dtype=int)).reshape(shape)
    strong, weak = denoised(value), denoised(np.full(shape, 3.0))
    assert np.abs(strong - weak).max() > 1e-2
    np.testing.assert_allclose(denoised(value, guidance=2), 2 * strong - weak, atol=1e-4)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (Given((3,), "modulate"), "unknown role 'modulate'.*modulation"),
        (Given((3,), "input"), "needs 3 axes, not 1"),
        (Given((2, 2, 2, 2)), "Give it a `role`"),
    ],
)
def test_a_role_that_is_unknown_or_does_not_fit_is_refused(condition, message):
    with pytest.raises(diffuse.UserError, match=message):
        model(condition, IMAGE)
