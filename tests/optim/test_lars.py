"""LARS against its formula."""

import jax
import numpy as np

from diffuse import optim


def test_two_updates_at_different_rates():
    rng = np.random.default_rng(0)
    params = {"kernel": rng.normal(size=(3, 2)), "zero": np.zeros((2, 2)), "bias": np.ones(2)}
    optimizer = optim.lars(lambda step: 1.0 + 2 * step, weight_decay=0.1, trust=0.01)
    state, momentum = optimizer.init(params), dict.fromkeys(params, 0)
    for rate in (1, 3):
        grads = {name: rng.normal(size=value.shape) for name, value in params.items()}
        updates, state = jax.jit(optimizer.update)(grads, state, params)
        decayed = grads["kernel"] + 0.1 * params["kernel"]
        grads["kernel"] = (
            decayed * 0.01 * np.linalg.norm(params["kernel"]) / np.linalg.norm(decayed)
        )
        for name in params:
            momentum[name] = 0.9 * momentum[name] + grads[name]
            np.testing.assert_allclose(updates[name], -rate * momentum[name], atol=1e-6)
