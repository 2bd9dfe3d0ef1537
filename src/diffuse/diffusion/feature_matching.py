"""Pulls a student's samples towards real images, as its teacher's hidden layers see them.

Regression blurs whatever the student cannot predict, and a loss between distributions does not.
This one compares running means and covariances, so it needs no critic and no outside encoder.
"""

import dataclasses
import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from diffuse.diffusion.consistency import time_at_level
from diffuse.diffusion.guidance import NetworkDenoiser
from diffuse.diffusion.network import Batched, Labels, Network, Output, Scalar
from diffuse.diffusion.objectives import Batch, Losses, teacher_of
from diffuse.diffusion.process import Process
from diffuse.diffusion.solvers import DDIM, Step
from diffuse.errors import UserError

Features = dict[str, Float[Array, "_rows _features"]]
Moments = Float[Array, "2 size size"]
"""Means of f·fᵀ for generated and real images, where f is a row of features with a 1 appended.

So the last column holds the mean, and the corner the weight of all batches so far.
"""

_MOST_LAYERS = 3
_LEVEL = 0.1
_COLLECTION = "feature_moments"
# Of the mean variance. Without it, whitening would blow up directions in which nothing varies.
_RIDGE = 0.01


@dataclasses.dataclass(frozen=True)
class FeatureMatching:
    """The teacher gives its features as `Output.hidden`.

    Attributes:
        weight: The factor on the distance, beside a consistency loss of about 1.
        decay: What the running moments keep at each batch.
    """

    weight: float = 20.0
    decay: float = 0.995
    label_dropout = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.weight < math.inf and 0 <= self.decay < 1):
            raise UserError(
                "Feature matching needs a weight of 0 or more, and a decay from 0 to below 1, "
                f"not {self.weight} and {self.decay}."
            )

    def __call__(
        self, network: Network, process: Process, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        student, teacher = NetworkDenoiser(network, process, batch.labels), teacher_of(batch)
        times = jnp.asarray(teacher.times, batch.data.dtype)
        samples = process.prior(process.noise(key, batch.data.shape), times[0])
        # Not `sample`: in its scan, a CPU differentiates convolutions many times more slowly.
        for t, end in itertools.pairwise(times):
            step = Step(t, end, jnp.zeros_like(samples), len(times) - 1)
            samples, _ = DDIM().step(student, process, samples, None, step)
        # What lies beyond black and white is never seen.
        seen = (x.clip(-1, 1) if teacher.is_clipped else x for x in (samples, batch.data))
        fake, real = (self.features(teacher.network, process, x, batch.labels) for x in seen)
        if not real:
            raise UserError(
                "Feature matching reads Output.hidden, and this network gives none. Return some, "
                "or set model.matching.weight=0."
            )
        distance = jnp.full(len(samples), _RunningDistance(self, name="layers")(fake, real))
        return Losses(self.weight * distance, {"feature_distance": distance}, Output(samples))

    def features(self, network: Network, process: Process, x: Batched, labels: Labels) -> Features:
        """Returns a few layers' tokens, and their mean in each image. No noise is added to `x`."""
        t = time_at_level(process, jnp.asarray(_LEVEL))
        hidden = process.call(network, process.noised(x, jnp.zeros_like(x), t), t, labels).hidden
        count, features = min(len(hidden), _MOST_LAYERS), {}
        for layer in (len(hidden) * (index + 1) // count for index in range(count)):
            tokens = hidden[layer - 1].astype(jnp.float32)
            tokens *= jax.lax.rsqrt(jnp.square(tokens).mean(-1, keepdims=True) + 1e-12)
            features[f"tokens_{layer}"] = tokens.reshape(-1, tokens.shape[-1])
            features[f"pooled_{layer}"] = tokens.mean(axis=range(1, tokens.ndim - 1))
        return features

    def distance(
        self, fake: Features, real: Features, running: dict[str, Moments]
    ) -> tuple[Scalar, dict[str, Moments]]:
        """Returns the distance and the new running moments. Those start as an empty dict."""
        distances, updated = [], {}
        with jax.default_matmul_precision("highest"):
            for name in fake:
                new = jnp.stack([_second_moments(fake[name]), _second_moments(real[name])])
                fixed, past = jax.lax.stop_gradient(new), running.get(name, jnp.zeros_like(new))
                updated[name] = self.decay * past + (1 - self.decay) * fixed
                # Earlier batches give the value, and this one takes the gradient. If it counted in
                # both, the student would gain by having less variety than the data.
                known = jnp.where(past[0, -1, -1] > 0, past, fixed)
                distances.append(_distance(known / known[0, -1, -1] + (new - fixed)))
        return jnp.mean(jnp.stack(distances)), updated


class _RunningDistance(nn.Module):
    """Keeps the running moments in the train state."""

    matching: FeatureMatching

    @nn.compact
    def __call__(self, fake: Features, real: Features) -> Scalar:
        sizes = {name: rows.shape[1] + 1 for name, rows in real.items()}
        kept = {k: self.variable(_COLLECTION, k, jnp.zeros, (2, n, n)) for k, n in sizes.items()}
        distance, moments = self.matching.distance(fake, real, {k: kept[k].value for k in kept})
        if self.is_mutable_collection(_COLLECTION) and not self.is_initializing():
            for name, variable in kept.items():
                variable.value = moments[name]
        return distance


def _second_moments(rows: Float[Array, "rows features"]) -> Float[Array, "features+1 features+1"]:
    rows = jnp.pad(rows, ((0, 0), (0, 1)), constant_values=1)
    return rows.T @ rows / len(rows)


def _distance(moments: Moments) -> Scalar:
    """The Fréchet distance of whitened features, to second order, as a root mean square."""
    means = moments[:, :-1, -1]
    covariances = moments[:, :-1, :-1] - means[:, :, None] * means[:, None, :]
    shared, identity = jax.lax.stop_gradient(covariances.mean(axis=0)), jnp.eye(means.shape[1])
    root = jnp.linalg.cholesky(shared + (_RIDGE * jnp.diag(shared).mean() + 1e-5) * identity)
    whiten = jax.scipy.linalg.solve_triangular(root, identity, lower=True)
    shift = whiten @ (means[0] - means[1])
    stretch = whiten @ (covariances[0] - covariances[1]) @ whiten.T
    return jnp.sqrt((jnp.square(shift).sum() + jnp.square(stretch).sum() / 4) / len(shift) + 1e-3)
