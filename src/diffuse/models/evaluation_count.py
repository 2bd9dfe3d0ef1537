"""Counts the network evaluations (NFE) that a sampler spends on one sample."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from diffuse.diffusion import sampling
from diffuse.diffusion.guidance import NetworkDenoiser
from diffuse.diffusion.network import Network, Output
from diffuse.diffusion.process import CorruptionProcess
from diffuse.diffusion.sampling import Sampler
from diffuse.models import inference
from diffuse.models.description import Description


@dataclasses.dataclass(frozen=True, eq=False)
class _Counted:
    """Stands for the model and for its guide. Its one weight scales an arbitrary prediction."""

    process: CorruptionProcess
    params: Any
    passes: list[int]

    @property
    def description(self) -> "_Counted":
        return self

    def bind(self, params: Any) -> Network:
        def network(x: jax.Array, time: Any, labels: Any, span: Any = None) -> Output:
            jax.debug.callback(functools.partial(self.passes.append, len(x)))
            prediction = jnp.resize(params * jnp.sin(9 * x), self.process.output_shape(x.shape))
            return Output(prediction, auxiliary=prediction)

        return network


def network_evaluations(
    model: Description, sampler: Sampler, *, has_guide: bool = False
) -> int | None:
    """Runs the solver and the guidance around a stand-in, so that any solver is counted truly.

    A pass for guidance counts, even in the same batch, and so does one of a guide. It returns None
    for a solver that adapts its steps to what the network predicts.
    """
    process, passes = model.process, list[int]()
    times, solver = sampler.grid(process, sampler.steps), sampling.as_solver(sampler.solver)

    @jax.jit
    def run(scale: float, noise: jax.Array) -> jax.Array:
        counted: Any = _Counted(process, scale, passes)
        wrappers = inference.guidance_of(model, sampler, counted if has_guide else None)
        denoise = NetworkDenoiser(counted.bind(scale), process, model.blank_labels(), wrappers)
        return sampling.sample(denoise, process, solver, times, noise, lambda index: noise)

    counts, noise = set(), process.noise(jax.random.key(0), (1, *model.shape))
    for scale in (0.0, 1.0):
        passes.clear()
        run(scale, noise)
        jax.effects_barrier()
        counts.add(sum(passes))
    return counts.pop() if len(counts) == 1 else None
