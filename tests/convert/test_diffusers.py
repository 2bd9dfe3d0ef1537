"""Pipelines of diffusers come in, give its pictures, and go back."""

import dataclasses
import json
import pathlib
import re
import shutil

import hub_stand_in
import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
import tiny_diffusers
from etils import epath

import diffuse
from diffuse.cli.main import main
from diffuse.convert import diffusers_pipelines
from diffuse.convert.diffusers_pipelines import import_pipeline
from diffuse.diffusion import LinearClock, RespacedGrid
from diffuse.diffusion.solvers import SchedulerDDIM
from diffuse.models.autoencoders import open_codec
from diffuse.models.model import Model
from diffuse.nn import DiT, UNet

RELEASED = "google/ddpm-cifar10-32"
WEIGHTS = "diffusion_pytorch_model.safetensors"
UNUSUAL = {
    "sample_size": [4, 8],
    "in_channels": 1,
    "out_channels": 2,
    "block_out_channels": [8, 12, 12],
    "down_block_types": ["AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
    "up_block_types": ["ResnetUpsampleBlock2D", "AttnUpBlock2D", "UpBlock2D"],
    "downsample_type": "resnet",
    "downsample_padding": 0,
    "attention_head_dim": 4,
    "resnet_time_scale_shift": "scale_shift",
    "mid_block_scale_factor": 1.5,
    "norm_eps": 0.01,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "time_embedding_dim": 6,
    "center_input_sample": True,
}
LABELS = {"0": "tench, Tinca tinca", "1": "crane", "2": "crane"}


@pytest.fixture(scope="module")
def diffusers(torch):
    # PyTorch's threads spin while they wait, which is slow on a busy machine.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield tiny_diffusers.library()
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def saved(torch, diffusers, tmp_path_factory):
    """Each pipeline and its folder, by name."""
    root = tmp_path_factory.mktemp("pipelines")
    learned = {"variance_type": "learned_range"}
    pipelines = {
        "ddpm": tiny_diffusers.ddpm(torch, {"variance_type": "fixed_large"}),
        "unusual": tiny_diffusers.ddpm(torch, learned, **UNUSUAL),
        "classes": tiny_diffusers.ddpm(torch, num_class_embeds=3, attn_norm_num_groups=4),
        "ldm": tiny_diffusers.ldm(torch),
        "dit": tiny_diffusers.dit(torch),
    }
    for name, pipeline in pipelines.items():
        pipeline.set_progress_bar_config(disable=True)
        pipeline.save_pretrained(root / name)
    change(root / "dit/model_index.json", id2label=LABELS)
    return {name: (pipeline, root / name) for name, pipeline in pipelines.items()}


@pytest.fixture(scope="module")
def models(saved):
    return {name: import_pipeline(str(folder)) for name, (_, folder) in saved.items()}


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def nhwc(tensor):
    return tensor.detach().movedim(1, -1).numpy()


def start_noise(torch, model, count):
    """What a pipeline draws first from `seeded`."""
    height, width, channels = model.description.shape
    return nhwc(torch.randn((count, channels, height, width), generator=seeded(torch)))


def seeded(torch):
    return torch.Generator().manual_seed(0)


def changed(model, params=None, **parts):
    return Model(dataclasses.replace(model.description, **parts), params or model.params)


def written(diffusers, model, folder):
    assert diffusers_pipelines.fits(model.description)
    folder.mkdir()
    arguments = diffusers_pipelines.write(model, epath.Path(folder))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    assert type(pipeline).__module__.startswith("diffusers.pipelines.")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, arguments


def test_the_released_model_gives_the_pictures_of_diffusers(
    torch, diffusers, ddpm_cifar10, tmp_path
):
    assert main(["import", RELEASED, f"{tmp_path}/model"]) == 0
    noise = torch.randn((1, 3, 32, 32), generator=seeded(torch))
    np.save(tmp_path / "noise.npy", nhwc(noise))
    flags = (
        f"--noise={tmp_path}/noise.npy",
        f"--out={tmp_path}/x.npy",
        "--solver=ddim",
        "--steps=10",
    )
    assert main(["sample", f"{tmp_path}/model", *flags]) == 0
    peer = diffusers.DDIMPipeline.from_pretrained(ddpm_cifar10)
    expected = peer(1, seeded(torch), num_inference_steps=10, output_type="np").images * 2 - 1
    assert expected.std() > 0.1
    np.testing.assert_allclose(np.load(tmp_path / "x.npy"), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["unusual", "classes"])
def test_a_unet_equals_that_of_diffusers(torch, saved, models, name):
    model, time, labels = models[name], np.float32([3, 870]), np.array([2, 0])
    x = start_noise(torch, model, 2)
    output = jax.jit(model.description.network.apply)({"params": model.params}, x, time, labels)
    found = np.concatenate([part for part in output[:2] if part is not None], axis=-1)
    classes = torch.tensor(labels) if model.class_names else None
    inputs = torch.tensor(x).movedim(-1, 1), torch.tensor(time), classes
    expected = nhwc(saved[name][0].unet(*inputs).sample)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("ldm", {}, {"batch_size": 2}),
        ("dit", {"labels": ["tench", "crane (2)"]}, {"class_labels": [0, 2]}),
    ],
)
def test_a_latent_pipeline_keeps_its_pictures_without_its_folder(
    torch, saved, tmp_path, name, ours, theirs
):
    pipeline, folder = saved[name]
    pipeline.save_pretrained(tmp_path / "in", max_shard_size="8KB")
    shutil.copy(folder / "model_index.json", tmp_path / "in")
    assert main(["import", f"{tmp_path}/in", f"{tmp_path}/out"]) == 0
    shutil.rmtree(tmp_path / "in")
    model = diffuse.load(tmp_path / "out")
    found = model.sample(noise=start_noise(torch, model, 2), steps=3, **ours)
    call = {"generator": seeded(torch), "num_inference_steps": 3, "output_type": "np"}
    expected = 255 * pipeline(**theirs, **call).images
    assert expected.std() > 10
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.55)


