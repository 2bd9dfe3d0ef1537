"""Denoisers predict the data in a noisy batch. Guidance is a sequence of wrappers around one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, PyTree

from diffuse.diffusion.network import (
    Batched,
    Labels,
    Network,
    Times,
    as_mapping,
    per_example,
    with_guidance,
    without,
)
from diffuse.diffusion.process import CorruptionProcess, Prediction, Process
from diffuse.errors import UserError

NEGATIVE = "negative_"
"""Before a condition's name, it names the value that guidance moves away from."""
_Mapping = dict[str, Array]
_Settings = TypeVar("_Settings")


class Denoiser(Protocol):
    """What a solver calls."""

    def __call__(self, x: Batched, t: Times, end: Times | None = None) -> Prediction:
        """Takes a batch and its timestep. Few-step models also take the timestep to reach."""


class ConditionalDenoiser(Protocol):
    """What a wrapper takes and returns. `labels` has each condition, and the class as `label`."""

    def __call__(
        self, x: Batched, t: Times, labels: _Mapping, end: Times | None = None
    ) -> Prediction: ...


class Wrapper(Protocol):
    """One kind of guidance: a function, or a pytree, which may then hold weights.

    ```python
    class Brighter(flax.struct.PyTreeNode):
        shift: jax.Array

        def __call__(self, denoise, process):
            def guided(x, t, labels, end=None):
                prediction = denoise(x, t, labels, end)
                return process.with_data(prediction, x, t, prediction.data + self.shift)

            return guided
    ```
    """

    def __call__(self, denoise: ConditionalDenoiser, process: Any) -> ConditionalDenoiser: ...


@dataclasses.dataclass(frozen=True)
class NetworkDenoiser:
    """A network with its labels, inside each of the wrappers. The first is the innermost."""

    network: Network
    process: CorruptionProcess
    labels: Labels
    wrappers: Sequence[Wrapper] = ()

    def __call__(self, x: Batched, t: Times, end: Times | None = None) -> Prediction:
        denoise: ConditionalDenoiser = functools.partial(self.process.predict, self.network)
        for wrapper in self.wrappers:
            denoise = wrapper(denoise, self.process)
        labels: Any = as_mapping(self.labels) if self.wrappers else self.labels
        return denoise(x, t, labels, end)


def _with_traced_numbers(cls: type[_Settings]) -> type[_Settings]:
    """Makes `scale` and `interval` a pytree's leaves, so that new values need no compilation."""

    def flatten(settings: Any) -> tuple[tuple[Any, Any], tuple[tuple[str, Any], ...]]:
        fields = dict(vars(settings))
        numbers = fields.pop("scale"), fields.pop("interval")
        return numbers, tuple(sorted(fields.items()))

    def unflatten(others: tuple[tuple[str, Any], ...], numbers: Any) -> _Settings:
        settings = object.__new__(cls)  # Tracers could not pass the checks.
        vars(settings).update(others, scale=numbers[0], interval=numbers[1])
        return settings

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


@_with_traced_numbers
@dataclasses.dataclass(frozen=True)
class Guidance:
    """weak + scale·(strong − weak), Equation 3 of arXiv 2406.02507.

    The weak denoiser is a worse network (that paper's autoguidance), or the same one without its
    label (classifier-free guidance: Equation 6 of arXiv 2207.12598, whose w is scale − 1).

    Attributes:
        scale: 1 is no guidance.
        channels: Guides only this many leading channels. DiT's published figures use 3.
        interval: Guides only at timesteps within these bounds (arXiv 2404.07724). Elsewhere the
            weak model is not run.
        on: The conditions that the weak denoiser lacks, by name; the class is `label`. By default,
            all that were dropped in training.
    """

    scale: float = 1.0
    channels: int | None = None
    interval: tuple[float, float] | None = None
    on: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not abs(self.scale) < float("inf"):
            raise UserError(f"The guidance scale must be a finite number, not {self.scale}.")
        if self.channels is not None and self.channels < 1:
            raise UserError(f"Guidance needs at least one channel, not {self.channels}.")
        if self.interval and (len(self.interval) != 2 or self.interval[0] > self.interval[1]):
            raise UserError(f"A guidance interval is (lowest, highest) time, not {self.interval}.")

    def predict(
        self,
        strong: Callable[[], Prediction],
        both: Callable[[], tuple[Prediction, Prediction]],
        t: Times,
    ) -> Prediction:
        """`both` gives the strong and the weak prediction, and is not run outside the interval."""
        is_guided = within(self.interval, t)

        def guided() -> Prediction:
            return _extrapolated(*both(), self.scale, is_guided, self.channels)

        if self.interval and not jnp.ndim(t):
            return jax.lax.cond(is_guided, guided, strong)
        return guided()


def within(interval: tuple[ArrayLike, ArrayLike] | None, t: Times) -> Bool[Array, "..."]:
    """Whether `t` lies in a guidance interval, ends included. `None` is every time."""
    lowest, highest = interval or (-jnp.inf, jnp.inf)
    return jnp.asarray((lowest <= t) & (t <= highest))


