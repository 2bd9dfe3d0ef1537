"""Models that guide themselves: from an early head, or by a scale that they have learned."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny

import diffuse
from diffuse import UserError, diffusion, nn
from diffuse.cli.main import main
from diffuse.diffusion.network import with_guidance
from diffuse.models import export, weight_transfer
from diffuse.models.description import Description
from diffuse.tasks import Generation

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4, 4, 1)).astype("f")
ONES, LABELS, NULL = np.ones(2, "f"), np.array([0, 1]), np.array([2, 2])


def model_with(solver="euler", **options):
    network = nn.DiT(patch=2, width=8, depth=2, heads=1, num_classes=2, null_class=True, **options)
    sampler = diffusion.Sampler(solver, 1)
    description = Description(network, diffusion.Process(), (4, 4, 1), ("a", "b"), sampler=sampler)
    shapes = weight_transfer.shapes_of(description)
    params = jax.tree.map(lambda p: RANDOM.normal(0, 0.3, p.shape).astype("f"), shapes)
    return diffuse.Model(description, params)


@pytest.fixture(scope="module")
def internal():
    return model_with(auxiliary_after=1)


@pytest.fixture(scope="module")
def learned():
    return model_with("flow_map", few_step=True, guidance_input=True, auxiliary_after=1)


def call(model, labels, span=None, params=None):
    return model.description.bind(params or model.params)(X, ONES, labels, span)


def one_step(model, **settings):
    """Returns the velocity of a step from pure noise to the data."""
    (batch,) = model.batches(2, sampler=model.sampler(**settings), noise=X)
    return X - batch.x


def test_the_early_head_reads_only_the_early_blocks(internal):
    before = call(internal, LABELS)
    for block, is_read in (("block_0", True), ("block_1", False)):
        changed = internal.params | {block: jax.tree.map(np.negative, internal.params[block])}
        after = call(internal, LABELS, params=changed)
        assert not np.allclose(after.prediction, before.prediction)
        assert np.allclose(after.auxiliary, before.auxiliary) != is_read


def test_the_early_head_is_trained_at_half_weight(internal):
    network, output = internal.description.bind(internal.params), call(internal, LABELS)
    losses = diffusion.Denoising().at(network, diffusion.Process(), 0 * X, LABELS, ONES, X)
    late, early = (((y - X) ** 2).mean((1, 2, 3)) for y in (output.prediction, output.auxiliary))
    np.testing.assert_allclose(losses.loss, late + early / 2, rtol=1e-5)
    np.testing.assert_allclose(losses.logs["mse"], late, rtol=1e-5)


def test_internal_guidance_alone_within_an_interval_and_under_classifier_free(internal):
    outputs = call(internal, LABELS), call(internal, NULL)
    told, untold = (o.auxiliary + 1.5 * (o.prediction - o.auxiliary) for o in outputs)
    for settings, expected in [
        ({}, told),
        ({"internal_guidance_interval": (0, 0.5)}, outputs[0].prediction),
        ({"guidance": 2}, 2 * told - untold),
    ]:
        found = one_step(internal, internal_guidance=1.5, **settings)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_export_keeps_its_internal_guidance_and_a_flag_overrides_it(internal, tmp_path):
    sampler = internal.sampler(internal_guidance=1.5)
    description = dataclasses.replace(internal.description, sampler=sampler)
    export.write(diffuse.Model(description, internal.params), tmp_path / "model", {})
    np.save(tmp_path / "noise.npy", X)
    command = ["sample", f"{tmp_path}/model", f"--noise={tmp_path}/noise.npy"]
    for flags, scale in (([], 1.5), (["--internal_guidance=1"], 1)):
        assert main([*command, f"--out={tmp_path}/x.npy", *flags]) == 0
        expected = X - one_step(internal, internal_guidance=scale)
        np.testing.assert_allclose(np.load(tmp_path / "x.npy"), expected, atol=1e-5)


def test_a_learned_guidance_is_an_input_of_one_pass(learned):
    told = with_guidance(LABELS, 3 * ONES, (0.2, 0.7))
    expected = call(learned, told, ONES).prediction
    found = one_step(learned, guidance=3, guidance_interval=(0.2, 0.7))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert np.abs(expected - call(learned, LABELS, ONES).prediction).max() > 1e-3


def test_what_cannot_work_says_why(internal, learned):
    with pytest.raises(UserError, match="auxiliary head"):
        model_with().sample(1, internal_guidance=2)
    with pytest.raises(UserError, match="few-step"):
        learned.sample(1, internal_guidance=2)
    with pytest.raises(UserError, match="guidance_input=True"):
        call(internal, with_guidance(LABELS, ONES))
    with pytest.raises(UserError, match="finetune:imf"):
        learned.description.bind(learned.params, jax.random.key(0))(X, ONES, LABELS)
    with pytest.raises(UserError, match="auxiliary_after from 1 to 2"):
        model_with(auxiliary_after=3)


@dataclasses.dataclass(frozen=True)
class KnowsOneHead:
    label_dropout: float = 0.1
    returns_output: bool = True

    def __call__(self, network, process, batch, key):
        output = process.call(network, batch.data, ONES, batch.labels)
        return diffusion.Losses(
            output.prediction.mean((1, 2, 3)), {}, self.returns_output and output
        )


def test_a_head_that_the_objective_ignores_follows_the_main_one(internal):
    def loss(params, objective):
        sampler = internal.sampler(internal_guidance=1.5)
        parts = internal.description.network, diffusion.Process(), objective, sampler
        task, key = Generation(*parts, (4, 4, 1), ("a", "b")), jax.random.key(0)
        batch, rngs = {"latent": X, "label": LABELS}, {"default": key, "dropout": key}
        return task.apply({"params": {"net": params}}, batch, rngs=rngs)["loss"].mean()

    value, gradient = jax.jit(jax.value_and_grad(loss), static_argnums=1)(
        internal.params, KnowsOneHead()
    )
    output = call(internal, LABELS)
    assert float(value) == pytest.approx(float(output.prediction.mean()), rel=1e-4)
    miss = float((output.auxiliary - output.prediction).mean())
    assert float(gradient["auxiliary_final"]["out"]["bias"].sum()) == pytest.approx(
        0.06 * miss, rel=1e-3
    )
    with pytest.raises(UserError, match="return the network's own Output"):
        jax.eval_shape(
            lambda params: loss(params, KnowsOneHead(returns_output=False)), internal.params
        )


@pytest.mark.parametrize(
    ("changes", "scale"),
    [({}, 1.3), ({"model.network.auxiliary_after": 0}, 1), ({"model.network.few_step": True}, 1)],
)
def test_the_default_guides_itself_only_with_a_head_that_can(changes, scale, tmp_path):
    assert tiny.trainer(tmp_path, changes).model.sampler.internal_guidance.scale == scale