def test_a_quantised_autoencoder_encodes_as_diffusers_does(torch, saved):
    pipeline, folder = saved["ldm"]
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    latents, std = open_codec(str(folder)).encode(images)
    expected = pipeline.vqvae.encode(torch.tensor(images / 127.5 - 1).float().movedim(-1, 1))
    assert std is None
    np.testing.assert_allclose(latents, nhwc(expected.latents), rtol=0, atol=1e-4)


def test_a_dit_as_first_released_shares_one_embedder(torch, diffusers, tmp_path):
    pipeline = tiny_diffusers.dit(torch)
    first, second = (block.norm1.emb for block in pipeline.transformer.transformer_blocks)
    second.load_state_dict(first.state_dict())
    pipeline.save_pretrained(tmp_path / "in")
    change(tmp_path / "in/model_index.json", transformer=["diffusers", "Transformer2DModel"])
    old = {"cross_attention_dim": None, "use_linear_projection": False}
    change(tmp_path / "in/transformer/config.json", _class_name="Transformer2DModel", **old)
    model = import_pipeline(f"{tmp_path}/in")
    assert "time_1" not in model.params and model.params["label"]["embedding"].shape == (1001, 8)
    back, _ = written(diffusers, model, tmp_path / "back")
    torch.testing.assert_close(back.transformer.state_dict(), pipeline.transformer.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"safe_serialization": False},
        {"safe_serialization": False, "max_shard_size": "20KB"},
        {"variant": "fp16"},
        {"variant": "fp16", "max_shard_size": "10KB"},
    ],
    ids=str,
)
def test_every_kind_of_weight_file_is_read(torch, saved, models, tmp_path, options):
    pipeline = tiny_diffusers.ddpm(torch)
    dtype = np.float16 if "variant" in options else np.float32
    if "variant" in options:
        pipeline.unet.half()
    pipeline.save_pretrained(tmp_path, **options)
    expected = jax.tree.map(lambda x: x.astype(dtype), models["ddpm"].params)
    jax.tree.map(np.testing.assert_array_equal, import_pipeline(str(tmp_path)).params, expected)


def test_a_flat_folder_with_old_attention_names_is_read(saved, models, tmp_path):
    for path in saved["ddpm"][1].rglob("*.*"):
        shutil.copy(path, tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / WEIGHTS)
    for a, b in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(a, b): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, tmp_path / WEIGHTS)
    found = import_pipeline(str(tmp_path))
    assert found.description == models["ddpm"].description
    jax.tree.map(np.testing.assert_array_equal, found.params, models["ddpm"].params)


