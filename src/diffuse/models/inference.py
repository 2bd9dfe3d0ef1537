"""The compiled programs that run a model: drawing, redrawing, inverting and denoising."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from diffuse.diffusion import editing, sampling
from diffuse.diffusion.codecs import Pixels
from diffuse.diffusion.denoisers import Denoiser, Guidance, NetworkDenoiser, clipped
from diffuse.diffusion.network import Labels, with_guidance, without
from diffuse.diffusion.sampling import Sampler
from diffuse.errors import UserError, suggest
from diffuse.models import batching
from diffuse.models.description import Description
from diffuse.models.sample_request import NEGATIVE
from diffuse.nn.attention import in_forward_mode
from diffuse.nn.matmul import in_bfloat16
from diffuse.nn.protocol import traits_of
from diffuse.utils.progress import warn
from diffuse.utils.trees import Params


def check_sampler(model: Description, sampler: Sampler, guide: Description | None = None) -> None:
    """Refuses guidance or a grid that cannot work with the model."""
    sampler.grid(model.process, sampler.steps)
    if sampler.clip and model.codec != Pixels():
        raise UserError("Latents do not lie within [-1, 1]. Set model.sampler.clip=False.")
    if sampler.internal_guidance.scale != 1 and traits_of(model.network).few_step:
        raise UserError(
            "No head of a few-step model is a weak copy of it. Set the internal guidance to 1."
        )
    guidance = sampler.guidance
    if guide is not None:
        if guidance.scale == 1:
            raise UserError("A guide does nothing at guidance 1. Ask for more, such as 2.")
        if (guide.shape, guide.process.path) != (model.shape, model.process.path):
            raise UserError("A guide must have the model's path and input shape. Choose another.")
        if guide.class_names not in (model.class_names, ()):
            raise UserError("A guide must have the model's classes, or none. Choose another.")
        if guide.conditions != model.conditions:
            raise UserError("A guide must have the model's conditions. Choose another.")
    elif guidance.scale != 1 and not model.droppable:
        has_any = model.class_names or model.conditions
        raise UserError(
            f"Guidance {guidance.scale} needs the null class, and this model is trained without "
            f"{'label dropping' if has_any else 'classes'}. Set the guidance to 1, or give a "
            "weaker model as the guide."
        )
    for name in set(guidance.on or ()) - set(model.droppable):
        raise UserError(
            f"Guidance on {name!r} needs a condition of that name that was dropped in training. "
            + suggest(name, model.droppable)
        )


def check_noise(model: Description, sampler: Sampler, noise: np.ndarray | None, num: int) -> None:
    if noise is not None and noise.shape != (num, *model.shape):
        raise UserError(
            f"The noise has shape {noise.shape}, and this model needs {(num, *model.shape)} (NHWC)."
        )
    if noise is not None and sampling.adds_noise(sampler, model.process):
        warn(
            "This solver adds fresh noise as it goes, so the start noise does not fix "
            "the picture: the seed decides it too. heun, euler and ddim add none."
        )


def check_by_shape(model: Description) -> None:
    """Traces the model's own sampler, so that it raises whatever sampling would."""
    check_sampler(model, model.sampler)
    params = jax.eval_shape(model.init_params, jax.random.key(0))
    first = np.zeros(1, np.uint32)
    draw.eval_shape(
        model, model.sampler, None, params, None, first[0], first, model.blank_labels(), None
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def draw(
    model: Description,
    sampler: Sampler,
    guide: Description | None,
    params: Params,
    guide_params: Params | None,
    seed: jax.Array,
    indices: jax.Array,
    labels: Labels,
    noise: jax.Array | None,
) -> jax.Array:
    draw_noise = _noise_by_turn(model, seed, indices)
    denoise = guided(model, params, labels, sampler, guide, guide_params)
    return sampling.sample(
        clipped(denoise, model.process) if sampler.clip else denoise,
        model.process,
        sampling.as_solver(sampler.solver),
        sampler.grid(model.process, sampler.steps),
        draw_noise(0) if noise is None else noise,
        lambda index: draw_noise(index + 1),
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def redraw(
    model: Description,
    sampler: Sampler,
    guide: Description | None,
    strength: float,
    block: int,
    params: Params,
    guide_params: Params | None,
    seed: jax.Array,
    indices: jax.Array,
    labels: Labels,
    noise: jax.Array | None,
    start: jax.Array,
    kept: tuple[jax.Array, jax.Array] | None,
) -> jax.Array:
    """Draws from `start` with noise on it. `kept` is the values and places of known blocks."""
    process, draw_noise = model.process, _noise_by_turn(model, seed, indices)
    whole = sampler.grid(process, sampler.steps)
    times = editing.times_from(process, whole, strength)
    if len(times) == 1:
        return start
    noise = draw_noise(0) if noise is None else noise
    if times[0] < whole[0]:
        t = jnp.asarray(times[0], start.dtype)
        noise = process.noised(start, noise, t) / process.path.start_deviation(t)

    denoise = guided(model, params, labels, sampler, guide, guide_params)
    limit = 1.0 if block > 1 and model.pixel_margin else np.inf
    known = None if kept is None else editing.Known(*kept, block, limit)
    denoise = editing.posterior_guidance(denoise, process, known) if known else denoise
    x = sampling.sample(
        clipped(denoise, process) if sampler.clip else denoise,
        process,
        sampling.as_solver(sampler.solver),
        times,
        noise,
        lambda index: draw_noise(index + 1),
    )
    if known and block == 1:
        return jnp.where(known.where, known.values, x)
    return x + known.error(x) if known else x


@functools.partial(jax.jit, static_argnums=(0, 1))
def invert(
    model: Description, sampler: Sampler, params: Params, x: jax.Array, labels: Labels
) -> jax.Array:
    times, solver = sampler.grid(model.process, sampler.steps), sampling.as_solver(sampler.solver)
    with in_float32(model) as exact:
        denoise = guided(exact, params, labels, sampler)
        denoise = clipped(denoise, model.process) if sampler.clip else denoise
        return sampling.invert(denoise, model.process, solver, times, x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def predict_data(
    model: Description,
    sampler: Sampler,
    params: Params,
    x: jax.Array,
    t: jax.Array,
    labels: Labels,
) -> jax.Array:
    first, last = model.process.time_range
    # Unlike `clip`, this keeps the whole derivative at an end.
    t = jnp.where(t < first, first, jnp.where(t > last, last, t))
    with in_forward_mode(), in_float32(model) as exact:
        return guided(exact, params, labels, sampler)(x, t).data


@contextlib.contextmanager
def in_float32(model: Description) -> Iterator[Description]:
    """Yields the model as measurements trace it: in float32, with no product rounded."""
    with jax.default_matmul_precision("highest"), in_bfloat16(False):
        yield dataclasses.replace(model, network=_with_float32(model.network))


def _with_float32(network: nn.Module) -> nn.Module:
    """A user's network may hold one of ours."""
    fields = {f.name: getattr(network, f.name) for f in dataclasses.fields(network)}
    del fields["parent"]
    changes: Any = {
        name: _with_float32(x) for name, x in fields.items() if isinstance(x, nn.Module)
    }
    if "dtype" in fields:
        changes["dtype"] = "float32"
    return network.clone(**changes)


def guided(
    model: Description,
    params: Params,
    labels: Labels,
    sampler: Sampler,
    guide: Description | None = None,
    guide_params: Params | None = None,
) -> Denoiser:
    labels, negatives = _split_off_negatives(labels)
    guidance, internal = sampler.guidance, sampler.internal_guidance
    guided_on = () if guidance.scale == 1 else guidance.on or (*model.droppable, *negatives)
    if negatives.keys() - set(guided_on):
        raise UserError("A negative prompt needs guidance on the text. Ask for some, such as 2.")
    strong = internal.wrap(NetworkDenoiser(model.bind(params), model.process, labels))
    if guidance.scale == 1:
        return strong
    if guide is not None and guide_params is not None:
        weak = NetworkDenoiser(guide.bind(guide_params), guide.process, labels)
    elif _has_learned(model, guidance) and not negatives:
        scale = jnp.full(len(jax.tree.leaves(labels)[0]), float(guidance.scale))
        end = model.process.path.end
        told = with_guidance(labels, scale, guidance.interval or (0.0, end), end)
        return dataclasses.replace(strong, labels=told)
    else:
        null = without(labels, model.nulls, dict.fromkeys(guided_on, True))
        weak = dataclasses.replace(strong, labels=null)
    if isinstance(weak.labels, dict):
        weak = dataclasses.replace(weak, labels=weak.labels | negatives)
    return guidance.wrap(strong, weak)


def _has_learned(model: Description, guidance: Guidance) -> bool:
    """A network that takes its guidance knows only that on every channel and condition."""
    on_all = set(guidance.on or model.droppable) == set(model.droppable)
    is_plain = on_all and guidance.channels is None and guidance.scale > 1
    return is_plain and traits_of(model.network).takes_guidance


def _split_off_negatives(labels: Labels) -> tuple[Labels, dict[str, jax.Array]]:
    if not isinstance(labels, dict):
        return labels, {}
    negatives = {name: labels[NEGATIVE + name] for name in labels if NEGATIVE + name in labels}
    return {k: v for k, v in labels.items() if k.removeprefix(NEGATIVE) == k}, negatives


def _noise_by_turn(
    model: Description, seed: jax.Array, indices: jax.Array
) -> Callable[[jax.Array | int], jax.Array]:
    normal = functools.partial(jax.random.normal, shape=model.shape)
    return functools.partial(batching.per_row, normal, seed, indices)
