"""A corruption that is not Gaussian: black and white pixels are hidden, and then revealed.

    python kd_main.py --cfg=docs/examples/masking.py

It is masked diffusion (arXiv 2406.04329) on two symbols. A pixel is −1 or 1, and 0 while hidden.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from kauldron import konfig

from diffuse import diffusion, load_config

with konfig.imports(lazy=True):
    import masking


@dataclasses.dataclass(frozen=True)
class Masking(diffusion.CorruptionProcess):
    """At timestep t, each pixel is hidden with probability t."""

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.uniform(key, shape)

    def corrupt(self, data: jax.Array, noise: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.where(noise < diffusion.per_example(t, data), 0, jnp.sign(data))

    def prior(self, noise: jax.Array, t: jax.Array) -> jax.Array:
        return jnp.zeros_like(noise)

    def predict(
        self,
        network: diffusion.Network,
        x: jax.Array,
        t: jax.Array,
        labels: jax.Array,
        end: jax.Array | None = None,
    ) -> diffusion.Prediction:
        """The prediction is the logit of white, so that is what guidance extrapolates."""
        time = 1000 * jnp.broadcast_to(t, x.shape[:1])
        return diffusion.Prediction(network(x, time, labels).prediction)


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    label_dropout: float = 0.1

    def __call__(
        self, network: diffusion.Network, process: Masking, batch: diffusion.Batch, key: jax.Array
    ) -> diffusion.Losses:
        time_key, noise_key, label_key = jax.random.split(key, 3)
        t = jax.random.uniform(time_key, batch.data.shape[:1], minval=0.02)
        x = process.corrupt(batch.data, process.noise(noise_key, batch.data.shape), t)
        labels = diffusion.drop_labels(batch, self.label_dropout, label_key)
        logits = process.predict(network, x, t, labels).data
        nats = optax.sigmoid_binary_cross_entropy(logits, batch.data > 0) * (x == 0)
        # Weighted by 1/t, its mean bounds the negative log-likelihood of a pixel.
        loss = nats.reshape(len(x), -1).mean(axis=1) / t
        return diffusion.Losses(loss, {}, diffusion.Output(logits))


@dataclasses.dataclass(frozen=True)
class Reveal(diffusion.Solver):
    def step(
        self,
        denoise: diffusion.Denoiser,
        process: Masking,
        x: jax.Array,
        memory: None,
        step: diffusion.Step,
    ) -> tuple[jax.Array, None]:
        # One uniform number decides whether a pixel is revealed, and then its colour.
        chance = 1 - step.end / step.t
        is_white = step.noise / chance < jax.nn.sigmoid(denoise(x, step.t).data)
        return jnp.where((x == 0) & (step.noise < chance), jnp.where(is_white, 1, -1), x), memory


def get_config() -> konfig.ConfigDict:
    cfg = load_config("flow")
    cfg.model.process = masking.Masking()
    cfg.model.objective = masking.CrossEntropy()
    cfg.aux.update(solver=masking.Reveal(), sample_steps=64, guidance=1.5)
    return cfg
