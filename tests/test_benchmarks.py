"""The parts of the benchmarks that decide what their figures mean."""

import importlib

import jax
import numpy as np
import pytest
from tiny import ROOT

from diffuse.nn import DiT


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_the_peer_is_the_same_network_and_its_products_are_counted(torch, benchmark_module):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    shape = benchmark_module("workloads").Shape(32, 3, 4, 32, 2, 2, 2)
    ours = DiT(patch=4, width=32, depth=2, heads=2, num_classes=10, null_class=True)
    random = np.random.default_rng(0)
    given = random.normal(size=(2, 32, 32, 3)).astype("f4"), np.float32([0.2, 0.9]), np.arange(2)
    shapes = jax.eval_shape(ours.init, jax.random.key(0), *given)["params"]
    params = jax.tree.map(lambda s: random.normal(0, 0.1, s.shape).astype("f4"), shapes)

    layers = {"time.0": params["time"]["first"], "time.2": params["time"]["second"]}
    layers |= {"patches": params["patches"], **params["final"]}
    for index in range(2):
        block = params[f"block_{index}"]
        parts = {"modulation": block["modulation"], **block["attention"], **block["mlp"]}
        layers |= {f"blocks.{index}.{name}": layer for name, layer in parts.items()}
    weights = {"label.weight": params["label"]["embedding"]}
    for name, layer in layers.items():
        weights |= {f"{name}.weight": layer["kernel"].T, f"{name}.bias": layer["bias"]}
    peer = benchmark_module("torch_side").DiT(shape)
    peer.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        actual = peer(*map(torch.tensor, given))
    wanted = jax.jit(ours.apply)({"params": params}, *given).prediction
    np.testing.assert_allclose(actual, wanted, atol=1e-4)
    assert shape.operations("train") == pytest.approx(3 * counter.get_total_flops(), rel=0.01)


def test_the_time_to_a_distance_is_read_between_points_and_never_beyond(benchmark_module):
    module = benchmark_module("time_to_quality")
    curve = [module.Point(seconds, 0, 1000 / seconds**0.5, 0) for seconds in (4, 100, 400)]
    assert module.reached(curve, 200) == pytest.approx(25)
    assert module.reached(curve, 900) == 4
    assert module.reached(curve, 49) is None
    assert "at least 225.0 times" in module.verdict(curve, module.Point(900, 0, 900, 0))
