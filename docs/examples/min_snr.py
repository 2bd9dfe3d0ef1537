"""A new objective and its config, in one file: python kd_main.py --cfg=docs/examples/min_snr.py"""

import dataclasses

import jax
import jax.numpy as jnp
from kauldron import konfig

from diffuse import diffusion, load_config

# The config names the class below through a lazy import of this very file.
with konfig.imports(lazy=True):
    import min_snr


@dataclasses.dataclass(frozen=True)
class MinSNR:
    """The error of the predicted image, weighted by the signal-to-noise ratio up to a cap."""

    cap: float = 5.0
    label_dropout: float = 0.1

    def __call__(
        self,
        network: diffusion.Network,
        process: diffusion.Process,
        batch: diffusion.Batch,
        key: jax.Array,
    ) -> diffusion.Losses:
        time_key, noise_key, label_key = jax.random.split(key, 3)
        t = diffusion.LogitNormalTimes()(process, time_key, len(batch.data))
        x = process.noised(batch.data, jax.random.normal(noise_key, batch.data.shape), t)
        labels = diffusion.drop_labels(batch, self.label_dropout, label_key)

        output = process.call(network, x, t, labels)
        error = jnp.mean((process.separate(x, t, output).data - batch.data) ** 2, axis=(1, 2, 3))
        alpha, sigma = process.path.scales(t)
        weight = jnp.minimum((alpha / sigma) ** 2, self.cap)
        return diffusion.Losses(weight * error, {"image_error": error}, output)


def get_config() -> konfig.ConfigDict:
    cfg = load_config("flow")
    cfg.model.objective = min_snr.MinSNR(cap=5.0)
    return cfg
