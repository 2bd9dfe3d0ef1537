"""The likelihood of examples under a model, in their own units."""

import functools
import math
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from diffuse.diffusion.codecs import Standardised
from diffuse.diffusion.guidance import NetworkDenoiser
from diffuse.diffusion.network import MISSING, Labels, as_mapping
from diffuse.diffusion.probability_flow import log_density, log_ratios
from diffuse.diffusion.process import gaussian
from diffuse.diffusion.timesteps import padded
from diffuse.errors import UserError
from diffuse.kinds import Tokens
from diffuse.models import batch_runner, inference, validation
from diffuse.models.description import Description
from diffuse.models.sample_request import SampleRequest
from diffuse.nn.protocol import traits_of
from diffuse.utils.trees import Params

STEPS, _FEWEST_STEPS = 32, 8
_GREY_LEVEL = 2 / 255
"""Its width in the model's space."""


def is_bounded(model: Description) -> bool:
    """Whether its process gives a variational bound, which then takes the place of the ODE."""
    return hasattr(model.process, "bound")


def check_request(model: Description, steps: int) -> None:
    """Refuses a model whose flow gives no density of images, and too few steps to follow it."""
    model.refuse_if_distilled("a likelihood")
    if is_bounded(model):
        if steps < 1:
            raise UserError(f"--steps={steps} is too few. Give at least 1, or leave that out.")
        return
    gaussian(model.process, "A likelihood")
    if steps < _FEWEST_STEPS:
        raise UserError(
            f"--steps={steps} is too few: the ODE's error would swamp the likelihood. Give at "
            f"least {_FEWEST_STEPS} steps, or leave that out for {STEPS}."
        )
    if model.is_latent:
        raise UserError(
            "This model samples an autoencoder's latents, and their density is not that of the "
            "images. Use a model of pixels or of float data."
        )
    if traits_of(model.network).few_step:
        raise UserError(
            "This is a few-step model, whose samples do not follow the probability-flow ODE. "
            "Use a diffusion or flow model."
        )
    if any("image" in condition.fields for condition in model.conditions):
        raise UserError(
            "This model is conditioned on a part or a smaller copy of its image, so the "
            "whole image has no density under it. Use a model without that condition."
        )
    is_observed = ~model.never_observed.reshape(-1, model.image_shape[-1]).all(axis=0)
    if model.scale and (constant := np.flatnonzero(model.scale.is_constant & is_observed)).size:
        raise UserError(
            f"Channel {constant[0]}, counted from 0, was constant in training, so its density is "
            "infinite. Train a model without that channel."
        )
    if _rounds_to_16_bits(model):
        raise UserError(
            f"The network {type(model.network).__name__} computes in 16 bits, which would shift "
            'the likelihood. Give it a field `dtype`, and use float32 when that is "float32".'
        )


def batches(
    model: validation.Trained,
    images: npt.ArrayLike,
    request: SampleRequest,
    steps: int,
    seed: int,
    batch_size: int | None,
) -> Iterator[np.ndarray]:
    """Yields each image's log-likelihood in nats, a batch at a time."""
    description = model.description
    values = validation.checked_images(description, images)
    validation.check_no_infinity(values)
    _check_gaps(description, values)
    batch_runner.check(len(values), seed, batch_size)
    if request.negatives:
        raise UserError("A likelihood is unguided. Leave out the negative prompt.")

    inputs = request.labels_at, lambda rows: (model.encode(values[rows]),)
    counts = len(values), batch_size
    if is_bounded(description):
        given = model.params, np.int32(steps), np.uint32(seed)
        stream = batch_runner.run(bound, (description,), given, model.on_devices, *inputs, *counts)
        for found, _ in stream:
            if not np.isfinite(found).all():
                raise UserError("The model's logits hold NaN. Try an earlier checkpoint.")
            yield np.asarray(found, np.float64)
        return
    widths = np.broadcast_to(_log_unit_widths(description), description.image_shape)
    grid = padded(log_ratios(description.process, steps))
    shared = model.params, grid, np.int32(steps), np.uint32(seed)
    for found, rows in batch_runner.run(
        _log_density, (description,), shared, model.on_devices, *inputs, *counts
    ):
        if not (fine := np.isfinite(found)).all():
            raise UserError(
                f"The ODE diverged on example {rows[fine.argmin()]}, counted from 0. Check its "
                "units, or try more steps or an earlier checkpoint."
            )
        counted = _observed(description, values[rows]) * widths
        yield np.asarray(found, np.float64) + counted.reshape(len(rows), -1).sum(axis=1)


