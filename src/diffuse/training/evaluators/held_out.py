"""What the evaluators that pass once over held-out examples share."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from diffuse.data.dataset import stratified
from diffuse.errors import UserError
from diffuse.training.evaluators.base import Evaluator
from diffuse.utils.trees import Json

_BATCH_SIZE = 32


class HeldOutEvaluator(Evaluator):
    """It reads the data's `val` split, or the examples that `train_ds.hold_out` keeps."""

    num_examples: int = 256

    def settings(self) -> Json:
        return super().settings() | {"data": self.base_cfg.train_ds.held_out.info.fingerprint}

    def check(self) -> None:
        super().check()
        if self.num_examples < 1:
            raise UserError(f"{self.name} needs at least one example, not {self.num_examples}.")
        _ = self.base_cfg.train_ds.held_out

    def smoke_test(self) -> Self:
        return self.replace(num_examples=2, ema=None)

    def _batches(self, fields: Sequence[str]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Yields a stratified sample in batches, each with the number read before it."""
        held_out = self.base_cfg.train_ds.held_out
        count = min(self.num_examples, len(held_out))
        rows = stratified(count, len(held_out))
        for start in range(0, count, _BATCH_SIZE):
            yield start, held_out.read(rows[start : start + _BATCH_SIZE], fields=fields)
