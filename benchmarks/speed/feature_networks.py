"""The bare networks behind `features.py`. Each returns a job, and the units of work that it is."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import diffuse
from benchmarks.common.timing import Job
from benchmarks.speed.features import FEATURES_NAME, SIZE
from diffuse import conditions
from diffuse.pretrained.features import extractors
from diffuse.pretrained.vae import StableDiffusionVAE

Bare = tuple[Job, float]
_BATCH = 16


def updates(config: str, overrides: Mapping[str, object]) -> Bare:
    from benchmarks.common import steps

    return steps.updates(steps.trainer_of(config, overrides), 4), 4


def evaluations(model: diffuse.Model, count: float, gradients: int = 0) -> Bare:
    """Each example takes `count` evaluations, each with that many gradients of its input."""
    description, params = model.description, jax.device_put(model.params)
    labels = jax.tree.map(lambda one: one.repeat(_BATCH, axis=0), description.blank_labels())
    x = jax.device_put(np.random.default_rng(0).normal(size=(_BATCH, *description.shape)))

    @jax.jit
    def evaluate(params: Any, x: jax.Array, labels: Any) -> jax.Array:
        network, t = description.bind(params), jax.nn.sigmoid(x.reshape(_BATCH, -1)[:, 0])
        y, pull_back = jax.vjp(lambda x: network(x, t, labels).prediction, x)
        return jax.lax.fori_loop(0, gradients, lambda _, y: pull_back(y)[0], y) if gradients else y

    return lambda: evaluate(params, x, labels).block_until_ready(), _BATCH / count


def sampling(folder: str, steps: int | None = None, gradients: int = 0) -> Bare:
    """The solver must evaluate once a step. Guidance makes that twice, within its interval."""
    model = diffuse.load(folder)
    sampler = model.sampler(steps=steps)
    times = sampler.grid(model.description.process, sampler.steps)[:-1]
    lowest, highest = sampler.guidance.interval or (-np.inf, np.inf)
    guided = (sampler.guidance.scale != 1) * np.sum((lowest <= times) & (times <= highest))
    return evaluations(model, len(times) + guided, gradients)


def features() -> Bare:
    extractor, images = extractors.open_extractor(FEATURES_NAME), np.zeros((64, *SIZE, 3), "u1")
    return lambda: extractor(images), len(images)


def text_encoder() -> Bare:
    opened = conditions.Text().opened()
    prompts = ["a wide wet street under grey trees with vans"] * _BATCH
    return lambda: opened.encode(prompts, conditions.Text().max_tokens), len(prompts)


def encoder() -> Bare:
    """An image is encoded as it is and mirrored."""
    codec, images = StableDiffusionVAE(), jax.device_put(np.zeros((8, *SIZE, 3), "u1"))
    return lambda: jax.block_until_ready(codec.encode(images)), len(images) / 2


def decoder() -> Bare:
    codec = StableDiffusionVAE()
    latents = jax.device_put(np.zeros((1, *codec.latent_shape((*SIZE, 3))), "f4"))
    return lambda: codec.decode(latents).block_until_ready(), len(latents)
