"""A model compiles once for any count, steps, guidance and seed, and casts its weights once."""

import copy
import dataclasses
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported_models import with_random_weights
from flax import traverse_util

import diffuse
from diffuse import diffusion
from diffuse.models import batch_runner, device_weights
from diffuse.models.description import Description
from diffuse.models.sample_request import SampleRequest
from diffuse.nn import DiT, UNet
from diffuse.utils import runtime

SHAPE = (4, 4, 1)
IMAGES = np.random.default_rng(0).integers(30, 220, size=(40, *SHAPE), dtype=np.uint8)
LABELLED = {"num_classes": 2, "null_class": True}


class Shift(nn.Module):
    """Next to nothing to compile."""

    num_classes: int = 2
    null_class: bool = True

    @nn.compact
    def __call__(self, x, t, labels, *, train=False):
        shift = diffusion.per_example(self.param("gain", nn.initializers.ones, ()) * labels + t, x)
        return diffusion.Output(x / 2 + shift, auxiliary=x / 3)


def model_of(network, steps=2, **settings):
    sampler = diffusion.Sampler("euler", steps, guidance=diffusion.Guidance(2.0), **settings)
    description = Description(network, diffusion.Process(), SHAPE, ("a", "b"), sampler=sampler)
    return with_random_weights(description)


def shifting():
    sampler = diffusion.Sampler("churn", grid=diffusion.KarrasGrid())
    description = Description(Shift(), diffusion.Process(), SHAPE, ("a", "b"), sampler=sampler)
    return diffuse.Model(description, {"gain": np.float32(0.1)})


