"""A trained model, and sampling from it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from diffuse import pixels
from diffuse.diffusion import sampling
from diffuse.diffusion.codecs import Pixels
from diffuse.diffusion.denoisers import Denoiser, NetworkDenoiser, clipped
from diffuse.diffusion.sampling import Sampler
from diffuse.diffusion.solvers import Solver
from diffuse.errors import UserError, suggest
from diffuse.models.description import Description

Labels = Sequence[int | str] | None
_IMAGES_PER_DEVICE = 32


class Samples(NamedTuple):
    """A batch of the solver's output, in the model's space, and the labels asked for."""

    x: jax.Array
    labels: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """What `diffuse.load` returns."""

    description: Description
    params: Any = dataclasses.field(repr=False)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.description.class_names

    def sample(
        self,
        num: int = 16,
        labels: Labels = None,
        seed: int = 0,
        *,
        solver: Solver | str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        guidance_channels: int | None = None,
        guidance_interval: tuple[float, float] | None = None,
        guide: "Model | None" = None,
        batch_size: int | None = None,
    ) -> np.ndarray:
        """Returns `num` uint8 NHWC images. Settings left out are the model's own.

        Args:
            labels: Class numbers or names, repeated in turn. By default, every class in turn.
            seed: With its index, it alone decides an image's noise.
            guide: A weaker model to guide away from, in place of this one without its label.
        """
        sampler = self.sampler(
            solver=solver,
            steps=steps,
            guidance=guidance,
            guidance_channels=guidance_channels,
            guidance_interval=guidance_interval,
        )
        batches = self.batches(
            num, labels, seed, sampler=sampler, guide=guide, batch_size=batch_size
        )
        return np.concatenate([self.to_images(batch.x) for batch in batches])

    def sampler(
        self,
        *,
        solver: Solver | str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        guidance_channels: int | None = None,
        guidance_interval: tuple[float, float] | None = None,
    ) -> Sampler:
        """Returns the model's sampler with the given settings changed."""
        own = self.description.sampler
        interval = guidance_interval and tuple(guidance_interval)
        guided = _changed(
            own.guidance, scale=guidance, channels=guidance_channels, interval=interval
        )
        return _changed(own, solver=solver, steps=steps, guidance=guided)

    def to_images(self, x: jax.Array) -> np.ndarray:
        """Decodes the solver's output to uint8 pixels."""
        return pixels.to_bytes(self.description.codec.decode(x))

    def batches(
        self,
        num: int,
        labels: Labels = None,
        seed: int = 0,
        *,
        sampler: Sampler | None = None,
        guide: "Model | None" = None,
        noise: np.ndarray | None = None,
        batch_size: int | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> Iterator[Samples]:
        """Checks the request, and returns exactly `num` samples as a stream.

        `noise` replaces the start noise. It is read a batch at a time, so it may be a memory map.
        `share=(i, n)` yields only every n-th batch from the i-th on, for one of n processes.
        """
        sampler = sampler or self.description.sampler
        weak = guide.description if guide else None
        check_sampler(self.description, sampler, weak)
        cycle = self._label_numbers(labels)
        if num < 1 or (batch_size is not None and batch_size < 1):
            raise UserError("The number of images and the batch size must each be at least 1.")
        if not 0 <= seed < 2**32:
            raise UserError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")
        if noise is not None and noise.shape != (num, *self.description.shape):
            raise UserError(
                f"The noise has shape {noise.shape}, and this model needs "
                f"{(num, *self.description.shape)} (NHWC)."
            )

        def stream() -> Iterator[Samples]:
            devices = jax.local_devices()
            mesh = jax.sharding.Mesh(np.array(devices), ("batch",))
            split = jax.NamedSharding(mesh, jax.P("batch"))
            params = jax.device_put(
                (self.params, guide and guide.params), split.update(spec=jax.P())
            )
            size = min(batch_size or _IMAGES_PER_DEVICE * len(devices), -(-num // share[1]))
            size += -size % len(devices)
            for start in range(share[0] * size, num, share[1] * size):
                # The last batch is padded, so that one compilation serves them all.
                indices = np.minimum(np.arange(start, start + size), num - 1).astype(np.uint32)
                chosen = cycle[indices % len(cycle)]
                given = None if noise is None else np.asarray(noise[indices], np.float32)
                inputs = jax.device_put((indices, chosen, given), split)
                x = _draw(self.description, sampler, weak, *params, np.uint32(seed), *inputs)
                yield Samples(x[: num - start], chosen[: num - start])

        return stream()

    def _label_numbers(self, labels: Labels) -> np.ndarray:
        names = self.class_names
        if labels is None:
            return np.arange(len(names) or 1, dtype=np.int32)
        if not names:
            raise UserError("This model was trained without classes, so leave out the labels.")
        labels = [labels] if isinstance(labels, str | int) else labels
        if not len(labels):
            raise UserError("The list of labels is empty. Leave it out to get every class.")
        return np.array([_label_number(label, names) for label in labels], np.int32)


def _changed(settings: Any, **changes: Any) -> Any:
    return dataclasses.replace(settings, **{k: v for k, v in changes.items() if v is not None})


def _label_number(label: int | str, names: tuple[str, ...]) -> int:
    """Text is first taken as a name, since class folders are often called `2` or `10`."""
    if isinstance(label, str):
        if label in names:
            return names.index(label)
        folded = [name.casefold() for name in names]
        if folded.count(label.casefold()) == 1:
            return folded.index(label.casefold())
        if not label.removeprefix("-").isdecimal():
            raise UserError(f"This model has no class {label!r}. {suggest(label, names)}")
    if not 0 <= int(label) < len(names):
        raise UserError(f"This model's classes are numbered 0 to {len(names) - 1}, not {label}.")
    return int(label)


def check_sampler(model: Description, sampler: Sampler, guide: Description | None = None) -> None:
    """Refuses guidance or a grid that cannot work with the model."""
    sampler.grid(model.process, sampler.steps)
    if sampler.clip and model.codec != Pixels():
        raise UserError("Latents do not lie within [-1, 1]. Set model.sampler.clip=False.")
    guidance = sampler.guidance
    if guide is not None:
        if guidance.scale == 1:
            raise UserError("A guide does nothing at guidance 1. Ask for more, such as 2.")
        if (guide.shape, guide.process.path) != (model.shape, model.process.path):
            raise UserError("A guide must have the model's path and input shape. Choose another.")
        if guide.class_names not in (model.class_names, ()):
            raise UserError("A guide must have the model's classes, or none. Choose another.")
    elif guidance.scale != 1 and not getattr(model.network, "null_class", False):
        cause = "label dropping" if model.class_names else "classes"
        raise UserError(
            f"Guidance {guidance.scale} needs the null class, and this model is trained without "
            f"{cause}. Set the guidance to 1, or give a weaker model as the guide."
        )


def check_by_shape(model: Description) -> None:
    """Traces the model's own sampler, so that it raises whatever sampling would."""
    check_sampler(model, model.sampler)
    params = jax.eval_shape(model.init_params, jax.random.key(0))
    first = np.zeros(1, np.uint32)
    _draw.eval_shape(model, model.sampler, None, params, None, first[0], first, first, None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _draw(
    model: Description,
    sampler: Sampler,
    guide: Description | None,
    params: Any,
    guide_params: Any,
    seed: jax.Array,
    indices: jax.Array,
    labels: jax.Array,
    noise: jax.Array | None,
) -> jax.Array:
    keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed)))(indices)

    def draw_noise(turn: jax.Array | int) -> jax.Array:
        return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, turn), model.shape))(
            keys
        )

    strong = NetworkDenoiser(model.bind(params), model.process, labels)
    denoise: Denoiser = strong
    if guide is not None:
        weak = NetworkDenoiser(guide.bind(guide_params), guide.process, labels)
        denoise = sampler.guidance.wrap(strong, weak)
    elif sampler.guidance.scale != 1:
        null = jnp.full_like(labels, len(model.class_names))
        denoise = sampler.guidance.wrap(strong, dataclasses.replace(strong, labels=null))
    return sampling.sample(
        clipped(denoise, model.process) if sampler.clip else denoise,
        model.process,
        sampling.as_solver(sampler.solver),
        sampler.grid(model.process, sampler.steps),
        draw_noise(0) if noise is None else noise,
        lambda index: draw_noise(index + 1),
    )
