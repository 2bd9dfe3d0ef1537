"""An imported scheduler takes the steps that it takes in diffusers."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
import tiny_diffusers

from diffuse.convert import diffusers_scheduler
from diffuse.convert.diffusers_config import Config
from diffuse.diffusion import Output, sample
from diffuse.diffusion.guidance import NetworkDenoiser
from diffuse.errors import UserError
from diffuse.models import serialising

STEPS = 7
BETAS = np.geomspace(1e-3, 0.2, 40).tolist()


def imported(options, solver="ddim"):
    return diffusers_scheduler.read(Config(options, "config"), solver, STEPS, has_variance=True)


def stand_in(library, x, time):
    """A prediction and a variance that depend on the input and on the step's number."""
    return 0.8 * x + 0.3 * library.sin(3 * x + time / 20), library.sin(x)


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        ("ddim", {}),
        ("ddim", {"clip_sample": False, "steps_offset": 1, "set_alpha_to_one": False}),
        ("ddim", {"timestep_spacing": "linspace", "clip_sample_range": 2.0}),
        ("ddim", {"timestep_spacing": "trailing", "prediction_type": "sample"}),
        (
            "ddim",
            {
                "timestep_spacing": "trailing",
                "prediction_type": "v_prediction",
                "rescale_betas_zero_snr": True,
            },
        ),
        ("ddpm", {"num_train_timesteps": 40, "trained_betas": BETAS, "clip_sample_range": 0.5}),
        ("ddpm", {"variance_type": "fixed_large", "timestep_spacing": "linspace"}),
        ("ddpm", {"variance_type": "learned_range", "beta_schedule": "squaredcos_cap_v2"}),
    ],
    ids=lambda value: str(value)[:60],
)
def test_the_steps_equal_those_of_diffusers(torch, solver, options):
    peer = getattr(tiny_diffusers.library(), f"{solver.upper()}Scheduler")(**options)
    stored = json.loads(peer.to_json_string())
    process, sampler = serialising.build(serialising.describe(imported(stored, "euler")))
    sampler = dataclasses.replace(sampler, solver=solver)

    generator, shape = torch.Generator().manual_seed(0), (2, 1, 4, 4)
    draws = jnp.array([torch.randn(shape, generator=generator).numpy() for _ in range(STEPS + 1)])
    x = torch.randn(shape, generator=generator.manual_seed(0))
    peer.set_timesteps(STEPS)
    for t in peer.timesteps:
        parts = stand_in(torch, x, t)[: 2 if options.get("variance_type") == "learned_range" else 1]
        x = peer.step(torch.cat(parts, 1), t, x, generator=generator).prev_sample

    def network(x, time, labels, span):
        return Output(*stand_in(jnp, x, time[:, None, None, None]))

    denoise = NetworkDenoiser(network, process, jnp.zeros(2, int))
    times = sampler.grid(process, STEPS)
    found = sample(denoise, process, sampler.solver, times, draws[0], lambda i: draws[i + 1])
    np.testing.assert_allclose(found, x, rtol=0, atol=2e-4 * float(x.abs().max()))


@pytest.mark.parametrize(
    "schedule", ["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace"]
)
@pytest.mark.parametrize("rescaled", [False, True])
def test_the_betas_come_in_and_go_back(torch, schedule, rescaled):
    diffusers = tiny_diffusers.library()
    options = {"num_train_timesteps": 50, "beta_start": 0.002, "beta_end": 0.1}
    options |= {"beta_schedule": schedule, "rescale_betas_zero_snr": rescaled}
    process, sampler = imported(options)
    _, back = diffusers_scheduler.to_config(process, sampler)
    expected = diffusers.DDPMScheduler(**options).betas
    np.testing.assert_allclose(process.path.betas, expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(diffusers.DDIMScheduler(**back).betas, expected, rtol=0, atol=1e-5)


def test_steps_past_the_chain_are_refused():
    process, sampler = imported({"steps_offset": 1})
    with pytest.raises(UserError, match="run past the chain's 1000"):
        sampler.grid(process, 1000)
