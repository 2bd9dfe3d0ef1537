"""`--cfg=lora`, mostly on a user's own network, which compiles quickly."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest
from flax import traverse_util
from kauldron import konfig
from tiny_vae import write_tiny_vae

import diffuse
from diffuse import UserError, conditions, diffusion, nn
from diffuse.cli.main import main
from diffuse.models import export, weight_transfer, weights
from diffuse.models.description import Description
from diffuse.pretrained.vae import StableDiffusionVAE
from diffuse.runs import checkpoints, descriptions, modules
from diffuse.training import finetuning, resuming
from diffuse.utils import files

OWN = """
import flax.linen as nn
from diffuse.diffusion import Output
from diffuse.nn import Conditioning, Traits

class Own(nn.Module):
    num_classes: int = 0
    null_class: bool = False

    @nn.compact
    def __call__(self, x, time, labels, *, train=False):
        joined, classes, vector, _ = Conditioning(8, name="told")(x, labels)
        h = nn.Conv(8, (3, 3))(joined) + time[:, None, None, None]
        if self.num_classes:
            table = nn.Embed(self.num_classes + self.null_class, 8, name="rows")
            h += table(classes)[:, None, None]
        if vector is not None:
            h += vector[:, None, None]
        return Output(nn.Dense(x.shape[-1])(nn.tanh(nn.Dense(8, name="hidden")(h))))

    def traits(self):
        table = "rows", "embedding"
        return Traits(class_table=table, takes_conditions=True, conditioning=("told",))
"""
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4, 4, 1)).astype("f")
TRUST = "--allow_imports"
SAMPLER = diffusion.Sampler("ddim", 3)


def stored(folder, description, code=None):
    shapes = weight_transfer.shapes_of(description)
    params = jax.tree.map(lambda p: RANDOM.normal(0, 0.3, p.shape).astype("f"), shapes)
    export.write(diffuse.Model(description, params), folder, code or {})
    return diffuse.Model(description, params)


def flags(home, run, *more):
    values = {"base": home / "base", "data": home / "data.npz", "rank": 2, "checkpoint_every": 2}
    return [
        *("train", "--cfg=lora:vector", "--cfg.aux.allow_imports", f"--workdir={home / run}"),
        *(f"--cfg.aux.{name}={value}" for name, value in values.items()),
        *("--cfg.num_train_steps=4", "--cfg.microbatches=2", "--cfg.train_ds.hold_out=2"),
        *("--cfg.evals.samples.num_samples=2", "--cfg.evals.samples.every=None", *more),
    ]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An unconditional base, and a run of adapters that adds classes and a vector to it."""
    home, code = tmp_path_factory.mktemp("adapters"), {"own_base.py": OWN.encode()}
    with modules.imported(code):
        network = __import__("own_base").Own()
    stored(
        home / "base", Description(network, diffusion.Process(), (4, 4, 1), sampler=SAMPLER), code
    )
    images = RANDOM.integers(256, size=(12, 8, 8, 1), dtype=np.uint8)
    np.savez(
        home / "data.npz", images=images, labels=np.arange(12) % 2, vectors=np.arange(12.0)[:, None]
    )
    assert main(flags(home, "run", "--cfg.evals.samples.every=4")) == 0
    yield home
    sys.modules.pop("own_base", None)


def load(folder, **options):
    return diffuse.load(folder, allow_imports=True, **options)


def flat(tree):
    return traverse_util.flatten_dict(tree, sep=".")


def trainer_of(config, **aux):
    return konfig.resolve(diffuse.load_config(config, {f"aux.{k}": v for k, v in aux.items()}))


def test_a_run_holds_only_adapters_and_what_is_new(home):
    held = {name: value.shape for name, value in flat(weights.read(home / "run")).items()}
    assert {name: shape for name, shape in held.items() if not name.startswith("told")} == {
        "Conv_0.kernel.lora_down": (3, 3, 1, 2),
        "Conv_0.kernel.lora_up": (2, 8),
        "hidden.kernel.lora_down": (8, 2),
        "hidden.kernel.lora_up": (2, 8),
        "Dense_0.kernel.lora_down": (8, 1),
        "Dense_0.kernel.lora_up": (1, 1),
        "rows.embedding": (3, 8),
    }
    frozen = json.loads((home / "run/run.json").read_text())["frozen"]["base"]
    assert frozen["source"] == str(home / "base") and len(frozen["sha256"]) == 64
    assert (home / "run/modules/own_base.py").exists() and any((home / "run/samples").iterdir())