def bits_per_dim(model: Description, nats: np.ndarray, images: npt.ArrayLike) -> np.ndarray:
    """A missing value is no dimension."""
    return -nats / (_dimensions(model, images) * math.log(2))


def mean_and_error(
    model: Description, bits: np.ndarray, images: npt.ArrayLike
) -> tuple[float, float | None]:
    """Returns the mean and its standard error. Lines of text weigh as many as their tokens."""
    weights = _dimensions(model, images) if isinstance(model.kind, Tokens) else np.ones(len(bits))
    mean = float(np.average(bits, weights=weights))
    deviations = (bits - mean) * weights / weights.mean()
    return mean, float(deviations.std(ddof=1)) / len(bits) ** 0.5 if len(bits) > 1 else None


def _dimensions(model: Description, images: npt.ArrayLike) -> np.ndarray:
    values = validation.checked_images(model, images)
    if isinstance(model.kind, Tokens):
        return model.kind.counts(values)
    return _observed(model, values).reshape(len(values), -1).sum(axis=1)


def _observed(model: Description, values: np.ndarray) -> np.ndarray:
    return ~(np.isnan(values) | model.never_observed)


def _check_gaps(model: Description, values: np.ndarray) -> None:
    """A model that trained with gaps gives the density of the other values."""
    if not model.is_float:
        return
    observed = _observed(model, values).reshape(len(values), -1)
    if not (has_any := observed.any(axis=1)).all():
        raise UserError(f"Example {has_any.argmin()}, counted from 0, has no value. Leave it out.")
    if not model.missing and not (is_whole := observed.all(axis=1)).all():
        raise UserError(
            f"Example {is_whole.argmin()}, counted from 0, has missing values, and this model was "
            "trained on none. Leave it out, or fill them in with `diffuse edit`."
        )


@functools.lru_cache(8)
def _rounds_to_16_bits(model: Description) -> bool:
    with inference.in_float32(model) as exact:
        traced = jax.make_jaxpr(exact.init_params)(jax.random.key(0))
    return re.search(r"\bb?f16\[", str(traced)) is not None


def _log_unit_widths(model: Description) -> np.ndarray:
    """Returns the log of the width that one unit of each channel has in the model's space."""
    codec = model.codec
    return np.log(1 / np.array(codec.std) if isinstance(codec, Standardised) else _GREY_LEVEL)


@functools.partial(jax.jit, static_argnums=0)
def bound(
    model: Description,
    params: Params,
    steps: jax.Array,
    seed: jax.Array,
    rows: jax.Array,
    labels: Labels,
    x: jax.Array,
) -> jax.Array:
    """Estimates a lower bound on each log-likelihood, from `steps` evenly spread corruptions."""
    noise = functools.partial(model.process.noise, shape=model.shape)
    offset = batch_runner.per_row(jax.random.uniform, seed, rows, 0)

    def add(index: jax.Array, total: jax.Array) -> jax.Array:
        given = batch_runner.per_row(noise, seed, rows, index + 1), (index + offset) / steps
        return total + model.process.bound(exact.bind(params), x, labels, *given)[0]

    with inference.in_float32(model) as exact:
        total = jax.lax.fori_loop(0, steps, add, jnp.zeros(len(x)))
    return -total / steps * math.prod(model.shape)


@functools.partial(jax.jit, static_argnums=0)
def _log_density(
    model: Description,
    params: Params,
    grid: jax.Array,
    steps: jax.Array,
    seed: jax.Array,
    rows: jax.Array,
    labels: Labels,
    x: jax.Array,
) -> jax.Array:
    if not model.is_float:
        # Uniform dequantisation (arXiv 1511.01844, Section 3.1). A pixel margin moves the bins of
        # black and white outwards. They still overlap no other bin, so the bound holds.
        uniform = functools.partial(jax.random.uniform, shape=model.shape)
        x += _GREY_LEVEL * (batch_runner.per_row(uniform, seed, rows, 0) - 0.5)
    observed: jax.Array | bool = True
    if model.missing:
        gaps = jnp.isnan(x) | model.never_observed
        x, labels, observed = jnp.where(gaps, 0, x), as_mapping(labels) | {MISSING: gaps}, ~gaps
    signs = functools.partial(jax.random.rademacher, shape=model.shape, dtype=x.dtype)
    with inference.in_float32(model) as exact:
        denoise = NetworkDenoiser(exact.bind(params), model.process, labels)
        return log_density(
            denoise,
            model.process,
            x,
            grid,
            steps,
            lambda i: batch_runner.per_row(signs, seed, rows, i + 1),
            observed,
        )