def _extrapolated(
    strong: Prediction,
    weak: Prediction,
    scale: float,
    where: Bool[Array, "..."],
    channels: int | None = None,
) -> Prediction:
    count = strong.data.shape[-1]
    is_guided = jnp.arange(count) < (channels or count)
    extra = (scale - 1) * (is_guided & per_example(where, strong.data))
    data, noise = jax.tree.map(lambda a, b: a + extra * (a - b), strong[:2], weak[:2])
    return strong._replace(data=data, noise=noise)


class ClassifierFree(flax.struct.PyTreeNode):
    """Guides away from the same network, with `nulls` in place of those conditions."""

    guidance: Guidance
    nulls: dict[str, ArrayLike]

    def __call__(self, denoise: ConditionalDenoiser, process: Any) -> ConditionalDenoiser:
        def guided(x: Batched, t: Times, labels: _Mapping, end: Times | None = None) -> Prediction:
            labels, negatives = split_off_negatives(labels)
            null = as_mapping(without(labels, self.nulls, dict.fromkeys(self.nulls, True)))
            return self.guidance.predict(
                lambda: denoise(x, t, labels, end),
                lambda: in_one_batch(denoise, x, t, labels, null | negatives, end),
                t,
            )

        return guided


class Autoguidance(flax.struct.PyTreeNode):
    """Guides away from a weaker model, which has a `process` and can `bind` these `params`."""

    guidance: Guidance
    weak: Any = flax.struct.field(pytree_node=False)
    params: PyTree

    def __call__(self, denoise: ConditionalDenoiser, process: Any) -> ConditionalDenoiser:
        weak = functools.partial(self.weak.process.predict, self.weak.bind(self.params))

        def guided(x: Batched, t: Times, labels: _Mapping, end: Times | None = None) -> Prediction:
            labels, negatives = split_off_negatives(labels)

            def strong() -> Prediction:
                return denoise(x, t, labels, end)

            return self.guidance.predict(
                strong, lambda: (strong(), weak(x, t, labels | negatives, end)), t
            )

        return guided


class LearnedGuidance(flax.struct.PyTreeNode):
    """Gives the scale and the interval to a network that has learned to guide itself."""

    guidance: Guidance

    def __call__(self, denoise: ConditionalDenoiser, process: Process) -> ConditionalDenoiser:
        last = process.path.end

        def guided(x: Batched, t: Times, labels: _Mapping, end: Times | None = None) -> Prediction:
            scale, interval = jnp.full(len(x), self.guidance.scale, float), self.guidance.interval
            return denoise(x, t, with_guidance(labels, scale, interval or (0.0, last), last), end)

        return guided


@_with_traced_numbers
@dataclasses.dataclass(frozen=True)
class InternalGuidance:
    """auxiliary + scale·(prediction − auxiliary), from one pass of the network (arXiv 2512.24176).

    The weak model is a head on an early block, which `Denoising` trains. Classifier-free guidance
    comes afterwards, between two predictions that are each guided in this way.

    Attributes:
        scale: 1 is no guidance.
        interval: Guides only at timesteps within these bounds.
    """

    scale: float = 1.0
    interval: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        Guidance(self.scale, interval=self.interval)  # It checks both.

    def __call__(self, denoise: ConditionalDenoiser, process: Any) -> ConditionalDenoiser:
        def guided(x: Batched, t: Times, labels: _Mapping, end: Times | None = None) -> Prediction:
            prediction = denoise(x, t, labels, end)
            if prediction.auxiliary is None:
                raise UserError(
                    "Internal guidance needs a network with an auxiliary head. Set it to 1, or "
                    "train a DiT with auxiliary_after, as configs/internal_guidance.py does."
                )
            return _extrapolated(
                prediction, prediction.auxiliary, self.scale, within(self.interval, t)
            )

        return guided


class Clipping(flax.struct.PyTreeNode):
    """Holds the predicted data within ±limit. That of 1 suits pixels, and never latents."""

    limit: float = 1.0

    def __call__(self, denoise: ConditionalDenoiser, process: Process) -> ConditionalDenoiser:
        def clipped(x: Batched, t: Times, labels: _Mapping, end: Times | None = None) -> Prediction:
            prediction = denoise(x, t, labels, end)
            data = prediction.data.clip(-self.limit, self.limit)
            return process.with_data(prediction, x, t, data)

        return clipped


def in_one_batch(
    denoise: ConditionalDenoiser,
    x: Batched,
    t: Times,
    first: _Mapping,
    second: _Mapping,
    end: Times | None,
) -> tuple[Prediction, Prediction]:
    """Returns the predictions for two sets of labels."""
    # Interleaving keeps an example's two copies on the device that already holds it.
    labels = jax.tree.map(
        lambda a, b: jnp.stack([a, b], 1).reshape(-1, *a.shape[1:]), first, second
    )
    both = denoise(jnp.repeat(x, 2, axis=0), jnp.repeat(t, 2) if jnp.ndim(t) else t, labels, end)
    return jax.tree.map(lambda v: v[0::2], both), jax.tree.map(lambda v: v[1::2], both)


def split_off_negatives(labels: _Mapping) -> tuple[_Mapping, _Mapping]:
    negatives = {name: labels[NEGATIVE + name] for name in labels if NEGATIVE + name in labels}
    return {k: v for k, v in labels.items() if k.removeprefix(NEGATIVE) == k}, negatives