@pytest.mark.parametrize("config", ["lora:vector", "finetune:vector"])
def test_at_step_0_it_is_its_base(home, config):
    base, data = home / "base", home / "data.npz"
    trainer = trainer_of(config, base=base, data=data, image_size=4, allow_imports=True)
    state = trainer.init_state()
    start = trainer.model.trained(state.params)
    found = start.denoise(X, 0.5, [0, 1], vectors=[[3], [9]])
    np.testing.assert_array_equal(found, load(base).denoise(X, 0.5))
    if config.startswith("lora"):
        assert start.description.sampler == SAMPLER
        assert set(state.collections) == {"averages", "skipped_updates"}
        # Only as an argument can a base of gigabytes be split, and stay out of the program.
        traced = trainer.trace_step()
        assert (3, 3, 1, 8) in [value.shape for value in traced.jaxpr.in_avals]
        assert all(np.size(constant) < 64 for constant in traced.jaxpr.consts)


def test_it_loads_and_exports_merged_and_has_learned_its_new_conditions(home, tmp_path):
    base, model = load(home / "base"), load(home / "run")
    change = model.params["hidden"]["kernel"] - base.params["hidden"]["kernel"]
    factors = weights.read(home / "run")["hidden"]["kernel"]
    np.testing.assert_allclose(change, factors["lora_down"] @ factors["lora_up"], atol=1e-7)
    assert np.abs(change).max() > 1e-4
    np.testing.assert_array_equal(model.params["hidden"]["bias"], base.params["hidden"]["bias"])
    first, *others = (
        model.denoise(X, 0.5, [label], vectors=[value]) for label, value in [(0, 0), (1, 0), (0, 9)]
    )
    assert all(np.abs(other - first).max() > 1e-4 for other in others)

    assert main(["export", str(home / "run"), str(tmp_path / "out"), "--allow_imports"]) == 0
    assert "adapters" not in json.loads((tmp_path / "out/model.json").read_text())
    np.testing.assert_equal(flat(load(tmp_path / "out").params), flat(model.params))


def test_it_resumes_on_a_base_that_has_moved_and_refuses_another(home, tmp_path, capsys):
    place, moved, run = tmp_path / "place", tmp_path / "moved", home / "paused"
    shutil.copytree(home / "base", place)
    assert main(flags(home, "paused", f"--cfg.aux.base={place}", "--stop_at=2")) == 0
    place.rename(moved)
    with pytest.raises(UserError, match=r"cannot be opened(?s:.*)--stop_at=2 --cfg.aux.base=PLACE"):
        load(run)
    assert main(["train", f"--resume={run}", TRUST]) == 2
    assert "If the base model has moved" in capsys.readouterr().err

    base = load(moved)
    stored(place, base.description, export.modules_of(moved, None))
    with pytest.raises(UserError, match="has changed, or is another model"):
        load(run)
    for more in ([], ["--eval_names=samples"]):
        assert main(["train", f"--resume={run}", TRUST, *more]) == 2
        assert "was trained with another base" in capsys.readouterr().err

    assert main(["train", f"--resume={run}", TRUST, "--stop_at=2", f"--cfg.aux.base={moved}"]) == 0
    np.testing.assert_equal(flat(load(run).params), flat(load(home / "run", step=2).params))
    assert main(["train", f"--resume={run}", TRUST]) == 0
    np.testing.assert_equal(flat(load(run).params), flat(load(home / "run").params))
    assert not (run / "earlier").exists()


def test_a_base_that_trained_on_keeps_the_checkpoint_that_adapters_need(home, tmp_path, capsys):
    """The base is itself a run of adapters, whose vector keeps its statistics on other data."""
    first, second = home / "first", home / "second"
    assert main(flags(home, "first", "--stop_at=2")) == 0
    other = dict(np.load(home / "data.npz"))
    np.savez(tmp_path / "other.npz", **other | {"vectors": 5 * other["vectors"]})
    more = "--cfg=lora", f"--cfg.aux.base={first}", f"--cfg.aux.data={tmp_path}/other.npz"
    assert main(flags(home, "second", *more, "--stop_at=1")) == 0
    before = load(second)
    assert before.description.conditions == load(first).description.conditions

    assert main(["train", f"--resume={first}", TRUST, "--cfg.checkpointer.max_to_keep=1"]) == 0
    np.testing.assert_equal(flat(load(second).params), flat(before.params))
    assert main(flags(home, "second", *more)) == 2
    assert "was at step 2, and is now at step 4" in capsys.readouterr().err
    assert main(["train", f"--resume={second}", TRUST, "--stop_at=2"]) == 0
    before = load(second)

    assert main(["export", str(first), str(tmp_path / "then"), "--step=2", "--allow_imports"]) == 0
    record = json.loads((second / "model.json").read_text())
    record["adapters"]["base"]["source"] = str(tmp_path / "then")
    (second / "model.json").write_text(json.dumps(record))
    np.testing.assert_equal(flat(load(second).params), flat(before.params))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cfg.aux.rank=0", "aux.rank to at least 1"),
        ("--cfg.aux.allow_imports=False", "pass --allow_imports"),
        ("--cfg.model.network.widht=3", "The base's Own has no widht"),
        ("--workdir={}/base", "is this run's base"),
    ],
)
def test_bad_settings_are_named(home, flag, message, capsys):
    assert main(flags(home, "bad", flag.format(home), "--dry_run")) == 2
    assert message in capsys.readouterr().err


