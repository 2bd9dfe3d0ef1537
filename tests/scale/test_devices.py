"""Simulated devices, FSDP, microbatches, rematerialisation, and the plan of `--dry_run`."""

import contextlib
import functools
import itertools
import json
import re

import flax.linen as linen
import forked
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference_run
import tiny
from jax._src import compiler
from jax.experimental import checkify
from kauldron import kd
from pretended_gpu import for_cuda, pretended_gpu
from reference_run import arguments, losses, state

from diffuse import nn, optim, tasks, training
from diffuse.errors import UserError
from diffuse.nn import mesh
from diffuse.nn.vit_decoder import ViTDecoder
from diffuse.training import cost, step
from diffuse.utils import runtime

WIDTH, BATCH = 256, 512


def test_a_run_that_moves_over_four_two_and_one_devices_equals_one_that_stays_on_one(tmp_path):
    reference = reference_run.folder()
    split = ["--jax_num_cpu_devices=4", "--cfg.fsdp=True", "--cfg.model.network.remat=True"]
    split.append("--cfg.model.network.scan=True")
    for flags in ([*split, "--stop_at=2"], ["--jax_num_cpu_devices=2", "--stop_at=4"]):
        trainer = forked.run(arguments(tmp_path, *flags))
        assert trainer.status == 0, trainer.output
        assert f"{flags[0][-1]} × cpu" in trainer.output
    assert reference_run.launch(tmp_path) == 0

    np.testing.assert_allclose(losses(tmp_path), losses(reference), rtol=0, atol=1e-5)
    found, expected = state(tmp_path, 6), state(reference, 6)
    kernel = "collections.averages.ema.net.final.out.kernel"
    np.testing.assert_allclose(found[kernel], expected[kernel], atol=1e-5)
    assert np.abs(expected[kernel]).max() > 1e-2


class Layers(linen.Module, tasks.Task):
    """Its loss draws no random numbers, so it is the same however the batch is cut."""

    @linen.compact
    def __call__(self, batch):
        x = batch["image"].reshape(-1, WIDTH) / 255
        for _ in range(4):
            x = jnp.tanh(linen.Dense(WIDTH)(x))
        noise = jax.random.uniform(self.make_rng("default"), (len(x),))
        return {"loss": jnp.mean((x - batch["label"][:, None]) ** 2, axis=1), "noise": noise}


def layers(workdir, batch_size=BATCH, **fields):
    return training.Trainer(
        workdir=workdir,
        num_train_steps=3,
        train_ds=training.Images(source="synthetic:16x16x1:3", batch_size=batch_size),
        model=Layers(),
        optimizer=optax.adam(1e-3, eps=1e-3),
        averages={"ema": optim.EMA()},
        log_metrics_every=1,
        **fields,
    )


def use_four_devices(folder):
    jax.config.update("jax_num_cpu_devices", 4)
    with pytest.raises(UserError, match="multiple of the number of devices, 4"):
        layers(folder, batch_size=6).check()
    with pytest.raises(UserError, match="microbatches times the devices, 12"):
        layers(folder, microbatches=3).check()

    last, _ = layers(folder / "four", fsdp=True, microbatches=4).train()
    matrices = [leaf for leaf in jax.tree.leaves(last) if leaf.ndim == 2]
    assert len(matrices) == 16  # Four layers' weights, average and two moments.
    assert all(4 * leaf.addressable_shards[0].data.size == leaf.size for leaf in matrices)

    choices = {"plain": {}, "fsdp": {"fsdp": True}, "parts": {"microbatches": 8}}
    plans = {name: cost.of_a_step(layers(folder, 16 * BATCH, **f)) for name, f in choices.items()}
    (folder / "plans.json").write_text(json.dumps(plans))


@pytest.fixture(scope="module")
def on_four_devices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    process = forked.run(forked.Call(use_four_devices, folder))
    assert process.status == 0, process.output
    return folder


def test_microbatches_with_fsdp_make_the_same_updates_as_one_batch(on_four_devices, tmp_path):
    layers(tmp_path).train()
    np.testing.assert_allclose(losses(on_four_devices / "four"), losses(tmp_path), atol=1e-5)
    found, expected = state(on_four_devices / "four", 3), state(tmp_path, 3)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