@pytest.mark.parametrize(
    ("name", "file", "values", "message"),
    [
        ("ddpm", "model_index.json", {"_class_name": "FluxPipeline"}, "FluxPipeline"),
        ("ddpm", "model_index.json", {"scheduler": ["diffusers", "PNDMScheduler"]}, "PNDM"),
        ("ddpm", "model_index.json", {"unet": ["my_code", "UNet2DModel"]}, "my_code"),
        ("ddpm", "model_index.json", {"mel": ["diffusers", "Mel"]}, "sets mel"),
        ("ddpm", "unet/config.json", {"act_fn": "mish"}, 'act_fn to "mish"'),
        ("ddpm", "unet/config.json", {"time_embedding_type": "fourier"}, "time_embedding_type"),
        ("ddpm", "unet/config.json", {"class_embed_type": "identity"}, "class_embed_type"),
        ("ddpm", "unet/config.json", {"up_block_types": ["SkipUpBlock2D"] * 2}, "SkipUpBlock2D"),
        ("ddpm", "unet/config.json", {"in_channels": 6}, "out_channels to 3"),
        ("ddpm", "unet/config.json", {"sample_size": None}, "sample_size"),
        ("ddpm", "unet/config.json", {"layers_per_block": "2"}, "layers_per_block"),
        ("ddpm", "unet/config.json", {"invented": 1, "_diffusers_version": "1.2"}, "sets invented"),
        ("ddpm", "unet/config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("ddpm", "scheduler/scheduler_config.json", {"predict_epsilon": False}, "predict_epsilon"),
        ("ddpm", "scheduler/scheduler_config.json", {"rescale_betas_zero_snr": True}, "no signal"),
        (
            "ddpm",
            "scheduler/scheduler_config.json",
            {"trained_betas": [0.01] * 999 + [1]},
            "no sig",
        ),
        ("ddpm", "unet/config.json", {"layers_per_block": 2}, "lacks down_blocks.0.resnets.1"),
        ("ddpm", "unet/config.json", {"add_attention": False}, "also has mid_block.attentions"),
        ("ddpm", "unet/config.json", {"attention_head_dim": 5}, "size 5 do not divide"),
        ("ddpm", "scheduler/scheduler_config.json", {"thresholding": True}, "thresholding"),
        ("ddpm", "scheduler/scheduler_config.json", {"trained_betas": [0.1]}, "trained_betas"),
        ("ddpm", "scheduler/scheduler_config.json", {"variance_type": "learned_range"}, "learned"),
        ("ldm", "vqvae/config.json", {"norm_type": "spatial"}, "norm_type"),
        ("ldm", "vqvae/config.json", {"vq_embed_dim": 3}, "3 latent channels"),
        ("dit", "vae/config.json", {"shift_factor": 0.1}, "shift_factor"),
        ("dit", "transformer/config.json", {"activation_fn": "geglu"}, "activation_fn"),
        ("dit", "model_index.json", {"id2label": {"cat": "0"}}, "id2label"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(
    saved, tmp_path, capsys, name, file, values, message
):
    change(shutil.copytree(saved[name][1], tmp_path / "in") / file, **values)
    assert main(["import", f"{tmp_path}/in", f"{tmp_path}/out"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def assert_samples_as(torch, pipeline, model, **labels):
    """Compares three steps from the same noise, for a pipeline that adds none."""
    pipeline.set_progress_bar_config(disable=True)
    call = {"generator": seeded(torch), "num_inference_steps": 3, "output_type": "np"}
    expected = 255 * pipeline(**labels, **call).images
    given = {"labels": labels["class_labels"]} if labels else {}
    found = model.sample(noise=start_noise(torch, model, 1), steps=3, **given)
    assert expected.std() > 10
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.55)


def test_keys_that_diffusers_ignores_change_nothing(diffusers, saved, models, tmp_path):
    pipeline, folder = saved["ddpm"]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    average = diffusers.EMAModel(
        pipeline.unet.parameters(), model_cls=type(pipeline.unet), model_config=pipeline.unet.config
    )
    average.save_pretrained(tmp_path / "unet")
    change(tmp_path / "unet/config.json", _diffusers_version="1.2")
    change(
        tmp_path / "model_index.json", safety_checker=[None, None], requires_safety_checker=False
    )
    earlier = {"solver_order": 2, "use_karras_sigmas": True, "lambda_min_clipped": -np.inf}
    unread = {"thresholding": True, "_use_default_values": ["thresholding"]}
    change(tmp_path / "scheduler/scheduler_config.json", **earlier, **unread)
    assert import_pipeline(str(tmp_path)).description == models["ddpm"].description
    change(tmp_path / "unet/config.json", _diffusers_version="0.21.0.dev0", epoch=3)
    assert import_pipeline(str(tmp_path)).description == models["ddpm"].description


@pytest.mark.parametrize(
    "scheduler", ["DPMSolverMultistepScheduler", "EulerDiscreteScheduler", "PNDMScheduler"]
)
def test_the_docs_recipe_for_another_scheduler_works(
    torch, diffusers, saved, tmp_path, monkeypatch, scheduler
):
    monkeypatch.chdir(tmp_path)
    original = saved["dit"][0]
    other = getattr(diffusers, scheduler)(prediction_type="v_prediction")
    diffusers.DiTPipeline(original.transformer, original.vae, other).save_pretrained("my_pipeline")
    page = (pathlib.Path(__file__).parents[2] / "docs/diffusers.md").read_text()
    (recipe,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(recipe, {})
    model = import_pipeline("with_ddim")
    assert model.description.sampler.solver.clip is None
    pipeline = diffusers.DiffusionPipeline.from_pretrained("with_ddim")
    assert_samples_as(torch, pipeline, model, class_labels=[2])
    if scheduler.startswith("DPM"):
        noise = start_noise(torch, model, 1)
        found, exact = (
            model.sample(noise=noise, solver=s, steps=200) for s in ("dpmpp_2m", "heun")
        )
        np.testing.assert_allclose(found, exact.astype(int), atol=3)


@pytest.mark.parametrize(
    "options",
    [{"prediction_type": "v_prediction", "timestep_spacing": "trailing"}, {"clip_sample": True}],
    ids=str,
)
def test_a_chain_that_ends_with_no_signal_is_read_where_it_works(
    torch, diffusers, saved, tmp_path, options
):
    scheduler = diffusers.DDIMScheduler(rescale_betas_zero_snr=True, **options)
    pipeline = diffusers.DDIMPipeline(saved["ddpm"][0].unet, scheduler)
    pipeline.save_pretrained(tmp_path)
    assert_samples_as(torch, pipeline, import_pipeline(str(tmp_path)))


def test_the_reported_pipelines(shared, tmp_path, capsys):
    for case, status in {"diffusers-ema-keys": 0, "zero-snr-epsilon": 2}.items():
        source = shared / "inputs" / case / "input/pipeline"
        assert main(["import", str(source), str(tmp_path / case)]) == status
    assert "rescale_betas_zero_snr" in capsys.readouterr().err


def without_scale(folder, copy, part):
    config = shutil.copytree(folder, copy) / part / "config.json"
    kept = {k: v for k, v in json.loads(config.read_text()).items() if k != "scaling_factor"}
    config.write_text(json.dumps(kept))
    return str(copy)


def test_an_unstated_scale_is_a_dits_usual_one_and_else_must_be_given(
    torch, diffusers, saved, tmp_path, capsys
):
    dit = import_pipeline(without_scale(saved["dit"][1], tmp_path / "dit", "vae"))
    np.testing.assert_allclose(dit.description.codec.normalise(np.ones(4)), 0.18215)
    command = [
        "import",
        without_scale(saved["ldm"][1], tmp_path / "ldm", "vqvae"),
        f"{tmp_path}/out",
    ]
    assert main(command) == 2 and "--scaling_factor=1" in capsys.readouterr().err
    assert main([*command, "--scaling_factor=0.7"]) == 0
    model = diffuse.load(tmp_path / "out")
    assert_samples_as(torch, saved["ldm"][0], model)
    assert written(diffusers, model, tmp_path / "back")[0].vqvae.config.scaling_factor == 0.7


def test_a_pipeline_on_the_hub_is_completed_and_its_autoencoder_pinned(
    saved, models, tmp_path, monkeypatch, capsys
):
    with hub_stand_in.as_the_hub(tmp_path, monkeypatch) as hub:
        shutil.copytree(saved["ldm"][1], hub.root / "owner/ldm")
        for name in ("model_index.json", "unet/config.json"):
            huggingface_hub.hf_hub_download("owner/ldm", name)
        found = import_pipeline("owner/ldm")
        hub.requests.clear()
        assert import_pipeline("owner/ldm").description == found.description and not hub.requests
        monkeypatch.chdir(tmp_path)
        assert main(["import", "owner/ldm", "owner/ldm"]) == 2
        assert "would hide" in capsys.readouterr().err
    jax.tree.map(np.testing.assert_array_equal, found.params, models["ldm"].params)
    pin = found.description.codec.sha256, found.description.codec.revision
    assert pin == (models["ldm"].description.codec.sha256, hub.commit("owner/ldm"))


def test_a_part_of_a_pipeline_or_a_checkpoints_flag_is_refused(saved, tmp_path, capsys):
    folder = saved["ddpm"][1]
    assert main(["import", f"{folder}/unet", f"{tmp_path}/out"]) == 2
    assert "a whole diffusers pipeline" in capsys.readouterr().err
    assert main(["import", str(folder), f"{tmp_path}/out", "--num_heads=2"]) == 2
    assert "leave out --num_heads" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["ddpm", "unusual", "ldm", "dit"])
def test_an_import_goes_back_as_it_came(torch, diffusers, saved, models, tmp_path, name):
    original, (back, arguments) = saved[name][0], written(diffusers, models[name], tmp_path / "out")
    assert type(back) is type(original)
    arguments |= {"num_inference_steps": 3, "output_type": "np"}
    found, expected = (p(generator=seeded(torch), **arguments).images for p in (back, original))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    assert import_pipeline(f"{tmp_path}/out").class_names == models[name].class_names


def test_a_dit_with_new_classes_has_its_null_class_where_the_pipeline_looks(
    torch, diffusers, saved, models, tmp_path
):
    model = models["dit"]
    params = {**model.params, "label": {"embedding": model.params["label"]["embedding"][[7, 1000]]}}
    network = model.description.network.clone(num_classes=1)
    tuned = changed(model, params, network=network, class_names=("rose",))
    back, _ = written(diffusers, tuned, tmp_path / "out")
    found, expected = (
        pipeline(labels, 4.0, seeded(torch), 2, "np").images
        for pipeline, labels in [(back, back.get_label_ids(["rose"])), (saved["dit"][0], [7])]
    )
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_a_unet_that_lost_its_classes_goes_back(torch, diffusers, saved, models, tmp_path):
    model = models["classes"]
    tuned = changed(model, class_names=(), sampler=model.sampler(solver="ddim"))
    back, _ = written(diffusers, tuned, tmp_path / "out")
    assert type(back) is diffusers.DDIMPipeline
    x = torch.randn((1, 3, 4, 4), generator=seeded(torch))
    expected = saved["classes"][0].unet(x, 5, torch.tensor([0])).sample
    torch.testing.assert_close(back.unet(x, 5).sample, expected)


def test_a_change_that_no_stock_pipeline_can_follow_is_noticed(models):
    pixel, learned, latent = models["ddpm"], models["unusual"], models["dit"]
    process, sampler = pixel.description.process, pixel.description.sampler
    for model, cause in [
        (models["classes"], "3 classes"),
        (changed(pixel, network=UNet()), "differs in design"),
        (changed(latent, network=latent.description.network.clone(rope=True)), "differs in rope"),
        (changed(latent, network=DiT()), "time_period"),
        (changed(latent, codec=pixel.description.codec), "codec is Pixels"),
        (changed(pixel, process=dataclasses.replace(process, clock=LinearClock())), "number of"),
        (changed(pixel, sampler=dataclasses.replace(sampler, grid=RespacedGrid())), "RespacedGrid"),
        (changed(pixel, sampler=pixel.sampler(solver="heun")), "solver is Heun"),
        (changed(pixel, sampler=dataclasses.replace(sampler, clip=True)), "sampler.clip"),
        (changed(pixel, sampler=pixel.sampler(solver=SchedulerDDIM(whole_stride=True))), "stride"),
        (changed(learned, sampler=learned.sampler(solver="ddim")), "learned variance"),
        (changed(latent, sampler=latent.sampler(guidance_channels=3)), "limited"),
        (changed(latent, image_shape=(8, 16, 3)), "not square"),
    ]:
        assert not diffusers_pipelines.fits(model.description), cause
    assert all(diffusers_pipelines.fits(model.description) for model in (pixel, learned, latent))
