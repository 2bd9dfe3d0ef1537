"""Series and volumes, patches of any shape, and conditions beside them."""

import jax
import numpy as np
import pytest

from diffuse import UserError
from diffuse.diffusion.network import Conditions
from diffuse.nn import MLP, Conditioning, DiT, UNet, embeddings
from diffuse.nn.conditioning import kept_inputs
from diffuse.nn.cpu import convolution

RANDOM = np.random.default_rng(0)
TIME = np.float32([0.2, 0.7])
ROLES = {"source": "input", "mass": "modulation", "text": "context"}
SMALL = DiT(width=16, depth=1, heads=2, num_classes=2, learn_variance=True, auxiliary_after=1)
NO_POSITIONS = SMALL.clone(position_table=False)
APPLY = jax.jit(DiT.apply, static_argnums=0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def conditions(*source_sides):
    text = np.concatenate([normal(2, 3, 4), np.ones((2, 3, 1), "f4")], axis=-1)
    values = {"source": normal(2, *source_sides, 2), "mass": normal(2), "text": text}
    return Conditions({"label": np.arange(2), **values}, ROLES)


def changed(labels, name, function):
    return Conditions({**labels, name: function(labels[name])}, ROLES)


def randomised(network, x, labels):
    shapes = jax.eval_shape(network.init, jax.random.key(0), x, TIME, labels)
    return jax.tree.map(lambda leaf: 0.3 * normal(*leaf.shape), shapes)


def run(network, variables, x, labels):
    return jax.device_get(APPLY(network, variables, x, TIME, labels))


def assert_close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, wanted)


@pytest.mark.parametrize(
    ("sides", "patch", "image_patch"), [((7,), 3, (1, 3)), ((5, 1, 4), (2, 1, 3), (2, 3))]
)
def test_a_series_or_a_volume_gives_what_the_same_numbers_give_as_an_image(
    sides, patch, image_patch
):
    def as_image(array):
        return array.reshape(2, -1, *array.shape[-2:])

    network, x, labels = NO_POSITIONS.clone(patch=patch), normal(2, *sides, 3), conditions(*sides)
    variables = randomised(network, x, labels)
    found = run(network, variables, x, labels)
    image = as_image(x), changed(labels, "source", as_image)
    wanted = run(network.clone(patch=image_patch), variables, *image)
    assert_close(jax.tree.map(as_image, found), wanted)
    assert found.prediction.shape == found.variance.shape == found.auxiliary.shape == x.shape
    assert found.hidden[0].shape == {1: (2, 3, 16), 3: (2, 3, 1, 2, 16)}[len(sides)]
    for name in labels:
        swapped = run(network, variables, x, changed(labels, name, lambda value: value[::-1]))
        assert np.abs(swapped.prediction - found.prediction).max() > 1e-3, name


@pytest.mark.parametrize(
    "positions", [{}, {"rope": True}, {"position_table": True}], ids=["none", "rope", "table"]
)
def test_moving_a_volumes_patches_moves_the_output_unless_they_have_positions(positions):
    network, patch = NO_POSITIONS.clone(patch=(1, 2, 3), **positions), (1, 2, 3)
    x, labels = normal(2, 3, 4, 6, 1), conditions(3, 8, 6)
    variables = randomised(network, x, labels)
    output = run(network, variables, x, labels).prediction
    for axis, shift, source_shift in zip((1, 2, 3), patch, (1, 4, 3), strict=True):
        source = np.roll(labels["source"], source_shift, axis)
        inputs = np.roll(x, shift, axis), Conditions({**labels, "source": source}, ROLES)
        found = run(network, variables, *inputs).prediction
        error = np.abs(found - np.roll(output, shift, axis)).max()
        assert error > 1e-3 if positions else error < 1e-4


def test_sides_that_the_patch_does_not_divide_are_padded_with_zeros_and_cropped():
    network, x, labels = SMALL.clone(patch=(2, 3), rope=True), normal(2, 5, 4, 1), np.arange(2)
    variables = randomised(network, x, labels)
    padded = run(network, variables, np.pad(x, [(0, 0), (0, 1), (0, 2), (0, 0)]), labels)
    assert_close(run(network, variables, x, labels).prediction, padded.prediction[:, :5, :4])


def test_a_token_is_its_patch_in_order_with_channels_last():
    x, patch = normal(1, 4, 3, 6, 2), (2, 3, 2)
    tokens = embeddings.patchify(x, patch)
    np.testing.assert_array_equal(tokens[0, 1, 0, 2], x[0, 2:, :, 4:].ravel())
    np.testing.assert_array_equal(embeddings.unpatchify(tokens, patch, (4, 3, 6)), x)