def test_no_two_microbatches_share_their_noise_and_rows_keep_their_order(tmp_path):
    trainer = layers(tmp_path, batch_size=8, microbatches=4)
    batches = iter(trainer.train_ds)
    batch, gradients = next(batches), jax.jit(step.gradients, static_argnums=0)
    batches.close()
    first = trainer.init_state()
    first_context, second_context = (
        gradients(trainer.trainstep, each, batch, {})
        for each in (first, first.replace(step=first.step + 1))
    )
    noise = [context.preds["noise"] for context in (first_context, second_context)]
    assert len(np.unique(noise)) == 16
    rngs = {"default": jax.random.key(0)}
    whole = jax.jit(Layers().apply)({"params": first_context.params}, batch, rngs=rngs)
    np.testing.assert_allclose(first_context.preds["loss"], whole["loss"], rtol=1e-5)


def test_a_scan_of_the_pure_update_gives_the_trainers_losses_and_weights(tmp_path):
    trainer = layers(tmp_path)
    with contextlib.closing(trainer.train_ds.batches(0)) as batches:
        stacked = jax.tree.map(lambda *xs: np.stack(xs), *itertools.islice(batches, 3))
    update = functools.partial(step.update, trainer.trainstep, frozen={})
    found, logs = jax.lax.scan(update, trainer.init_state(), stacked)
    expected, _ = trainer.train()
    each = logs.loss_states["loss"]
    np.testing.assert_allclose(each.value / each.count, np.array(losses(tmp_path))[:, 1], 1e-5)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


def test_a_fresh_state_is_donated_only_to_the_step_which_returns_its_types(tmp_path):
    seen = []

    class Watching(kd.ckpts.InitTransform):
        def transform(self, state):
            seen.extend(jax.tree.leaves(state))
            return state

    # This optimiser's state starts as the weights themselves, and must not be their buffers.
    optimizer = optax.contrib.schedule_free(optax.sgd(1e-3), 1e-3)
    trainer = layers(tmp_path, init_transform=Watching()).replace(optimizer=optimizer)
    fresh = trainer.init_state()
    assert seen and not any(array.is_deleted() for array in seen)
    types = jax.tree.map(jax.typeof, fresh)
    with contextlib.closing(trainer.train_ds.batches(0)) as batches:
        after, _ = trainer.trainstep.step(fresh, next(batches))
    assert jax.tree.map(jax.typeof, after) == types
    assert all(array.is_deleted() for array in jax.tree.leaves(fresh.params))


def test_kauldrons_checks_and_summaries_reach_the_step(tmp_path):
    summaries = {"noise": kd.metrics.Norm(tensor="preds.noise", axis=None)}
    checks = checkify.user_checks | checkify.nan_checks
    trainer = layers(tmp_path, train_summaries=summaries, checkify_error_categories=checks)
    batch = {"image": np.zeros((BATCH, 16, 16, 1), np.uint8), "label": np.full(BATCH, np.nan)}
    options = {"return_summaries": True, "checkify_error_categories": checks}
    _, logs = trainer.trainstep.step(trainer.init_state(), batch, **options)
    assert "nan" in logs.error.get()
    assert logs.summary_states["noise"].compute() == pytest.approx((BATCH / 3) ** 0.5, rel=0.1)


