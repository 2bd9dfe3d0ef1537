"""Each condition's inputs and encoding, their dropout, and guidance on them."""

import dataclasses

import jax
import numpy as np
import pytest

import diffuse
from diffuse import conditions, data, diffusion, nn, tasks
from diffuse.conditions.images import random_mask
from diffuse.data import field_statistics
from diffuse.models import inference, serialising
from diffuse.models.description import Description
from diffuse.models.sample_request import make_request

SHAPE = 8, 12, 3
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(40, 200, (4, *SHAPE), np.uint8)
FITTED = {
    "paired": conditions.PairedImage(shape=(8, 12, 1)),
    "map": conditions.ClassMap(shape=(8, 12), ids=(0, 3, 255)),
    "small": conditions.LowResolution(factor=2, shape=SHAPE),
    "known": conditions.KnownPixels(shape=SHAPE),
    "vector": conditions.Vector(mean=(10.0, 0.0), std=(2.0, 0.001)),
    "text": conditions.Text(max_tokens=3, width=5),
}


def model(*names, network=None, classes=("a", "b")):
    network = network or nn.DiT(patch=4, width=8, depth=1, heads=1)
    network = network.clone(num_classes=len(classes), null_class=bool(classes))
    own = tuple(FITTED[name] for name in names)
    sampler = diffusion.Sampler(steps=2)
    described = Description(
        network, diffusion.Process(), SHAPE, classes, sampler=sampler, conditions=own
    )
    shapes, random = (
        jax.eval_shape(described.init_params, jax.random.key(0)),
        np.random.default_rng(0),
    )
    return diffuse.Model(
        described, jax.tree.map(lambda p: random.normal(0, 0.1, p.shape).astype("f"), shapes)
    )


def test_encodings_have_the_expected_values():
    vector = FITTED["vector"].encode({"vectors": np.array([[12, -0.002]])})
    np.testing.assert_allclose(vector, [[1, -2, 1]])
    one_hot = FITTED["map"].encode({"mask": np.array([[[255, 0, 3]]])})
    np.testing.assert_array_equal(one_hot[0, 0], np.eye(3)[[2, 0, 1]])
    floats = conditions.PairedImage(shape=(1, 1, 2), mean=(300.0, 0.0), std=(10.0, 1e-4))
    encoded = floats.encode({"source": np.array([[[[310, 2e-4]]]], np.float32)})
    np.testing.assert_allclose(encoded.ravel(), [1, 2, 1], rtol=1e-6)


def test_nothing_below_a_mask_reaches_the_network():
    mask = np.stack([random_mask(8, 12, RANDOM) for _ in IMAGES])
    first, second = (
        FITTED["known"].encode({"source": np.where(mask[..., None], fill, IMAGES), "mask": mask})
        for fill in (0, 255)
    )
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first[~mask][:, :3], IMAGES[~mask] / 127.5 - 1, atol=1e-6)
    hidden = np.array([random_mask(32, 32, RANDOM) for _ in range(400)])
    assert (
        hidden.any(axis=(1, 2)).all() and 0.15 < hidden.mean() < 0.4 and hidden.mean(0).min() > 0.05
    )


def test_a_small_image_holds_block_means_and_is_enlarged_in_place():
    small = FITTED["small"]
    given = small.from_data({"image": IMAGES}, [])
    assert given["source"][1, 1, 2, 0] == np.rint(IMAGES[1, 2:4, 4:6, 0].mean())
    ramp = np.broadcast_to(np.arange(6)[:, None] * 40 + 20, (1, 4, 6, 3)).astype(np.uint8)
    inner = small.encode({"source": ramp})[0, 3, 4:8, 0]
    np.testing.assert_allclose((inner + 1) * 127.5, np.arange(4, 8) * 20 + 10, atol=1e-3)

    noisy, randoms = dataclasses.replace(small, noise=0.5), [RANDOM] * 4
    added = noisy.disturbed(small.encode(given), randoms) - small.encode(given)
    assert 0.02 < added[..., :3].std() < 0.5 and not added[..., 3].any()


