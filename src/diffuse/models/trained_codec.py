"""What the codecs that diffuse trains share: their place, their checkpoint and their pin."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from diffuse.diffusion.codecs import Shape
from diffuse.models import description, loading, weights
from diffuse.pretrained import frozen_weights, hub, pinning
from diffuse.runs import checkpoints
from diffuse.utils import files
from diffuse.utils.trees import Json, Params

STATISTICS = "statistics"
"""The Flax collection, and the part of an export, with the latents' `mean` and `variance`."""


def read_with_statistics(
    folder: epath.Path,
    step: int | None,
    ema: str | None,
    init_params: Callable[[jax.Array], Params],
    statistics_shape: Shape,
) -> Params:
    """Returns `params` and `STATISTICS`, from a run folder or an export."""
    tree = weights.read(folder, step, ema)
    if not (folder / weights.FILENAME).exists():
        statistics = weights.read_collection(folder, step, STATISTICS)
        tree = {"params": tree, STATISTICS: {key: statistics[key] for key in ("mean", "variance")}}
    each = jax.ShapeDtypeStruct(statistics_shape, np.float32)
    expected = {
        "params": jax.eval_shape(init_params, jax.random.key(0)),
        STATISTICS: {"mean": each, "variance": each},
    }
    loading.check_weights(tree, expected, folder)
    return tree


@dataclasses.dataclass(frozen=True)
class TrainedCodec(pinning.Pinnable):
    """The weights load on first use. Outside `jax.jit` they are no constants of a program.

    Attributes:
        source: A run folder, its export, or a hub repository of one.
        saved_step: The checkpoint that was pinned, if the source is a run. It may have trained on.
    """

    source: str
    saved_step: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # The source is stored with models and shards, and must mean the same from any folder.
        if self.source != f"./{description.BUNDLED_CODEC}" and self._is_local:
            object.__setattr__(self, "source", os.fspath(files.absolute(self.source)))

    def copy_to(self, folder: epath.Path) -> None:
        """Fills an empty folder so that it can serve as the source."""
        weights.write_safetensors(folder / weights.FILENAME, self._stored)
        files.write_json(folder / description.FILENAME, self._description.to_json())

    @property
    def _description(self) -> Any:
        raise NotImplementedError

    def _read(self) -> Params:
        raise NotImplementedError

    def _hash(self, stored: Params) -> str:
        raise NotImplementedError

    def _pin(self) -> Json:
        # The hub's cache names each folder by its commit.
        revision = "" if self._is_local else self._folder.name
        sha256 = self._hash(self._stored)
        return {"sha256": sha256, "revision": revision, "saved_step": self._step}

    @property
    def _is_local(self) -> bool:
        return (files.absolute(self.source) / description.FILENAME).exists()

    @functools.cached_property
    def _folder(self) -> epath.Path:
        if self.revision and not self._is_local:
            wanted = [description.FILENAME, weights.FILENAME]
            return epath.Path(hub.locate(self.source, wanted, self.revision))
        return loading.locate(self.source)

    @functools.cached_property
    def _step(self) -> int | None:
        steps = checkpoints.checkpoint_steps(self._folder)
        return self.saved_step if self.saved_step in steps else max(steps, default=None)

    @functools.cached_property
    def _stored(self) -> Params:
        stored = self._read()
        if self.sha256:
            advice = f"It was the checkpoint of step {self.saved_step}." if self.saved_step else ""
            self._check_hash(self._hash(stored), self.sha256, self.source, advice)
        return stored

    @functools.cached_property
    def _params(self) -> frozen_weights.Replicated:
        return frozen_weights.Replicated(self._stored["params"])

    @property
    def _mean_and_std(self) -> tuple[np.ndarray, np.ndarray]:
        statistics = self._stored[STATISTICS]
        return statistics["mean"], np.sqrt(statistics["variance"] + 1e-5)
