"""The compiled programs that run a model: sampling, inverting and denoising."""

import contextlib
import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from diffuse.diffusion import codecs, sampling
from diffuse.diffusion.guidance import (
    Autoguidance,
    ClassifierFree,
    Clipping,
    Denoiser,
    Guidance,
    LearnedGuidance,
    NetworkDenoiser,
    Wrapper,
    split_off_negatives,
)
from diffuse.diffusion.inpainting import Inpainting
from diffuse.diffusion.network import Labels, as_mapping
from diffuse.diffusion.process import gaussian
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.solvers import Solver
from diffuse.diffusion.steering import Posterior, Reward
from diffuse.diffusion.timesteps import padded
from diffuse.errors import UserError, suggest
from diffuse.models import batch_runner
from diffuse.models.description import Description
from diffuse.models.sample_request import SampleRequest
from diffuse.models.validation import Trained
from diffuse.nn.attention import in_forward_mode
from diffuse.nn.cpu.matmul import in_bfloat16
from diffuse.nn.protocol import traits_of
from diffuse.utils.progress import warn
from diffuse.utils.trees import Params


def check_sampler(model: Description, sampler: Sampler, guide: Description | None = None) -> None:
    """Refuses a solver, guidance or a grid that cannot work with the model."""
    sampling.check_solver(sampling.as_solver(sampler.solver), model.process)
    sampler.grid(model.process, sampler.steps)
    if sampler.guidance.channels and model.kind.vocabulary_size:
        raise UserError("Tokens have no channels to guide. Leave guidance_channels unset.")
    if sampler.clip and not codecs.is_pixels(model.codec):
        raise UserError("Only pixels lie within [-1, 1]. Set model.sampler.clip=False.")
    if sampler.internal_guidance.scale != 1 and traits_of(model.network).few_step:
        raise UserError(
            "No head of a few-step model is a weak copy of it. Set the internal guidance to 1."
        )
    guidance = sampler.guidance
    if guide is not None:
        if guidance.scale == 1:
            raise UserError("A guide does nothing at guidance 1. Ask for more, such as 2.")
        paths = [getattr(each.process, "path", each.process) for each in (guide, model)]
        if guide.shape != model.shape or paths[0] != paths[1]:
            raise UserError("A guide must have the model's path and input shape. Choose another.")
        if model.kind.vocabulary_size and guide.kind != model.kind:
            raise UserError("A guide must have the model's vocabulary. Choose another.")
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


def check_by_shape(model: Description) -> None:
    """Traces the model's own sampler, so that it raises whatever sampling would."""
    sampler, first = model.sampler, np.zeros(1, np.uint32)
    check_sampler(model, sampler)
    settings = model, sampling.as_solver(sampler.solver), sampler.clip
    params = jax.eval_shape(model.init_params, jax.random.key(0))
    grid = _traced_grid(sampler.grid(model.process, sampler.steps))
    shared = params, guidance_of(model, sampler), *grid, first[0]
    _sample.eval_shape(*settings, *shared, first, model.blank_labels(), None, None, None)


def guidance_of(
    model: Description,
    sampler: Sampler,
    guide: Trained | None = None,
    negatives: Collection[str] = (),
) -> tuple[Wrapper, ...]:
    """Returns the wrappers that a sampler's settings stand for, from the innermost on."""
    # A scale of 2 and one of 2.5 must have one type, to share a program.
    guidance, own = jax.tree.map(float, (sampler.guidance, sampler.internal_guidance))
    guided_on = () if guidance.scale == 1 else guidance.on or (*model.droppable, *negatives)
    if set(negatives) - set(guided_on):
        raise UserError("A negative prompt needs guidance on the text. Ask for some, such as 2.")
    internal = (own,) if own.scale != 1 else ()
    if guidance.scale == 1:
        return internal
    if guide is not None:
        return (*internal, Autoguidance(guidance, guide.description, guide.params))
    if _has_learned(model, guidance) and not negatives:
        return (*internal, LearnedGuidance(guidance))
    nulls = {name: model.nulls[name] for name in guided_on}
    return (*internal, ClassifierFree(guidance, nulls))


def guided(model: Description, params: Params, labels: Labels, sampler: Sampler) -> Denoiser:
    wrappers = _wrappers(model, sampler, split_off_negatives(as_mapping(labels))[1])
    return NetworkDenoiser(model.bind(params), model.process, labels, wrappers)


def _wrappers(
    model: Description, sampler: Sampler, negatives: Collection[str]
) -> tuple[Wrapper, ...]:
    return guidance_of(model, sampler, negatives=negatives) + (Clipping(),) * sampler.clip


