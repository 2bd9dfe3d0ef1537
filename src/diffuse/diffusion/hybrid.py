"""DiT's hybrid loss: squared error, plus a variational bound that trains only the variance.

It is Equation 16 of Improved DDPM (arXiv 2102.09672), with the bound's term at one step not
rescaled. DDPM is arXiv 2006.11239.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.diffusion.network import Batched, Labels, Network, Times, per_example
from diffuse.diffusion.objectives import Denoising, Losses, example_mean
from diffuse.diffusion.process import Process
from diffuse.diffusion.timesteps import DiscreteTimes, TimeDensity, discrete_path
from diffuse.errors import UserError


@dataclasses.dataclass(frozen=True)
class Hybrid(Denoising):
    """Needs a discrete path and a network with `learn_variance=True`."""

    times: TimeDensity = DiscreteTimes()

    def at(
        self,
        network: Network,
        process: Process,
        data: Batched,
        labels: Labels,
        t: Times,
        noise: Batched,
    ) -> Losses:
        path = discrete_path(process, "Hybrid")
        simple = super().at(network, process, data, labels, t, noise)
        output = simple.output
        if output.variance is None:
            raise UserError(
                "The hybrid loss trains a variance that this network does not predict. "
                "Set learn_variance=True on the network, or use Denoising."
            )
        x = process.noised(data, noise, t)
        predicted = jax.lax.stop_gradient(process.separate(x, t, output).data)

        index = jnp.clip(jnp.round(per_example(t, data) * path.steps).astype(jnp.int32) - 1, min=0)
        noise_variance = -np.expm1(path.log_signal)
        # The variance of DDPM's Equation 7, and the factor on x0 in its mean.
        posterior = path.betas * noise_variance[:-1] / noise_variance[1:]
        posterior[0] = posterior[1]  # It is truly 0, which has no logarithm.
        data_coefficient = path.betas * np.exp(path.log_signal[:-1] / 2) / noise_variance[1:]
        log_beta, log_posterior, data_coefficient = (
            jnp.asarray(table)[index]
            for table in (np.log(path.betas), np.log(posterior), data_coefficient)
        )

        fraction = (output.variance + 1) / 2  # The v of Improved DDPM's Equation 15.
        log_variance = fraction * log_beta + (1 - fraction) * log_posterior
        # The true and predicted means share their term in x. At step 0 the true one is the data.
        miss = data_coefficient * (data - predicted)
        gap = log_variance - log_posterior
        divergence = (gap - 1 + jnp.exp(-gap) + miss**2 * jnp.exp(-log_variance)) / 2
        nats = jnp.where(index == 0, discretized_gaussian_nll(data, miss, log_variance), divergence)
        bound = example_mean(nats, labels) / np.log(2)
        return Losses(simple.loss + bound, {**simple.logs, "vb": bound}, output)


def discretized_gaussian_nll(data: Batched, miss: Batched, log_variance: Batched) -> Batched:
    """DDPM's Equation 13: −ln of a Gaussian's mass on a byte. The outer bytes take the tails."""

    def cumulative(offset: float) -> Batched:
        a = (miss + offset) * jnp.exp(-log_variance / 2)
        return (1 + jnp.tanh(np.sqrt(2 / np.pi) * (a + 0.044715 * a**3))) / 2

    upper = jnp.where(data > 0.999, 1, cumulative(1 / 255))
    lower = jnp.where(data < -0.999, 0, cumulative(-1 / 255))
    return -jnp.log(jnp.maximum(upper - lower, 1e-12))
