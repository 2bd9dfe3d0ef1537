"""Edits in the latents of an autoencoder that pads its examples, and mixes their channels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from diffuse.diffusion.codecs import Fitted
from diffuse.diffusion.inpainting import Inpainting
from diffuse.models import editing, validation


def aligned(edit: editing.Edit) -> editing.Edit:
    """Lets a codec that knows which latents stand for which values say what is redrawn."""
    return _ByCells(**vars(edit)) if isinstance(edit.model.codec, Fitted) else edit


class _ByCells(editing.Edit):
    def _inpainting(
        self, model: validation.Trained, start: jax.Array, rows: np.ndarray
    ) -> Inpainting:
        codec: Any = self.model.codec
        side, cells = self._latent_block(), codec.cells(self._masks_at(rows, self.upscale))
        free = editing.touched(cells, *(size // side for size in self.model.shape[:-1]))
        return Inpainting(start, jnp.asarray(~editing._repeated(free, side)), side, np.inf)
