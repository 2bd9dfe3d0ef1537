"""The choice of cuDNN's kernel. With no GPU here, JAX's own code lowers it for one."""

import re

import forked
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from attention_cases import assert_exact, both_ways, inputs
from kauldron import kd
from pretended_gpu import cudnn_stand_in, for_cuda, pretended_gpu

from diffuse.nn import attention, mesh
from diffuse.nn.attention import dot_product_attention

QKV = np.random.default_rng(0).normal(size=(3, 2, 6, 3, 8)).astype("f4")
LENGTHS = 4, 2
MASK = np.arange(6) < np.array(LENGTHS)[:, None]


def plain(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("...qhd,...khd->...hqk", q, k) / np.sqrt(8))
    return jnp.einsum("...hqk,...khd->...qhd", weights, v)


def without_padding(q, k, v):
    return jnp.stack([plain(q[i], k[i, :n], v[i, :n]) for i, n in enumerate(LENGTHS)])


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "forward_mode", "flags", "is_fused"),
    [
        ("9.0", "bfloat16", 8, False, "", True),
        ("10.0", "bfloat16", 72, False, "", True),
        ("9.0", "bfloat16", 12, False, "", False),
        ("7.5", "bfloat16", 8, False, "", False),
        ("gfx90a", "bfloat16", 8, False, "", False),
        ("9.0", "float32", 8, False, "", False),
        ("9.0", "bfloat16", 8, True, "", False),
        ("9.0", "bfloat16", 8, False, "--xla_gpu_deterministic_ops=true", False),
    ],
)
def test_the_fused_kernel_is_used_where_it_can_be(
    monkeypatch, capability, dtype, size, forward_mode, flags, is_fused
):
    qkv = jnp.zeros((3, 2, 6, 3, size), dtype)
    monkeypatch.setenv("XLA_FLAGS", flags)
    gradient = jax.grad(lambda qkv: dot_product_attention(*qkv, forward_mode=forward_mode).sum())
    with pretended_gpu(capability):
        program = for_cuda(gradient, qkv)
    assert ("__cudnn$fmhaSoftmax(" in program) == is_fused
    assert ("__cudnn$fmhaSoftmaxBackward(" in program) == is_fused


@pytest.mark.parametrize(
    ("tokens", "keys", "masked"), [(6, 4, False), (7, 7, False), (1, 4, False), (6, 5, True)]
)
def test_padding_lengths_and_chunks_leave_the_values_and_gradients(tokens, keys, masked):
    """The fused kernel's values need a GPU, so XLA's version of the same call stands in."""
    given = inputs(5, tokens, keys, masked=masked)
    with cudnn_stand_in(most_heads=7) as sizes:
        assert_exact(jax.jit(both_ways(dot_product_attention)), given)
    assert sizes == [2, 2, 1]
    assert_exact(jax.jit(both_ways(attention._plain)), given)


@pytest.mark.parametrize(("tokens", "keys", "masked"), [(49, 49, False), (16, 77, True)])
def test_odd_lengths_and_masks_reach_the_fused_kernel_with_no_bias(tokens, keys, masked):
    *arrays, mask = inputs(2, tokens, keys, masked=masked, dtype=jnp.bfloat16)
    stacked = [np.stack([array] * 3) for array in arrays]
    function = both_ways(dot_product_attention)
    with pretended_gpu():
        programs = [
            for_cuda(function, *arrays, mask),
            for_cuda(jax.vmap(function, (0, 0, 0, 0, None)), *stacked, mask),
        ]
    for program in programs:
        assert "__cudnn$fmhaSoftmaxBackward(" in program and "PADDING" in program


def test_a_batch_past_cudnns_limit_is_split():
    q = jax.ShapeDtypeStruct((4096, 4, 16, 8), "bfloat16")
    with pretended_gpu():
        program = for_cuda(dot_product_attention, q, q, q)
    assert re.findall(r"fmhaSoftmax\(.* : \(tensor<(\d+)x", program) == ["4095", "1"]


def attend_on_four_devices(folder):
    jax.config.update("jax_num_cpu_devices", 4)
    by_head = jax.NamedSharding(
        jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), jax.P("a", None, "b")
    )
    layouts = [(8, mesh.by_example(), 2), (3, kd.sharding.REPLICATED, 3), (4, by_head, 1)]
    for batch, sharding, on_a_device in layouts:
        *arrays, mask = inputs(batch, 7, 5, heads=2, masked=True)
        with cudnn_stand_in() as sizes:
            given = *jax.device_put(arrays, sharding), mask
            assert_exact(jax.jit(both_ways(dot_product_attention)), given)
        assert sizes == [on_a_device]

    fields = {"fsdp": True, "aux.image_size": 28, "aux.data": "captioned_shapes", "evals": {}}
    fields |= {"model.network.dtype": "bfloat16", "model.network.patch": 4}
    with pretended_gpu():
        with_no_mesh = inputs(4, 7, 7, dtype=jnp.bfloat16)
        assert "cudnn" not in for_cuda(both_ways(dot_product_attention), *with_no_mesh)
        trainer = tiny.trainer(folder, fields, "text").smoke_test(str(folder))
        step = trainer.trace_step().lower(lowering_platforms=("cuda",)).as_text()
    rows = trainer.train_ds.batch_size // 4
    assert set(re.findall(r"fmhaSoftmaxBackward\(.* : \(tensor<(\d+x\d+)x", step)) >= {f"{rows}x50"}
    assert "CustomSPMDPartitioning" not in step


def test_each_device_gives_the_fused_kernel_its_own_examples(tmp_path):
    """JAX's rule for partitioning it refuses some of the layouts that FSDP leads to."""
    process = forked.run(forked.Call(attend_on_four_devices, tmp_path))
    assert process.status == 0, process.output


def test_masked_keys_change_neither_values_nor_gradients():
    results = []
    for function in (without_padding, lambda *qkv: dot_product_attention(*qkv, mask=MASK)):
        value, pull_back = jax.vjp(function, *QKV)
        results.append([value, *pull_back(QKV[0])])
    np.testing.assert_allclose(*results, atol=2e-5)


def test_a_function_that_was_traced_before_still_follows_forward_mode():
    function = jax.jit(dot_product_attention)
    function(*QKV)
    with attention.in_forward_mode():
        found = jax.jvp(function, tuple(QKV), tuple(QKV[::-1]))
    np.testing.assert_allclose(found, jax.jvp(plain, tuple(QKV), tuple(QKV[::-1])), atol=2e-5)


def test_a_gpu_without_cudnn_gets_the_plain_form():
    qkv, wanted = jnp.asarray(QKV, "bfloat16"), plain(*QKV)
    with pretended_gpu("9.0", has_cudnn=False):
        actual = dot_product_attention(*qkv)
    np.testing.assert_allclose(actual.astype("f4"), wanted, atol=0.04)