def test_samples_keep_what_their_inputs_fix():
    mask = np.stack([random_mask(8, 12, RANDOM) for _ in IMAGES])
    filled = model("known").sample(source=IMAGES, mask=255 * mask)
    np.testing.assert_array_equal(filled[~mask], IMAGES[~mask])
    assert (filled[mask] != IMAGES[mask]).mean() > 0.9

    small, given = FITTED["small"], {"source": IMAGES[:, ::2, ::2] // 2 + 60}
    imposed = small.impose(IMAGES // 4 + 90, given)
    np.testing.assert_allclose(
        small.from_data({"image": imposed}, [])["source"], given["source"], atol=1
    )


def test_statistics_are_exact_over_several_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(field_statistics, "_BYTES_AT_ONCE", IMAGES[0].nbytes * 3)
    np.save(tmp_path / "images.npy", IMAGES)
    mean, std = field_statistics.FieldSurvey(data.open_dataset(tmp_path / "images.npy")).moments(
        "image"
    )
    np.testing.assert_allclose(
        [mean, std], [IMAGES.mean((0, 1, 2)), IMAGES.std((0, 1, 2))], rtol=1e-6
    )


def surveyed(tmp_path, vectors, columns=()):
    np.savez(tmp_path / "data.npz", images=IMAGES, vectors=np.float32(vectors))
    opened = data.open_dataset(tmp_path / "data.npz", extra_fields=["vector"])
    return field_statistics.FieldSurvey(opened, columns)


def test_a_vectors_names_are_stored_and_a_later_data_set_is_matched_to_them(tmp_path):
    vectors = np.array([[1, 10], [2, 20], [3, 30], [4, 40]])
    fitted = conditions.Vector().for_data(surveyed(tmp_path, vectors, ("mass", "spin")))
    base = serialising.build(serialising.describe(fitted))
    assert base.columns == ("mass", "spin") and base.mean == (2.5, 25)
    tuned = base.for_data(surveyed(tmp_path, vectors[:, ::-1], ("spin", "mass")))
    np.testing.assert_array_equal(
        tuned.from_data({"vector": vectors[:, ::-1]}, [])["vectors"], vectors
    )
    with pytest.raises(diffuse.UserError, match="lack 'spin'"):
        base.for_data(surveyed(tmp_path, vectors, ("mass", "size")))

    described = dataclasses.replace(model("vector").description, conditions=(base,))
    table = np.rec.fromarrays([vectors[:, 1], vectors[:, 0]], names="spin,mass")
    for given in table, {"other": 0, "spin": vectors[:, 1], "mass": vectors[:, 0]}:
        np.testing.assert_array_equal(
            make_request(described, None, {"vectors": given}).inputs["vectors"], vectors
        )


def test_what_never_varied_takes_no_other_value_until_it_is_trained_on_one(tmp_path):
    vector = conditions.Vector().for_data(surveyed(tmp_path, [[n, 0.3, 0] for n in range(4)]))
    given = vector.parse("vectors", np.array([[1.5, 0.3, 0]]))
    held_out = np.array([[1.5, 0.31, 2]])
    for vectors in given, held_out:
        np.testing.assert_array_equal(vector.encode({"vectors": vectors}), [[0, 0, 0, 1]])
    with pytest.raises(diffuse.UserError, match=r"number 1, .* constant .* Give it as 0\.3,"):
        vector.parse("vectors", held_out)
    tuned = vector.for_data(surveyed(tmp_path, [[9, n, 0] for n in (0, 0, 2, 2)]))
    assert (tuned.mean, tuned.std) == ((1.5, 1, 0), (vector.std[0], 1, vector.std[2]))

    scale = {"mean": (0.0, 1.0, 7.0), "std": (1.0, 1.0, 7e-6)}
    plain = model()
    fields = diffuse.Model(
        dataclasses.replace(plain.description, codec=diffusion.Standardised(**scale)), plain.params
    )
    assert (fields.to_images(np.ones((1, *SHAPE), "f")) == [1, 2, 7]).all()
    source = conditions.PairedImage(shape=SHAPE, **scale)
    for check in fields.encode, lambda x: source.parse("source", x):
        check(np.full((1, *SHAPE), 7.0))
        with pytest.raises(diffuse.UserError, match="constant in training"):
            check(np.full((1, *SHAPE), 7.1))


def test_each_condition_is_dropped_at_its_own_rate_and_often_with_the_others():
    count = 20_000
    labels = {
        "label": np.zeros(count, np.int32),
        "vector": np.ones((count, 2)),
        "kept": np.ones((count, 1)),
    }
    nulls = {"label": 7, "vector": np.zeros(2), "kept": np.zeros(1)}
    batch = diffusion.Batch(
        np.zeros((count, 1)), labels, nulls, dropout={"vector": 0.3, "kept": 0.0}
    )
    left = diffusion.drop_labels(batch, 0.1, jax.random.key(0))
    no_class, no_vector = left["label"] == 7, left["vector"].sum(axis=1) == 0
    found = no_class.mean(), no_vector.mean(), (no_class & no_vector).mean()
    np.testing.assert_allclose(found, [0.1, 0.3, (0.1 + 0.03) / 2], atol=0.01)
    assert left["kept"].all()


@pytest.mark.parametrize("network", [None, nn.UNet(4, (1,), 1, ())], ids=["dit", "unet"])
def test_guidance_acts_on_the_conditions_that_are_named(network):
    both, x = model("map", "vector", network=network), RANDOM.normal(size=(1, *SHAPE)).astype("f")
    described, t = both.description, np.full(1, 0.5, "f")
    full = {"label": np.array([1]), "vector": np.ones((1, 3), "f")}
    full["mask"] = FITTED["map"].encode({"mask": np.full((1, 8, 12), 3)})
    blank = {"label": np.array([2]), "vector": 0 * full["vector"], "mask": 0 * full["mask"]}

    def predicted(labels, scale=1.0, on=None):
        guidance = diffusion.Guidance(scale, on=on)
        sampler = diffusion.Sampler(guidance=guidance)
        return inference.predict_data(described, sampler, both.params, x, t, labels)

    strong = predicted(full)
    for on in (("mask",), ("label", "vector"), None):
        weak = predicted(full | {name: blank[name] for name in on or blank})
        assert np.abs(strong - weak).max() > 1e-6
        np.testing.assert_allclose(
            predicted(full, 3.0, on) - strong, 2 * (strong - weak), atol=1e-6
        )
    given = {"mask": np.full((8, 12), 3), "vectors": [12, 0.001]}
    np.testing.assert_allclose(both.denoise(x, 0.5, "b", **given), strong, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "inputs", "message"),
    [
        (["paired"], {}, r"needs `source`. It takes `source` of shape 8×12×1"),
        (["vector"], {"vectors": [1, 2], "source": IMAGES}, "no use for `source`"),
        ([], {"vectors": [1]}, "It takes `labels` from 2 classes"),
        (["vector"], {"vectors": [1, 2, 3]}, r"has shape \(3,\).* of shape 2 "),
        (["vector"], {"vectors": [1, np.nan]}, "holds NaN"),
        (["vector"], {"vectors": [1, np.inf]}, "finite"),
        (["small"], {"source": IMAGES}, "of shape 4×6×3"),
        (["known"], {"source": IMAGES / 255, "mask": np.ones((8, 12))}, "trained on bytes"),
        (["map"], {"mask": np.ones((8, 12), int)}, "value 1, .* classes are 0, 3, 255"),
        (["vector"], {"vectors": [1, 2], "guidance": 2, "guidance_on": "vectr"}, "mean 'vector'"),
    ],
)
def test_a_missing_surplus_or_misshapen_input_is_told_what_the_model_takes(names, inputs, message):
    with pytest.raises(diffuse.UserError, match=message):
        model(*names).sample(**inputs)


def test_a_model_stores_its_conditions():
    record = model("map", "vector").description.to_json()
    assert serialising.build(record["conditions"]) == (FITTED["map"], FITTED["vector"])


@dataclasses.dataclass(frozen=True)
class Halving(diffusion.Pixels):
    def latent_shape(self, image_shape):
        return image_shape[0] // 2, image_shape[1] // 2, 4


METHODS = {
    "denoising": (diffusion.Denoising(), diffusion.Process(), {}, "heun"),
    "hybrid": (
        diffusion.Hybrid(),
        diffusion.Process(diffusion.DiscretePath(), diffusion.Noise()),
        {"learn_variance": True},
        "ddpm",
    ),
    "meanflow": (
        diffusion.MeanFlow(kappa=0.3),
        diffusion.Process(),
        {"few_step": True},
        "flow_map",
    ),
    "aligned": (
        diffusion.Aligned(block=1, projector_width=4),
        diffusion.Process(),
        {"head_depth": 1, "head_width": 8, "head_heads": 1},
        "churn",
    ),
    "unet": (diffusion.Denoising(), diffusion.Process(), None, "dpmpp_2m_sde"),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("names", "classes", "codec"),
    [
        (["paired", "map", "vector", "text"], ("a", "b"), diffusion.Pixels()),
        (["known", "text"], (), Halving()),
    ],
    ids=["pixels", "latents"],
)
def test_every_objective_and_network_takes_the_conditions(method, names, classes, codec):
    objective, process, options, solver = METHODS[method]
    network = (
        nn.UNet(4, (1,), 1, ()) if options is None else nn.DiT(width=8, depth=1, heads=1, **options)
    )
    network = network.clone(num_classes=len(classes), null_class=bool(classes))
    sampler = diffusion.Sampler(solver, 2, guidance=diffusion.Guidance(2.0))
    own = tuple(FITTED[name] for name in names)
    task = tasks.Generation(
        network, process, objective, sampler, SHAPE, classes, codec, conditions=own
    )
    task.check()

    blank = task.description.blank_labels()
    batch = {f"condition_{name}": np.repeat(value, 3, axis=0) for name, value in blank.items()}
    batch |= {"latent": np.zeros((3, *task.description.shape), "f"), "label": np.zeros(3, np.int32)}
    batch |= {"features": np.zeros((3, 2, 2, 5), "f")}
    output, variables = jax.eval_shape(task.init_with_output, jax.random.key(0), batch)
    first = variables["params"]["net"]["stem" if options is None else "patches"]["kernel"]
    # Pixels join 3 + 2 + 3 channels. Latents join 4, and 4 for each of a block's 4 pixels.
    channels = 8 if codec == diffusion.Pixels() else 20
    assert first.shape[-2] == channels * (1 if options is None else 4) and output["loss"].shape == (
        3,
    )