def test_positions_split_the_channels_evenly_and_the_first_axes_get_any_extra():
    # The four pairs go two, one and one, at frequencies from 1 towards 1/10,000.
    depth, row, column = np.array([1, 0.01]), np.array([2.0]), np.array([3.0])
    assert_close(embeddings.rope_angles(2, 3, 4, 8)[-1], np.array([*depth, *row, *column]))
    waves = [wave(angles) for angles in (column, row, depth) for wave in (np.sin, np.cos)]
    assert_close(embeddings.position_table(2, 3, 4, 8)[1, 2, 3], np.concatenate(waves))
    assert_close(embeddings.rope_angles(6, 8)[5], 5 * np.array([1, 0.1, 0.01, 0.001]))


@pytest.mark.parametrize(
    ("network", "shape", "message"),
    [
        (SMALL, (2, 5), r"a side before their channels, .* shape \(5,\)"),
        (SMALL.clone(heads=4, rope=True), (2, 2, 2, 2, 1), "3 axes need 6 channels, and have 4"),
    ],
)
def test_what_a_dit_cannot_take_is_named(network, shape, message):
    with pytest.raises(UserError, match=message):
        randomised(network, normal(*shape), np.arange(2))


@pytest.mark.parametrize(
    ("sides", "block"),
    [((), ()), ((3,), (1,)), ((3,), (4,)), ((2, 3), (2, 2)), ((2, 2, 3), (1, 4, 2))],
)
def test_an_input_condition_joins_whole_and_kept_inputs_marks_its_channels(sides, block):
    x, new = normal(2, *sides, 3), normal(2, *(a * b for a, b in zip(sides, block, strict=True)), 2)
    values, roles = {"new": new, "old": normal(2, *sides, 1)}, {"new": "input", "old": "input"}
    joined = np.asarray(Conditioning(4).apply({}, x, Conditions(values, roles)).x)
    shapes = {name: value.shape[1:] for name, value in values.items()}
    kept, _, _ = kept_inputs(x.shape[1:], shapes, roles, ["old"])
    np.testing.assert_array_equal(joined[..., kept], np.concatenate([x, values["old"]], axis=-1))
    last_block = new[1, *(slice(-size, None) for size in block)]
    np.testing.assert_array_equal(joined[1, *[-1] * len(sides)][~kept], last_block.ravel())


def test_an_input_condition_that_is_no_multiple_is_resized_to_one():
    labels = Conditions({"source": np.float32([[[1], [2], [3]]])}, ROLES)
    joined = Conditioning(4).apply({}, np.zeros((1, 2, 1), "f4"), labels).x
    np.testing.assert_array_equal(joined, [[[0, 1, 2], [0, 2, 3]]])


def test_a_volumes_convolution_by_slices_is_the_plain_one():
    x, kernel = normal(2, 3, 4, 5, 2), normal(3, 3, 3, 2, 4)
    options = {"dimension_numbers": ("NDHWC", "DHWIO", "NDHWC")}
    wanted = jax.lax.conv_general_dilated(x, kernel, (1, 1, 1), "SAME", **options)
    assert_close(convolution.any_rank(x, kernel, (1, 1, 1), "SAME", **options), wanted)


@pytest.mark.parametrize("sides", [(5,), (3, 2, 4)])
def test_a_unet_pads_what_it_cannot_halve_and_sees_along_every_axis(sides):
    network = UNet(width=4, multipliers=(1, 1), blocks_per_level=1, attention_levels=())
    x, labels = normal(2, *sides, 1), np.arange(2)
    variables, apply = randomised(network, x, labels), jax.jit(network.apply)
    found = apply(variables, x, TIME, labels).prediction
    padded = np.pad(x, [(0, 0), *((0, side % 2) for side in sides), (0, 0)])
    assert_close(found, apply(variables, padded, TIME, labels).prediction[:, *map(slice, sides)])
    # A network that worked along fewer axes would commute with a flip of the others.
    for axis in range(1, len(sides) + 1):
        flipped = apply(variables, np.flip(x, axis), TIME, labels).prediction
        assert np.abs(np.flip(flipped, axis) - found).max() > 1e-2


def test_the_input_skip_adds_a_gain_times_the_input():
    network = DiT(width=16, depth=1, heads=2, patch=None, tokens=2, input_skip=True)
    x, labels = normal(2, 7, 3), np.arange(2)
    variables = jax.tree.map(np.zeros_like, randomised(network, x, labels))
    (bias,) = (b for b in jax.tree.leaves(variables["params"]["final"]) if b.shape == (4 * 3 + 1,))
    bias[-1] = 0.5
    assert_close(run(network, variables, x, labels).prediction, 0.5 * x)


def test_an_mlp_reads_every_condition_and_the_time():
    network = MLP(width=8, depth=2, frequencies=2, num_classes=2)
    x, labels = normal(2, 3), conditions()
    variables, apply = randomised(network, x, labels), jax.jit(network.apply)
    found = apply(variables, x, TIME, labels).prediction
    others = [(TIME, changed(labels, name, lambda value: value[::-1])) for name in labels]
    for inputs in [*others, (TIME[::-1], labels)]:
        assert np.abs(apply(variables, x, *inputs).prediction - found).max(axis=1).min() > 1e-3
