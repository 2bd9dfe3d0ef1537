import dataclasses

import jax
import pytest

from diffuse import diffusion as d
from diffuse.models.description import Description
from diffuse.models.evaluation_count import network_evaluations
from diffuse.nn import DiT

NETWORK = DiT(num_classes=2, null_class=True)
FLOW = Description(NETWORK, d.Process(), (2, 2, 1), ("a", "b"))
EDM = dataclasses.replace(
    FLOW, process=d.Process(d.EDMPath(), d.Preconditioned(), d.LogNoiseClock())
)
LEARNED = dataclasses.replace(FLOW, network=NETWORK.clone(few_step=True, guidance_input=True))
LATE = d.Guidance(2.0, interval=(0.0, 0.6))


@dataclasses.dataclass(frozen=True)
class Adaptive(d.Solver):
    def step(self, denoise, process, x, memory, step):
        data = denoise(x, step.t).data
        is_far = abs(data - x).max() > 0.01
        return jax.lax.cond(is_far, lambda: denoise(data, step.t).data, lambda: data), memory


@pytest.mark.parametrize(
    ("model", "sampler", "has_guide", "count"),
    [
        (FLOW, d.Sampler("dpmpp_2m", 4, internal_guidance=d.InternalGuidance(2.0)), False, 4),
        (FLOW, d.Sampler("heun", 4, guidance=d.Guidance(2.0)), False, 16),
        # EDM's own figure for 18 steps: its last one is Euler's.
        (EDM, d.Sampler("heun", 18, d.KarrasGrid()), False, 35),
        # Of the times 1, 0.75, 0.5 and 0.25, the last two are guided.
        (FLOW, d.Sampler("euler", 4, guidance=LATE), True, 6),
        (LEARNED, d.Sampler("flow_map", 1, guidance=d.Guidance(2.0)), False, 1),
        (FLOW, d.Sampler(Adaptive(), 2), False, None),
    ],
)
def test_every_pass_of_a_network_counts(model, sampler, has_guide, count):
    assert network_evaluations(model, sampler, has_guide=has_guide) == count
