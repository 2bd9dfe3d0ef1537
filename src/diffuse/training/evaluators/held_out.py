"""Evaluators that pass once over held-out examples, and sample nothing."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from kauldron import kd

from diffuse import pixels
from diffuse.data import Dataset
from diffuse.data.dataset import stratified
from diffuse.diffusion.network import Labels
from diffuse.diffusion.objectives import Denoising
from diffuse.diffusion.process import gaussian
from diffuse.errors import UserError
from diffuse.models import likelihood, rae, weights
from diffuse.models.description import Description
from diffuse.training.evaluators.base import Evaluator, Result, check_finite
from diffuse.utils.trees import Json, Params

_BATCH_SIZE, _PAIRS_SHOWN = 32, 30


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

    def _batches(self, fields: Sequence[str]) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Yields a stratified sample in batches, each with the number read before it."""
        held_out = self.base_cfg.train_ds.held_out
        count = min(self.num_examples, len(held_out))
        rows = stratified(count, len(held_out))
        for start in range(0, count, _BATCH_SIZE):
            yield start, held_out.read(rows[start : start + _BATCH_SIZE], fields=fields)


class HeldOutLoss(HeldOutEvaluator):
    """The squared error on the process's target, with the same noise at every checkpoint.

    It reads the data's `val` split, or the examples that `train_ds.hold_out` keeps.

    Attributes:
        noise_levels: Values of σ/α, which mean the same on every path.
    """

    noise_levels: tuple[float, ...] = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)

    def check(self) -> None:
        super().check()
        gaussian(self.base_cfg.model.description.process, "HeldOutLoss")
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


class HeldOutBound(HeldOutEvaluator):
    """The bound that `diffuse likelihood` gives for tokens, with the same masks every time.

    It logs `bits_per_token`, its `standard_error`, and the same in nats as `held_out_loss`.

    Attributes:
        steps: The maskings of each example.
    """

    steps: int = 8

    def check(self) -> None:
        super().check()
        if not likelihood.is_bounded(model := self.base_cfg.model.description):
            raise UserError(f"{self.name} is for masked diffusion. Use training.HeldOutLoss.")
        likelihood.check_request(model, self.steps)

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        task, data = self.base_cfg.model, self.base_cfg.train_ds
        model = task.trained(self.params(state, step))
        described, nats, examples = model.description, [], []
        for start, stored in self._batches(data.encoding.stored_fields(data.held_out.info)):
            stored["label"] = labels_for(described, data.held_out, stored["label"])
            batch = task.examples(data.encoding.finish(stored, 0, start))
            inputs = start + np.arange(len(batch.data)), batch.labels, batch.data
            nats.append(likelihood.bound(described, model.params, self.steps, 0, *inputs))
            examples.append(stored["image"])
        tokens = np.concatenate(examples)
        bits = likelihood.bits_per_dim(described, np.concatenate(nats), tokens)
        check_finite(bits, "held-out bounds")
        mean, error = likelihood.mean_and_error(described, bits, tokens)
        scalars = {"bits_per_token": mean, **({} if error is None else {"standard_error": error})}
        return Result(scalars | {"held_out_loss": mean * math.log(2)})


class Reconstructions(HeldOutEvaluator):
    """An RAE decoder's PSNR on held-out images, and a grid of some beside their reconstructions."""

    def measure(self, state: kd.train.TrainState, step: int) -> Result:
        data, network = self.base_cfg.train_ds, self.base_cfg.model.description.network
        params = self.params(state, step)[weights.NETWORK]
        errors: list[float] = []
        pairs: list[np.ndarray] = []
        for _, batch in self._batches(["image"]):
            images = batch["image"]
            decoded = rae.decode_tokens(network, params, data.encoding.teacher(images))
            check_finite(decoded, "reconstructions")
            found = pixels.to_bytes(decoded)
            errors.extend(np.square(found - images.astype(np.float64)).mean(axis=(1, 2, 3)))
            pairs.extend(np.stack([images, found], axis=1)[: _PAIRS_SHOWN - len(pairs)])
        psnr = 10 * np.log10(255**2 / np.mean(errors))
        return Result({"psnr": float(psnr)}, pixels.grid(np.concatenate(pairs), columns=10))


def labels_for(model: Description, examples: Dataset, stored: np.ndarray) -> np.ndarray:
    """Gives the null class to examples that have no labels, as a held-out split may not."""
    if examples.info.class_names or not model.class_names:
        return stored
    if not model.network.null_class:
        raise UserError(
            f"The held-out split of {examples.info.name} has no labels, and this model needs one. "
            "Set train_ds.hold_out to keep some labelled examples out."
        )
    return np.full_like(stored, len(model.class_names))


@functools.partial(jax.jit, static_argnums=0)
def _errors(
    model: Description,
    params: Params,
    data: jax.Array,
    labels: Labels,
    seed: int,
    level: jax.Array,
) -> jax.Array:
    process = gaussian(model.process)
    t = process.path.time_at(level).clip(*process.time_range).repeat(len(data))
    noise = jax.random.normal(jax.random.key(seed), data.shape)
    return Denoising().at(model.bind(params), process, data, labels, t, noise).logs["mse"]
