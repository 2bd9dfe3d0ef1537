"""A trained model, and sampling from it."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from diffuse import pixels
from diffuse.diffusion import codecs, sampling
from diffuse.diffusion.guidance import Guidance, InternalGuidance, Wrapper
from diffuse.diffusion.process import Process, gaussian
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.solvers import Solver
from diffuse.errors import UserError, suggest
from diffuse.models import batch_runner, editing, forecasting, inference, likelihood, steering
from diffuse.models.description import Description
from diffuse.models.device_weights import DeviceWeights
from diffuse.models.sample_request import (
    GivenLabels,
    Inputs,
    SampleRequest,
    check_keywords,
    make_request,
)
from diffuse.models.validation import checked_images
from diffuse.utils.trees import Params

_Settings = TypeVar("_Settings", Sampler, Guidance, InternalGuidance)


class SampleBatch(NamedTuple):
    """A batch of the solver's output, its classes, and which rows of the request it is."""

    x: np.ndarray
    labels: np.ndarray
    request: SampleRequest
    rows: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `diffuse.load` returns."""

    description: Description
    params: Params = dataclasses.field(repr=False)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.description.class_names

    @functools.cached_property
    def on_devices(self) -> DeviceWeights:
        """The copies of the weights that the last call used."""
        return DeviceWeights()

    def sample(
        self,
        num: int | None = None,
        labels: GivenLabels = None,
        seed: int = 0,
        *,
        solver: Solver | str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        guidance_channels: int | None = None,
        guidance_interval: tuple[float, float] | None = None,
        guide: "Model | None" = None,
        batch_size: int | None = None,
        noise: npt.ArrayLike | None = None,
        guidance_on: Sequence[str] | None = None,
        internal_guidance: float | None = None,
        internal_guidance_interval: tuple[float, float] | None = None,
        wrappers: Sequence[Wrapper] = (),
        reward: steering.Function | None = None,
        reward_scale: float = 1.0,
        cut_prompts: bool = False,
        **inputs: Inputs,
    ) -> np.ndarray:
        """Returns `num` examples, such as NHWC images: uint8, or float32 in the data's own units.

        Settings left out are the model's own.

        Args:
            num: By default 16, or one for each row of `noise` or of the longest input.
            noise: Unit Gaussian start noise in the model's space, such as `invert` gives.
            labels: Class numbers or names, repeated in turn. By default, every class in turn.
                Beside other conditions, by default the null class.
            inputs: The `prompt`, `source`, `mask` and `vectors` that the model takes, repeated in
                turn. Guidance moves away from any `negative_prompt`.
            guidance_on: The conditions to guide on, by name. By default, all.
            seed: With its index, it alone decides an image's noise.
            guide: A weaker model to guide away from, in place of this one without its label.
            internal_guidance: The scale of guidance away from the network's auxiliary head.
            wrappers: Guidance of your own, around the model's. The first is the innermost.
            reward: A JAX function with a number for each example of a batch, as `decode` gives
                it. Samples move towards p(x)·exp(reward_scale·reward(x)).
            cut_prompts: Cuts a prompt that is too long for the model, which is otherwise refused.
        """
        check_keywords(self.description, inputs, self.sample)
        start = None if noise is None else np.atleast_1d(noise)
        sized = self.description if start is None else self.description.sized_for(start.shape)
        rewarding = steering.rewarding(sized, reward, reward_scale)
        if rewarding and steps is None:
            steps = steering.steps_for_reward(self.description)
        sampler = self.sampler(
            solver=solver,
            steps=steps,
            guidance=guidance,
            guidance_channels=guidance_channels,
            guidance_interval=guidance_interval,
            guidance_on=guidance_on,
            internal_guidance=internal_guidance,
            internal_guidance_interval=internal_guidance_interval,
        )
        request = make_request(self.description, labels, inputs, cut_prompts=cut_prompts)
        if num is None:
            num = (request.count or 16) if start is None else len(start)
        batches = self.batches(
            num,
            request,
            seed,
            sampler=sampler,
            guide=guide,
            noise=start,
            batch_size=batch_size,
            wrappers=(*wrappers, *rewarding),
        )
        results = []
        for batch in batches:
            if rewarding:
                steering.check_finite(batch.x, "reward")
            results.append(self.finished(batch))
        return np.concatenate(results)

    def restore(
        self,
        measured: npt.ArrayLike,
        operator: steering.Function,
        noise_std: npt.ArrayLike = 0.0,
        num: int | None = None,
        labels: GivenLabels = None,
        seed: int = 0,
        *,
        method: str = "mmps",
        strength: float | None = None,
        iterations: int | None = None,
        guide: "Model | None" = None,
        batch_size: int | None = None,
        noise: npt.ArrayLike | None = None,
        wrappers: Sequence[Wrapper] = (),
        reward: steering.Function | None = None,
        reward_scale: float = 1.0,
        cut_prompts: bool = False,
        **settings: Any,
    ) -> np.ndarray:
        """Samples the posterior, given that measured = operator(x) + noise_std·Gaussian noise.

        Args:
            measured: Real or complex rows, which repeat in turn. NaN is a value that is missing.
            operator: A JAX function with a row for each example of a batch, as `decode` gives it.
                `diffuse.operators` has the usual ones.
            noise_std: A number, or an array that broadcasts to a row. Of a complex value, the real
                and the imaginary part each have this much.
            num: By default one for each row.
            labels: Repeated in turn. By default the null class, if the model has one.
            method: `mmps`, which is moment matching, `dps` or `diffpir`.
            strength: ζ of DPS, or λ of DiffPIR.
            iterations: The most backward passes in a step of moment matching.
            settings: The inputs and the other arguments of `sample`. The solver and the steps have
                defaults of their own here.
        """
        check_keywords(self.description, settings, self.restore, self.sampler)
        start = None if noise is None else np.atleast_1d(noise)
        sized = self.description if start is None else self.description.sized_for(start.shape)
        job = steering.plan(sized, measured, operator, noise_std, method, strength, iterations)
        settings, inputs = self._split(settings)
        request = make_request(sized, labels, inputs, every_class=False, cut_prompts=cut_prompts)
        sampler = self.sampler(**job.defaults() | settings)
        num = job.count(num, request, start)
        wrappers = *wrappers, *steering.rewarding(sized, reward, reward_scale)
        batches = job.batches(self, request, sampler, guide, num, seed, start, batch_size, wrappers)
        return np.concatenate([request.imposed(self.to_images(x), rows) for x, rows in batches])

    def edit(
        self,
        images: npt.ArrayLike,
        labels: GivenLabels = None,
        seed: int = 0,
        *,
        mask: npt.ArrayLike | None = None,
        strength: float | None = None,
        upscale: int = 1,
        num: int | None = None,
        guide: "Model | None" = None,
        batch_size: int | None = None,
        noise: npt.ArrayLike | None = None,
        wrappers: Sequence[Wrapper] = (),
        reward: steering.Function | None = None,
        reward_scale: float = 1.0,
        cut_prompts: bool = False,
        **settings: Any,
    ) -> np.ndarray:
        """Redraws, inpaints or enlarges NHWC images: uint8, or floats in the data's own units.

        Args:
            labels: Repeated in turn. By default the null class, if the model has one.
            mask: Redraws where it is true or white, and keeps the rest. Several repeat in turn.
                Missing values, which are NaN, are filled in with or without it.
            strength: The fraction of noise to start from: 0 changes nothing, and 1 is pure noise.
            upscale: How many times smaller the images are than the model's.
            num: By default one for each image. The images repeat in turn.
            settings: The inputs and the other arguments of `sample`.
        """
        check_keywords(self.description, settings, self.edit, self.sampler)
        edit = editing.plan(self.description, images, mask, strength, upscale)
        settings, inputs = self._split(settings)
        wrappers = *wrappers, *steering.rewarding(self.description, reward, reward_scale)
        request = edit.request(labels, inputs, cut_prompts=cut_prompts)
        sampler = self.sampler(steps=edit.steps(settings.pop("steps", None)), **settings)
        start = None if noise is None else np.atleast_1d(noise)
        batches = edit.batches(
            self, request, sampler, guide, num, seed, start, batch_size, wrappers
        )
        return np.concatenate(
            [edit.imposed(self.to_images(x), rows, request) for x, rows in batches]
        )

    def forecast(
        self,
        history: Any,
        leads: int = forecasting.LEADS,
        members: int = forecasting.MEMBERS,
        seed: int = 0,
        *,
        time: Any = None,
        inflation: float | None = None,
        guide: "Model | None" = None,
        batch_size: int | None = None,
        **settings: Any,
    ) -> np.ndarray:
        """Returns (members, leads, *grid, channels), in the data's own units.

        Args:
            history: The frames up to the start, oldest first: an array with channels last, an
                xarray object, or a file. The model takes as many of the last as it needs.
            time: The date of the last frame, for an array, such as `2019-03-24T06:00`.
            inflation: The factor on the sampler's noise, which widens the ensemble.
            settings: The sampler's, as for `sample`.
        """
        frames = forecasting.history_as_frames(self.description, history, time)
        for name in settings.keys() - (known := inspect.signature(self.sampler).parameters.keys()):
            raise UserError(f"`forecast` has no argument `{name}`. {suggest(name, known)}")
        request = np.array([len(frames) - 1]), leads, members, seed, self.sampler(**settings)
        job = forecasting.RollOut(self, frames, *request, guide, batch_size, inflation)
        return next(job.forecasts())

    def log_likelihood(
        self,
        images: npt.ArrayLike,
        labels: GivenLabels = None,
        seed: int = 0,
        *,
        steps: int = likelihood.STEPS,
        batch_size: int | None = None,
        cut_prompts: bool = False,
        **inputs: Inputs,
    ) -> np.ndarray:
        """Returns each image's log-likelihood in nats, by the probability-flow ODE.

        For uint8 images it estimates a lower bound on the log-probability. For floats it is the
        log-density in the data's own units. For tokens it estimates a lower bound, from `steps`
        maskings of each. Labels and inputs are as for `denoise`.
        """
        check_keywords(self.description, inputs, self.log_likelihood)
        likelihood.check_request(self.description, steps)
        request = make_request(
            self.description, labels, inputs, every_class=False, cut_prompts=cut_prompts
        )
        batches = likelihood.batches(self, images, request, steps, seed, batch_size)
        return np.concatenate(list(batches))

    def denoise(
        self,
        x: jax.typing.ArrayLike,
        t: npt.ArrayLike,
        labels: GivenLabels | jax.Array = None,
        *,
        guidance: float = 1.0,
        internal_guidance: float = 1.0,
        cut_prompts: bool = False,
        **inputs: Inputs,
    ) -> jax.Array:
        """Returns the predicted data. It works under `jax.jit`, `jax.grad` and `jax.jvp`.

        Args:
            x: A noisy batch in the model's space, such as `add_noise` gives.
            t: A time, or one for each example. 0 is the data.
            labels: Repeated in turn. By default the null class, if the model has one.
            inputs: As for `sample`. They cannot be traced.
        """
        check_keywords(self.description, inputs, self.denoise)
        x = self._checked_input(x)
        count, description = len(x), self.description
        request = make_request(
            description, labels, inputs, every_class=False, cut_prompts=cut_prompts
        )
        sampler = self.sampler(guidance=guidance, internal_guidance=internal_guidance)
        inference.check_sampler(description, sampler)
        everywhere = Sampler(
            guidance=dataclasses.replace(sampler.guidance, interval=None),
            internal_guidance=InternalGuidance(internal_guidance),
        )
        batch = x, self._checked_times(t, count), request.labels_at(np.arange(count))
        return inference.predict_data(description, everywhere, self.params, *batch)

    def add_noise(
        self,
        images: npt.ArrayLike,
        t: npt.ArrayLike,
        *,
        seed: int = 0,
        noise: jax.typing.ArrayLike | None = None,
    ) -> jax.Array:
        """Returns α(t)·data + σ(t)·noise, in the model's space. `images` are as for `encode`."""
        data = self.encode(images)
        if noise is None:
            noise = self.description.process.noise(jax.random.key(seed), data.shape)
        else:
            noise = self._checked_input(noise)
        times = self._checked_times(t, len(data))
        return self.description.process.corrupt(data, noise, times)

    def invert(
        self,
        images: npt.ArrayLike,
        labels: GivenLabels = None,
        *,
        solver: Solver | str = "heun",
        steps: int | None = None,
        guidance: float = 1.0,
        batch_size: int | None = None,
        internal_guidance: float | None = None,
        cut_prompts: bool = False,
        **inputs: Inputs,
    ) -> np.ndarray:
        """Returns the noise from which `sample`, with these same settings, generates the images.

        `images` are as for `encode`, and the rest as for `sample`. The solver must add no noise.
        """
        check_keywords(self.description, inputs, self.invert)
        gaussian(self.description.process, "Inverting")
        sampler = self.sampler(
            solver=solver, steps=steps, guidance=guidance, internal_guidance=internal_guidance
        )
        inference.check_sampler(self.description, sampler)
        self.description.refuse_if_distilled("inverting")
        has_memory = sampling.as_solver(sampler.solver).init(jnp.zeros(1)) is not None
        if has_memory or sampling.adds_noise(sampler, self.description.process):
            raise UserError(
                "A solver that adds noise, or reuses earlier steps, cannot be undone. Choose heun, "
                "euler or ddim."
            )
        request = make_request(self.description, labels, inputs, cut_prompts=cut_prompts)
        if (
            np.isnan(np.asarray(images, np.float32)).sum()
            > len(np.atleast_1d(images)) * self.description.never_observed.sum()
        ):
            raise UserError(
                "Examples with missing values cannot be inverted. Fill them in with `edit`."
            )
        return inference.invert(self, np.atleast_1d(images), request, sampler, batch_size)

    def encode(self, images: npt.ArrayLike) -> jax.Array:
        """Maps examples to the model's space.

        A model of bytes takes floats to be there already. A model of floats takes the data's units.
        """
        if self.description.kind.vocabulary_size:
            return jnp.asarray(checked_images(self.description, images), jnp.float32)
        batch, description = jnp.asarray(images), self.description
        batch = batch[..., None] if (*batch.shape[1:], 1) == description.image_shape else batch
        if description.scale and description.is_latent:
            return self._encoded_floats(batch.astype(jnp.float32))
        if scale := description.scale:
            batch = self._checked_input(batch.astype(jnp.float32))
            if scale.is_constant.any() and not isinstance(batch, jax.core.Tracer):
                scale.check_constants(np.asarray(batch), "Channel")
            encoded = description.codec.normalise(batch)
            return (
                jnp.where(description.never_observed, 0, encoded)
                if description.missing
                else encoded
            )
        if jnp.issubdtype(batch.dtype, jnp.floating):
            if not isinstance(batch, jax.core.Tracer) and not description.is_latent:
                _check_unit_range(batch)
            return self._checked_input(batch)
        if batch.dtype != np.uint8 or batch.shape[1:] != description.image_shape:
            raise UserError(
                f"The images are {batch.dtype} {batch.shape}. This model takes a uint8 batch of "
                f"{description.image_shape} images (NHWC)."
            )
        if codecs.is_pixels(description.codec):
            return pixels.to_unit_range(batch, description.pixel_margin)
        return description.codec.normalise(description.codec.encode(batch)[0].astype(jnp.float32))

    def decode(self, x: jax.typing.ArrayLike) -> jax.Array:
        """Maps the model's space to floats in the data's own units, or from 0 to 1 for 8-bit data.

        It is differentiable. Where the training data had no value, it gives the channel's mean.
        """
        x = jnp.asarray(x)
        sized = dataclasses.replace(self, description=self.description.sized_for(x.shape))
        return inference.decode(sized.description, sized._checked_input(x))

    def export(self, out: str | os.PathLike[str], format: str = "diffuse", **flags: Any) -> None:
        """Does what `diffuse export` does, with its flags as keywords."""
        from diffuse.convert import exporting  # It builds on this module.

        exporting.export(self, out, format=format, **flags)

    def sampler(
        self,
        *,
        solver: Solver | str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        guidance_channels: int | None = None,
        guidance_interval: tuple[float, float] | None = None,
        guidance_on: Sequence[str] | None = None,
        internal_guidance: float | None = None,
        internal_guidance_interval: tuple[float, float] | None = None,
    ) -> Sampler:
        """Returns the model's sampler with the given settings changed."""
        own = self.description.sampler
        interval = guidance_interval and tuple(guidance_interval)
        on = guidance_on and tuple(np.atleast_1d(guidance_on).tolist())
        guided = _changed(
            own.guidance, scale=guidance, channels=guidance_channels, interval=interval, on=on
        )
        interval = internal_guidance_interval and tuple(internal_guidance_interval)
        internal = _changed(own.internal_guidance, scale=internal_guidance, interval=interval)
        return _changed(
            own, solver=solver, steps=steps, guidance=guided, internal_guidance=internal
        )

    def to_images(self, x: jax.Array | np.ndarray) -> np.ndarray:
        """Decodes a batch in the model's space to uint8 pixels, or to the data's float32."""
        values, decode = np.asarray(x), self.description.codec.decode
        if self.description.is_latent:
            decoded = batch_runner.in_usual_sizes(decode, values)
        else:
            decoded = np.asarray(decode(values))  # type: ignore[arg-type]
        # As bytes they would pass for black or white, and get an ordinary score.
        if not (np.isfinite(values).all() and np.isfinite(decoded).all()):
            raise UserError(
                "The samples hold NaN or infinity. Try less guidance, more steps or an earlier "
                "checkpoint."
            )
        if scale := self.description.scale:
            decoded = np.where(scale.is_constant, np.array(scale.mean, np.float32), decoded)
            return np.where(self.description.never_observed, np.float32("nan"), decoded)
        return decoded if self.description.is_float else pixels.to_bytes(decoded)

    def finished(self, batch: SampleBatch) -> np.ndarray:
        """Decodes a batch, and imposes on it whatever its inputs fix exactly."""
        return batch.request.imposed(self.to_images(batch.x), batch.rows)

    def batches(
        self,
        num: int,
        labels: GivenLabels | SampleRequest = None,
        seed: int = 0,
        *,
        sampler: Sampler | None = None,
        guide: "Model | None" = None,
        noise: np.ndarray | None = None,
        batch_size: int | None = None,
        wrappers: Sequence[Wrapper] = (),
        part: tuple[int, int] = (0, 1),
    ) -> Iterator[SampleBatch]:
        """Checks the request, and returns exactly `num` samples as a stream.

        `noise` replaces the start noise. It is read a batch at a time, so it may be a memory map.
        `part=(i, n)` yields only every n-th batch from the i-th on, for one of n processes.
        """
        sampler = sampler or self.description.sampler
        request = (
            labels
            if isinstance(labels, SampleRequest)
            else make_request(self.description, labels, {})
        )
        job = inference.Sampling(
            self, request, sampler, num, seed, guide, wrappers, noise, batch_size
        )
        stream = job.batches(part=part)
        return (
            SampleBatch(x, np.asarray(request.classes_at(rows)), request, rows)
            for x, rows in stream
        )

    def _split(self, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the sampler's settings that have a value, and the inputs."""
        names = inspect.signature(self.sampler).parameters
        settings = {k: value for k, value in given.items() if k in names and value is not None}
        return settings, {k: value for k, value in given.items() if k not in names}

    def _encoded_floats(self, batch: jax.Array) -> jax.Array:
        """A latent of nothing but missing values is NaN, unless the data never had any there."""
        codec: Any = self.description.codec
        if not isinstance(batch, jax.core.Tracer):
            codec.data_scale().check_constants(np.asarray(batch), "Channel")
        return jnp.where(codec.unused_latents(), 0, codec.normalise(codec.encode(batch)[0]))

    def _checked_input(self, x: jax.typing.ArrayLike) -> jax.Array:
        x, shape = jnp.asarray(x), self.description.shape
        if x.shape[1:] != shape or not jnp.issubdtype(x.dtype, jnp.floating):
            raise UserError(
                f"The input is {x.dtype} {x.shape}. The model's space is a batch of {shape} "
                "floats, which `encode` and `add_noise` make from images."
            )
        return x.astype(jnp.float32)

    def _checked_times(self, t: Any, count: int) -> jax.Array:
        times, process = jnp.asarray(t, jnp.float32), self.description.process
        end = process.path.end if isinstance(process, Process) else process.time_range[1]
        if times.shape not in ((), (1,), (count,)):
            raise UserError(
                f"t has shape {times.shape}. Give one time, or one for each of {count}."
            )
        is_known = not isinstance(times, jax.core.Tracer)
        if is_known and not np.all((np.asarray(times) >= 0) & (np.asarray(times) <= end)):
            raise UserError(f"This model's time runs from 0, the data, to {end:g}. t lies outside.")
        return jnp.broadcast_to(times, (count,))


def _check_unit_range(images: jax.Array) -> None:
    if (largest := np.abs(np.asarray(images)).max(initial=0)) > 8:
        raise UserError(
            f"The images are floats as large as {largest:g}, and the model's space is about "
            "[-1, 1]. Give pixels from 0 to 255 as uint8."
        )


def _changed(settings: _Settings, **changes: object) -> _Settings:
    given: Any = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(settings, **given)
