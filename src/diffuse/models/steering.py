"""Checks a user's operator, measurement or reward, and makes guidance of them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from diffuse.diffusion import steering
from diffuse.diffusion.consistency import time_at_level
from diffuse.diffusion.guidance import Guidance, Wrapper
from diffuse.diffusion.paths import DiscretePath, VPPath
from diffuse.diffusion.process import gaussian
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.solvers import DDIM
from diffuse.diffusion.timesteps import padded
from diffuse.errors import UserError, brief, suggest
from diffuse.models import inference, tracing, validation
from diffuse.models.description import Description
from diffuse.models.sample_request import SampleRequest
from diffuse.nn.protocol import traits_of
from diffuse.utils.progress import say, warn

Function = Callable[[jax.Array], Any]
"""An operator or a reward: a JAX function of a batch of examples, as `Model.decode` gives them."""
METHODS = {"mmps": steering.MomentMatching, "dps": steering.DPS, "diffpir": steering.DiffPIR}
STEPS = 32
_SOLVER = "dpmpp_2m_sde"
# Their strengths are those of the papers, and so need about as many steps.
_PAPERS_STEPS: dict[type, int] = {steering.DPS: 500, steering.DiffPIR: 100}
_ITERATIONS, _SOLVED_WHOLE = 2, 64
# No measurement counts as more exact than this, in the model's space. Float32 could not solve it.
_LEAST_NOISE = 1e-3
# A function is tried near the data's mean, where it must be finite, and then further out.
_NEAR, _OFFSETS = 4, (-3.0, -0.8, 0.8, 3.0)
_TRIED = _NEAR + len(_OFFSETS)


class _Tried(NamedTuple):
    """A function of the model's space, its row for an example, and its values near the mean."""

    traced: tracing.Traced
    row: jax.ShapeDtypeStruct
    values: np.ndarray


class _Misfit(flax.struct.PyTreeNode):
    """A measured value that is NaN has none."""

    operator: tracing.Traced
    noise_std: Any

    def __call__(self, x: jax.Array, measured: jax.Array) -> jax.Array:
        errors = self.operator(x) - jnp.nan_to_num(measured)
        return jnp.where(jnp.isnan(measured), 0, errors) / self.noise_std


def rewarding(model: Description, reward: Function | None, scale: float) -> tuple[Wrapper, ...]:
    """Returns the guidance that a reward stands for."""
    if reward is None and scale != 1:
        raise UserError("`reward_scale` scales a reward. Give `reward` too, or leave it out.")
    if not math.isfinite(scale):
        raise UserError(f"`reward_scale` must be a finite number, not {scale}.")
    if reward is None or not scale:
        return ()
    return (steering.Reward(_tried(model, reward, "reward").traced, float(scale)),)


def steps_for_reward(model: Description) -> int:
    """A few-step model follows a reward only in many steps."""
    return max(model.sampler.steps, STEPS if traits_of(model.network).few_step else 1)


def plan(
    model: Description,
    measured: npt.ArrayLike,
    operator: Function,
    noise_std: npt.ArrayLike = 0.0,
    method: str = "mmps",
    strength: float | None = None,
    iterations: int | None = None,
) -> "Restoration":
    """Checks a request. The arguments are those of `Model.restore`."""
    _check_method(method, strength, iterations)
    if callable(measured) and not callable(operator):
        raise UserError("`restore` takes the measurement first, and then the operator.")
    tried = _tried(model, operator, "operator")
    values, std = _measured(model, measured, tried.row), _noise_std(model, noise_std, tried)
    # Each pass through an operator of latents runs the decoder, which may outweigh the network.
    settings: dict[str, Any] = {"operator_iterations": 1} if model.is_latent else {}
    if strength is not None:
        settings["strength"] = float(strength)
    if method == "mmps":
        size = min(values.shape[1], math.prod(model.shape))
        settings["iterations"] = iterations or (size if size <= _SOLVED_WHOLE else _ITERATIONS)
    if method == "dps":
        unit = np.sqrt(np.mean(np.square(model.scale.std))) if model.scale else 0.5
        settings["noise_std"] = std / np.float32(unit)
    return Restoration(model, values, METHODS[method](_Misfit(tried.traced, std), **settings))


