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


@dataclasses.dataclass(frozen=True)
class Aligned:
    """Adds the loss of Equation 8 to any objective, for any network that returns `hidden` tokens.

    Attributes:
        objective: The main objective.
        block: The tokens after this many blocks are aligned.
        weight: The factor on the negative cosine similarity.
        projector_width: The hidden width of the three-layer projector, which is not exported.
    """

    objective: Objective = Denoising()
    block: int = 8
    weight: float = 0.5
    projector_width: int = 2048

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
        for layer in range(2):
            dense = nn.Dense(self.projector_width, dtype=tokens.dtype, name=f"projector_{layer}")
            tokens = nn.silu(dense(tokens))
        projected = nn.Dense(batch.features.shape[-1], name="projector_2")(tokens)
        alignment = example_mean(cosine_similarity(projected, batch.features.astype("float32")))
        logs = {**main.logs, "alignment": alignment}
        return Losses(main.loss - self.weight * alignment, logs, main.output)
