"""The loss on examples that are not trained on, by noise level."""

import functools

import jax
import numpy as np
from kauldron import kd

from diffuse.diffusion.network import Labels
from diffuse.diffusion.objectives import Denoising
from diffuse.errors import UserError
from diffuse.models.description import Description
from diffuse.training.evaluators.base import Result, check_finite
from diffuse.training.evaluators.examples import labels_for
from diffuse.training.evaluators.held_out import HeldOutEvaluator
from diffuse.utils.trees import Params


class HeldOutLoss(HeldOutEvaluator):
    """The squared error on the process's target, with the same noise at every checkpoint.

    It reads the data's `val` split, or the examples that `train_ds.hold_out` keeps.

    Attributes:
        noise_levels: Values of σ/α, which mean the same on every path.
    """

    noise_levels: tuple[float, ...] = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)

    def check(self) -> None:
        super().check()
        if min(self.noise_levels, default=0) <= 0:
            raise UserError(f"{self.name} needs noise levels above 0.")

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        task, data = self.base_cfg.model, self.base_cfg.train_ds
        model = task.trained(self.params(state, step))
        errors = []
        for start, stored in self._batches(data.encoding.stored_fields(data.held_out.info)):
            stored["label"] = labels_for(model.description, data.held_out, stored["label"])
            batch = task.examples(data.encoding.finish(stored, 0, start))
            inputs = model.params, batch.data, batch.labels, start
            errors.append([_errors(model.description, *inputs, s) for s in self.noise_levels])
        means = np.concatenate(errors, axis=1).mean(axis=1).tolist()
        check_finite(means, "held-out losses")
        scalars = {f"loss_at_{s:g}": mean for s, mean in zip(self.noise_levels, means, strict=True)}
        return Result({"held_out_loss": float(np.mean(means)), **scalars})


@functools.partial(jax.jit, static_argnums=0)
def _errors(
    model: Description,
    params: Params,
    data: jax.Array,
    labels: Labels,
    seed: int,
    level: jax.Array,
) -> jax.Array:
    t = model.process.path.time_at(level).clip(*model.process.time_range).repeat(len(data))
    noise = jax.random.normal(jax.random.key(seed), data.shape)
    return Denoising().at(model.bind(params), model.process, data, labels, t, noise).logs["mse"]
