"""Internal Guidance (arXiv 2512.24176): a head on an early block is the weak model."""

import dataclasses

import jax.numpy as jnp

from diffuse.diffusion.denoisers import Guidance, NetworkDenoiser
from diffuse.diffusion.network import per_example
from diffuse.diffusion.process import Prediction
from diffuse.diffusion.shapes import Batched, Times
from diffuse.errors import UserError


@dataclasses.dataclass(frozen=True)
class InternalGuidance:
    """auxiliary + scale·(prediction − auxiliary), from one pass of the network.

    `Denoising` trains the auxiliary head. Classifier-free guidance comes afterwards, between two
    predictions that are each guided in this way.

    Attributes:
        scale: 1 is no guidance.
        interval: Guides only at times within these bounds.
    """

    scale: float = 1.0
    interval: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        Guidance(self.scale, interval=self.interval)  # It checks both.

    def wrap(self, plain: NetworkDenoiser) -> NetworkDenoiser:
        if self.scale == 1:
            return plain
        return _Guided(plain.network, plain.process, plain.labels, self)


@dataclasses.dataclass(frozen=True)
class _Guided(NetworkDenoiser):
    guidance: InternalGuidance

    def __call__(self, x: Batched, t: Times, end: Times | None = None) -> Prediction:
        output = self.process.call(self.network, x, t, self.labels, end)
        if output.auxiliary is None:
            raise UserError(
                "Internal guidance needs a network with an auxiliary head. Set it to 1, or train "
                "a DiT with auxiliary_after, as configs/internal_guidance.py does."
            )
        lowest, highest = self.guidance.interval or (-jnp.inf, jnp.inf)
        extra = per_example(
            jnp.where((lowest <= t) & (t <= highest), self.guidance.scale - 1, 0), x
        )
        guided = output.prediction + extra * (output.prediction - output.auxiliary)
        return self.process.separate(x, t, output._replace(prediction=guided))
