"""Denoisers take a noisy image apart. Guidance wraps two of them into one."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from diffuse.diffusion.network import Labels, Network, per_example
from diffuse.diffusion.process import Prediction, Process
from diffuse.diffusion.shapes import Batched, Times
from diffuse.errors import UserError


class Denoiser(Protocol):
    def __call__(self, x: Batched, t: Times, end: Times | None = None) -> Prediction:
        """Takes a batch and one time. Few-step models also take the time to reach."""


@dataclasses.dataclass(frozen=True)
class NetworkDenoiser:
    """A network, asked for the given labels."""

    network: Network
    process: Process
    labels: Labels

    def __call__(self, x: Batched, t: Times, end: Times | None = None) -> Prediction:
        return self.process.separate(x, t, self.process.call(self.network, x, t, self.labels, end))


@dataclasses.dataclass(frozen=True)
class Guidance:
    """weak + scale·(strong − weak), Equation 3 of arXiv 2406.02507.

    The weak denoiser is a worse network (that paper's autoguidance), or the same one without its
    label (classifier-free guidance: Equation 6 of arXiv 2207.12598, whose w is scale − 1).

    Attributes:
        scale: 1 is no guidance.
        channels: Guides only this many leading channels. DiT's published figures use 3.
        interval: Guides only at times within these bounds (arXiv 2404.07724). Elsewhere the weak
            model is not run.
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

    def wrap(self, strong: Denoiser, weak: Denoiser) -> Denoiser:
        def guided(
            x: Batched, t: Times, end: Times | None = None, where: ArrayLike = True
        ) -> Prediction:
            good, bad = run_both(strong, weak, x, t, end)
            chosen = jnp.arange(x.shape[-1]) < (self.channels or x.shape[-1])
            extra = jnp.where(chosen & where, self.scale - 1, 0)
            return good._replace(
                data=good.data + extra * (good.data - bad.data),
                noise=good.noise + extra * (good.noise - bad.noise),
            )

        if not self.interval:
            return guided
        lowest, highest = self.interval

        def limited(x: Batched, t: Times, end: Times | None = None) -> Prediction:
            inside = (lowest <= t) & (t <= highest)
            if jnp.ndim(t):
                return guided(x, t, end, per_example(inside, x))
            # `cond` hashes its branches, and a denoiser that holds labels cannot be hashed.
            return jax.lax.cond(inside, lambda: guided(x, t, end), lambda: strong(x, t, end))

        return limited


def clipped(denoise: Denoiser, process: Process, limit: float = 1.0) -> Denoiser:
    """Holds the predicted image within ±limit. That of 1 suits pixels, and never latents."""

    def within_range(x: Batched, t: Times, end: Times | None = None) -> Prediction:
        prediction = denoise(x, t, end)
        alpha, sigma = process.path.scales(t)
        data = prediction.data.clip(-limit, limit)
        # With no noise left, x says nothing of it, and the network's own estimate stands.
        noise = jnp.where(sigma > 0, (x - alpha * data) / sigma, prediction.noise)
        return prediction._replace(data=data, noise=noise)

    return within_range


def run_both(
    strong: Denoiser, weak: Denoiser, x: Batched, t: Times, end: Times | None
) -> tuple[Prediction, Prediction]:
    """Runs two denoisers, in one batch when they differ only in their labels."""
    if not (
        isinstance(strong, NetworkDenoiser)
        and isinstance(weak, NetworkDenoiser)
        and strong.network is weak.network
    ):
        return strong(x, t, end), weak(x, t, end)
    # Interleaving keeps an example's two copies on the device that already holds it.
    labels = jax.tree.map(
        lambda a, b: jnp.stack([a, b], axis=1).reshape(-1, *a.shape[1:]), strong.labels, weak.labels
    )
    t = jnp.repeat(t, 2) if jnp.ndim(t) else t
    both = dataclasses.replace(strong, labels=labels)(jnp.repeat(x, 2, axis=0), t, end)
    return jax.tree.map(lambda v: v[0::2], both), jax.tree.map(lambda v: v[1::2], both)