def _traced_grid(times: np.ndarray) -> tuple[np.ndarray, np.int32]:
    """Returns the times and the number of steps, in shapes that do not depend on that number."""
    return padded(np.asarray(times)), np.int32(len(times) - 1)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """A checked request for samples. Its fields are the arguments of `Model.batches`."""

    model: Trained
    request: SampleRequest
    sampler: Sampler
    num: int
    seed: int
    guide: Trained | None = None
    wrappers: Sequence[Wrapper] = ()
    noise: np.ndarray | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        model = self.description
        check_sampler(model, self.sampler, self.guide.description if self.guide else None)
        batch_runner.check(self.num, self.seed, self.batch_size)
        if self.noise is not None and model.process.is_absorbing:
            raise UserError(
                "This model starts from masks, so start noise has no meaning. Leave it out, and "
                "choose a seed."
            )
        if self.noise is not None and self.noise.shape != (self.num, *model.shape):
            raise UserError(
                f"The noise has shape {self.noise.shape}, and this model needs "
                f"{(self.num, *model.shape)} (NHWC for images: channels come last)."
            )
        if self.noise is not None and sampling.adds_noise(self.sampler, model.process):
            warn(
                "This solver adds fresh noise as it goes, so the start noise does not fix the "
                "sample: the seed decides it too. heun, euler and ddim add none."
            )

    @property
    def description(self) -> Description:
        own = self.model.description
        return own if self.noise is None else own.sized_for(self.noise.shape)

    def batches(
        self,
        times: np.ndarray | None = None,
        edit_at: Callable[[np.ndarray], tuple[Any, Any]] | None = None,
        posterior: Posterior | None = None,
        part: tuple[int, int] = (0, 1),
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Returns a stream of the solver's output, each batch with its rows.

        Args:
            times: In place of the sampler's grid.
            edit_at: Gives some rows the data to start from, and what was observed of them.
                Either may be None. By default, what was observed is the request's prefix.
            posterior: The guidance that is given what was observed.
            part: `(i, n)` yields only every n-th batch from the i-th on, for one of n processes.
        """
        model, sampler = self.description, self.sampler
        times = sampler.grid(model.process, sampler.steps) if times is None else times
        wrappers = guidance_of(model, sampler, self.guide, self.request.negative_conditions)
        wrappers += tuple(map(_as_pytree, self.wrappers)) + ((posterior,) if posterior else ())
        shared = self.model.params, wrappers, *_traced_grid(times), np.uint32(self.seed)

        def inputs_at(rows: np.ndarray) -> tuple[Any, ...]:
            noise = None if self.noise is None else np.asarray(self.noise[rows], np.float32)
            return noise, *(edit_at(rows) if edit_at else (None, self.request.known_at(rows)))

        settings = model, sampling.as_solver(sampler.solver), sampler.clip
        inputs = self.request.labels_at, inputs_at, self.num, self.batch_size, part
        return batch_runner.run(_sample, settings, shared, self.model.on_devices, *inputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sample(
    model: Description,
    solver: Solver,
    clip: bool,
    params: Params,
    wrappers: tuple[Wrapper, ...],
    times: jax.Array,
    steps: jax.Array,
    seed: jax.Array,
    rows: jax.Array,
    labels: Labels,
    noise: jax.Array | None,
    start: jax.Array | None,
    observed: Inpainting | jax.Array | None,
) -> jax.Array:
    """Samples from noise, or from `start` with noise on it. The last wrapper gets `observed`."""
    process = model.process
    of_one = functools.partial(process.noise, shape=model.shape)
    noise_at = functools.partial(batch_runner.per_row, of_one, seed, rows)
    noise = noise_at(0) if noise is None else noise
    first = None
    if process.is_absorbing:  # What is known is visible from the start, and needs no guidance.
        first = process.prior(noise, times[0])
        first = first if start is None else process.corrupt(start, noise, times[0])
        first, observed = (
            observed.imposed(first) if isinstance(observed, Inpainting) else first,
            None,
        )
    elif start is not None:
        noise = process.noised(start, noise, times[0]) / process.path.start_deviation(times[0])
    if observed is not None:
        wrappers = *wrappers[:-1], cast(Posterior, wrappers[-1]).replace(observed=observed)
    # The posterior then differentiates the reward's own linearisation of the network.
    is_nested = observed is not None and any(isinstance(each, Reward) for each in wrappers)
    denoise = NetworkDenoiser(model.bind(params), process, labels, wrappers + (Clipping(),) * clip)
    with in_forward_mode() if is_nested else contextlib.nullcontext():
        x = sampling.sample(
            denoise, process, solver, times, noise, lambda i: noise_at(i + 1), steps, first
        )
    x = observed.imposed(x) if isinstance(observed, Inpainting) else x
    return x if start is None else jnp.where(steps == 0, start, x)


def decode(model: Description, x: jax.Array, *, past_range: bool = False) -> jax.Array:
    """Maps the model's space to the data's own units, or to pixels from 0 to 1.

    With `past_range`, a pixel beyond black or white keeps its gradient, and so can be led back.
    """
    decoded = model.codec.decode(x)
    if scale := model.scale:
        is_fixed = scale.is_constant | (model.never_observed if model.missing else False)
        return (
            jnp.where(is_fixed, np.array(scale.mean, "f4"), decoded) if is_fixed.any() else decoded
        )
    if model.is_float:
        return decoded
    values = (decoded + 1) / 2
    fixed = jax.lax.stop_gradient(values)
    is_free = past_range | (fixed == fixed.clip(0, 1))
    return fixed.clip(0, 1) + jnp.where(is_free, values - fixed, 0)


def invert(
    model: Trained,
    images: np.ndarray,
    request: SampleRequest,
    sampler: Sampler,
    batch_size: int | None,
) -> np.ndarray:
    """Returns the start noise of each image."""
    description = model.description
    batch_runner.check(len(images), 0, batch_size)
    inputs = request.labels_at, lambda rows: (model.encode(images[rows]),)
    settings = description, sampling.as_solver(sampler.solver)
    grid = _traced_grid(sampler.grid(description.process, sampler.steps))
    shared = model.params, _wrappers(description, sampler, request.negative_conditions), *grid
    counts = len(images), batch_size
    batches = batch_runner.run(_invert, settings, shared, model.on_devices, *inputs, *counts)
    return np.concatenate([noise for noise, _ in batches])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _invert(
    model: Description,
    solver: Solver,
    params: Params,
    wrappers: tuple[Wrapper, ...],
    times: jax.Array,
    steps: jax.Array,
    rows: jax.Array,
    labels: Labels,
    x: jax.Array,
) -> jax.Array:
    with in_float32(model) as exact:
        denoise = NetworkDenoiser(exact.bind(params), model.process, labels, wrappers)
        return sampling.invert(denoise, gaussian(model.process), solver, times, x, steps)


def predict_data(
    model: Description,
    sampler: Sampler,
    params: Params,
    x: jax.Array,
    t: jax.Array,
    labels: Labels,
) -> jax.Array:
    wrappers = _wrappers(model, sampler, split_off_negatives(as_mapping(labels))[1])
    return cast(jax.Array, _predict_data(model, params, wrappers, x, t, labels))


@functools.partial(jax.jit, static_argnums=0)
def _predict_data(
    model: Description,
    params: Params,
    wrappers: tuple[Wrapper, ...],
    x: jax.Array,
    t: jax.Array,
    labels: Labels,
) -> jax.Array:
    first, last = model.process.time_range
    # Unlike `clip`, this keeps the whole derivative at an end.
    t = jnp.where(t < first, first, jnp.where(t > last, last, t))
    with in_forward_mode(), in_float32(model) as exact:
        return NetworkDenoiser(exact.bind(params), model.process, labels, wrappers)(x, t).data


@contextlib.contextmanager
def in_float32(model: Description) -> Iterator[Description]:
    """Yields the model as measurements trace it: in float32, with no matmul rounded."""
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


def _has_learned(model: Description, guidance: Guidance) -> bool:
    """A network that takes its guidance knows only that on every channel and condition."""
    on_all = set(guidance.on or model.droppable) == set(model.droppable)
    is_plain = on_all and guidance.channels is None and guidance.scale > 1
    return is_plain and traits_of(model.network).takes_guidance


def _as_pytree(wrapper: Wrapper) -> Wrapper:
    if inspect.isfunction(wrapper):
        return jax.tree_util.Partial(wrapper)
    are_arrays = (
        isinstance(x, jax.Array | np.ndarray | numbers.Number) for x in jax.tree.leaves(wrapper)
    )
    if not (callable(wrapper) and all(are_arrays)):
        raise UserError(
            f"The wrapper {type(wrapper).__name__} is neither a function nor a callable pytree of "
            "arrays. Subclass flax.struct.PyTreeNode, and give each field that is no array "
            "flax.struct.field(pytree_node=False)."
        )
    return wrapper
