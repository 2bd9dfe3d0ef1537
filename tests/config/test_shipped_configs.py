"""Every shipped config has the common fields, resolves, and traces a step by shape alone."""

import jax
import numpy as np
import pytest
import tiny
from kauldron import konfig

import diffuse
from diffuse.config.config_files import shipped_names
from diffuse.models import export
from diffuse.runs import metrics

COMMON = {"data", "image_size", "batch_size", "learning_rate", "checkpoint_every"}
GENERATIVE = {"eval_samples", "features", "guidance", "solver", "sample_steps"}
FULL_SIZE = ["dit", "sit", "repa", "meanflow", "lightningdit:XL/2", "rae", "rae_decoder"]
FULL_SIZE += ["imf", "internal_guidance", "jit"]
SMALL = ["ddpm", "sit:vp,noise", "edm", "meanflow", "lightningdit", "ddt:paper", "repa"]
SMALL += ["imf", "internal_guidance", "jit", "photos"]


@pytest.mark.parametrize("name", [n for n in shipped_names("configs") if not n.endswith("base")])
def test_the_common_fields_are_there(name):
    cfg = diffuse.load_config(name)
    wanted = COMMON | GENERATIVE if "fid" in cfg.evals else COMMON
    assert wanted <= set(cfg.aux)
    assert cfg.num_train_steps > 0 and cfg.seed >= 0


@pytest.mark.parametrize(
    "name", [f"imagenet/{name}" for name in FULL_SIZE] + ["cifar10/edm", "cc12m/minit2i"]
)
def test_a_full_size_recipe_traces_a_step(name, tmp_path):
    cfg = diffuse.load_config(name)
    side = cfg.aux.image_size
    overrides = {"aux.data": f"synthetic:{side}x{side}x3:10", "workdir": str(tmp_path)}
    # Blocks repeat, so a few show that all fit. Some recipes read or join a later one.
    if name != "cifar10/edm":
        depths = {"repa": 8, "internal_guidance": 8, "jit": 5, "imf": 4}
        overrides["model.network.depth"] = depths.get(name.removeprefix("imagenet/"), 1)
    else:
        overrides["model.network.blocks_per_level"] = 1
    trainer = konfig.resolve(diffuse.load_config(name, overrides))
    trainer.check()
    state, _ = trainer.trace_step().out_info
    assert state.step.shape == ()


@pytest.mark.parametrize("name", SMALL)
def test_a_small_method_trains_and_samples_unlabelled_oblong_images(name, tmp_path):
    overrides = {"aux.data": "synthetic:8x12x2:0", "aux.image_size": (8, 12), "num_train_steps": 2}
    overrides |= {"evals.samples.every": None}
    if name == "ddt:paper":
        overrides |= {"model.network.head_width": 24}
    if name == "repa":
        overrides |= {"model.objective.block": 1}
    trainer = tiny.trainer(tmp_path, overrides, name)
    # The smoke test puts a stand-in where REPA's teacher would be downloaded.
    (trainer.smoke_test(str(tmp_path)) if name == "repa" else trainer).train()
    first = metrics.read(tmp_path)[0]
    assert first["grad_norm"] > 0 and first["loss"] > 0
    images = diffuse.load(tmp_path).sample(2)
    # A new network says 0. As a velocity that leaves the noise, and as an image it is plain grey.
    assert images.shape == (2, 8, 12, 2) and images.std() > (1 if name in ("imf", "jit") else 10)


def test_no_codec_means_pixels():
    overrides = {"aux.data": "synthetic:32x32x3:2", "aux.image_size": 32, "aux.codec": None}
    trainer = konfig.resolve(diffuse.load_config("imagenet/sit", overrides))
    assert trainer.model.description.shape == (32, 32, 3)


@pytest.mark.parametrize(
    ("recipe", "interval", "internal_guidance"),
    [("dit", (0.0, 0.7), 1.3), ("edm", None, 1.0)],
    ids=["with an early head", "without, on another path"],
)
def test_finetune_fits_its_recipe_to_the_base(recipe, interval, internal_guidance, tmp_path, capfd):
    task = tiny.trainer(tmp_path, config=recipe).model
    params = jax.eval_shape(task.description.init_params, jax.random.key(0))
    params = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.1, leaf.dtype), params)
    export.write(task.trained({"net": params}), tmp_path / "base", {})
    overrides = {"aux.base": str(tmp_path / "base"), "workdir": str(tmp_path / "run")}
    trainer = konfig.resolve(diffuse.load_config("finetune", overrides))
    trainer.check()
    _, logs = trainer.trace_step().out_info
    assert ("auxiliary_mse" in logs.metric_states) == (recipe == "dit")
    assert "early head" not in capfd.readouterr().err

    sampler, process = trainer.model.sampler, trainer.model.process
    assert (sampler.guidance.scale, sampler.guidance.interval) == (2.5, interval)
    assert sampler.internal_guidance.scale == internal_guidance

    def noise_levels(model):
        alpha, sigma = model.process.path.scales(
            model.objective.times(model.process, jax.random.key(0), 100)
        )
        return sigma / alpha

    assert process == task.process
    default = tiny.trainer(tmp_path).model
    np.testing.assert_allclose(noise_levels(trainer.model), noise_levels(default), rtol=0.01)
