"""The objective with which a stored model trains on."""

import jax
import jax.numpy as jnp

from diffuse import diffusion
from diffuse.diffusion.objectives import BalancedWeight
from diffuse.errors import UserError
from diffuse.models.description import Description, OwnObjective
from diffuse.models.weight_transfer import shapes_of
from diffuse.nn.protocol import traits_of


def objective_for(model: Description) -> diffusion.Objective:
    """Returns the one that trained it, or else one that fits its network and process."""
    own = model.objective
    while isinstance(own, diffusion.Aligned):  # Its projector is not stored with the model.
        own = own.objective
    if own is not None and not isinstance(own, OwnObjective | diffusion.Consistency):
        return own
    if not isinstance(model.process, diffusion.Process):
        raise UserError("The base's process needs its own objective. Set model.objective to that.")
    process, grid = model.process, model.sampler.grid
    if (traits := traits_of(model.network)).few_step:
        kind = diffusion.ImprovedMeanFlow if traits.takes_guidance else diffusion.MeanFlow
        return kind(diffusion.LogitNormalTimes(mean=0.4, deviation=1.2))
    if isinstance(process.path, diffusion.DiscretePath) and _learns_variance(model):
        return diffusion.Hybrid()
    if process.velocity_floor:  # JiT's loss.
        return diffusion.Denoising(
            diffusion.LogitNormalTimes(0.8, 0.8), weight=diffusion.VelocityWeight()
        )
    if isinstance(process.parameterization, diffusion.Noise | diffusion.Data):
        return diffusion.Denoising(diffusion.LogNormalNoise(0.5, 1.3), weight=BalancedWeight())
    if isinstance(process.path, diffusion.EDMPath):
        return diffusion.Denoising(diffusion.LogNormalNoise(-0.4, 1.2))
    shift = grid.shift if isinstance(grid, diffusion.UniformGrid) else 1.0
    return diffusion.Denoising(diffusion.LogitNormalTimes(deviation=1.4, shift=shift))


def _learns_variance(model: Description) -> bool:
    def variance(params: dict[str, jax.Array]) -> jax.Array | None:
        inputs = jnp.zeros((1, *model.shape)), jnp.zeros(1), model.blank_labels()
        return model.bind(params)(*inputs).variance

    return jax.eval_shape(variance, shapes_of(model)) is not None