CALLS = {
    "sample": lambda model, num, steps, scale: model.sample(
        num,
        seed=steps,
        steps=steps,
        guidance=scale,
        guidance_interval=(0, 1 / scale),
        internal_guidance=scale,
    ),
    "noise": lambda model, num, steps, scale: model.sample(
        noise=np.ones((num, *SHAPE)), solver="heun", steps=steps
    ),
    "edit": lambda model, num, steps, scale: model.edit(
        IMAGES[:num], mask=np.eye(4), strength=1 / scale, steps=steps, guidance=scale
    ),
    "invert": lambda model, num, steps, scale: model.invert(
        IMAGES[:num], steps=steps, guidance=scale
    ),
    "likelihood": lambda model, num, steps, scale: model.log_likelihood(
        IMAGES[:num], seed=steps, steps=steps
    ),
    "denoise": lambda model, num, steps, scale: model.denoise(
        IMAGES[:2] / 255, 1 / steps, guidance=scale
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_count_steps_scale_or_seed_compiles_nothing(name, caplog, monkeypatch):
    monkeypatch.setattr(runtime, "usable_cores", lambda: 2)
    call, model = CALLS[name], shifting()
    for num in (2, 16):
        call(model, num, 8, 2)
    with jax.log_compiles():
        for num, steps, scale in [(1, 9, 2.5), (5, 30, 3), (15, 11, 1.5), (40, 10, 4.0)]:
            call(model, num, steps, scale)
        jax.jit(lambda: 0)()  # It shows that compiling is heard.
    assert caplog.text.count("Compiling") == 1


def test_conditions_are_encoded_a_batch_at_a_time_and_reach_their_own_rows(monkeypatch):
    model, counts, labels_at = shifting(), [], SampleRequest.labels_at
    monkeypatch.setattr(
        SampleRequest,
        "labels_at",
        lambda self, rows: counts.append(len(rows)) or labels_at(self, rows),
    )
    settings = {"noise": np.zeros((45, *SHAPE)), "solver": "euler"}
    samples = model.sample(labels=[0, 1, 1], **settings)
    assert counts == [32, 13]
    np.testing.assert_array_equal(samples, np.tile(samples[:3], (15, 1, 1, 1)))
    assert samples[0].mean() != samples[1].mean() == samples[2].mean()


@pytest.mark.parametrize("num", [1, 5, 150])
def test_processes_that_take_turns_sample_what_one_does(num):
    model = shifting()
    settings = {"sampler": model.sampler(solver="euler", steps=2)}
    parts = [model.batches(num, part=(index, 2), **settings) for index in range(2)]
    in_turn = [batch for turn in itertools.zip_longest(*parts) for batch in turn if batch]
    assert np.concatenate([batch.rows for batch in in_turn]).tolist() == list(range(num))
    alone = np.concatenate([batch.x for batch in model.batches(num, **settings)])
    np.testing.assert_allclose(np.concatenate([batch.x for batch in in_turn]), alone, atol=1e-5)


def test_processes_with_different_cores_share_out_every_row(monkeypatch):
    model, rows = shifting(), []
    for index, cores in enumerate([2, 6]):
        monkeypatch.setattr(batch_runner.runtime, "usable_cores", lambda cores=cores: cores)
        rows += [row for batch in model.batches(500, part=(index, 2)) for row in batch.rows]
    assert sorted(rows) == list(range(500))


@pytest.mark.parametrize(("count", "calls"), [(2, [1, 1]), (9, [4, 4, 4]), (32, [32])])
def test_an_accelerator_decodes_no_more_at_once_than_the_batch(monkeypatch, count, calls):
    monkeypatch.setattr(batch_runner.mesh, "is_one_cpu", lambda: False)
    seen, examples = [], np.arange(count, dtype="f4")
    found = batch_runner.in_usual_sizes(lambda x: seen.append(len(x)) or 2 * x, examples)
    assert seen == calls and found.tolist() == (2 * examples).tolist()


def test_a_weight_that_changes_in_place_is_copied_again():
    own, base = np.zeros(4, "f4"), np.zeros(1, "f4")
    tree, on_devices = [own, np.broadcast_to(base, 4)], device_weights.DeviceWeights()
    dtypes = [np.dtype(jnp.bfloat16)] * 2
    on_devices.put([*device_weights.read_only(tree[:1]), tree[1]], dtypes)
    own.flags.writeable = True
    own += 1
    base += 2
    assert [each.tolist() for each in on_devices.put(tree, dtypes)] == [[1] * 4, [2] * 4]


@pytest.mark.parametrize("solver", ["churn", "dpmpp_2m_sde"])
def test_traced_steps_and_scales_give_what_fixed_ones_give(solver):
    model = shifting()
    process = model.description.process
    for steps, scale in [(3, 2), (200, 1.5)]:
        sampler = model.sampler(solver=solver, steps=steps, guidance=scale)
        found = np.concatenate([batch.x for batch in model.batches(3, [1], 7, sampler=sampler)])

        def noise_at(index):
            of_one = lambda key: jax.random.normal(key, SHAPE)  # noqa: E731
            return batch_runner.per_row(of_one, 7, jnp.arange(3), index)

        def denoise(x, t, end=None, scale=scale):
            network = model.description.bind(model.params)
            strong, weak = (process.predict(network, x, t, jnp.full(3, n))[:2] for n in (1, 2))
            return diffusion.Prediction(
                *jax.tree.map(lambda a, b: b + scale * (a - b), strong, weak)
            )

        start = sampler.solver, sampler.grid(process, steps), noise_at(0)
        wanted = diffusion.sample(denoise, process, *start, lambda index: noise_at(index + 1))
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("is_cpu", "cores", "most_waste"), [(True, 1, 1.3), (True, 2, 1.34), (False, 1, 1.9)]
)
def test_few_batch_sizes_serve_every_count_with_little_padding(
    is_cpu, cores, most_waste, monkeypatch
):
    monkeypatch.setattr(batch_runner.mesh, "is_one_cpu", lambda: is_cpu)
    sizes = {num: batch_runner._layout(num, None, cores)[0] for num in range(1, 1000)}
    assert set(sizes.values()) == ({1, 8, 16} if is_cpu else {1, 4, 16, 32})
    assert sizes[1] == 1 and sizes[960] == max(sizes.values())
    assert max(-(-num // size) * size / num for num, size in sizes.items() if num > 2) <= most_waste
    assert batch_runner._layout(8, None, cores, is_large=True)[0] == 4
    assert batch_runner._layout(128, 128, cores) == (128 // cores, cores)


class Own(nn.Module):
    """`shared` is used in both dtypes. With `follows`, a weight's dtype decides a rounding."""

    follows: bool = False
    num_classes: int = 2
    null_class: bool = True

    @nn.compact
    def __call__(self, x, t, labels, *, train=False):
        shared = self.param("shared", nn.initializers.ones, (4, 1))
        gain = self.param("gain", nn.initializers.ones, (4, 1))
        x = x.astype(gain.dtype).astype("f4") if self.follows else x
        hidden = nn.Dense(8, dtype="bfloat16", name="rounded")(x) * shared.astype("bfloat16")
        hidden *= gain.astype("bfloat16")
        return diffusion.Output(nn.Dense(1, name="exact")(hidden) * shared)


def in_float32(model):
    """The names of the weights that the last call held in float32, of all that it held."""
    held = {id(leaf): copy.dtype for leaf, copy in model.on_devices._copies.values()}
    flat = traverse_util.flatten_dict(model.params, sep=".")
    return {name for name, leaf in flat.items() if held[id(leaf)] == np.float32}, set(flat)


_DIT = {"width": 8, "depth": 2, "heads": 1, "rms_norm": True, "dtype": "bfloat16", **LABELLED}
_OF_A_DIT = ("time.", "label.", "norm.scale", "final.out.")


@pytest.mark.parametrize(
    ("network", "exact"),
    [
        (DiT(**_DIT, scan=False), _OF_A_DIT),
        (DiT(**_DIT, scan=True, remat=True), _OF_A_DIT),
        (UNet(8, (1,), 0, (), dtype="bfloat16", **LABELLED), ("norm", "final.bias")),
        (Own(), ("shared", "exact.")),
        (Own(follows=True), ("",)),
    ],
)
def test_weights_that_are_only_cast_are_held_in_bfloat16(network, exact, monkeypatch):
    def sampled(model):
        return np.concatenate([batch.x for batch in model.batches(2)])

    model = model_of(network)
    device_weights.read_only(model.params)
    found = sampled(model)
    kept, names = in_float32(model)
    assert kept == {name for name in names if any(part in name for part in exact)}

    monkeypatch.setattr(device_weights, "_is_cast", lambda step: False)
    monkeypatch.setattr(device_weights, "_USES", {})
    uncast = dataclasses.replace(model)
    np.testing.assert_array_equal(found, sampled(uncast))
    assert in_float32(uncast)[0] == names and found.std() > 0.1


def test_copies_are_reused_and_never_stale():
    model = model_of(Own())
    first = model.sample(1)
    model.params["gain"] *= 2
    doubled = model.sample(1)
    assert doubled.tolist() != first.tolist()

    device_weights.read_only(model.params)
    held = [(model.sample(1), dict(model.on_devices._copies))[1] for _ in range(2)]
    assert held[0] and all(held[1][key][1] is array for key, (_, array) in held[0].items())
    np.testing.assert_array_equal(copy.deepcopy(model).sample(1), doubled)
    model.params["gain"] = model.params["gain"] / 2
    np.testing.assert_array_equal(model.sample(1), first)
