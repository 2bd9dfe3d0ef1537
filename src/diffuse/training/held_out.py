"""The loss on examples that are not trained on, by noise level."""

import functools
from typing import Any, Self

import jax
import numpy as np
from kauldron import kd

from diffuse.diffusion.objectives import Denoising
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.training.evaluator import Evaluator, Result

_BATCH_SIZE = 32


class HeldOutLoss(Evaluator):
    """The squared error on the process's target, with the same noise at every checkpoint.

    It reads the data's `val` split, or the examples that `train_ds.hold_out` keeps.

    Attributes:
        noise_levels: Values of σ/α, which mean the same on every path.
    """

    noise_levels: tuple[float, ...] = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
    num_examples: int = 256

    def check(self) -> None:
        super().check()
        if self.num_examples < 1 or min(self.noise_levels, default=0) <= 0:
            raise UserError(f"{self.name} needs at least one example, and noise levels above 0.")
        _ = self.base_cfg.train_ds.held_out

    def smoke_test(self) -> Self:
        return self.replace(num_examples=2, ema=None)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        task, data = self.base_cfg.model, self.base_cfg.train_ds
        model, held_out = task.trained(self.params(state, step)), data.held_out
        count = min(self.num_examples, len(held_out))
        rows = np.arange(count) * len(held_out) // count
        errors = []
        for start in range(0, count, _BATCH_SIZE):
            fields = data.encoding.stored_fields(held_out.info)
            stored = held_out.read(rows[start : start + _BATCH_SIZE], fields=fields)
            batch = task.examples(data.encoding.finish(stored, 0, start))
            inputs = model.params, batch.data, batch.labels, start
            errors.append([_errors(model.description, *inputs, s) for s in self.noise_levels])
        means = np.concatenate(errors, axis=1).mean(axis=1).tolist()
        scalars = {f"loss_at_{s:g}": mean for s, mean in zip(self.noise_levels, means, strict=True)}
        return Result({"held_out_loss": float(np.mean(means)), **scalars})


@functools.partial(jax.jit, static_argnums=0)
def _errors(
    model: Description, params: Any, data: jax.Array, labels: jax.Array, seed: int, level: Any
) -> jax.Array:
    t = model.process.path.time_at(level).clip(*model.process.time_range).repeat(len(data))
    noise = jax.random.normal(jax.random.key(seed), data.shape)
    return Denoising().at(model.bind(params), model.process, data, labels, t, noise).loss