def test_a_dry_run_counts_the_frozen_weights(home, capsys):
    assert main(flags(home, "dry", "--dry_run")) == 0
    assert f"and {9 * 8 + 8 + 8 * 8 + 8 + 8 + 1} frozen" in capsys.readouterr().out


DISCRETE = diffusion.Process(diffusion.DiscretePath(), diffusion.Noise())
EDM = diffusion.Process(diffusion.EDMPath(), diffusion.Preconditioned(), diffusion.LogNoiseClock())


@pytest.mark.parametrize(
    ("process", "options", "objective", "times"),
    [
        (DISCRETE, {"learn_variance": True}, diffusion.Hybrid, diffusion.DiscreteTimes),
        (DISCRETE, {}, diffusion.Denoising, diffusion.LogNormalNoise),
        (EDM, {}, diffusion.Denoising, diffusion.LogNormalNoise),
        (diffusion.Process(), {"few_step": True}, diffusion.MeanFlow, diffusion.LogitNormalTimes),
    ],
)
def test_the_objective_fits_the_base(process, options, objective, times):
    network = nn.DiT(patch=2, width=8, depth=1, heads=1, **options)
    found = finetuning.objective_for(Description(network, process, (4, 4, 1)))
    assert (type(found), type(found.times)) == (objective, times)


def test_the_balanced_weight_of_predicted_noise_is_one_over_alpha():
    t = np.float32([0.1, 0.5, 1.0])
    expected = np.minimum(1 / DISCRETE.path.scales(t)[0], 50)
    np.testing.assert_allclose(finetuning.BalancedWeight()(DISCRETE, t, t), t * expected, rtol=1e-5)


def test_a_latent_base_gives_its_codec_size_and_conditions(tmp_path):
    codec = StableDiffusionVAE(str(write_tiny_vae(tmp_path / "vae")))
    network = nn.DiT(patch=2, width=8, depth=1, heads=1, num_classes=3, null_class=True)
    small = (conditions.LowResolution(factor=2, shape=(8, 8, 3)),)
    stored(
        tmp_path / "base",
        Description(network, EDM, (8, 8, 3), tuple("abc"), codec, conditions=small),
    )
    np.savez(tmp_path / "grey.npz", images=np.zeros((8, 12, 12, 1), np.uint8))
    chosen = {"base": tmp_path / "base", "data": tmp_path / "grey.npz"}
    trainer = trainer_of("lora", **chosen, sample_steps=7)
    own = trainer.model.description
    assert (own.process, own.image_shape, own.conditions) == (EDM, (8, 8, 3), small)
    assert (own.class_names, own.network.num_classes, own.sampler.steps) == ((), 1, 7)
    assert own.codec.source == str(tmp_path / "base/codec")
    assert trainer.model.to_json()["codec"]["source"] == "./codec"
    assert trainer_of("finetune", **chosen, image_size=8).model.conditions == small


def test_a_text_encoder_may_move_and_may_not_change(tmp_path):
    def config(place):
        text = {"__qualname__": "diffuse.conditions:Text", "encoder": place}
        return {"model": {"conditions": [text]}}

    def described(place, sha256):
        return {"conditions": [{"type": "text", "encoder": place, "sha256": sha256}]}

    then = {"text encoder": {"source": "here", "sha256": "1" * 64}}
    contents = {"format_version": 2, "config": config("here"), "data": None, "frozen": then}
    checkpoint = checkpoints.checkpoint_folder(run := files.absolute(tmp_path), 1)
    files.write_json(checkpoint / checkpoints.CONTENTS, contents)
    checkpoints.write_checksums(checkpoint)
    files.write_json(run / "model.json", described("here", "1"))

    def check(place, digit):
        frozen = {"text encoder": {"source": place, "sha256": digit * 64}}
        cfg, model = konfig.ConfigDict(config(place)), described(place, digit)
        resuming.check_evaluation(run, resuming.Experiment(cfg, None, model, frozen, [], {}))

    check("there", "1")
    assert descriptions.agree(run, described("there", "1"), {})
    assert not descriptions.agree(run, described("here", "2"), {})
    with pytest.raises(UserError, match=r"another text encoder\. here has changed"):
        check("here", "2")
