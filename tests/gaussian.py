"""Models that are exact for Gaussian data with correlated pixels."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import diffuse
from diffuse import diffusion
from diffuse.models.description import Description
from diffuse.nn import Traits

SHAPE = (4, 4, 1)
MEANS = np.array([-0.1, 0.15, 0.0], np.float32)  # Of two classes, and of the null class.
_PLACES = np.indices(SHAPE[:2]).reshape(2, -1).T
COVARIANCE = 0.25**2 * np.exp(-np.linalg.norm(_PLACES[:, None] - _PLACES, axis=-1) / 4)
PROCESSES = {
    "flow": (diffusion.Process(), diffusion.UniformGrid(shift=0.3)),
    "data": (
        diffusion.Process(diffusion.CosinePath(), diffusion.Data()),
        diffusion.UniformGrid(shift=0.3),
    ),
    "vp": (diffusion.Process(diffusion.VPPath(), diffusion.V()), diffusion.UniformGrid(shift=0.3)),
    "edm": (
        diffusion.Process(diffusion.EDMPath(), diffusion.Preconditioned()),
        diffusion.KarrasGrid(),
    ),
    "ddpm": (
        diffusion.Process(diffusion.DiscretePath(), diffusion.Noise()),
        diffusion.RespacedGrid(),
    ),
}


class Correlated(nn.Module):
    """The best network for such data. The first number of each condition adds to the mean."""

    process: diffusion.Process
    few_step: bool = False
    num_classes: int = 2
    null_class: bool = True

    @nn.compact
    def __call__(self, scaled, t, labels, span=None, *, train=False):
        self.param("unused", nn.initializers.zeros, (1,))
        process, t = self.process, t[:, None]
        x = scaled.reshape(len(t), -1) / process.parameterization.input_scale(process.path, t)
        others = dict(labels) if isinstance(labels, dict) else {"label": labels}
        mean = jnp.asarray(MEANS)[others.pop("label")][:, None]
        mean += sum(value.reshape(len(t), -1)[:, :1] for value in others.values())
        alpha, sigma = process.path.scales(t)
        variances, axes = np.linalg.eigh(COVARIANCE)
        whitened = (x - alpha * mean) @ axes / (alpha**2 * variances + sigma**2)
        data, noise = mean + (alpha * variances * whitened) @ axes.T, (sigma * whitened) @ axes.T
        return diffusion.Output(process.target(data, noise, t[:, 0]).reshape(scaled.shape))

    def traits(self):
        return Traits(few_step=self.few_step)


def model(name="flow", solver="heun", steps=32, shape=SHAPE, **fields):
    process, grid = PROCESSES[name]
    network = Correlated(process, few_step=solver == "flow_map")
    sampler = diffusion.Sampler(solver, steps, grid)
    description = Description(network, process, shape, ("a", "b"), sampler=sampler, **fields)
    return diffuse.Model(description, {"unused": np.zeros(1, np.float32)})


def float_model(*arguments, mean=0.0, std=1.0, **fields):
    return model(*arguments, codec=diffusion.Standardised((mean,), (std,)), **fields)


def draws(count, mean=0.0):
    # Some eigenvalues are equal, so the default's SVD would give each processor other draws.
    random = np.random.default_rng(0)
    flat = random.multivariate_normal(np.full(16, mean), COVARIANCE, count, method="cholesky")
    return flat.reshape(count, *SHAPE).astype(np.float32)


def log_density(x, mean=0.0):
    centred = x.reshape(len(x), -1) - np.reshape(mean, (-1, 1))
    distances = np.sum(centred @ np.linalg.inv(COVARIANCE) * centred, axis=1)
    return -(distances + np.linalg.slogdet(2 * np.pi * COVARIANCE)[1]) / 2


def random_problem(count=6, noise_std=0.1):
    """Returns a random operator's matrix, a measurement, and the exact posterior's moments."""
    matrix = np.random.default_rng(0).normal(size=(count, 16)).astype(np.float32) / 4
    measured = matrix @ draws(1, mean=0.3).ravel()
    return matrix, measured, posterior(matrix, measured, noise_std)


def posterior(matrix, measured, noise_std, mean=0.0):
    noise = np.diag(np.broadcast_to(np.square(noise_std), len(matrix)))
    gain = COVARIANCE @ matrix.T @ np.linalg.inv(matrix @ COVARIANCE @ matrix.T + noise)
    mean = np.broadcast_to(mean, 16)
    return mean + gain @ (measured - matrix @ mean), COVARIANCE - gain @ matrix @ COVARIANCE


def moments(sample):
    """A deterministic sampler is affine in its noise, so 17 samples give them with no error."""
    x = sample(noise=np.eye(17, 16, -1, np.float32).reshape(17, *SHAPE)).reshape(17, 16)
    return x[0], (x[1:] - x[0]).T @ (x[1:] - x[0])


def errors(found, exact):
    """Of the mean and the covariance, relative to their norms."""
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, exact, strict=True)]


def steering_errors(name):
    """For a random operator, and for a linear reward."""
    (matrix, measured, exact), exactly = random_problem(), float_model(name, steps=128)

    def measure(x):
        return x.reshape(len(x), -1) @ matrix.T

    def reward(x):
        return x.reshape(len(x), -1) @ (matrix[0] - matrix[1])

    restore = functools.partial(exactly.restore, measured, measure, 0.1, solver="heun", steps=128)
    tilt = functools.partial(exactly.sample, labels=["b"], reward=reward, reward_scale=8.0)
    tilted = MEANS[1] + 8 * COVARIANCE @ (matrix[0] - matrix[1]), COVARIANCE
    return {"operator": errors(moments(restore), exact), "reward": errors(moments(tilt), tilted)}
