"""A network that gains classes or conditions computes what it did, and adapters change it alike."""

import dataclasses

import flax.linen
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from diffuse import UserError, conditions, diffusion, nn
from diffuse.models import adapters, weight_transfer
from diffuse.models.description import Description
from diffuse.nn import low_rank

RANDOM = np.random.default_rng(0)
X, TIME = RANDOM.normal(size=(2, 4, 4, 1)).astype("f"), np.float32([0.3, 0.8])
NETWORKS = {
    "dit": nn.DiT(patch=2, width=8, depth=1, heads=1, head_depth=1, head_width=8, head_heads=1),
    "unet": nn.UNet(4, (1,), 0, (), dropout=0.0),
}


@dataclasses.dataclass(frozen=True)
class Given(conditions.Condition):
    name: str = ""
    shape: tuple[int, ...] = ()

    def encoded_shape(self):
        return self.shape


# The larger image is folded into channels, as beside latents.
IMAGE, LARGER = Given("source", (4, 4, 2)), Given("mask", (8, 8, 1))
VECTOR, OTHER, TEXT = Given("vector", (3,)), Given("age", (2,)), Given("text", (3, 5))


def described(network, names=(), given=(), rows=None):
    network = network.clone(num_classes=rows or len(names), null_class=bool(names))
    return Description(network, diffusion.Process(), (4, 4, 1), names, conditions=given)


def randomised(shapes):
    return jax.tree.map(lambda p: RANDOM.normal(0, 0.4, p.shape).astype("f"), shapes)


def predicted(model, params, classes, values):
    labels = model.labels(np.int32(classes), {c.name: values[c.name] for c in model.conditions})
    return jax.jit(lambda p: model.bind(p)(X, TIME, labels).prediction)(params)


def assert_alike(old, params, new, carried):
    values = {c.name: RANDOM.uniform(1, 2, (2, *c.shape)).astype("f") for c in new.conditions}
    expected = predicted(old, params, [2, 2], values)
    assert expected.std() > 0.05
    found = predicted(new, carried, [0, 1], values)
    np.testing.assert_allclose(found, expected, atol=3e-6 * np.abs(expected).max())


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("has_some", [False, True])
def test_what_a_network_is_newly_told_changes_nothing_at_first(name, has_some):
    network = NETWORKS[name]
    if has_some:  # The new ones come first by name, and the data has no classes.
        old = described(network, ("a", "b"), (IMAGE, VECTOR))
        new = described(network, (), (IMAGE, VECTOR, LARGER, OTHER), rows=1)
    else:
        old, new = described(network), described(network, ("a", "b"), (IMAGE, VECTOR))
    params = randomised(weight_transfer.shapes_of(old))
    kept = jax.jit(lambda params: weight_transfer.inherited(old, params, new, "base"))(params)
    carried = flatten_dict(randomised(weight_transfer.shapes_of(new))) | flatten_dict(kept)
    assert_alike(old, params, new, unflatten_dict(carried))


def test_a_text_starts_with_no_effect_under_adapters():
    network = NETWORKS["dit"].clone(head_depth=0)
    old, new = described(network), described(network, given=(TEXT,))
    params = randomised(weight_transfer.shapes_of(old))
    initial = jax.jit(lambda key: adapters.initial(key, old, new, 2, "base"))
    changes = jax.device_get(initial(jax.random.key(0, impl="rbg")))
    assert_alike(old, params, new, low_rank.merged(params, changes))


@pytest.mark.parametrize("name", NETWORKS)
def test_adapters_on_the_side_are_the_merged_ones_for_less_work(name):
    options = {"scan": True, "head_depth": 0, "depth": 2} if name == "dit" else {}
    model = described(NETWORKS[name].clone(width=32, remat=True, **options), ("a",))
    x, key = RANDOM.normal(size=(2, 8, 8, 1)).astype("f"), jax.random.key(0)
    changes = randomised(jax.eval_shape(lambda: adapters.initial(key, model, model, 1, "base")))
    params = randomised(weight_transfer.shapes_of(model))
    assert model.network.traits().plain_kernels

    def predict(changes, on_the_side):
        network = model.bind(low_rank.merged(params, changes, but_kernels=on_the_side))
        with flax.linen.intercept_methods(low_rank.on_the_side):
            return network(x, TIME, np.int32([0, 1])).prediction

    side, merged = (jax.jit(predict, static_argnums=1)(changes, way) for way in (True, False))
    np.testing.assert_allclose(side, merged, atol=1e-3 * np.abs(merged).max())
    if name == "unet":  # The compiler does not count a loop's turns.
        gradient = jax.jit(jax.grad(lambda *given: predict(*given).sum()), static_argnums=1)
        less, more = (gradient.lower(changes, w).cost_analysis()["flops"] for w in (True, False))
        assert less < 0.85 * more


def test_a_bases_conditions_keep_their_meaning():
    own = conditions.LowResolution(factor=2, shape=(4, 4, 1))
    base = described(NETWORKS["dit"], given=(own,))
    asked = conditions.Vector(), conditions.LowResolution(factor=2, dropout=0.3)
    kept = dataclasses.replace(own, dropout=0.3), asked[0]
    assert weight_transfer.conditions_with(base, asked) == kept
    with pytest.raises(UserError, match="factor=2, not 8"):
        weight_transfer.conditions_with(base, [conditions.LowResolution(factor=8)])
    with pytest.raises(UserError, match="cannot become a PairedImage"):
        weight_transfer.conditions_with(base, [conditions.PairedImage()])
