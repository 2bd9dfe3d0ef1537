"""REPA (arXiv 2410.06940): aligns a transformer's tokens with a frozen encoder's."""

import dataclasses

import flax.linen as nn
import jax
from jaxtyping import PRNGKeyArray

from diffuse.diffusion.network import Network
from diffuse.diffusion.objectives import (
    Batch,
    Denoising,
    Losses,
    Objective,
    cosine_similarity,
    example_mean,
)
from diffuse.diffusion.process import Process
from diffuse.errors import UserError

_CENTRING = 0.6


@dataclasses.dataclass(frozen=True)
class Aligned:
    """Adds the loss of Equation 8 to any objective, for any network that returns `hidden` tokens.

    Attributes:
        objective: The main objective.
        block: The tokens after this many blocks are aligned.
        weight: The factor on the negative cosine similarity.
        projector_width: The hidden width of the three-layer projector, which is not exported.
        spatial: iREPA (arXiv 2512.10794): the projector is one 3×3 convolution, and the teacher's
            tokens are normalised over each image.
    """

    objective: Objective = Denoising()
    block: int = 8
    weight: float = 0.5
    projector_width: int = 2048
    spatial: bool = False

    @property
    def label_dropout(self) -> float:
        return self.objective.label_dropout

    def __call__(
        self, network: Network, process: Process, batch: Batch, key: PRNGKeyArray
    ) -> Losses:
        if batch.features is None:
            raise UserError(
                "Alignment needs an encoder's features. Set train_ds.features, "
                "for example to 'dinov2-base'."
            )
        main = self.objective(network, process, batch, key)
        hidden = main.output.hidden
        if not 1 <= self.block <= len(hidden):
            raise UserError(
                f"Alignment reads block {self.block}, and the network gives the tokens of "
                f"{len(hidden)} blocks or levels. Choose one of those, or use a transformer."
            )
        tokens = hidden[self.block - 1]
        # The encoder's grid need not be the network's.
        grid = batch.features.shape[:-1]
        tokens = jax.image.resize(tokens, (*grid, tokens.shape[-1]), "linear")
        features, axes = batch.features.astype("float32"), tuple(range(1, len(grid)))
        if self.spatial:
            mean, std = features.mean(axes, keepdims=True), features.std(axes, keepdims=True)
            features = (features - _CENTRING * mean) / (std + 1e-6)
        projected = self._projected(tokens, features.shape[-1])
        alignment = example_mean(cosine_similarity(projected, features))
        logs = {**main.logs, "alignment": alignment}
        return Losses(main.loss - self.weight * alignment, logs, main.output)

    def _projected(self, tokens: jax.Array, width: int) -> jax.Array:
        if self.spatial:
            return nn.Conv(width, (3,) * (tokens.ndim - 2), name="projector")(tokens)
        for layer in range(2):
            dense = nn.Dense(self.projector_width, dtype=tokens.dtype, name=f"projector_{layer}")
            tokens = nn.silu(dense(tokens))
        return nn.Dense(width, name="projector_2")(tokens)