def test_the_plan_counts_what_can_be_counted_by_hand(on_four_devices):
    plans = json.loads((on_four_devices / "plans.json").read_text())
    plain, fsdp, parts = (cost.Cost(*values) for values in plans.values())
    # Three products for each layer, less the gradient of the input.
    for plan in (plain, fsdp, parts):
        assert plan.flops == pytest.approx(11 * 2 * 16 * BATCH * WIDTH**2, rel=0.03)
    assert plain.state_bytes == pytest.approx(16 * 4 * WIDTH**2, rel=0.01)
    assert fsdp.state_bytes == pytest.approx(plain.state_bytes / 4, rel=0.02)
    activations = 4 * 4 * (16 * BATCH // 4) * WIDTH
    assert parts.working_bytes < activations < plain.working_bytes


def compare_scanned_blocks_under_fsdp(folder):
    jax.config.update("jax_num_cpu_devices", 8)
    sizes = {"aux.image_size": 32, "aux.batch_size": 64, "aux.data": "synthetic:32x32x1:3"}
    network = {"depth": 2, "width": 64, "heads": 4, "patch": 2, "scan": True}
    fields = sizes | {f"model.network.{name}": value for name, value in network.items()}
    whole, split = (
        tiny.trainer(folder, fields | {"fsdp": fsdp}, "sit").trace_step().lower().compile()
        for fsdp in (False, True)
    )
    held = [program.memory_analysis().temp_size_in_bytes for program in (whole, split)]
    assert held[1] < 1.1 * held[0], held


def test_fsdp_adds_no_working_memory_to_scanned_blocks(tmp_path):
    process = forked.run(forked.Call(compare_scanned_blocks_under_fsdp, tmp_path))
    assert process.status == 0, process.output


def lower_cudnn_for_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    network = nn.DiT(width=16, depth=2, heads=2, dtype="bfloat16", scan=True)
    params = jax.eval_shape(network.init, jax.random.key(0), *IMAGES)
    params = kd.sharding.with_sharding_constraint(params, kd.sharding.REPLICATED)
    encoded = [mesh.over_local_devices(array) for array in IMAGES]
    left_over = [mesh.over_local_devices(array[:3]) for array in IMAGES]
    other = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("other",)), jax.P("other"))
    elsewhere = jax.device_put(IMAGES, other)
    jax.clear_caches()  # They hold the block as it was traced for a CPU.
    with pretended_gpu():
        for inputs, rows in ((encoded, 2), (left_over, 3)):
            assert re.search(
                rf"fmha.* : \(tensor<{rows}x", for_cuda(network.apply, params, *inputs)
            )
        with pytest.raises(Exception, match=r"(?i)mesh"):
            for_cuda(network.apply, params, *elsewhere)


def test_cudnn_takes_the_trainers_weights_with_a_codecs_batch():
    process = forked.run(forked.Call(lower_cudnn_for_four_devices))
    assert process.status == 0, process.output


def check_the_cache(is_deterministic):
    runtime.configure()
    options = compiler.get_compile_options(1, 1)
    folder = options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir
    assert bool(folder) != is_deterministic
    assert jax.config.values["jax_remove_custom_partitioning_ptr_from_cache_key"]


@pytest.mark.parametrize("flags", ["", "--xla_gpu_deterministic_ops=true"])
def test_only_runs_that_may_vary_share_the_kernels_that_timing_chose(flags):
    work = forked.Call(check_the_cache, bool(flags))
    process = forked.run(work, environment={"XLA_FLAGS": flags})
    assert process.status == 0, process.output


def test_the_plan_counts_every_block_of_a_scan(tmp_path):
    def flops(depth, scan):
        network = {"model.network.depth": depth, "model.network.scan": scan}
        return cost.of_a_step(tiny.trainer(tmp_path, network)).flops

    assert flops(3, scan=True) > 1.8 * flops(1, scan=False)


IMAGES = np.zeros((8, 8, 8, 4), np.float32), np.zeros(8, np.float32), np.zeros(8, np.int32)


@pytest.mark.parametrize(
    ("network", "inputs"),
    [
        (nn.DiT(width=16, depth=2, heads=2, patch=1), IMAGES),
        (nn.UNet(width=8, multipliers=(1,), blocks_per_level=1, attention_levels=()), IMAGES),
        (ViTDecoder(width=16, depth=2, heads=2, image_shape=(8, 8, 1)), IMAGES[:1]),
    ],
    ids=["dit", "unet", "decoder"],
)
def test_remat_keeps_the_weights_and_halves_what_the_backward_pass_holds(network, inputs):
    params = jax.eval_shape(network.init, jax.random.key(0), *inputs)

    def held(network):
        backward = jax.eval_shape(
            lambda p: jax.vjp(lambda p: network.apply(p, *inputs), p)[1], params
        )
        return sum(leaf.size for leaf in jax.tree.leaves(backward))

    assert held(network.clone(remat=True)) < held(network) / 2