@dataclasses.dataclass(frozen=True, eq=False)
class Restoration:
    """A checked request. The rows of `measured` are flat and real, and repeat in turn."""

    model: Description
    measured: np.ndarray
    posterior: steering.Posterior

    def defaults(self) -> dict[str, Any]:
        """Fresh noise washes out the early steps' errors, which a deterministic solver keeps."""
        method, path = type(self.posterior), self.model.process.path
        steps = _PAPERS_STEPS.get(method, STEPS)
        return {
            "solver": DDIM(eta=1.0) if method in _PAPERS_STEPS else _SOLVER,
            "steps": min(steps, path.steps // 2) if isinstance(path, DiscretePath) else steps,
        }

    def count(self, num: int | None, request: SampleRequest, noise: np.ndarray | None) -> int:
        """By default, one sample for each row of the noise, or else of the longest input."""
        if num is not None:
            return num
        return max(len(self.measured), request.count or 0) if noise is None else len(noise)

    def batches(
        self,
        model: validation.Trained,
        request: SampleRequest,
        sampler: Sampler,
        guide: validation.Trained | None,
        num: int,
        seed: int,
        noise: np.ndarray | None,
        batch_size: int | None,
        wrappers: Sequence[Wrapper] = (),
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Returns a stream of the solver's output, each batch with its rows."""
        inference.check_sampler(self.model, sampler, guide.description if guide else None)
        is_unlabelled = np.all(np.asarray(request.classes) == len(self.model.class_names))
        if is_unlabelled and not (self.model.conditions or guide):
            # Both sides of the guidance would be the same, at twice the cost.
            sampler = dataclasses.replace(sampler, guidance=Guidance())
        # A scheduler's own clipping and variance are made for its grid, and for plain samples.
        plain = next((name for name, own in sampler.variants if own == sampler.solver), None)
        sampler = dataclasses.replace(sampler, solver=plain or sampler.solver, variants=())
        sampling = inference.Sampling(
            model, request, sampler, num, seed, guide, wrappers, noise, batch_size
        )
        if len(self.measured) > num:
            say(f"note: Only {num:,} of the {len(self.measured):,} measurements are used.")
        posterior, times = self.posterior, self._times(sampler)
        if isinstance(posterior, steering.DPS):
            posterior = posterior.replace(times=padded(times))
        batches = sampling.batches(times, lambda rows: (None, self._at(rows)), posterior)
        return self._checked(batches)

    def _times(self, sampler: Sampler) -> np.ndarray:
        """DDPM's equal steps spend half their number on noise that hides nearly everything.

        Such a model takes equal steps in σ/(α + σ) instead, as a flow model does. It starts half a
        step in, since at the very end its estimate of the data is mostly its own error.
        """
        process, steps = gaussian(self.model.process), sampler.steps
        if not isinstance(process.path, DiscretePath | VPPath):
            return sampler.grid(process, steps)
        levels = np.minimum(np.linspace(1, 0, steps + 1), 1 - 0.5 / steps)
        times = time_at_level(process, jnp.asarray(padded(levels)))
        return np.append(np.asarray(times)[:steps], 0)

    def _at(self, rows: np.ndarray) -> np.ndarray:
        return self.measured[rows % len(self.measured)]

    def _checked(
        self, batches: Iterator[tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for x, rows in batches:
            check_finite(x, "operator")
            if rows[0] == 0:
                self._warn_of_misfit(x[:_TRIED], self._at(rows[:_TRIED]))
            yield x, rows

    def _warn_of_misfit(self, x: np.ndarray, measured: np.ndarray) -> None:
        """Samples look plausible whatever was measured, so a wrong unit would go unseen."""
        misfit: Any = self.posterior.misfit
        found = np.asarray(_try(misfit.operator, np.resize(x, (_TRIED, *x.shape[1:])))[0])
        errors = (found[: len(x)] - measured).astype(float)
        miss, size = (np.sqrt(np.nanmean(np.square(v, dtype=float))) for v in (errors, measured))
        if np.nanmean((errors / misfit.noise_std) ** 2) > 3**2 and miss > size / 3 > 0:
            units = "the data's own units" if self.model.is_float else "pixels from 0 to 1"
            warn(
                f"The samples miss the measurement by {miss:.3g} (RMS), and its own size is "
                f"{size:.3g}. Check that it is the operator's result for {units}, and check "
                "`noise_std`. Otherwise take more steps."
            )


def check_finite(x: np.ndarray, role: str) -> None:
    if not np.isfinite(x).all():
        raise UserError(
            f"The samples hold NaN or infinity. The {role} or its gradient gave that for a "
            "predicted example, which may lie outside the data's range: clip what goes into a "
            "logarithm, a root or a division. Otherwise steer less strongly, or take more steps."
        )


def row_of(model: Description, function: Function, role: str) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of what an operator or a reward gives for each example."""
    if not callable(function) or isinstance(function, type):
        raise UserError(
            f"The {role} must be a JAX function of a batch of examples, not {function!r:.60}."
        )
    # No axis of an example has this size, so none can pass for the batch's.
    count = next(size for size in range(2, 99) if size not in model.image_shape)
    batch = jax.ShapeDtypeStruct((count, *model.image_shape), jnp.float32)
    try:
        found = jax.eval_shape(lambda x: function(x), batch)
    except UserError:
        raise
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UserError(
            f"The {role} is not differentiable, since JAX cannot trace it ({brief(error)}). Write "
            "it with jax.numpy and jnp.where, with no NumPy, `if` or boolean index on the examples."
        ) from error
    except Exception as error:
        raise UserError(
            f"The {role} fails on a batch of shape {batch.shape}, with channels last. "
            + brief(error)
        ) from error
    is_array = isinstance(found, jax.ShapeDtypeStruct)
    fits = is_array and found.shape[:1] == (count,) and found.size
    if not fits or (role == "reward" and (found.size != count or found.dtype.kind == "c")):
        given = f"{found.dtype} of shape {found.shape}" if is_array else f"a {type(found).__name__}"
        wanted = "one real number" if role == "reward" else "one array, with a row"
        raise UserError(
            f"The {role} returns {given} for a batch of shape {batch.shape}. It must return "
            f"{wanted} for each example."
        )
    if not jnp.issubdtype(found.dtype, jnp.inexact):
        raise UserError(f"The {role} is not differentiable: it returns {found.dtype}. Give floats.")
    return jax.ShapeDtypeStruct(found.shape[1:], found.dtype)


def _tried(model: Description, function: Function, role: str) -> _Tried:
    model.refuse_if_distilled("a reward" if role == "reward" else "restoring")
    gaussian(model.process, "A reward" if role == "reward" else "Restoring")
    function = tracing.without_jit(function)
    row = row_of(model, function, role)

    def of_model_space(x: jax.Array) -> jax.Array:
        values = function(inference.decode(model, x, past_range=role == "operator"))
        parts = jnp.stack([values.real, values.imag]) if row.dtype.kind == "c" else values
        return jnp.asarray(parts, jnp.float32)

    try:
        traced = tracing.trace(of_model_space, model.shape)
    except (TypeError, ValueError, NotImplementedError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"The {role} is not differentiable ({brief(error)}). Write it with operations that "
            "jax.grad can pass through."
        ) from error
    noise = np.random.default_rng(0).standard_normal((_TRIED, *model.shape), np.float32)
    offsets = np.array([0] * _NEAR + [*_OFFSETS], np.float32).reshape(-1, *[1] * len(model.shape))
    values, slopes = map(np.asarray, _try(traced, offsets + noise * np.where(offsets, 1, 0.1)))
    for found, what in (values, f"The {role}"), (slopes, f"The gradient of the {role}"):
        if not np.isfinite(found[:_NEAR]).all():
            raise UserError(
                f"{what} gives NaN or infinity for an ordinary example. Check its arrays, and add "
                "a little to what goes into a logarithm, a root, a norm or a division."
            )
    if not (slopes > 0).any():
        raise UserError(
            f"The {role} is not differentiable, or is constant: its gradient is zero wherever it "
            "was tried. Replace any rounding, comparison, argmax or stop_gradient by something "
            "smooth."
        )
    return _Tried(traced, row, values[:_NEAR])


@jax.jit
def _try(function: tracing.Traced, examples: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each example's values, and the steepest slope of a mixture of them."""

    def of_one(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, pull_back = jax.vjp(function, x[None])
        (slope,) = pull_back(jnp.cos(jnp.arange(values.size, dtype=values.dtype))[None])
        return values[0], jnp.where(jnp.isnan(slope), jnp.inf, jnp.abs(slope)).max()

    return jax.lax.map(of_one, examples)  # A decoder's gradient takes much memory.


def _check_method(method: str, strength: float | None, iterations: int | None) -> None:
    if method not in METHODS:
        raise UserError(f"There is no method {method!r}. {suggest(str(method), METHODS)}")
    if strength is not None and method == "mmps":
        raise UserError(
            "Moment matching has no `strength`. Leave it out, or choose dps or diffpir."
        )
    if strength is not None and not 0 < strength < math.inf:
        raise UserError(f"`strength` must be a positive number, not {strength}.")
    if iterations is not None and method != "mmps":
        raise UserError(f"`iterations` is for the method mmps. Leave it out for {method}.")
    if iterations is not None and not (isinstance(iterations, int | np.integer) and iterations > 0):
        raise UserError(f"`iterations` must be a whole number from 1, not {iterations}.")


def _measured(model: Description, given: npt.ArrayLike, row: jax.ShapeDtypeStruct) -> np.ndarray:
    """One measurement needs no first axis, and one channel no last."""
    values = validation.as_array(given, "measured", lambda x: validation.colours(x, model.channels))
    if values.dtype.kind not in "buifc" or np.isinf(values).any():
        raise UserError("`measured` must hold finite numbers, and NaN where one is missing.")
    if values.dtype.kind == "c" and row.dtype.kind != "c":
        raise UserError(
            "`measured` is complex, and the operator's result is real. Make them agree."
        )
    forms = [row.shape, row.shape[:-1] if row.shape[-1:] == (1,) else row.shape]
    if not (values.size and any(form in (values.shape, values.shape[1:]) for form in forms)):
        raise UserError(
            f"`measured` has shape {values.shape}, and the operator returns the shape {row.shape} "
            "for each example. Make them agree, with a first axis for several."
        )
    values = values.reshape(-1, row.size)
    if values.dtype == np.uint8 and not model.is_float:
        values = values / np.float32(255)
    if (gaps := np.isnan(values)).all(axis=1).any():
        raise UserError(
            f"Row {gaps.all(axis=1).argmax()} of `measured`, counted from 0, is all NaN, so it "
            "says nothing. Leave it out, or check what made it."
        )
    if gaps.any():
        say(f"note: {gaps.sum():,} of the {gaps.size:,} measured values are NaN, and are left out.")
    parts = [values.real, values.imag] if row.dtype.kind == "c" else [values]
    return np.concatenate([np.where(gaps, np.nan, part) for part in parts], 1, dtype=np.float32)


def _noise_std(model: Description, given: npt.ArrayLike, tried: _Tried) -> np.ndarray:
    """Returns that of each flat value. None is 0, whatever the units of the measurement."""
    std, shape = validation.as_array(given, "noise_std", np.asarray), tried.row.shape
    if std.dtype.kind not in "uif" or not np.all((std >= 0) & (std < np.inf)):
        raise UserError(f"`noise_std` must be finite and at least 0, not {given!r:.60}.")
    std = std[..., None] if (*std.shape, 1) == shape else std
    # How far each value moves when the model's space does by 1.
    variance = 100 * tried.values.astype(float).var(axis=0).reshape(-1, *shape)
    try:
        std = np.broadcast_to(np.broadcast_to(std, shape), variance.shape)
    except ValueError:
        raise UserError(
            f"`noise_std` has shape {std.shape}, and a measurement {shape}. Give one number, or "
            "an array that broadcasts to that."
        ) from None
    # A value's own variance may be rounding alone, so exact ones share that of their channel.
    channels = model.channels if shape[-1:] == (model.channels,) else 1
    shared = variance.reshape(-1, channels).mean(axis=0)
    shared = np.where(shared, shared, shared.max() or 1)
    least = _LEAST_NOISE * np.sqrt(np.where(std, variance, shared))
    return np.maximum(std, least).astype(np.float32).ravel()
